use super::*;
use crate::device::Source;

const PMC0: u32 = 0xc1;
const A_PMC0: u32 = 0x4c1;
const SEL0: u32 = 0x186;
const OFFCORE_RSP0: u32 = 0x1a6;
const DEBUGCTL: u32 = 0x1d9;
const FIXED0: u32 = 0x309;
const CAPABILITIES: u32 = 0x345;
const FIXED_CTRL: u32 = 0x38d;
const STATUS: u32 = 0x38e;
const CTRL: u32 = 0x38f;
const STATUS_RESET: u32 = 0x390;
const STATUS_SET: u32 = 0x391;
const IN_USE: u32 = 0x392;

const MAX_COUNT: u64 = (1 << 48) - 1;
const FREEZE_ON_PMI: u64 = 1 << 12;
const CTR_FRZ: u64 = 1 << 59;

fn intel() -> Rig {
    Rig::new("intel-arch", &[])
}

#[test]
fn cpuid_announces_version_4_and_denies_what_the_source_lacks() {
    let mut rig = intel();
    let Cpuid { eax, ebx, edx, .. } = rig.cpuid(0xa);
    assert_eq!((eax, ebx, edx), (0x0730_0404, 0, 0x603));
    assert_ne!(rig.cpuid(1).ecx & 1 << 15, 0);
    rig.config
        .withdraw_events(|event| rig.work.provenance(event));
    assert_eq!(rig.cpuid(0xa).ebx, 0b101_1100);
}

#[test]
fn legacy_write_sign_extends_and_the_alias_takes_the_full_width() {
    let mut rig = intel();
    assert_eq!(rig.read(CAPABILITIES), 1 << 13);
    rig.write(PMC0, 0x1234_8000_0000);
    assert_eq!(rig.read(A_PMC0), 0xffff_8000_0000);
    rig.write(PMC0, 0x1234_7000_0000);
    assert_eq!(rig.read(PMC0), 0x7000_0000);
    rig.write(A_PMC0, 0x1234_8000_0000);
    assert_eq!(rig.read(PMC0), 0x1234_8000_0000);
}

#[test]
fn fixed_counters_need_their_own_and_the_global_enable() {
    let mut rig = intel();
    assert_eq!(rig.read(CTRL), 0xf);
    // Instructions in user mode, and cycles in the kernel.
    rig.write(FIXED_CTRL, 0x012);
    rig.work.run(Modes::all(), 1000);
    rig.write(CTRL, 7 << 32);
    rig.work.run(Modes::USER, 1);
    rig.work.run(Modes::KERNEL, 10);
    assert_eq!([0, 1, 2].map(|index| rig.read(FIXED0 + index)), [1, 20, 0]);
    assert_eq!(rig.rdpmc(1 << 30 | 1), Outcome::Done(20));
    for index in [4, 1 << 30 | 3, 1 << 31] {
        assert_eq!(rig.rdpmc(index), Outcome::Raise(GP), "{index:#x}");
    }
}

#[test]
fn overflow_sets_status_and_raises_one_pmi() {
    let mut rig = intel();
    rig.write(FIXED0, MAX_COUNT - 99);
    rig.write(FIXED_CTRL, 0xa);
    rig.write(CTRL, 1 << 32);
    assert!(!rig.run_and_take_pmi(99));
    assert!(rig.run_and_take_pmi(4));
    assert!(!rig.run_and_take_pmi(1));
    assert_eq!((rig.read(STATUS), rig.read(FIXED0)), (1 << 32, 4));
    rig.write(STATUS_RESET, 1 << 32);
    assert_eq!(rig.read(STATUS), 0);
}

#[test]
fn pmi_freezes_every_counter_until_the_freeze_is_reset() {
    let mut rig = intel();
    rig.write(DEBUGCTL, FREEZE_ON_PMI);
    rig.write(PMC0, 10u64.wrapping_neg());
    rig.write(SEL0, INSTRUCTIONS | USR | INT | EN);
    rig.write(SEL0 + 1, INSTRUCTIONS | USR | EN);
    assert!(rig.run_and_take_pmi(10));
    assert_eq!(rig.pmu.demands().count(), 0);
    rig.work.run(Modes::USER, 100);
    assert_eq!((rig.read(STATUS), rig.read(CTRL)), (CTR_FRZ | 1, 0xf));
    rig.write(STATUS_RESET, CTR_FRZ | 1);
    rig.work.run(Modes::USER, 1);
    assert_eq!([rig.read(PMC0), rig.read(PMC0 + 1)], [1, 11]);
    rig.write(STATUS_SET, CTR_FRZ);
    assert!(!rig.run_and_take_pmi(1000));
    assert_eq!(rig.read(PMC0), 1);
}

#[test]
fn software_sets_and_clears_each_indicator_of_version_4_without_a_pmi() {
    let mut rig = intel();
    for bit in 58..=62 {
        rig.write(STATUS_SET, 1 << bit);
        assert_eq!((rig.read(STATUS), rig.pmu.take_pmi()), (1 << bit, false));
        rig.write(STATUS_RESET, 1 << bit);
        assert_eq!(rig.read(STATUS), 0);
    }
}

#[test]
fn in_use_names_the_programmed_counters_and_the_pmi() {
    let mut rig = intel();
    rig.write(SEL0 + 2, INSTRUCTIONS);
    rig.write(FIXED_CTRL, 0x010);
    assert_eq!(rig.read(IN_USE), 1 << 33 | 1 << 2);
    rig.write(FIXED_CTRL, 0x800);
    assert_eq!(rig.read(IN_USE), 1 << 63 | 1 << 2);
}

#[test]
fn offcore_event_counts_what_its_response_register_describes() {
    let mut rig = Rig::new(
        "intel-arch",
        &["x86.intel_core.offcore_events.0x7=branches"],
    );
    rig.write(SEL0, 0x1bb | USR | EN);
    rig.write(OFFCORE_RSP0, 7);
    rig.work.run(Modes::USER, 400);
    rig.write(OFFCORE_RSP0 + 1, 7);
    rig.work.run(Modes::USER, 40);
    assert_eq!(rig.read(PMC0), 10);
}

#[test]
fn reserved_bits_and_missing_or_read_only_registers_raise_gp() {
    let mut rig = intel();
    for (msr, value) in [
        (SEL0, 1 << 32),
        (A_PMC0, 1 << 48),
        (FIXED0, 1 << 48),
        (FIXED_CTRL, 1 << 12),
        (CTRL, 1 << 4),
        (CTRL, 1 << 35),
        (STATUS_RESET, 1 << 55),
        (STATUS_SET, 1 << 63),
        (DEBUGCTL, 1 << 7),
        (STATUS, 0),
        (IN_USE, 0),
        (CAPABILITIES, 1 << 13),
        (PMC0 + 4, 0),
        (A_PMC0 + 4, 0),
        (SEL0 + 4, 0),
    ] {
        rig.assert_refuses(msr, value);
    }
}
