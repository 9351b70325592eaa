//! The time of a register access inside the device, what the rules add, and what the KVM adapter
//! costs on this machine's own `/dev/kvm`.

#[cfg(all(feature = "kvm", feature = "vm-memory", target_arch = "x86_64"))]
#[path = "device/adapter.rs"]
mod adapter;

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use vpmu::check::Monitor;
use vpmu::device::x86::{Package, Pmu, Topology};
use vpmu::device::{Event, Provenance, Selection, Site, Source};
use vpmu::profile::Profile;
use vpmu::source::cache::L3;

const TARGET_NANOSECONDS: f64 = 20.0;
const ACCESSES: u32 = 1_000_000;

struct Ticker(u64);

impl Source for Ticker {
    fn provenance(&self, _: Event) -> Provenance {
        Provenance::Exact
    }

    fn total(&mut self, _: Selection) -> u64 {
        self.0 += 100;
        self.0
    }
}

/// The nanoseconds of `access` with all six counters running, and the rules on if `checked`.
fn measure<T>(checked: bool, mut access: impl FnMut(&mut Pmu, &mut dyn Source, u64) -> T) -> f64 {
    let Profile { x86, cache, .. } = Profile::load("amd-zen4", &[]).unwrap();
    let mut pmu = Pmu::new(&x86, Arc::default());
    if checked {
        let (vcpus, smt, l3) = (1, false, Arc::new(L3::new(cache.l3, 1)));
        let package = Package::new(&x86, Topology { vcpus, smt, cache }, l3, Arc::default());
        pmu.seams.observer = Some(Arc::<Monitor>::default().x86(0, &x86, &Arc::new(package)));
    }
    let mut ticker = Ticker(0);
    let source: &mut dyn Source = black_box(&mut ticker);
    for counter in 0..6 {
        let _ = pmu.wrmsr(0xc001_0200 + 2 * counter, 0x53_00c0, source);
    }
    let batches = (0..9).map(|_| {
        let start = Instant::now();
        for round in 0..ACCESSES {
            black_box(access(black_box(&mut pmu), source, round.into()));
        }
        start.elapsed()
    });
    batches.min().unwrap().as_secs_f64() * 1e9 / f64::from(ACCESSES)
}

fn row(name: &str, figure: f64, target: f64, unit: &str) {
    let verdict = if figure < target { "met" } else { "MISSED" };
    println!("{name:<40} {figure:>7.2}  target ..{target} {unit:<4} {verdict}");
}

fn time<T>(name: &str, access: impl FnMut(&mut Pmu, &mut dyn Source, u64) -> T) {
    row(name, measure(false, access), TARGET_NANOSECONDS, "ns");
}

/// The share of a vCPU's time that the rules take while `perf` samples as fast as Linux allows.
fn time_rules() {
    const SAMPLES_PER_SECOND: f64 = 100_000.0;
    // What Linux's handler does for one overflow.
    const HANDLER: [(u32, Option<u64>); 6] = [
        (0xc000_0301, Some(0)),
        (0xc000_0300, None),
        (0xc001_0201, None),
        (0xc001_0201, Some(1 << 47)),
        (0xc000_0302, Some(u64::MAX)),
        (0xc000_0301, Some(0x3f)),
    ];
    let handle = |pmu: &mut Pmu, source: &mut dyn Source, _| {
        for (msr, value) in black_box(HANDLER) {
            match value {
                Some(value) => _ = pmu.wrmsr(msr, value, source),
                None => _ = pmu.rdmsr(msr, source),
            }
            pmu.seams.locate(Site::default);
        }
    };
    let added: f64 = measure(true, handle) - measure(false, handle);
    row(
        "rules, sampling at 100 kHz",
        added * SAMPLES_PER_SECOND / 1e7,
        5.0,
        "%",
    );
}

fn main() {
    time("RDPMC", |pmu, source, _| {
        pmu.rdpmc(black_box(0), 0, 0, source)
    });
    time("read PerfCtr", |pmu, source, _| {
        pmu.rdmsr(black_box(0xc001_0201), source)
    });
    time("write PerfCtr", |pmu, source, round| {
        pmu.wrmsr(black_box(0xc001_0201), round, source)
    });
    time("write PerfEvtSel", |pmu, source, round| {
        pmu.wrmsr(
            black_box(0xc001_0200),
            0x13_00c0 | (round & 1) << 22,
            source,
        )
    });
    time("read GlobalStatus", |pmu, source, _| {
        pmu.rdmsr(black_box(0xc000_0300), source)
    });
    time("write GlobalCtl", |pmu, source, round| {
        pmu.wrmsr(black_box(0xc000_0301), (round & 1) * 0x3f, source)
    });
    time_rules();
    #[cfg(all(feature = "kvm", feature = "vm-memory", target_arch = "x86_64"))]
    adapter::section();
}
