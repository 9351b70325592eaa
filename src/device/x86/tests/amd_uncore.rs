use super::*;

const L3_CTL: u32 = 0xc001_0230;
const DF_CTL: u32 = 0xc001_0240;
const UMC_CTL: u32 = 0xc001_0800;

const ACCESSES: u64 = 0xff04 | EN;
const MISSES: u64 = 0x0104 | EN;
const HITS: u64 = 0xfe04 | EN;
const READ_CAS: u64 = 0x10a | 1 << 31;
const MAX_COUNT: u64 = (1 << 48) - 1;

const fn masks(slices: u64, threads: u64) -> u64 {
    slices << 48 | threads << 56
}

/// The family 19h filter, in which `None` stands for all.
fn ids(slice: Option<u64>, core: Option<u64>, threads: u64) -> u64 {
    slice.map_or(1 << 46, |id| id << 48) | core.map_or(1 << 47, |id| id << 42) | threads << 56
}

/// The vCPUs whose misses an L3 counter with that `filter` counts, as a mask.
fn counted_vcpus(rig: &mut Rig, filter: u64) -> u64 {
    rig.write(L3_CTL + 1, 0);
    rig.write(L3_CTL, MISSES | filter);
    (0..VCPUS).for_each(|vcpu| rig.stream(vcpu.into(), 1 << vcpu));
    rig.read(L3_CTL + 1)
}

#[test]
fn cpuid_announces_more_counters_with_perfmon_v2() {
    let (mut zen2, zen4) = (Rig::new("amd-zen2", &[]), Rig::zen4());
    let features = 1 << 22 | 1 << 24 | 1 << 28;
    assert_eq!(zen2.cpuid(0x8000_0001).ecx & features, features);
    let Cpuid { ebx, ecx, .. } = zen4.cpuid(0x8000_0022);
    assert_eq!((ebx >> 10 & 0x3f, ebx >> 16, ecx), (16, 32, 0xff));
    zen2.assert_refuses(DF_CTL + 8, 0);
    zen2.assert_refuses(UMC_CTL, 0);
    assert_eq!(zen2.rdpmc(16), Outcome::Raise(GP));
}

#[test]
fn family_17h_thread_bit_is_twice_the_core_modulo_four_plus_the_thread() {
    for (smt, expected) in [
        (
            "x86.smt=false",
            [0b01_0001, 0, 0b10_0010, 0, 0b100, 0, 0b1000, 0],
        ),
        ("x86.smt=true", [1, 2, 4, 8, 16, 32, 0, 0]),
    ] {
        let mut rig = Rig::new("amd-zen2", &[smt]);
        let counted = std::array::from_fn(|bit| counted_vcpus(&mut rig, masks(0xf, 1 << bit)));
        assert_eq!(counted, expected, "{smt}");
        assert_eq!(counted_vcpus(&mut rig, masks(0, 0xff)), 0);
    }
}

#[test]
fn family_19h_selects_one_core_or_all_and_then_their_threads() {
    for (smt, core, threads, expected) in [
        (false, Some(5), 0b01, 0b10_0000),
        (false, Some(5), 0b10, 0),
        (false, None, 0b01, 0b11_1111),
        (true, Some(1), 0b10, 0b00_1000),
        (true, Some(1), 0b11, 0b00_1100),
        (true, None, 0b10, 0b10_1010),
        (true, None, 0, 0),
    ] {
        let mut rig = Rig::new("amd-zen4", &[&format!("x86.smt={smt}")]);
        assert_eq!(counted_vcpus(&mut rig, ids(None, core, threads)), expected);
    }
}

#[test]
fn slices_share_the_lines_between_them() {
    for (profile, filter, slices) in [
        ("amd-zen2", masks(0b0101, 0xff), 2),
        ("amd-zen4", ids(Some(7), None, 3), 8),
    ] {
        let mut rig = Rig::new(profile, &[]);
        rig.write(L3_CTL, MISSES | filter);
        rig.stream(1, 1600);
        assert_eq!(rig.read(L3_CTL + 1), 1600 / slices, "{profile}");
    }
}

#[test]
fn hits_and_misses_add_up_to_accesses_for_every_vcpu_that_reads_them() {
    let mut rig = Rig::zen4();
    for (index, event) in (0..).zip([ACCESSES, MISSES, HITS]) {
        rig.write(L3_CTL + 2 * index, event | ids(None, None, 3));
    }
    rig.touch(1, 0..100);
    rig.touch(2, 70..130);
    rig.pmu = Pmu::new(&rig.config, Arc::default()).in_package(Arc::clone(&rig.package), 3);
    assert_eq!(
        [10, 11, 12].map(|index| rig.rdpmc(index)),
        [160, 130, 30].map(Outcome::Done)
    );
    assert!(rig.pmu.any_counter_enabled());
}

#[test]
fn each_channel_has_its_share_in_the_fabric_and_in_its_umc() {
    let mut rig = Rig::zen4();
    for channel in 0..12 {
        let instance = u64::from(channel & 3) << 6 | u64::from(channel >> 2) << 32;
        rig.write(DF_CTL + 2 * channel, 0x700_fe1f | instance | EN);
    }
    rig.write(UMC_CTL + 2 * 4 * 7, READ_CAS);
    rig.stream(0, 800);
    rig.stream(5, 800);
    let fabric: Vec<_> = (6..10)
        .chain(16..24)
        .map(|index| rig.rdpmc(index))
        .collect();
    assert_eq!(fabric[..8], [Outcome::Done(200); 8]);
    assert_eq!(fabric[8..], [Outcome::Done(0); 4]);
    assert_eq!(rig.read(UMC_CTL + 2 * 4 * 7 + 1), 200);
    assert_eq!(rig.reported(), ["memory-reads modelled"]);
}

#[test]
fn l3_counter_wraps_and_umc_counter_saturates() {
    let mut rig = Rig::new("amd-zen4", &["x86.amd_uncore.channels=1"]);
    for (control, event) in [(L3_CTL, MISSES | ids(None, None, 3)), (UMC_CTL, READ_CAS)] {
        rig.write(control + 1, MAX_COUNT - 2);
        rig.write(control, event);
    }
    rig.stream(0, 10);
    assert_eq!(rig.read(L3_CTL + 1), 7);
    assert_eq!(rig.read(UMC_CTL + 1), 1 << 48 | MAX_COUNT);
    rig.write(UMC_CTL + 1, 0);
    rig.stream(0, 10);
    assert_eq!(rig.read(UMC_CTL + 1), 10);
}

#[test]
fn source_is_wanted_only_while_a_counter_runs() {
    let mut rig = Rig::zen4();
    rig.write(L3_CTL, ACCESSES & !EN);
    assert_eq!(rig.shared_demands(), []);
    rig.write(L3_CTL, ACCESSES);
    assert_eq!(rig.shared_demands(), [Event::L2Misses]);
    rig.write(UMC_CTL, READ_CAS);
    rig.write(L3_CTL, 0);
    assert_eq!(rig.shared_demands(), [Event::L3Misses]);
    rig.package.reset();
    assert_eq!((rig.shared_demands(), rig.read(UMC_CTL)), (vec![], 0));
}

#[test]
fn events_that_nothing_supplies_stay_still_and_are_reported() {
    let mut rig = Rig::without_source("amd-zen4");
    let latency = 0x3fac | EN;
    for event in [MISSES, latency] {
        rig.write(L3_CTL, event | ids(None, None, 3));
        assert_eq!((rig.read(L3_CTL + 1), rig.shared_demands()), (0, vec![]));
    }
    let expected = ["uncore-l3-misses unavailable", "amd_l3/r3fac/ unavailable"];
    assert_eq!(rig.reported(), expected);
}
