use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use proptest::prelude::*;

use super::*;
use crate::device::testing::{Work, seeded};
use crate::device::x86::{Package, Pmu, Topology, amd_core as amd, intel_core as intel, rdt};
use crate::device::{CacheSource, Event, Modes, Provenance};

const AMD_SELECT: u32 = 0xc001_0200;
const INTEL_SELECT: u32 = 0x186;
const L3_SELECT: u32 = 0xc001_0230;
/// Instructions in both modes, with an interrupt.
const SAMPLING: u64 = 0x53_00c0;

/// A cache whose every RMID has read this many lines.
#[derive(Default)]
struct Traffic(AtomicU64);

impl CacheSource for Traffic {
    fn provenance(&self, _: Event) -> Provenance {
        Provenance::Modelled
    }
    fn total(&self, _: usize, _: Event, _: u16) -> u64 {
        0
    }
    fn associate(&self, _: usize, _: u16, _: u8) {}
    fn allocate(&self, _: u8, _: u16) {}
    fn occupancy(&self, _: u16) -> Option<u64> {
        Some(0)
    }
    fn traffic(&self, _: u16) -> Option<u64> {
        Some(self.0.load(Relaxed))
    }
}

struct Rig {
    monitor: Arc<Monitor>,
    traffic: Arc<Traffic>,
    pmus: [Pmu; 2],
    work: Work,
    vcpu: usize,
    pc: u64,
}

impl Rig {
    fn new(profile: &str) -> Self {
        Self::with(profile, Monitor::default())
    }

    fn with(profile: &str, monitor: Monitor) -> Self {
        let Profile { x86, cache, .. } = load(profile, &[]);
        let (monitor, traffic) = (Arc::new(monitor), Arc::<Traffic>::default());
        let topology = Topology {
            vcpus: 2,
            smt: false,
            cache,
        };
        let package = Arc::new(Package::new(
            &x86,
            topology,
            traffic.clone(),
            Arc::default(),
        ));
        let pmus = [0, 1].map(|vcpu| {
            let mut pmu = Pmu::new(&x86, Arc::default()).in_package(Arc::clone(&package), vcpu);
            pmu.seams.observer = Some(monitor.x86(vcpu, &x86, &package));
            pmu
        });
        Self {
            monitor,
            traffic,
            pmus,
            work: Work::default(),
            vcpu: 0,
            pc: PC,
        }
    }

    fn write(&mut self, msr: u32, value: u64) {
        let _ = self.pmus[self.vcpu].wrmsr(msr, value, &mut self.work);
        self.pmus[self.vcpu].seams.locate(|| Site::at(self.pc));
    }

    fn read(&mut self, msr: u32) {
        let _ = self.pmus[self.vcpu].rdmsr(msr, &mut self.work);
        self.pmus[self.vcpu].seams.locate(|| Site::at(self.pc));
    }

    fn broken(&self) -> Vec<(Rule, u64)> {
        broken(&self.monitor)
    }
}

/// A vendor's first counter and global registers.
struct Vendor {
    profile: &'static str,
    select: u32,
    counter: u32,
    control: u32,
    status: u32,
    clear: u32,
}

const AMD: Vendor = Vendor {
    profile: "amd-zen4",
    select: AMD_SELECT,
    counter: AMD_SELECT + 1,
    control: amd::GLOBAL_CTL,
    status: amd::GLOBAL_STATUS,
    clear: amd::GLOBAL_STATUS_CLR,
};
const INTEL: Vendor = Vendor {
    profile: "intel-arch",
    select: INTEL_SELECT,
    counter: 0x4c1,
    control: intel::GLOBAL_CTRL,
    status: intel::GLOBAL_STATUS,
    clear: intel::GLOBAL_STATUS_RESET,
};

impl Vendor {
    /// Overflows counter 0, and runs a handler that does `middle` with the counters stopped.
    fn handle(&self, select: u64, middle: impl Fn(&mut Rig)) -> Vec<(Rule, u64)> {
        let mut rig = Rig::new(self.profile);
        rig.write(self.counter, 0xffff_ffff_fff0);
        rig.write(self.select, select);
        rig.work.run(Modes::USER, 100);
        rig.pmus[0].poll(&mut rig.work);
        assert_eq!(rig.pmus[0].take_pmi(), select == SAMPLING);
        rig.write(self.control, 0);
        middle(&mut rig);
        rig.write(self.control, 0xf);
        rig.write(self.control, 0xf);
        rig.broken()
    }
}

#[test]
fn handler_that_restarts_without_clearing_its_bit_is_found_once() {
    for vendor in [AMD, INTEL] {
        let found = vendor.handle(SAMPLING, |rig| {
            rig.read(vendor.status);
            rig.write(vendor.clear, 0b10);
        });
        assert_eq!(found, [(Rule::X86OverflowNotAcked, 1)]);
    }
}

#[test]
fn status_may_stay_set_unless_a_handler_saw_it() {
    for vendor in [AMD, INTEL] {
        let acknowledges = |rig: &mut Rig| {
            rig.read(vendor.status);
            rig.write(vendor.clear, 1);
        };
        assert_eq!(vendor.handle(SAMPLING, acknowledges), []);
        assert_eq!(vendor.handle(SAMPLING, |_| {}), []);
        assert_eq!(
            vendor.handle(SAMPLING & !(1 << 20), |rig| rig.read(vendor.status)),
            []
        );
    }
    let stopped_first = |rig: &mut Rig| {
        rig.write(AMD_SELECT, 0);
        rig.read(AMD.status);
    };
    assert_eq!(AMD.handle(SAMPLING, stopped_first), []);
}

#[test]
fn one_reserved_bit_is_found_and_all_defined_bits_are_not() {
    for (profile, msr, defined, reserved) in [
        ("amd-zen4", AMD_SELECT + 10, 0x30f_ffd7_ffff, 1 << 19),
        ("amd-zen2", 0xc001_0003, 0x30f_ffd7_ffff, 1 << 42),
        ("amd-zen4", amd::GLOBAL_CTL, 0x3f, 1 << 6),
        ("intel-arch", INTEL_SELECT + 3, 0xffff_ffff, 1 << 32),
        ("intel-arch", intel::GLOBAL_CTRL, 0x7_0000_000f, 1 << 4),
        (
            "intel-arch",
            intel::GLOBAL_STATUS_RESET,
            0x7_0000_000f,
            1 << 35,
        ),
        ("intel-arch", intel::FIXED_CTR_CTRL, 0xfff, 1 << 12),
        ("intel-arch", 0x309, 0xffff_ffff_ffff, 1 << 48),
        ("intel-arch", rdt::PQR_ASSOC, 0xf_0000_003f, 1 << 6),
    ] {
        let mut rig = Rig::new(profile);
        rig.write(msr, defined);
        assert_eq!(rig.broken(), [], "{msr:#x}");
        rig.write(msr, defined | reserved);
        assert_eq!(rig.broken(), [(Rule::ReservedBits, 1)], "{msr:#x}");
    }
}

#[test]
fn probes_and_amds_acknowledgement_may_set_any_bits() {
    for (profile, msr) in [
        ("amd-zen4", amd::GLOBAL_STATUS_CLR),
        ("amd-zen4", AMD_SELECT + 12),
        ("amd-zen2", amd::GLOBAL_CTL),
        ("intel-arch", INTEL_SELECT + 4),
        ("intel-arch", intel::DEBUGCTL),
        ("intel-arch", *rdt::L3_MASK.start()),
    ] {
        let mut rig = Rig::new(profile);
        rig.write(msr, u64::MAX);
        assert_eq!(rig.broken(), [], "{msr:#x}");
    }
}

#[test]
fn l3_counter_gets_advice_only_if_it_runs_without_some_thread_or_slice() {
    const MISSES: u64 = 0x40_0104;
    for (profile, all, narrower) in [
        ("amd-zen2", 0xff0f << 48, [1 << 63, 1 << 48]),
        ("amd-zen4", 0x0300_c000 << 32, [1 << 57, 1 << 47]),
        ("amd-zen4", 0x0300_c000 << 32, [1 << 56, 1 << 46]),
    ] {
        let mut rig = Rig::new(profile);
        rig.write(L3_SELECT, all | MISSES);
        rig.write(L3_SELECT, 0x104);
        rig.write(L3_SELECT + 1, MISSES);
        assert_eq!(rig.broken(), []);
        for bit in narrower {
            rig.write(L3_SELECT, all & !bit | MISSES);
        }
        assert_eq!(rig.broken(), [(Rule::L3NarrowMask, 2)]);
        assert_eq!(rig.monitor.findings()[0].severity, Severity::Advice);
    }
}

/// Reads a counter on one vCPU and, `units` of traffic later, on the other.
fn poll_bandwidth(rmid: u64, event: u64, units: u64) -> Vec<(Rule, u64)> {
    let mut rig = Rig::new("intel-arch");
    let lines: u64 = load("intel-arch", &[]).x86.rdt.unwrap().lines_per_unit();
    for vcpu in [0, 1] {
        rig.traffic.0.fetch_add(units * lines, Relaxed);
        rig.vcpu = vcpu;
        rig.write(rdt::QM_EVTSEL, rmid << 32 | event);
        rig.read(rdt::QM_CTR);
    }
    rig.broken()
}

#[test]
fn whole_round_between_two_reads_of_bandwidth_is_found() {
    assert_eq!(poll_bandwidth(1, 2, 1 << 24), [(Rule::MbmWrapMissed, 1)]);
}

#[test]
fn less_than_a_round_or_occupancy_or_the_default_rmid_is_not() {
    assert_eq!(poll_bandwidth(1, 2, (1 << 24) - 1), []);
    assert_eq!(poll_bandwidth(1, 1, 1 << 24), []);
    assert_eq!(poll_bandwidth(0, 2, 1 << 24), []);
}

#[test]
fn flood_from_many_places_is_counted_in_bounded_space_and_raises_few_alarms() {
    let (mut monitor, alarms) = (Monitor::default(), Arc::new(AtomicU64::new(0)));
    let heard = Arc::clone(&alarms);
    monitor.on_finding(move |_| _ = heard.fetch_add(1, Relaxed));
    let mut rig = Rig::with("amd-zen4", monitor);
    rig.vcpu = 1;
    for round in 0..10_000 {
        rig.pc = PC + round / 2;
        rig.write(AMD_SELECT, 1 << 63);
    }
    let findings = rig.monitor.findings();
    assert_eq!(
        (findings.len(), alarms.load(Relaxed)),
        (MOST_SITES, MOST_SITES as u64)
    );
    assert_eq!(
        (findings[0].vcpu, findings[0].pc, findings[0].count),
        (1, Hex(PC), 2)
    );
    assert_eq!(findings.iter().map(|it| it.count).sum::<u64>(), 10_000);
}

#[test]
fn correct_access_is_located_only_for_a_trace() {
    let mut rig = Rig::new("amd-zen4");
    let _ = rig.pmus[0].wrmsr(AMD_SELECT, SAMPLING, &mut rig.work);
    rig.pmus[0]
        .seams
        .locate(|| panic!("that costs KVM a system call"));
}

#[test]
fn trace_names_the_register_and_joins_a_split_field() {
    let (mut monitor, tape) = (Monitor::default(), Tape::default());
    monitor.trace_to(tape.clone());
    let mut rig = Rig::with("amd-zen4", monitor);
    rig.write(AMD_SELECT + 2, 1 << 63 | 0x1_0041_008e);
    rig.read(AMD_SELECT + 13);
    let [
        Entry::Write(write),
        Entry::Finding { .. },
        Entry::Read(read),
    ] = &lock(&tape.0)[..]
    else {
        panic!("the trace has other entries");
    };
    assert_eq!((&*write.register, write.pc), ("PerfEvtSel1", Hex(PC)));
    let fields = [("En", 1), ("EventSelect", 0x18e), ("Usr", 1)];
    assert_eq!(
        write.fields,
        fields.map(|(name, value)| (name.into(), value)).into()
    );
    assert_eq!(
        (read.value, read.exception.as_deref()),
        (None, Some("GeneralProtection"))
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn arbitrary_accesses_are_checked_and_traced_without_a_panic(
        profile in prop::sample::select(&["amd-zen2", "amd-zen4", "intel-arch"]),
        accesses in prop::collection::vec((any::<prop::sample::Index>(), any::<Option<u64>>()), 50),
    ) {
        let mut monitor = Monitor::default();
        monitor.trace_to(Tape::default());
        let mut rig = Rig::with(profile, monitor);
        let msrs: Vec<u32> = load(profile, &[]).x86.msr_ranges().flatten().collect();
        for (index, value) in accesses {
            match value {
                Some(value) => rig.write(*index.get(&msrs), value),
                None => rig.read(*index.get(&msrs)),
            }
        }
        prop_assert!(rig.broken().len() <= 2);
    }
}
