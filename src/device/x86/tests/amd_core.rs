use std::sync::mpsc;

use super::*;
use crate::device::{Access, Observer, Perturbation};

const SEL0: u32 = 0xc001_0200;
const CTR0: u32 = 0xc001_0201;
const STATUS: u32 = 0xc000_0300;
const CTL: u32 = 0xc000_0301;
const STATUS_CLR: u32 = 0xc000_0302;
const STATUS_SET: u32 = 0xc000_0303;

const GUEST_ONLY: u64 = 1 << 40;
const HOST_ONLY: u64 = 1 << 41;

#[test]
fn cpuid_announces_each_generation() {
    let (zen2, zen4) = (Rig::new("amd-zen2", &[]), Rig::zen4());
    assert_eq!(
        (zen2.cpuid(1).eax, zen4.cpuid(1).eax),
        (0x0083_0f10, 0x00a1_0f11)
    );
    assert_eq!(zen4.cpuid(0).ebx.to_le_bytes(), *b"Auth");
    assert_ne!(zen2.cpuid(0x8000_0001).ecx & 1 << 23, 0);
    assert_eq!(zen2.cpuid(0x8000_0022).eax, 0);
    assert_eq!(zen4.cpuid(0x8000_0000).eax, 0x8000_0022);
    assert_eq!(
        (
            zen4.cpuid(0x8000_0022).eax,
            zen4.cpuid(0x8000_0022).ebx & 0xf
        ),
        (1, 6)
    );
    let legacy = Rig::new("amd-zen2", &["x86.amd_core.counters=4"]);
    assert_eq!(legacy.cpuid(0x8000_0001).ecx & 1 << 23, 0);
}

#[test]
fn zen4_has_the_event_that_linux_takes_for_reference_cycles() {
    let linux = (0x1_0000_0120, Event::RefCycles);
    assert!(Rig::zen4().config.events().any(|event| event == linux));
}

#[test]
fn legacy_msrs_alias_the_first_four_counters() {
    let mut rig = Rig::zen4();
    rig.write(0xc001_0003, INSTRUCTIONS | USR | EN);
    rig.write(0xc001_0007, 5);
    rig.work.run(Modes::USER, 10);
    assert_eq!(
        (rig.read(SEL0 + 6), rig.read(CTR0 + 6)),
        (INSTRUCTIONS | USR | EN, 15)
    );
}

#[test]
fn filters_select_privilege_and_svm_mode() {
    for (filter, expected) in [
        (0, 0),
        (USR, 101),
        (OS, 1010),
        (USR | OS | HOST_ONLY, 11),
        (USR | OS | GUEST_ONLY, 1100),
        (USR | GUEST_ONLY, 100),
        (USR | OS | HOST_ONLY | GUEST_ONLY, 1111),
    ] {
        let mut rig = Rig::zen4();
        rig.write(SEL0, INSTRUCTIONS | EN | filter);
        rig.work.run(Modes::USER, 1);
        rig.work.run(Modes::KERNEL, 10);
        rig.work.run(Modes::NESTED_USER, 100);
        rig.work.run(Modes::NESTED_KERNEL, 1000);
        assert_eq!(rig.read(CTR0), expected, "filter {filter:#x}");
    }
}

#[test]
fn overflow_sets_status_and_raises_one_pmi() {
    let mut rig = Rig::zen4();
    rig.write(CTR0 + 2, 100u64.wrapping_neg());
    rig.write(SEL0 + 2, INSTRUCTIONS | USR | INT | EN);
    assert_eq!(
        rig.pmu
            .demands()
            .map(|demand| demand.due)
            .collect::<Vec<_>>(),
        [Some(100)]
    );
    assert!(!rig.run_and_take_pmi(99));
    assert!(rig.run_and_take_pmi(4));
    assert!(!rig.run_and_take_pmi(1));
    assert_eq!((rig.read(STATUS), rig.read(CTR0 + 2)), (0b10, 4));
    rig.write(STATUS_CLR, 0b10);
    assert_eq!(rig.read(STATUS), 0);
    assert_eq!(rig.tally.report().interrupts.raised, 1);
}

#[test]
fn overflow_without_int_sets_status_alone() {
    let mut rig = Rig::zen4();
    rig.write(CTR0, u64::MAX);
    rig.write(SEL0, INSTRUCTIONS | USR | EN);
    rig.work.run(Modes::USER, 1);
    rig.write(SEL0, INSTRUCTIONS | USR | INT | EN);
    assert!(!rig.pmu.take_pmi());
    assert_eq!(rig.read(STATUS), 1);
}

#[test]
fn global_ctl_gates_counters_and_resets_to_enabled() {
    let mut rig = Rig::zen4();
    assert_eq!(rig.read(CTL), 0x3f);
    rig.write(SEL0, INSTRUCTIONS | USR | EN);
    rig.work.run(Modes::USER, 1);
    rig.write(CTL, 0x3e);
    assert_eq!(rig.pmu.demands().count(), 0);
    rig.work.run(Modes::USER, 10);
    rig.write(CTL, 1);
    rig.work.run(Modes::USER, 100);
    assert_eq!(rig.read(CTR0), 101);
}

#[test]
fn reserved_bits_and_writes_to_global_status_are_ignored() {
    let mut rig = Rig::zen4();
    for (msr, kept) in [
        (CTR0, (1 << 48) - 1),
        (SEL0, 0x30f_ffd7_ffff),
        (CTL, 0x3f),
        (STATUS, 0),
    ] {
        rig.write(msr, u64::MAX);
        assert_eq!(rig.read(msr), kept, "{msr:#x}");
    }
    rig.write(STATUS_SET, u64::MAX);
    rig.write(STATUS, 0);
    assert_eq!(rig.read(STATUS), 0x3f);
}

#[test]
fn registers_that_the_profile_lacks_raise_gp() {
    for (profile, set, msr) in [
        ("amd-zen4", "x86.amd_core.counters=6", SEL0 + 12),
        ("amd-zen4", "x86.amd_core.counters=2", CTR0 + 4),
        ("amd-zen4", "x86.amd_core.counters=2", 0xc001_0002),
        ("amd-zen2", "x86.amd_core.counters=6", CTL),
        ("amd-zen2", "x86.amd_core.counters=4", SEL0),
    ] {
        let mut rig = Rig::new(profile, &[set]);
        assert_eq!(
            rig.pmu.rdmsr(msr, &mut rig.work),
            Outcome::Raise(GP),
            "{msr:#x}"
        );
        assert_eq!(
            rig.pmu.wrmsr(msr, 0, &mut rig.work),
            Outcome::Raise(GP),
            "{msr:#x}"
        );
    }
}

#[test]
fn rdpmc_needs_ring_zero_or_pce_and_a_counter() {
    let mut rig = Rig::zen4();
    rig.write(CTR0 + 10, 42);
    let mut rdpmc = |index, cpl, cr4| rig.pmu.rdpmc(index, cpl, cr4, &mut rig.work);
    assert_eq!(rdpmc(5, 0, 0), Outcome::Done(42));
    assert_eq!(rdpmc(5, 3, 1 << 8), Outcome::Done(42));
    assert_eq!(rdpmc(5, 3, !(1 << 8)), Outcome::Raise(GP));
    assert_eq!(rdpmc(28, 0, 0), Outcome::Raise(GP));
}

#[test]
fn events_that_nothing_supplies_stay_still_and_are_reported() {
    let mut rig = Rig::zen4();
    for code in [0xc3, 0xc4, INSTRUCTIONS | 1 << 24] {
        rig.write(SEL0, code | USR | EN);
        rig.work.run(Modes::USER, 100);
        assert_eq!(rig.read(CTR0), 0);
    }
    let events = rig.tally.report().events;
    assert!(
        events
            .iter()
            .all(|event| event.provenance == Provenance::Unavailable)
    );
    let names: Vec<&str> = events.iter().map(|event| event.name.as_str()).collect();
    assert_eq!(names, ["branch-misses", "rc4", "r10000c0"]);
    (0..10_000).for_each(|code| rig.write(SEL0, code | USR | EN));
    assert!(rig.tally.report().events.len() < 100);
}

#[test]
fn observer_sees_what_the_perturbation_made_of_an_access() {
    struct Log(mpsc::Sender<Access>);
    impl Observer for Log {
        fn access(&mut self, access: &Access) {
            self.0.send(*access).unwrap();
        }
    }
    struct Skew;
    impl Perturbation for Skew {
        fn read(&mut self, _: Register, value: u64) -> u64 {
            value + 1
        }
        fn write(&mut self, _: Register, value: u64) -> u64 {
            value * 2
        }
        fn interrupt(&mut self, wants: bool) -> bool {
            !wants
        }
    }
    let (mut rig, (sender, seen)) = (Rig::zen4(), mpsc::channel());
    rig.pmu.seams = Seams {
        observer: Some(Box::new(Log(sender))),
        perturbation: Some(Box::new(Skew)),
    };
    rig.write(CTR0, 10);
    assert_eq!(rig.pmu.rdmsr(0x10, &mut rig.work), Outcome::NotOurs);
    assert_eq!(rig.read(CTR0), 21);
    assert!(rig.pmu.take_pmi());
    let seen: Vec<_> = seen
        .try_iter()
        .map(|access| (access.written, access.outcome))
        .collect();
    assert_eq!(
        seen,
        [(Some(10), Outcome::Done(10)), (None, Outcome::Done(21))]
    );
}
