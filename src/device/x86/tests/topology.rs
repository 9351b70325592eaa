use super::*;

#[test]
fn cache_leaves_give_the_profile_s_geometry_and_who_shares_each_level() {
    for (profile, leaf, kib) in [
        ("intel-arch", 4, [32, 32, 256, 12288]),
        ("amd-zen4", 0x8000_001d, [32, 32, 1024, 32768]),
    ] {
        let rig = Rig::new(profile, &["x86.smt=true"]);
        let levels = [0, 1, 2, 3].map(|subleaf| rig.cpuid_on(0, leaf, subleaf));
        let bytes = |l: Cpuid| ((l.ebx >> 22) + 1) * ((l.ebx & 0xfff) + 1) * (l.ecx + 1);
        assert_eq!(levels.map(|level| bytes(level) / 1024), kib);
        assert_eq!(
            levels.map(|level| (level.eax >> 14 & 0xfff) + 1),
            [2, 2, 2, 8]
        );
        assert_eq!(rig.cpuid_on(0, leaf, 4), Cpuid::default());
    }
    let zen4 = Rig::zen4();
    assert_eq!(zen4.cpuid(0x8000_0005).ecx, 0x2008_0140);
    let Cpuid { ecx, edx, .. } = zen4.cpuid(0x8000_0006);
    assert_eq!((ecx, edx), (0x0400_6140, 0x0100_8140));
}

#[test]
fn apic_id_splits_into_core_and_thread() {
    for (smt, thread_bits, core) in [("x86.smt=false", 0, 5), ("x86.smt=true", 1, 2)] {
        let rig = Rig::new("amd-zen2", &[smt]);
        let levels = [0, 1, 2].map(|subleaf| rig.cpuid_on(5, 0xb, subleaf));
        let expected = [(thread_bits, 1 << thread_bits, 5), (3, 6, 5), (0, 0, 5)];
        assert_eq!(
            levels.map(|level| (level.eax, level.ebx, level.edx)),
            expected
        );
        let ids = rig.cpuid_on(5, 0x8000_001e, 0);
        assert_eq!((ids.eax, ids.ebx, ids.ecx), (5, thread_bits << 8 | core, 0));
        assert_eq!(rig.cpuid(0x8000_0008).ecx, 0x3005);
    }
}
