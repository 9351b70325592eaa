mod counters;
mod sampling;

use std::ops::Range;
use std::sync::Mutex;

use super::*;
use crate::device::testing::Work;
use crate::device::{Access, Modes, Observer, Perturbation, Sampling};
use crate::profile::Profile;

pub(crate) const PAGE: u64 = 4096;
const STORAGE: u64 = 16 * PAGE;
/// Where the tests keep an instruction's storage operand.
pub(crate) const OPERAND: u64 = 2 * PAGE;
const TOD: u64 = 0xd8a1_b2c3_d4e5_f607;

/// A CPU whose instruction address is the number of cycles that it has run.
struct Cpu {
    storage: Vec<u8>,
    /// What the sampler wrote.
    written: Vec<Range<u64>>,
    mask: PswMask,
    cycles: u64,
    cr0: u64,
}

impl Cpu {
    fn bytes(&mut self, address: u64, length: usize) -> Option<&mut [u8]> {
        self.storage
            .get_mut(usize::try_from(address).ok()?..)?
            .get_mut(..length)
    }
}

impl Processor for Cpu {
    fn read(&mut self, _: Space, address: u64, bytes: &mut [u8]) -> bool {
        let found = self.bytes(address, bytes.len());
        found.map(|found| bytes.copy_from_slice(found)).is_some()
    }

    fn write(&mut self, space: Space, address: u64, bytes: &[u8]) -> bool {
        let Some(found) = self.bytes(address, bytes.len()) else {
            return false;
        };
        found.copy_from_slice(bytes);
        if space == Space::Absolute {
            self.written.push(address..address + bytes.len() as u64);
        }
        true
    }

    fn psw(&mut self, cycles_ago: u64) -> Psw {
        Psw {
            mask: self.mask,
            address: self.cycles - cycles_ago,
        }
    }

    fn cr0(&mut self) -> u64 {
        self.cr0
    }

    fn primary_asn(&mut self) -> u16 {
        0xa51d
    }

    fn program_parameter(&mut self) -> u64 {
        0x8000_0000_0000_1234
    }

    fn tod(&mut self) -> u64 {
        TOD
    }
}

pub(crate) struct Rig {
    pub(crate) pmu: Pmu,
    cpu: Cpu,
    work: Work,
    tally: Arc<Tally>,
}

impl Rig {
    pub(crate) fn new(overrides: &[&str]) -> Self {
        let overrides: Vec<String> = overrides.iter().map(|text| text.to_string()).collect();
        Self::of(&Profile::load("s390-z15", &overrides).unwrap().s390)
    }

    fn of(config: &Config) -> Self {
        let tally = Arc::default();
        Self {
            pmu: Pmu::new(config, Arc::clone(&tally)),
            cpu: Cpu {
                storage: vec![0; STORAGE.try_into().unwrap()],
                written: Vec::new(),
                mask: PswMask::new(),
                cycles: 0,
                cr0: 0,
            },
            work: Work::default(),
            tally,
        }
    }

    pub(crate) fn get(&mut self, address: u64) -> u64 {
        u64::from_be_bytes(self.cpu.bytes(address, 8).unwrap().try_into().unwrap())
    }

    fn words<const N: usize>(&mut self, address: u64) -> [u64; N] {
        std::array::from_fn(|index| self.get(address + 8 * index as u64))
    }

    pub(crate) fn put(&mut self, address: u64, words: &[u64]) {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
        assert!(self.cpu.write(Space::Logical, address, &bytes));
    }

    fn execute(&mut self, instruction: Instruction) -> Outcome<Completion> {
        self.pmu.execute(instruction, &mut self.cpu, &mut self.work)
    }

    #[track_caller]
    fn complete(&mut self, instruction: Instruction) -> Completion {
        match self.execute(instruction) {
            Outcome::Done(completion) => completion,
            outcome => panic!("{instruction:?} ended as {outcome:?}"),
        }
    }

    /// Executes an instruction with that storage operand, and returns its condition code.
    #[track_caller]
    pub(crate) fn load(&mut self, instruction: fn(u64) -> Instruction, operand: &[u64]) -> u8 {
        self.put(OPERAND, operand);
        self.complete(instruction(OPERAND)).condition_code.unwrap()
    }

    /// Executes a query, which leaves the condition code alone, and returns its block.
    pub(crate) fn query(&mut self, instruction: fn(u64) -> Instruction) -> [u64; 8] {
        self.put(OPERAND, &[u64::MAX; 8]);
        assert_eq!(self.complete(instruction(OPERAND)), Completion::default());
        self.words(OPERAND)
    }

    /// Runs for an even number of cycles, and polls.
    pub(crate) fn run(&mut self, mode: Modes, cycles: u64) {
        self.work.run(mode, cycles / 2);
        self.cpu.cycles += cycles;
        self.pmu.poll(&mut self.cpu, &mut self.work);
    }

    pub(crate) fn alert(&mut self) -> Option<Alerts> {
        self.pmu
            .alert_pending()
            .then(|| Alerts::from_bits_retain(self.pmu.take_alert()))
    }

    fn sampling(&self) -> Sampling {
        self.tally.report().sampling.unwrap_or_default()
    }
}

const INSTRUCTIONS: [Instruction; 7] = [
    Instruction::Qsi(OPERAND),
    Instruction::Lsctl(OPERAND),
    Instruction::Qctri(OPERAND),
    Instruction::Lcctl(OPERAND),
    Instruction::Ecctr(1),
    Instruction::Scctr {
        counter: 1,
        value: 1,
    },
    Instruction::Stcctm {
        set: 1,
        count: 6,
        address: OPERAND,
    },
];

#[test]
fn problem_state_may_only_extract_and_only_when_authorized() {
    let mut rig = Rig::new(&[]);
    rig.cpu.mask.set_problem_state(true);
    for cr0 in [0, EXTRACTION_AUTHORIZATION] {
        rig.cpu.cr0 = cr0;
        for instruction in INSTRUCTIONS {
            let allowed = cr0 != 0 && instruction == Instruction::Ecctr(1);
            let refused = Outcome::Raise(Exception::PrivilegedOperation);
            assert_eq!(rig.execute(instruction) != refused, allowed);
        }
    }
    assert!(rig.cpu.storage.iter().all(|byte| *byte == 0));
}

#[test]
fn missing_facility_has_neither_bits_nor_instructions() {
    let z15: Config = Profile::load("s390-z15", &[]).unwrap().s390;
    assert_eq!(z15.facilities().collect::<Vec<_>>(), [68, 67, 142]);
    let counters_only = Config {
        sampling: None,
        ..z15
    };
    assert_eq!(counters_only.facilities().collect::<Vec<_>>(), [67, 142]);
    let mut rig = Rig::of(&counters_only);
    rig.cpu.mask.set_problem_state(true);
    let ours = INSTRUCTIONS.map(|instruction| rig.execute(instruction) != Outcome::NotOurs);
    assert_eq!(ours, [false, false, true, true, true, true, true]);
}

#[test]
fn storage_operand_must_be_aligned_and_present() {
    let mut rig = Rig::new(&[]);
    for instruction in [
        Instruction::Qsi,
        Instruction::Lsctl,
        Instruction::Qctri,
        Instruction::Lcctl,
    ] {
        let outcomes = [OPERAND + 4, STORAGE].map(|address| rig.execute(instruction(address)));
        let expected = [Exception::Specification, Exception::Addressing].map(Outcome::Raise);
        assert_eq!(outcomes, expected);
    }
}

#[test]
fn profile_out_of_range_names_the_key() {
    for assignment in [
        "s390.sampling.min_interval=99",
        "s390.sampling.max_interval=799",
        "s390.sampling.cpu_speed=0",
        "s390.sampling.diagnostic_entry_size=4001",
        "s390.counters.first_version=2",
        "s390.counters.second_version=8",
        "s390.counters.events.0x6=cycles",
        "s390.counters.events.0x1c0=cycles",
    ] {
        let error = Profile::load("s390-z15", &[assignment.to_owned()]).unwrap_err();
        assert!(error.to_string().contains(assignment), "{error}");
    }
}

/// Lists the items that it sees, and `None` for an interrupt.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<Option<Item>>>>);

impl Observer for Log {
    fn access(&mut self, access: &Access) {
        let Register::S390(item) = access.register else {
            panic!("{access:?}");
        };
        self.0.lock().unwrap().push(Some(item));
    }

    fn interrupt(&mut self) {
        self.0.lock().unwrap().push(None);
    }
}

/// Holds each interrupt back for one call, and adds an event to it.
struct LateAndLossy(bool);

impl Perturbation for LateAndLossy {
    fn read(&mut self, register: Register, value: u64) -> u64 {
        let is_alert = register == Register::S390(Item::Alert);
        value | (u64::from(is_alert) * u64::from(Alerts::LOSS_OF_SAMPLE_DATA.bits()))
    }

    fn interrupt(&mut self, wants: bool) -> bool {
        std::mem::replace(&mut self.0, wants)
    }
}
