//! The time of a register access inside the device.

use std::hint::black_box;
use std::time::Instant;

use vpmu::device::x86::Pmu;
use vpmu::device::{Event, Provenance, Selection, Source};
use vpmu::profile::Profile;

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

/// Times `access` with all six counters running.
fn time<T>(name: &str, mut access: impl FnMut(&mut Pmu, &mut dyn Source, u64) -> T) {
    let mut pmu = Pmu::new(
        &Profile::load("amd-zen4", &[]).unwrap().x86,
        Default::default(),
    );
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
    let nanoseconds = batches.min().unwrap().as_secs_f64() * 1e9 / f64::from(ACCESSES);
    let verdict = if nanoseconds < TARGET_NANOSECONDS {
        "met"
    } else {
        "MISSED"
    };
    println!("{name:<40} {nanoseconds:>7.1}  target ..{TARGET_NANOSECONDS} ns   {verdict}");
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
}
