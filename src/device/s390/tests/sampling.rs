use proptest::prelude::*;

use super::*;
use crate::device::s390::sampling::MOST_OVERDUE;
use crate::device::testing;

const INTERVAL: u64 = 1000;
const ENABLED: u64 = 0x200;
const ACTIVE: u64 = 0x202;
const COMBINED: u64 = 0x303;

const TABLE: u64 = 3 * PAGE;
const SECOND_TABLE: u64 = 4 * PAGE;
const BLOCKS: [u64; 3] = [8 * PAGE, 10 * PAGE, 9 * PAGE];
const PER_BLOCK: u64 = 126;
const TRAILER: u64 = PAGE - 64;
const FULL: u64 = 1 << 63;
const ALERT_REQUEST: u64 = 1 << 62;

impl Rig {
    /// A ring of three blocks in two tables, each asking for an alert.
    fn with_ring() -> Self {
        let mut rig = Self::new(&[]);
        rig.put(TABLE, &[BLOCKS[0], BLOCKS[1], SECOND_TABLE | 1]);
        rig.put(SECOND_TABLE, &[BLOCKS[2], TABLE | 1]);
        for block in BLOCKS {
            rig.put(block + TRAILER, &[ALERT_REQUEST]);
        }
        rig
    }

    fn lsctl(&mut self, controls: u64) -> u8 {
        self.load(Instruction::Lsctl, &[controls, INTERVAL, TABLE, BLOCKS[0]])
    }

    fn take(&mut self, samples: u64) {
        (0..samples).for_each(|_| self.run(Modes::USER, INTERVAL));
    }

    /// The enable and activation controls, TEAR and DEAR.
    fn position(&mut self) -> [u64; 3] {
        let [state, _, _, tear, dear, ..] = self.query(Instruction::Qsi);
        [state >> 32 & 0x303, tear, dear]
    }

    fn books(&self) -> [u64; 3] {
        let books: Sampling = self.sampling();
        [books.samples_due, books.samples_written, books.samples_lost]
    }
}

#[test]
fn qsi_describes_the_facility() {
    let mut rig = Rig::new(&[]);
    let block = [0x0003_0000_0020_0070, 800, 170_388_400, 0, 0, 200, 0, 0];
    assert_eq!(rig.query(Instruction::Qsi), block);
    assert_eq!(
        (rig.pmu.demands().count(), rig.tally.report().sampling),
        (0, None)
    );
}

#[test]
fn lsctl_refuses_bad_controls_and_intervals() {
    let mut rig = Rig::new(&["s390.sampling.diagnostic=false"]);
    for (controls, interval, code) in [
        (0x002, INTERVAL, 3),
        (0x201, INTERVAL, 3),
        (COMBINED, INTERVAL, 3),
        (1 << 63 | ACTIVE, INTERVAL, 3),
        (ACTIVE, 0, 3),
        (ACTIVE, 799, 3),
        (ENABLED, 170_388_401, 3),
        (ACTIVE, u64::MAX, 3),
        (0, 0, 0),
        (ENABLED, 800, 0),
        (ACTIVE, 170_388_400, 0),
    ] {
        let request = [controls, interval, TABLE, BLOCKS[0]];
        assert_eq!(rig.load(Instruction::Lsctl, &request), code, "{request:x?}");
        assert_eq!(rig.position()[0], if code == 0 { controls } else { 0 });
    }
}

#[test]
fn basic_entry_has_the_state_at_the_end_of_the_interval() {
    let mut rig = Rig::with_ring();
    rig.lsctl(ACTIVE);
    assert_eq!(rig.pmu.demands().next().unwrap().due, Some(INTERVAL));
    rig.cpu.mask = 0x0401_c001_8000_0000.into();
    rig.run(Modes::USER, INTERVAL - 2);
    assert!(rig.cpu.written.is_empty());
    rig.run(Modes::USER, 12);
    let entry = [0x0001_012e_4000_a51d, INTERVAL, 0, 0x8000_0000_0000_1234, 0];
    assert_eq!(rig.words(BLOCKS[0]), entry);
    assert_eq!(rig.pmu.demands().next().unwrap().due, Some(2 * INTERVAL));
}

#[test]
fn full_block_gets_its_trailer_and_alerts_only_on_request() {
    let mut rig = Rig::with_ring();
    rig.put(BLOCKS[1] + TRAILER, &[0]);
    rig.lsctl(ACTIVE);
    rig.take(PER_BLOCK - 1);
    assert_eq!(rig.alert(), None);
    rig.take(1);
    assert_eq!(rig.alert(), Some(Alerts::PROGRAM_REQUEST));
    let trailer = [0xe000_0000_0020_0000, 0, TOD >> 8, TOD << 56];
    assert_eq!(rig.words(BLOCKS[0] + TRAILER), trailer);
    rig.take(PER_BLOCK);
    assert_eq!(rig.alert(), None);
    assert_eq!(rig.position(), [ACTIVE, SECOND_TABLE, BLOCKS[2]]);
    assert_eq!(rig.sampling().ring_blocks, 3);
}

#[test]
fn diagnostic_entries_follow_their_basic_ones() {
    let mut rig = Rig::with_ring();
    rig.lsctl(COMBINED);
    rig.take(28);
    let formats = [0, 32, 144, 176].map(|offset| rig.get(BLOCKS[0] + offset) >> 48);
    assert_eq!(formats, [0x0001, 0x8001, 0x0001, 0x8001]);
    assert_eq!(rig.get(BLOCKS[0] + TRAILER), 0xe000_0000_0020_0070);
}

#[test]
fn full_ring_counts_its_losses_and_resumes_when_drained() {
    let mut rig = Rig::with_ring();
    rig.lsctl(ACTIVE);
    rig.take(3 * PER_BLOCK + 5);
    assert_eq!(rig.get(BLOCKS[0] + TRAILER + 8), 5);
    assert_eq!(rig.get(BLOCKS[0] + 8), INTERVAL);
    assert_eq!(rig.tally.report().interrupts.raised, 1);
    rig.put(BLOCKS[0] + TRAILER, &[ALERT_REQUEST, 0]);
    rig.take(1);
    assert_eq!(rig.get(BLOCKS[0] + 8), rig.cpu.cycles);
    assert_eq!(rig.books(), [3 * PER_BLOCK + 6, 3 * PER_BLOCK + 1, 5]);
}

#[test]
fn stopping_keeps_the_position_and_starting_loads_it() {
    let mut rig = Rig::with_ring();
    rig.lsctl(ACTIVE);
    rig.take(PER_BLOCK + 1);
    rig.lsctl(ENABLED);
    rig.take(9);
    assert_eq!(rig.position(), [ENABLED, TABLE + 8, BLOCKS[1] + 32]);
    assert_eq!(rig.pmu.demands().count(), 0);
    rig.lsctl(ACTIVE);
    assert_eq!(rig.position(), [ACTIVE, TABLE, BLOCKS[0]]);
}

#[test]
fn slices_shorter_than_the_interval_add_up_to_samples() {
    let mut rig = Rig::with_ring();
    for _ in 0..50 {
        rig.lsctl(ACTIVE);
        rig.run(Modes::USER, INTERVAL / 10);
        rig.lsctl(0);
        rig.run(Modes::USER, 444);
    }
    assert_eq!(
        (rig.books(), rig.sampling().cycles),
        ([5, 5, 0], 5 * INTERVAL)
    );
}

#[test]
fn alert_outlasts_a_stop_but_not_disabling_or_a_reset() {
    for (controls, outlasts) in [(Some(ENABLED), true), (Some(0), false), (None, false)] {
        let mut rig = Rig::with_ring();
        rig.lsctl(ACTIVE);
        rig.take(PER_BLOCK);
        match controls {
            Some(controls) => _ = rig.lsctl(controls),
            None => rig.pmu.reset(&mut rig.cpu, &mut rig.work),
        }
        assert_eq!(
            (rig.pmu.alert_pending(), rig.pmu.demands().count()),
            (outlasts, 0)
        );
    }
}

#[test]
fn very_late_poll_loses_the_oldest_samples_with_an_alert() {
    let mut rig = Rig::with_ring();
    rig.lsctl(ACTIVE);
    rig.run(Modes::USER, INTERVAL << 40);
    assert!(rig.alert().unwrap().contains(Alerts::LOSS_OF_SAMPLE_DATA));
    assert_eq!(
        rig.get(BLOCKS[0] + 8),
        rig.cpu.cycles - (MOST_OVERDUE - 1) * INTERVAL
    );
    assert_eq!(
        rig.books(),
        [1 << 40, 3 * PER_BLOCK, (1 << 40) - 3 * PER_BLOCK]
    );
}

#[test]
fn function_that_loses_its_authorization_is_disabled_with_an_alert() {
    let mut rig = Rig::with_ring();
    let z15: Config = Profile::load("s390-z15", &[]).unwrap().s390;
    let sets: Vec<CounterSet> = z15.counters.unwrap().authorized;
    rig.lsctl(COMBINED);
    rig.pmu
        .authorize(true, false, &sets, &mut rig.cpu, &mut rig.work);
    assert_eq!(rig.position()[0], ACTIVE);
    rig.lsctl(0);
    assert_eq!(rig.alert(), Some(Alerts::SAMPLING_AUTHORIZATION_CHANGE));
    assert_eq!(rig.lsctl(COMBINED), 3);
}

#[test]
fn bad_registers_stop_the_sampler_before_it_writes() {
    let (invalid, incorrect) = (Alerts::INVALID_ENTRY_ADDRESS, Alerts::INCORRECT_TABLE_ENTRY);
    for (tear, entry, dear, alert) in [
        (0, BLOCKS[0], BLOCKS[0], invalid),
        (TABLE + 4, BLOCKS[0], BLOCKS[0], invalid),
        (STORAGE, BLOCKS[0], BLOCKS[0], invalid),
        (TABLE, 0, 0, invalid),
        (TABLE, STORAGE, STORAGE, invalid),
        (TABLE, BLOCKS[0], BLOCKS[0] + TRAILER - 8, invalid),
        (TABLE, BLOCKS[0], BLOCKS[1], incorrect),
        (TABLE, BLOCKS[0] + 8, BLOCKS[0] + 8, incorrect),
        (TABLE, TABLE | 1, TABLE | 1, incorrect),
    ] {
        let mut rig = Rig::with_ring();
        rig.put(TABLE, &[entry]);
        rig.load(Instruction::Lsctl, &[ACTIVE, INTERVAL, tear, dear]);
        rig.take(2);
        assert_eq!(rig.alert(), Some(alert), "{:x?}", [tear, entry, dear]);
        assert_eq!((rig.position()[0], rig.books()), (ENABLED, [1, 0, 1]));
        assert!(rig.cpu.written.is_empty());
    }
}

#[test]
fn bad_next_entry_stops_the_sampler_after_the_block() {
    let (invalid, incorrect) = (Alerts::INVALID_ENTRY_ADDRESS, Alerts::INCORRECT_TABLE_ENTRY);
    for (tear, next, alert) in [
        (TABLE + 8, (TABLE + 16) | 1, incorrect),
        (TABLE, (TABLE + 8) | 1, incorrect),
        (TABLE, BLOCKS[1] + 64, incorrect),
        (SECOND_TABLE - 8, BLOCKS[1], incorrect),
        (TABLE, STORAGE | 1, invalid),
        (TABLE, !(PAGE - 1), invalid),
        (TABLE, 0, invalid),
    ] {
        let mut rig = Rig::new(&[]);
        rig.put(tear, &[BLOCKS[0], next]);
        rig.load(Instruction::Lsctl, &[ACTIVE, INTERVAL, tear, BLOCKS[0]]);
        rig.take(PER_BLOCK + 2);
        assert_eq!(rig.alert(), Some(alert), "{:x?}", [tear, next]);
        assert_eq!((rig.position()[0], rig.books()[1]), (ENABLED, PER_BLOCK));
        assert_eq!(rig.sampling().ring_blocks, 0);
    }
}

#[test]
fn seams_see_and_alter_controls_samples_and_alerts() {
    let (mut rig, log) = (Rig::with_ring(), Log::default());
    rig.pmu.seams.observer = Some(Box::new(log.clone()));
    rig.pmu.seams.perturbation = Some(Box::new(LateAndLossy(false)));
    let last = BLOCKS[0] + TRAILER - 32;
    rig.load(Instruction::Lsctl, &[ACTIVE, INTERVAL, TABLE, last]);
    rig.take(1);
    assert_eq!(rig.alert(), None);
    rig.run(Modes::USER, 2);
    assert_eq!(
        rig.alert(),
        Some(Alerts::PROGRAM_REQUEST | Alerts::LOSS_OF_SAMPLE_DATA)
    );
    let seen = (0..4).map(Item::SamplingControls).chain([
        Item::Instruction(Instruction::Lsctl(OPERAND)),
        Item::TableEntry(TABLE),
        Item::Trailer(BLOCKS[0]),
        Item::Trailer(BLOCKS[0]),
        Item::TableEntry(TABLE + 8),
    ]);
    let seen: Vec<_> = seen.map(Some).chain([None, Some(Item::Alert)]).collect();
    assert_eq!(*log.0.lock().unwrap(), seen);
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn well_formed_ring_is_measured_and_filled_in_order(
        tables in prop::collection::vec(1..4usize, 1..4), start: prop::sample::Index,
    ) {
        let mut rig = Rig::new(&[]);
        let (mut ring, origin) = (Vec::new(), |table: usize| TABLE + (table % tables.len()) as u64 * 256);
        for (table, length) in tables.iter().enumerate() {
            for tear in (origin(table)..).step_by(8).take(*length) {
                let block = STORAGE - PAGE * (ring.len() as u64 + 1);
                rig.put(tear, &[block, origin(table + 1) | 1]);
                ring.push((tear, block));
            }
        }
        let (start, blocks) = (start.index(ring.len()), ring.len() as u64);
        ring.rotate_left(start);
        rig.load(Instruction::Lsctl, &[COMBINED, INTERVAL, ring[0].0, ring[0].1]);
        rig.take(28 * blocks + 1);
        for (place, (_, block)) in (0..).zip(ring) {
            prop_assert_eq!(rig.get(block + 8), (28 * place + 1) * INTERVAL);
            prop_assert_ne!(rig.get(block + TRAILER) & FULL, 0);
        }
        prop_assert_eq!((rig.sampling().ring_blocks, rig.books()[2]), (blocks, 1));
    }
}
