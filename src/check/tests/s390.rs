use super::*;
use crate::device::s390::tests::{OPERAND, PAGE, Rig};
use crate::device::s390::{Instruction, Item};
use crate::device::{Modes, Outcome, Perturbation, Register};

const TABLE: u64 = 3 * PAGE;
const BLOCKS: [u64; 2] = [4 * PAGE, 5 * PAGE];
const INTERVAL: u64 = 1000;
const SAMPLES_PER_BLOCK: u64 = 126;
const SWAP_PC: u64 = 0x2000;

// LSCTL's controls.
const DISABLED: u64 = 0;
const INACTIVE: u64 = 0x200;
const ACTIVE: u64 = 0x202;
const DIAGNOSTIC: u64 = 0x101;

struct Driver {
    rig: Rig,
    monitor: Arc<Monitor>,
}

impl Driver {
    /// A driver whose table has those entries after its first block.
    fn new(entries: &[u64]) -> Self {
        let (mut rig, monitor) = (Rig::new(&[]), Arc::<Monitor>::default());
        rig.pmu.seams.observer = Some(monitor.s390(0, &load("s390-z15", &[]).s390));
        rig.put(TABLE, &[&BLOCKS[..1], entries].concat());
        Self { rig, monitor }
    }

    fn sampling(controls: u64, samples: u64) -> Self {
        let mut driver = Self::new(&[BLOCKS[1], TABLE | 1]);
        driver.lsctl([controls, INTERVAL, TABLE, BLOCKS[0]]);
        driver.sample(samples);
        driver
    }

    fn lsctl(&mut self, operand: [u64; 4]) {
        self.rig.load(Instruction::Lsctl, &operand);
        self.rig.pmu.seams.locate(|| Site::at(PC));
    }

    /// Loads `controls`, with the sampler's registers as they are.
    fn switch(&mut self, controls: u64) {
        let [_, _, _, tear, dear, ..] = self.rig.query(Instruction::Qsi);
        self.lsctl([controls, INTERVAL, tear, dear]);
    }

    fn sample(&mut self, samples: u64) {
        self.rig.run(Modes::USER, samples * INTERVAL);
        self.rig.alert();
        self.rig.pmu.seams.locate(|| Site::at(OPERAND));
    }

    /// What a back end reports when the handler resets `block`.
    fn swap(&mut self, block: u64) {
        let outcome = Outcome::Done(self.rig.get(block + PAGE - 64));
        self.rig.pmu.seams.observe(Access {
            register: Register::S390(Item::TrailerSwap(block)),
            written: None,
            outcome,
        });
        self.rig.pmu.seams.locate(|| Site::at(SWAP_PC));
    }

    fn broken(&self) -> Vec<(Rule, u64)> {
        broken(&self.monitor)
    }
}

#[test]
fn resuming_in_a_block_that_the_handler_reset_is_blamed_on_the_reset() {
    let mut driver = Driver::sampling(ACTIVE, SAMPLES_PER_BLOCK + 5);
    driver.switch(INACTIVE);
    BLOCKS.into_iter().for_each(|block| driver.swap(block));
    driver.switch(INACTIVE);
    assert_eq!(driver.broken(), []);
    driver.switch(ACTIVE);
    assert_eq!(driver.broken(), [(Rule::PartialSdbReset, 1)]);
    assert_eq!(driver.monitor.findings()[0].pc, Hex(SWAP_PC));
}

#[test]
fn handler_may_reset_a_full_block_or_flush_before_starting_afresh() {
    let throttle = |extra: u64, samples: u64, block: u64, resume: &dyn Fn(&mut Driver)| {
        let mut driver = Driver::sampling(ACTIVE | extra, samples);
        driver.switch(INACTIVE | extra & 0x100);
        driver.swap(block);
        resume(&mut driver);
        driver.sample(1);
        assert_eq!(driver.broken(), []);
    };
    for samples in [
        SAMPLES_PER_BLOCK,
        SAMPLES_PER_BLOCK + 5,
        3 * SAMPLES_PER_BLOCK,
    ] {
        throttle(0, samples, BLOCKS[0], &|driver| driver.switch(ACTIVE));
    }
    throttle(0, 5, BLOCKS[0], &|driver| {
        driver.lsctl([ACTIVE, INTERVAL, TABLE, BLOCKS[0]])
    });
    throttle(0, 5, BLOCKS[0], &|driver| {
        driver.switch(DISABLED);
        driver.lsctl([ACTIVE, INTERVAL, TABLE, BLOCKS[0] + 160]);
    });
    throttle(DIAGNOSTIC, 5, BLOCKS[0], &|driver| {
        driver.switch(ACTIVE | DIAGNOSTIC)
    });
}

#[test]
fn interval_is_found_just_past_either_limit_and_only_when_enabled() {
    for (controls, interval, count) in [
        (ACTIVE, 799, 1),
        (ACTIVE, 800, 0),
        (ACTIVE, 170_388_400, 0),
        (INACTIVE, 170_388_401, 1),
        (DISABLED, 0, 0),
    ] {
        let mut driver = Driver::new(&[TABLE | 1]);
        driver.lsctl([controls, interval, TABLE, BLOCKS[0]]);
        assert_eq!(driver.broken(), vec![(Rule::IntervalOutOfRange, 1); count]);
    }
}

/// Samples past the end of the first block.
fn cross_table(mut driver: Driver) -> Driver {
    driver.lsctl([ACTIVE, INTERVAL, TABLE, BLOCKS[0]]);
    driver.sample(SAMPLES_PER_BLOCK + 1);
    driver
}

#[test]
fn link_to_a_link_and_a_null_or_unaligned_block_are_blamed_on_the_start() {
    for entries in [&[(TABLE + 16) | 1, TABLE | 1][..], &[0], &[BLOCKS[1] + 8]] {
        let driver = cross_table(Driver::new(entries));
        assert_eq!(driver.broken(), [(Rule::BadSdbt, 1)], "{entries:x?}");
        assert_eq!(driver.monitor.findings()[0].pc, Hex(PC));
    }
}

#[test]
fn link_to_a_block_is_fine_and_an_injected_entry_is_not_the_drivers() {
    struct Corrupt;
    impl Perturbation for Corrupt {
        fn read(&mut self, register: Register, value: u64) -> u64 {
            value | (2 * u64::from(register == Register::S390(Item::TableEntry(TABLE + 8))))
        }
    }

    let entries = [(TABLE + 16) | 1, BLOCKS[1], TABLE | 1];
    assert_eq!(cross_table(Driver::new(&entries)).broken(), []);
    let mut driver = Driver::new(&entries);
    driver.rig.pmu.seams.perturbation = Some(Box::new(Corrupt));
    let driver = cross_table(driver);
    assert_eq!(
        (driver.broken(), driver.rig.pmu.demands().count()),
        (vec![], 0)
    );
}
