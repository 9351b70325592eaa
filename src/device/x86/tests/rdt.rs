use super::*;

const QM_EVTSEL: u32 = 0xc8d;
const QM_CTR: u32 = 0xc8e;
const PQR_ASSOC: u32 = 0xc8f;
const MASK0: u32 = 0xc90;

const OCCUPANCY: u64 = 1;
const TOTAL: u64 = 2;
const LOCAL: u64 = 3;
const UNAVAILABLE: u64 = 1 << 62;
const ERROR: u64 = 1 << 63;

/// An L3 of 4096 lines in 16 ways, counted line by line.
fn small() -> Rig {
    let [l2, l3] = SMALL_CACHES;
    Rig::new("intel-arch", &[l2, l3, "x86.rdt.unit_bytes=64"])
}

fn query(rig: &mut Rig, rmid: u64, event: u64) -> u64 {
    rig.write(QM_EVTSEL, rmid << 32 | event);
    rig.read(QM_CTR)
}

#[test]
fn cpuid_states_the_sizes_and_amd_has_no_allocation() {
    let registers = |rig: &Rig, leaf| {
        let Cpuid { eax, ebx, ecx, edx } = rig.cpuid_on(0, leaf, 1);
        [eax, ebx, ecx, edx]
    };
    let (intel, amd) = (Rig::new("intel-arch", &[]), Rig::zen4());
    assert_eq!([intel.cpuid(7).ebx, amd.cpuid(7).ebx], [0x9000, 0x1000]);
    assert_eq!([intel.cpuid(0).eax, amd.cpuid(0).eax], [0x10, 0xf]);
    assert_eq!(registers(&intel, 0xf), [0, 1024, 63, 7]);
    assert_eq!(registers(&amd, 0xf), [20, 64, 255, 7]);
    assert_eq!(registers(&intel, 0x10), [11, 0, 0, 15]);
}

#[test]
fn occupancy_outlives_the_association_and_falls_by_eviction() {
    let mut rig = small();
    rig.write(PQR_ASSOC, 5);
    rig.stream(0, 1000);
    rig.write(PQR_ASSOC, 0);
    rig.stream(0, 1000);
    assert_eq!(query(&mut rig, 5, OCCUPANCY), 1000);
    rig.stream(1, 4096);
    let counts = [OCCUPANCY, TOTAL, LOCAL].map(|event| query(&mut rig, 5, event));
    assert_eq!(counts, [0, 1000, 1000]);
}

#[test]
fn counts_are_in_the_profile_s_unit() {
    let mut rig = Rig::new("intel-arch", &[]);
    rig.stream(0, 4000);
    assert_eq!(
        [OCCUPANCY, TOTAL].map(|event| query(&mut rig, 0, event)),
        [250; 2]
    );
}

#[test]
fn class_fills_only_the_ways_of_its_mask() {
    let mut rig = small();
    assert_eq!(rig.read(MASK0 + 3), 0xffff);
    rig.write(MASK0 + 3, 0x00f0);
    rig.write(PQR_ASSOC, 3 << 32 | 1);
    rig.stream(0, 10_000);
    assert_eq!(query(&mut rig, 1, OCCUPANCY), 1024);
    rig.package.reset();
    assert_eq!(
        (rig.read(MASK0 + 3), rig.shared_demands()),
        (0xffff, vec![])
    );
}

#[test]
fn source_is_wanted_from_the_first_association_or_read() {
    let (mut associates, mut reads) = (small(), small());
    // What Linux does as it boots.
    associates.write(PQR_ASSOC, 0);
    associates.write(MASK0, 0xffff);
    assert_eq!(associates.shared_demands(), []);
    associates.write(PQR_ASSOC, 1);
    associates.write(PQR_ASSOC, 0);
    query(&mut reads, 0, OCCUPANCY);
    assert_eq!(
        [associates, reads].map(|rig| rig.shared_demands()),
        [[Event::L3Misses]; 2]
    );
}

#[test]
fn rmid_or_event_out_of_range_reads_as_an_error() {
    let mut rig = small();
    for (rmid, event) in [(64, OCCUPANCY), (1023, TOTAL), (0, 0), (0, 4), (0, 255)] {
        assert_eq!(query(&mut rig, rmid, event), ERROR, "{rmid} {event}");
    }
}

#[test]
fn what_the_source_lacks_reads_as_unavailable() {
    let mut rig = Rig::without_source("intel-arch");
    assert_eq!(
        [OCCUPANCY, TOTAL].map(|event| query(&mut rig, 1, event)),
        [UNAVAILABLE; 2]
    );
    assert_eq!(rig.shared_demands(), []);
    assert_eq!(
        rig.reported(),
        ["l3-occupancy unavailable", "memory-bandwidth unavailable"]
    );
}

#[test]
fn reserved_bits_and_values_out_of_range_raise_gp() {
    let mut intel = Rig::new("intel-arch", &["x86.rdt.classes=4"]);
    for (msr, value) in [
        (QM_EVTSEL, 1 << 8),
        (QM_EVTSEL, 1 << 42),
        (QM_CTR, 0),
        (PQR_ASSOC, 64),
        (PQR_ASSOC, 1 << 16),
        (PQR_ASSOC, 4 << 32),
        (PQR_ASSOC, 1 << 40),
        (MASK0, 0),
        (MASK0, 0b101),
        (MASK0, 0x1800),
        (MASK0, 1 << 32 | 1),
        (MASK0 + 4, 1),
    ] {
        intel.assert_refuses(msr, value);
    }
    let mut amd = Rig::zen4();
    amd.assert_refuses(PQR_ASSOC, 1 << 32);
    amd.assert_refuses(MASK0, 1);
}

fn amd_with_allocation() -> Rig {
    let [l2, _] = SMALL_CACHES;
    Rig::new(
        "amd-zen4",
        &[l2, "cache.l3={kib=128,ways=8}", "x86.rdt.classes=4"],
    )
}

#[test]
fn amd_refuses_to_select_an_rmid_out_of_range() {
    let mut rig = Rig::zen4();
    assert_eq!(
        [OCCUPANCY, 4].map(|event| query(&mut rig, 255, event)),
        [0, ERROR]
    );
    rig.assert_refuses(QM_EVTSEL, 256 << 32 | OCCUPANCY);
}

#[test]
fn amd_mask_may_have_gaps_and_its_reserved_bits_read_as_zero() {
    let mut rig = amd_with_allocation();
    rig.write(MASK0, u64::MAX << 8 | 0b1001_0001);
    rig.stream(0, 10_000);
    assert_eq!(rig.read(MASK0), 0b1001_0001);
    assert_eq!(query(&mut rig, 0, OCCUPANCY), 3 * 256);
}

#[test]
fn amd_class_with_an_empty_mask_hits_but_fills_nothing() {
    let mut rig = amd_with_allocation();
    rig.touch(0, 0..100);
    rig.write(MASK0 + 1, 0);
    rig.write(PQR_ASSOC, 1 << 32 | 1);
    rig.touch(0, 0..5000);
    let counts = [(0, OCCUPANCY), (1, OCCUPANCY), (1, TOTAL)];
    assert_eq!(
        counts.map(|(rmid, event)| query(&mut rig, rmid, event)),
        [100, 0, 4900]
    );
}

#[cfg(feature = "snapshot")]
#[test]
fn amd_snapshot_keeps_an_empty_mask_and_opens_with_an_rmid_out_of_range() {
    let (mut old, mut new) = (amd_with_allocation(), amd_with_allocation());
    old.write(MASK0 + 1, 0);
    let mut vcpu = old.pmu.save(&mut old.work);
    let select = vcpu.registers.iter_mut().find(|it| it.number == QM_EVTSEL);
    select.unwrap().value = 256 << 32 | OCCUPANCY;
    new.package.restore(&old.package.save(0)).unwrap();
    new.pmu = new.pmu.restored(&vcpu, &mut new.work).unwrap();
    assert_eq!([new.read(MASK0 + 1), new.read(QM_CTR)], [0, ERROR]);
}
