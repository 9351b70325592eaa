//! A guest of the s390 facilities, whose two CPUs share the storage that holds their rings.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use strum::VariantArray;

use super::{Input, profiles};
use crate::device::s390::{CounterSet, Instruction, Pmu, Processor, Psw, PswMask, Space};
use crate::device::testing::Work;
use crate::device::{Demand, Event, Modes, Outcome, Sampling, Site, Source, Tally};
use crate::profile::Profile;

const PAGE: u64 = 4096;
const PAGES: u64 = 12;
/// The end of the prefix areas, which the sampler must never write.
const PREFIX: u64 = 2 * PAGE;
/// Where a block's trailer starts, and how much of it is the sampler's.
const TRAILER: Range<u64> = PAGE - 64..PAGE - 32;
// Where a guest that behaves keeps things.
const OPERAND: u64 = PAGE;
const TABLES: [u64; 2] = [2 * PAGE, 3 * PAGE];
const FIRST_BLOCK: u64 = 4 * PAGE;

const MOST_STEPS: usize = 128;
/// The storage accesses of one call: to measure a ring, and for each of the samples that it makes
/// up for.
const MOST_TABLES: u64 = 1024;
const MOST_OVERDUE: u64 = 1024;
const ACCESSES_PER_SAMPLE: u64 = 10;

static PROFILES: LazyLock<Vec<Profile>> = LazyLock::new(|| {
    profiles(&[
        "s390-z15",
        "s390-z15 s390.sampling.diagnostic_entry_size=4000 s390.sampling.min_interval=100",
        "s390-z15 s390.sampling.diagnostic_entry_size=5 s390.counters.first_version=1",
        "s390-z15 s390.sampling.diagnostic=false s390.counters.second_version=1",
    ])
});

/// The sampling facility with its tables, and the counter facility. Returns the samples written.
pub fn s390(bytes: &[u8]) -> u64 {
    let input = &mut Input::new(bytes);
    let (config, monitor) = (&input.pick(&PROFILES).s390, super::monitor(input));
    let tally = Arc::<Tally>::default();
    let cpus = [0, 1].map(|index| {
        let mut pmu = Pmu::new(config, Arc::clone(&tally));
        pmu.seams.observer = Some(monitor.s390(index, config));
        (pmu, Work::default())
    });
    let mut guest = Guest {
        cpus,
        tally,
        view: View {
            storage: vec![0; (PAGES * PAGE).try_into().unwrap()],
            ..View::default()
        },
        cycles: 0,
        alerts: 0,
    };
    guest.build_ring(input);
    for _ in 0..MOST_STEPS {
        if !input.is_empty() {
            guest.step(input);
        }
    }

    let (books, interrupts) = (guest.books(), guest.tally.report().interrupts);
    assert_eq!(
        books.samples_due,
        books.samples_written + books.samples_lost
    );
    assert_eq!(books.samples_written, guest.view.samples);
    assert!(books.samples_due * 100 <= books.cycles && books.cycles <= guest.cycles);
    assert!(interrupts.raised >= guest.alerts && interrupts.delivered == guest.alerts);
    books.samples_written
}

/// The device's view of the current CPU. It follows the tables as the device reads them, and so
/// knows which storage the guest has named.
#[derive(Default)]
struct View {
    storage: Vec<u8>,
    cpu: usize,
    mask: PswMask,
    cr0: u64,
    /// For each CPU, the table entries to which its TEAR could have led.
    entries: [BTreeSet<u64>; 2],
    /// The blocks that those entries have named during this call.
    blocks: BTreeSet<u64>,
    /// The storage into which this call's instruction may store.
    operand: Range<u64>,
    accesses: u64,
    samples: u64,
}

impl View {
    fn bytes(&mut self, address: u64, length: usize) -> Option<&mut [u8]> {
        let rest = self.storage.get_mut(usize::try_from(address).ok()?..)?;
        rest.get_mut(..length)
    }

    fn get(&mut self, address: u64) -> u64 {
        (self.bytes(address, 8)).map_or(0, |word| u64::from_be_bytes(word.try_into().unwrap()))
    }

    fn put(&mut self, address: u64, words: &[u64]) {
        for (index, word) in (0..).zip(words) {
            if let Some(bytes) = self.bytes(address.wrapping_add(8 * index), 8) {
                bytes.copy_from_slice(&word.to_be_bytes());
            }
        }
    }
}

impl Processor for View {
    fn read(&mut self, space: Space, address: u64, bytes: &mut [u8]) -> bool {
        self.accesses += 1;
        let Some(found) = self.bytes(address, bytes.len()) else {
            return false;
        };
        bytes.copy_from_slice(found);
        let (word, tear) = (self.get(address), self.get(address + 16));
        let entries = &mut self.entries[self.cpu];
        match (space, bytes.len()) {
            // LSCTL's block.
            (Space::Logical, 24..) => drop(entries.insert(tear)),
            (Space::Absolute, 8) if entries.contains(&address) => match word & 1 {
                1 => drop(entries.insert(word - 1)),
                _ => {
                    self.blocks.insert(word);
                    entries.extend(Some(address + 8).filter(|next| next % PAGE != 0));
                }
            },
            _ => {}
        }
        true
    }

    fn write(&mut self, space: Space, address: u64, bytes: &[u8]) -> bool {
        self.accesses += 1;
        let (length, offset) = (bytes.len() as u64, address % PAGE);
        let allowed = match space {
            Space::Logical => {
                address >= self.operand.start && address.saturating_add(length) <= self.operand.end
            }
            Space::Absolute => {
                let is_named = address >= PREFIX && self.blocks.contains(&(address - offset));
                let in_trailer = offset >= TRAILER.start && offset + length <= TRAILER.end;
                is_named && (offset + length <= TRAILER.start || in_trailer)
            }
        };
        assert!(allowed, "{length} bytes went to {space:?} {address:#x}");
        let Some(found) = self.bytes(address, bytes.len()) else {
            return false;
        };
        found.copy_from_slice(bytes);
        self.samples += u64::from(space == Space::Absolute && offset < TRAILER.start);
        true
    }

    fn psw(&mut self, cycles_ago: u64) -> Psw {
        Psw {
            mask: self.mask,
            address: cycles_ago,
        }
    }

    fn cr0(&mut self) -> u64 {
        self.cr0
    }

    fn primary_asn(&mut self) -> u16 {
        1
    }

    fn program_parameter(&mut self) -> u64 {
        FIRST_BLOCK
    }

    fn tod(&mut self) -> u64 {
        u64::MAX
    }
}

struct Guest {
    cpus: [(Pmu, Work); 2],
    tally: Arc<Tally>,
    view: View,
    /// What the CPUs have run, and the alerts that they have taken.
    cycles: u64,
    alerts: u64,
}

impl Guest {
    fn step(&mut self, input: &mut Input) {
        match input.up_to(31_u8) {
            ..8 => self.run(input),
            8..13 => self.load_sampling_controls(input),
            13..16 => {
                let enabled = input.up_to(0x3f) | input.magnitude(16) & 0xff00;
                let active = enabled & !input.magnitude(4) | u64::from(input.one_in(16));
                let address = operand(input);
                self.view.put(address, &[enabled << 16 | active]);
                self.execute(Instruction::Lcctl(address));
            }
            16..22 => drop(self.execute(instruction(input))),
            22 => self.build_ring(input),
            23..25 => self.view.put(table_entry(input), &[entry_value(input)]),
            25..28 => {
                // The full and alert-request bits, and the count of lost samples.
                let words = [input.up_to(3) << 62, input.near_overflow(&[16, 64])];
                self.view.put(block(input) + TRAILER.start, &words);
            }
            28 => self.view.cpu ^= 1,
            29 => {
                self.view.mask = PswMask::from_bits(input.any());
                self.view.mask.set_problem_state(input.one_in(4));
                self.view.cr0 = input.any();
            }
            30 => {
                let (basic, diagnostic) = (!input.one_in(4), !input.one_in(4));
                let sets = CounterSet::VARIANTS.iter().copied();
                let sets: Vec<_> = sets.filter(|_| !input.one_in(4)).collect();
                self.call(|pmu, view, work| pmu.authorize(basic, diagnostic, &sets, view, work));
            }
            _ => {
                self.view.entries[self.view.cpu].clear();
                self.call(|pmu, view, work| pmu.reset(view, work));
                let (pmu, _) = &self.cpus[self.view.cpu];
                assert!(pmu.demands().next().is_none() && !pmu.alert_pending());
            }
        }
        let (pmu, _) = &mut self.cpus[self.view.cpu];
        if pmu.alert_pending() && !input.one_in(4) {
            assert_ne!(pmu.take_alert(), 0, "an alert has no cause");
            self.alerts += 1;
        }
    }

    fn books(&self) -> Sampling {
        self.tally.report().sampling.unwrap_or_default()
    }

    /// Makes a call to the device, which must do bounded work and leave no deadline behind.
    fn call<T>(&mut self, call: impl FnOnce(&mut Pmu, &mut View, &mut Work) -> T) -> T {
        let ((pmu, work), view) = (&mut self.cpus[self.view.cpu], &mut self.view);
        let is_due = |pmu: &Pmu, work: &mut Work| {
            let passed = |it: Demand| it.due.is_some_and(|due| due <= work.total(it.selection));
            pmu.demands().any(passed)
        };
        let samples = if is_due(pmu, work) { MOST_OVERDUE } else { 0 };
        let result = call(pmu, view, work);
        pmu.seams.locate(|| Site::at(view.accesses % 16));
        assert!(view.accesses <= 1 + MOST_TABLES + ACCESSES_PER_SAMPLE * samples);
        assert!(!is_due(pmu, work), "a poll did not move a deadline");
        (view.accesses, view.operand) = (0, 0..0);
        view.blocks.clear();
        result
    }

    /// Returns what the instruction leaves in its register.
    fn execute(&mut self, instruction: Instruction) -> Option<u64> {
        let (address, length) = match instruction {
            _ if self.view.mask.problem_state() => (0, 0),
            Instruction::Qsi(address) | Instruction::Qctri(address) => (address, 64),
            Instruction::Stcctm { address, count, .. } => (address, count.saturating_mul(8)),
            _ => (0, 0),
        };
        self.view.operand = address..address.saturating_add(length);
        match self.call(|pmu, view, work| pmu.execute(instruction, view, work)) {
            Outcome::Done(completion) => completion.result,
            Outcome::Raise(_) => None,
            Outcome::NotOurs => panic!("both facilities are installed"),
        }
    }

    /// Runs some instructions, which their counter must count if it is running.
    fn run(&mut self, input: &mut Input) {
        const INSTRUCTIONS: Instruction = Instruction::Ecctr(1);

        let bits = *input.pick(&[12, 14, 16, 17, 40]);
        let instructions = input.magnitude(bits);
        let before = input.any::<bool>().then(|| self.execute(INSTRUCTIONS));
        let (pmu, work) = &mut self.cpus[self.view.cpu];
        work.run(Modes::KERNEL, instructions);
        self.cycles += 2 * instructions;
        let counts = pmu.demands().any(|Demand { selection, .. }| {
            selection.event == Event::Instructions && selection.modes.contains(Modes::KERNEL)
        });
        if let Some(before) = before.flatten() {
            let after = before.wrapping_add(instructions * u64::from(counts));
            assert_eq!(self.execute(INSTRUCTIONS), Some(after));
        } else if !input.one_in(4) {
            self.call(|pmu, view, work| pmu.poll(view, work));
        }
    }

    fn load_sampling_controls(&mut self, input: &mut Input) {
        let controls = match input.one_in(8) {
            true => input.any(),
            false => *input.pick(&[0x202, 0x303, 0x202, 0x101, 0x302, 0x200, 0]),
        };
        let interval = match input.one_in(8) {
            true => input.magnitude(64),
            false => 800 + input.magnitude(8),
        };
        let tear = table_entry(input);
        let dear = match input.one_in(8) {
            true => entry_value(input),
            false => self.view.get(tear).wrapping_add(input.magnitude(12)),
        };
        let address = operand(input);
        self.view.put(address, &[controls, interval, tear, dear]);
        self.execute(Instruction::Lsctl(address));
    }

    /// Links the tables into a ring of empty blocks that ask for an alert.
    fn build_ring(&mut self, input: &mut Input) {
        for (table, next) in [(TABLES[0], TABLES[1]), (TABLES[1], TABLES[0])] {
            let mut entries: Vec<u64> = (0..=input.up_to(3_u8)).map(|_| block(input)).collect();
            for block in &entries {
                self.view.put(block + TRAILER.start, &[1 << 62, 0]);
            }
            entries.push(next | 1);
            self.view.put(table, &entries);
        }
    }
}

fn block(input: &mut Input) -> u64 {
    FIRST_BLOCK + PAGE * input.up_to(PAGES - 1 - FIRST_BLOCK / PAGE)
}

/// An address in storage or just past it, or any.
fn address(input: &mut Input) -> u64 {
    match input.up_to(3_u8) {
        0 => input.up_to(PAGES) * PAGE,
        1 => (input.up_to(PAGES) * PAGE).wrapping_sub(8 * input.up_to(8)),
        2 => input.up_to(PAGES * PAGE),
        _ => input.any(),
    }
}

fn operand(input: &mut Input) -> u64 {
    if input.one_in(8) {
        address(input)
    } else {
        OPERAND
    }
}

fn table_entry(input: &mut Input) -> u64 {
    match input.one_in(8) {
        true => address(input),
        false => input.pick(&TABLES) + 8 * input.magnitude(2),
    }
}

/// What a table entry holds, which is more often than not well formed.
fn entry_value(input: &mut Input) -> u64 {
    match input.up_to(3_u8) {
        0 | 1 => block(input),
        2 => table_entry(input) | 1,
        _ => address(input),
    }
}

fn instruction(input: &mut Input) -> Instruction {
    let counter = |input: &mut Input| match input.one_in(4) {
        true => input.any(),
        false => input.pick(&[0, 32, 64, 80, 128, 284, 448, 492]) + input.up_to(6),
    };
    match input.up_to(6_u8) {
        0 => Instruction::Qsi(operand(input)),
        1 => Instruction::Qctri(operand(input)),
        2 => Instruction::Lsctl(operand(input)),
        3 => Instruction::Ecctr(counter(input)),
        4 => Instruction::Scctr {
            counter: counter(input),
            value: input.near_overflow(&[32, 64]),
        },
        _ => Instruction::Stcctm {
            set: input.up_to(15),
            count: input.magnitude(64) >> input.up_to(63),
            address: operand(input),
        },
    }
}
