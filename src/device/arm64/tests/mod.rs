mod apple;
mod pmuv3;
#[cfg(feature = "snapshot")]
mod saved;

use super::*;
use crate::device::testing::Work;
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
