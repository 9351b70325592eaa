use super::*;
use crate::device::Modes;
use crate::device::arm64::{Level, Pmu, SystemRegister};
use crate::device::testing::Work;

const PMCR: SystemRegister = SystemRegister::PMCR_EL0;
const PMCNTENSET: SystemRegister = SystemRegister::new(3, 3, 9, 12, 1);
const PMOVSCLR: SystemRegister = SystemRegister::new(3, 3, 9, 12, 3);
const PMSELR: SystemRegister = SystemRegister::new(3, 3, 9, 12, 5);
const PMCCNTR: SystemRegister = SystemRegister::new(3, 3, 9, 13, 0);
const PMXEVTYPER: SystemRegister = SystemRegister::new(3, 3, 9, 13, 1);
const PMXEVCNTR: SystemRegister = SystemRegister::new(3, 3, 9, 13, 2);
const PMINTENSET: SystemRegister = SystemRegister::new(3, 0, 9, 14, 1);
const PMINTENCLR: SystemRegister = SystemRegister::new(3, 0, 9, 14, 2);
const CYCLE: u64 = 1 << 31;

const PMCR0: SystemRegister = SystemRegister::new(3, 1, 15, 0, 0);
const PMCR1: SystemRegister = SystemRegister::new(3, 1, 15, 1, 0);
const PMSR: SystemRegister = SystemRegister::new(3, 1, 15, 13, 0);
const PMC0: SystemRegister = SystemRegister::new(3, 2, 15, 0, 0);
/// PMC0 and its interrupt are enabled.
const PMC0_ARMED: u64 = 1 << 12 | 1;
const FIQ: u64 = 4 << 8;

fn pmevcntr(index: u16) -> SystemRegister {
    SystemRegister::new(3, 3, 14, 8, index)
}

struct Rig {
    monitor: Arc<Monitor>,
    pmu: Pmu,
    work: Work,
}

impl Rig {
    fn new(profile: &str) -> Self {
        let (config, monitor) = (load(profile, &[]).arm64, Arc::<Monitor>::default());
        let mut pmu = Pmu::new(&config, Arc::default());
        pmu.seams.observer = Some(monitor.arm64(0, &config));
        let work = Work::default();
        Self { monitor, pmu, work }
    }

    /// Writes each register that has a value, and reads the others.
    fn run(&mut self, accesses: &[(SystemRegister, Option<u64>)]) -> Vec<(Rule, u64)> {
        for &(register, value) in accesses {
            match value {
                Some(value) => drop(self.pmu.msr(register, value, Level::El1, &mut self.work)),
                None => drop(self.pmu.mrs(register, Level::El1, &mut self.work)),
            }
            self.pmu.seams.locate(|| Site::at(PC));
        }
        broken(&self.monitor)
    }

    /// A rig in which the counter that `setup` starts has raised the interrupt.
    fn interrupted(profile: &str, setup: &[(SystemRegister, u64)]) -> Self {
        let mut rig = Self::new(profile);
        for &(register, value) in setup {
            rig.run(&[(register, Some(value))]);
        }
        rig.work.run(Modes::USER, 100);
        rig.pmu.poll(&mut rig.work);
        assert!(rig.pmu.interrupt_level());
        rig
    }
}

#[test]
fn first_missing_counter_is_found_by_either_way_to_it() {
    for accesses in [
        &[(pmevcntr(6), None)][..],
        &[(PMSELR, Some(6)), (PMXEVTYPER, Some(8))],
        &[(PMSELR, Some(31)), (PMXEVCNTR, None)],
    ] {
        assert_eq!(
            Rig::new("arm-pmuv3").run(accesses),
            [(Rule::UnimplementedCounter, 1)]
        );
    }
}

#[test]
fn last_counter_the_cycle_filter_spare_enable_bits_and_programs_are_not() {
    let mut rig = Rig::new("arm-pmuv3");
    let _ = rig.pmu.mrs(pmevcntr(6), Level::El0, &mut rig.work);
    rig.pmu.seams.locate(|| Site {
        user: true,
        ..Site::at(PC)
    });
    let accesses = [
        (pmevcntr(5), None),
        (PMSELR, Some(6)),
        (PMSELR, Some(31)),
        (PMXEVTYPER, Some(0)),
        (PMINTENCLR, Some(u64::MAX)),
    ];
    assert_eq!(rig.run(&accesses), []);
}

/// Runs a handler that does `middle` between reading the flags and restarting.
fn pmuv3_handler(middle: (SystemRegister, Option<u64>)) -> Vec<(Rule, u64)> {
    let setup = [
        (PMCCNTR, 0xffff_fff0),
        (PMCNTENSET, CYCLE),
        (PMINTENSET, CYCLE),
        (PMCR, 1),
    ];
    let handler = [(PMOVSCLR, None), (PMCR, Some(0)), middle, (PMCR, Some(1))];
    Rig::interrupted("arm-pmuv3", &setup).run(&handler)
}

#[test]
fn handler_that_clears_all_flags_but_its_own_is_found() {
    assert_eq!(
        pmuv3_handler((PMOVSCLR, Some(!CYCLE))),
        [(Rule::ArmOverflowNotAcked, 1)]
    );
}

#[test]
fn handler_may_clear_late_or_mask_instead() {
    assert_eq!(pmuv3_handler((PMOVSCLR, Some(CYCLE))), []);
    assert_eq!(pmuv3_handler((PMINTENCLR, Some(CYCLE))), []);
}

/// Runs a handler that writes `reload` to the counter, and at last `pmcr0`.
fn apple_handler(profile: &str, overflow: u64, reload: u64, pmcr0: u64) -> Vec<(Rule, u64)> {
    let setup = [
        (PMC0, overflow - 16),
        (PMCR1, 1 << 8),
        (PMCR0, PMC0_ARMED | FIQ),
    ];
    // Linux turns the interrupt off while it works, and XNU the counters.
    Rig::interrupted(profile, &setup).run(&[
        (PMSR, None),
        (PMCR0, Some(PMC0_ARMED)),
        (PMCR0, Some(1 << 12 | FIQ)),
        (PMC0, Some(reload)),
        (PMCR0, Some(pmcr0)),
    ])
}

#[test]
fn reload_that_leaves_the_overflow_bit_set_is_found() {
    for (profile, overflow) in [("apple-m1", 1 << 47), ("apple-m2", 1 << 63)] {
        let found = apple_handler(profile, overflow, 1000_u64.wrapping_neg(), PMC0_ARMED | FIQ);
        assert_eq!(found, [(Rule::PmsrNotCleared, 1)]);
    }
}

#[test]
fn handler_may_reload_or_else_disarm_the_counter() {
    for (profile, overflow) in [("apple-m1", 1 << 47), ("apple-m2", 1 << 63)] {
        assert_eq!(
            apple_handler(profile, overflow, overflow - 1, PMC0_ARMED | FIQ),
            []
        );
        assert_eq!(apple_handler(profile, overflow, overflow, 1 | FIQ), []);
    }
}
