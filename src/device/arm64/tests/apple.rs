use super::*;
use crate::device::Exception::Undefined;

const fn control(crm: u16) -> SystemRegister {
    SystemRegister::new(3, 1, 15, crm, 0)
}

const fn pmc(n: u16) -> SystemRegister {
    SystemRegister::new(3, 2, 15, n + n / 8, 0)
}

const PMCR0: SystemRegister = control(0);
const PMCR1: SystemRegister = control(1);
const PMESR0: SystemRegister = control(5);
const PMESR1: SystemRegister = control(6);
const PMSR: SystemRegister = control(13);

const HALT: u64 = 3 << 8;
const FIQ: u64 = 4 << 8;
const IACT: u64 = 1 << 11;
const STOP_ON_PMI: u64 = 1 << 20;
const EL0_ACCESS: u64 = 1 << 30;
/// The enable and the PMI enable of PMC1.
const RUN_PMC1: u64 = 1 << 1 | 1 << 13;
const EL0_AND_EL1: u64 = 0x0003_0300_00ff_ff00;

/// A PMU whose PMC1 is that many instructions from reaching `bit`.
fn overflowing(profile: &str, bit: u32, instructions: u64, pmcr0: u64) -> Rig {
    let mut rig = Rig::new(profile, &[]);
    rig.write(PMCR1, EL0_AND_EL1);
    rig.write(pmc(1), (1 << bit) - instructions);
    rig.write(PMCR0, RUN_PMC1 | pmcr0);
    rig
}

#[test]
fn m1_overflows_at_bit_47_and_m2_at_bit_63() {
    for (profile, bit) in [("apple-m1", 47), ("apple-m2", 63)] {
        let mut rig = overflowing(profile, bit, 100, FIQ);
        rig.assert_interrupts_after(100);
        assert_eq!(
            [pmc(1), PMSR, PMCR0].map(|register| rig.read(register)),
            [1 << bit, 2, RUN_PMC1 | FIQ | IACT]
        );
        rig.write(pmc(0), u64::MAX);
        assert_eq!(rig.read(pmc(0)), u64::MAX >> (63 - bit));
    }
    assert!(!overflowing("apple-m2", 47, 100, FIQ).run(1000));
}

#[test]
fn each_counter_has_its_own_event_filter_and_enable() {
    for n in 0..10 {
        let mut rig = Rig::new("apple-m1", &[]);
        let bit: u64 = 1 << (n + n / 8 * 24);
        rig.write(PMESR0, 0x8d8c_028d);
        rig.write(PMESR1, 0x028d_8c02);
        rig.write(PMCR0, bit);
        for (pmcr1, instructions) in [(bit << 8, 4), (bit << 16, 40), (0, 400)] {
            rig.write(PMCR1, pmcr1);
            rig.work.run(Modes::USER, instructions);
            rig.work.run(Modes::KERNEL, 100 * instructions);
        }
        let expected: u64 =
            [8008, 4004, 1001, 8008, 4004, 1001, 8008, 4004, 1001, 8008][usize::from(n)];
        for other in 0..10 {
            assert_eq!(rig.read(pmc(other)), if other == n { expected } else { 0 });
        }
    }
}

#[test]
fn overflow_while_interrupts_are_off_is_raised_when_they_come_on() {
    let mut rig = overflowing("apple-m1", 47, 100, 0);
    assert!(!rig.run(200));
    rig.write(PMCR0, RUN_PMC1 | HALT);
    assert!(!rig.run(0));
    rig.write(PMCR0, RUN_PMC1 | FIQ);
    assert!(rig.run(0));
}

#[test]
fn interrupt_ends_only_with_both_a_reload_and_a_cleared_iact() {
    let mut rig = overflowing("apple-m1", 47, 100, FIQ);
    assert!(rig.run(100));
    for (register, value, level) in [
        (PMSR, 0, true),
        (PMCR0, RUN_PMC1 | FIQ, true),
        (pmc(1), 0, true),
        (PMCR0, RUN_PMC1 | FIQ, false),
    ] {
        rig.write(register, value);
        assert_eq!(rig.run(1), level, "{register}");
    }
}

#[test]
fn counting_can_stop_at_the_interrupt() {
    let mut rig = overflowing("apple-m1", 47, 100, FIQ | STOP_ON_PMI);
    rig.assert_interrupts_after(100);
    rig.run(50);
    assert_eq!(rig.read(pmc(1)), 1 << 47);
}

#[test]
fn el0_needs_its_enable_and_the_guest_filter_needs_el2() {
    let mut rig = Rig::new("apple-m1", &[]);
    assert_eq!(
        rig.mrs(SystemRegister::new(3, 1, 15, 7, 2)),
        Outcome::Raise(Undefined)
    );
    for (pmcr0, outcome) in [
        (0, Outcome::Raise(Undefined)),
        (EL0_ACCESS, Outcome::Done(0)),
    ] {
        rig.level = Level::El1;
        rig.write(PMCR0, pmcr0);
        rig.level = Level::El0;
        assert_eq!(rig.mrs(pmc(9)), outcome);
    }
}

#[test]
fn model_holds_under_the_handler_of_xnu() {
    // XNU always has the PMIs of the two fixed counters enabled, and counts in 47 bits.
    const AT_REST: u64 = FIQ | 3 << 12;
    const RUNNING: u64 = 3 | 3 << 32 | 3 << 44;
    const LARGEST_COUNT: u64 = (1 << 47) - 1;
    let periods = [(8, 1000), (9, 3000)];
    let enable = |rig: &mut Rig| {
        // It does not clear IACT here, and panics unless its bits read back.
        let pmcr0 = rig.read(PMCR0) | AT_REST | RUNNING;
        rig.write(PMCR0, pmcr0);
        assert_eq!(rig.read(PMCR0), AT_REST | RUNNING);
    };

    let mut rig = Rig::new("apple-m1", &[]);
    rig.write(PMCR1, EL0_AND_EL1);
    rig.write(PMESR1, 0x8c8c_0000);
    for (n, period) in periods {
        rig.write(pmc(n), LARGEST_COUNT + 1 - period);
    }
    enable(&mut rig);
    for overflowed in [1 << 8, 1 << 8, 3 << 8, 1 << 8] {
        rig.assert_interrupts_after(1000);
        rig.write(PMCR0, AT_REST);
        assert!(!rig.run(200), "the handler runs with the counters stopped");
        assert_eq!(rig.read(PMSR), overflowed);
        for (n, period) in periods
            .into_iter()
            .filter(|(n, _)| overflowed & 1 << n != 0)
        {
            assert_eq!(rig.read(pmc(n)), LARGEST_COUNT + 1);
            rig.write(pmc(n), LARGEST_COUNT + 1 - period);
        }
        assert_eq!(
            rig.read(PMSR),
            0,
            "it panics if PMSR is not clear on leaving"
        );
        enable(&mut rig);
    }
    assert_eq!([rig.read(pmc(0)), rig.read(pmc(1))], [8000, 4000]);
}
