mod apple;
mod pmuv3;
#[cfg(feature = "snapshot")]
mod saved;

use proptest::prelude::*;

use super::*;
use crate::device::testing::{self, Work};
use crate::device::{Modes, Perturbation};
use crate::profile::{Error, Profile};

fn load(profile: &str, overrides: &[&str]) -> Result<Config, Error> {
    let overrides: Vec<String> = overrides.iter().map(|text| text.to_string()).collect();
    Ok(Profile::load(profile, &overrides)?.arm64)
}

struct Rig {
    config: Config,
    tally: Arc<Tally>,
    pmu: Pmu,
    work: Work,
    /// Where accesses come from, and where instructions run.
    level: Level,
}

impl Rig {
    fn new(profile: &str, overrides: &[&str]) -> Self {
        let (config, tally) = (load(profile, overrides).unwrap(), Arc::<Tally>::default());
        Self {
            pmu: Pmu::new(&config, Arc::clone(&tally)),
            config,
            tally,
            work: Work::default(),
            level: Level::El1,
        }
    }

    fn mrs(&mut self, register: SystemRegister) -> Outcome<u64> {
        self.pmu.mrs(register, self.level, &mut self.work)
    }

    fn msr(&mut self, register: SystemRegister, value: u64) -> Outcome<()> {
        self.pmu.msr(register, value, self.level, &mut self.work)
    }

    #[track_caller]
    fn read(&mut self, register: SystemRegister) -> u64 {
        match self.mrs(register) {
            Outcome::Done(value) => value,
            other => panic!("{register}: {other:?}"),
        }
    }

    #[track_caller]
    fn write(&mut self, register: SystemRegister, value: u64) {
        assert_eq!(self.msr(register, value), Outcome::Done(()), "{register}");
    }

    /// Runs instructions as a back end would, polling only if a deadline passes, and returns the
    /// interrupt's level.
    fn run(&mut self, instructions: u64) -> bool {
        self.work.run(self.level.mode(), instructions);
        let passed = |demand: Demand| {
            demand
                .due
                .is_some_and(|due| due <= self.work.total(demand.selection))
        };
        if self.pmu.demands().any(passed) {
            self.pmu.poll(&mut self.work);
        }
        self.pmu.interrupt_level()
    }

    /// The last of exactly that many instructions raises the interrupt.
    #[track_caller]
    fn assert_interrupts_after(&mut self, instructions: u64) {
        assert_eq!([self.run(instructions - 1), self.run(1)], [false, true]);
    }
}

#[test]
fn only_mrs_and_msr_decode() {
    let msr = Move {
        direction: Direction::Write,
        register: SystemRegister::PMCR_EL0,
        xt: None,
    };
    assert_eq!(Move::decode(0xd51b_9c1f), Some(msr));
    assert_eq!(msr.encode(), 0xd51b_9c1f);
    assert_eq!(msr.register.to_string(), "S3_3_C9_C12_0");
    // NOP, MSR DAIFSet and DC ZVA are their neighbours.
    assert_eq!(
        [0xd503_201f, 0xd503_42df, 0xd50b_7420].map(Move::decode),
        [None; 3]
    );
}

#[test]
fn id_register_and_device_tree_name_the_pmu() {
    for (profile, overrides, pmuver, compatible) in [
        ("arm-pmuv3", &[][..], 6, Some("arm,armv8-pmuv3")),
        (
            "arm-pmuv3",
            &["arm64.pmuv3.version=v3.0"],
            1,
            Some("arm,armv8-pmuv3"),
        ),
        ("apple-m1", &[], 15, Some("apple,firestorm-pmu")),
        ("apple-m2", &[], 15, Some("apple,avalanche-pmu")),
        ("none", &[], 0, None),
    ] {
        let config = load(profile, overrides).unwrap();
        assert_eq!(config.id_aa64dfr0(0x1030_5408), 0x1030_5008 | pmuver << 8);
        assert_eq!(config.compatible(), compatible);
    }
}

#[test]
fn impossible_hardware_is_refused() {
    for (profile, overrides, reason) in [
        ("arm-pmuv3", &["arm64.pmuv3.counters=32"][..], "0 to 31"),
        ("arm-pmuv3", &["arm64.pmuv3.version=v3.9"], "v3.5"),
        (
            "arm-pmuv3",
            &["arm64.pmuv3.events.0x1e=cycles"],
            "other than",
        ),
        (
            "arm-pmuv3",
            &[
                "arm64.pmuv3.version=v3.0",
                "arm64.pmuv3.events.0x400=cycles",
            ],
            "0x3ff",
        ),
        (
            "arm-pmuv3",
            &["arm64.apple={core='icestorm',events={}}"],
            "not both",
        ),
        ("arm-pmuv3", &["arch=s390x"], "aarch64"),
        ("apple-m1", &["arm64.apple.events.0x100=cycles"], "0xff"),
    ] {
        let message = load(profile, overrides).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn perturbation_can_hold_back_a_rising_level() {
    struct Late(bool);
    impl Perturbation for Late {
        fn interrupt(&mut self, wants: bool) -> bool {
            std::mem::replace(&mut self.0, wants)
        }
    }
    let mut rig = pmuv3::interrupting_after(10);
    rig.pmu.seams.perturbation = Some(Box::new(Late(false)));
    assert_eq!(
        [10, 0, 0].map(|instructions| rig.run(instructions)),
        [false, true, true]
    );
    assert_eq!(rig.tally.report().interrupts.raised, 1);
}

/// Mostly the registers of the two PMUs, and their neighbours.
fn registers() -> impl Strategy<Value = SystemRegister> {
    prop_oneof![
        6 => (12..15u16, 0..4u16).prop_map(|(crm, op2)| SystemRegister::new(3, 3, 9, crm, op2)),
        1 => (0..4u16, 12..15u16, 0..8u16).prop_map(|(op1, crm, op2)| SystemRegister::new(3, op1, 9, crm, op2)),
        1 => Just(SystemRegister::new(3, 0, 9, 14, 1)),
        4 => (prop::sample::select(&[8, 11, 12, 15][..]), 0..8u16).prop_map(|(crm, op2)| SystemRegister::new(3, 3, 14, crm, op2)),
        3 => (0..2u16).prop_map(|crm| SystemRegister::new(3, 1, 15, crm, 0)),
        3 => (1..3u16, 0..16u16).prop_map(|(op1, crm)| SystemRegister::new(3, op1, 15, crm, 0)),
        1 => any::<u16>().prop_map(SystemRegister),
    ]
}

fn values() -> impl Strategy<Value = u64> {
    prop_oneof![
        any::<u64>(),
        prop::sample::select(&[0x00, 0x08, 0x11, 0x1e, 0x8c8c_0202][..]),
        (1..1000u64, prop::sample::select(&[0, 1, 17][..]))
            .prop_map(|(left, shift)| (u64::MAX >> shift) - left),
    ]
}

proptest! {
    #![proptest_config(testing::seeded())]

    /// One PMU is polled only at its deadlines, and its twin all the time.
    #[test]
    fn arbitrary_accesses_keep_the_contract_with_the_back_end(
        (profile, overrides) in prop::sample::select(vec![
            ("arm-pmuv3", &[][..]),
            ("arm-pmuv3", &["arm64.pmuv3.version=v3.0", "arm64.pmuv3.counters=31"]),
            ("apple-m1", &[]),
            ("apple-m2", &[]),
        ]),
        steps in prop::collection::vec((registers(), values(), 0..3u64, any::<u64>(), 16..64u32), 0..300),
    ) {
        let (mut lazy, mut eager) = (Rig::new(profile, overrides), Rig::new(profile, overrides));
        for (register, value, level, instructions, shift) in steps {
            let level = Level::from_pstate(level << 2);
            (lazy.level, eager.level) = (level, level);
            let outcome = lazy.msr(register, value);
            prop_assert_eq!(outcome != Outcome::NotOurs, lazy.config.owns(register));
            prop_assert_eq!(outcome, eager.msr(register, value));

            eager.work.run(level.mode(), instructions >> shift);
            eager.pmu.poll(&mut eager.work);
            prop_assert_eq!(lazy.run(instructions >> shift), eager.pmu.interrupt_level());
            prop_assert_eq!(lazy.mrs(register), eager.mrs(register));
            // A deadline that a poll does not move would spin the back end.
            for demand in eager.pmu.demands() {
                prop_assert!(demand.due.is_none_or(|due| due > eager.work.total(demand.selection)));
                prop_assert!(!demand.selection.modes.intersects(Modes::NESTED_USER | Modes::NESTED_KERNEL));
            }
        }
    }
}
