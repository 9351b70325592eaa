//! What a PMU costs a guest, as ratios to `--pmu none` in the same run. An argument selects the
//! sections whose names contain it.

mod arm64;
mod cache;
#[path = "../../tests/guests/cachegrind.rs"]
mod cachegrind;
#[path = "../../tests/guests/cloud.rs"]
mod cloud;
#[path = "../../tests/guests/harness.rs"]
mod harness;
mod in_kernel;
mod profiling;
mod startup;
mod suite;
mod timing;

use libtest_mimic::Failed;

use harness::Boot;
use timing::{Mode, Times, row};

/// Times `modes` on two vCPUs, each against the same guest with no PMU. Returns that guest's times,
/// and the PMU's.
fn overhead(
    arch: &'static str,
    pmu: &'static str,
    counted: &str,
    sampled: &str,
) -> Result<(Times, Times), Failed> {
    let modes = [
        (Mode::new("idle", ""), 1.03),
        (
            Mode::new("counting", &format!("perf stat -o stat.txt -e {counted}")),
            1.25,
        ),
        (
            Mode::new(
                "sampling",
                &format!("perf record -q -B -N --no-bpf-event -o perf.data {sampled}"),
            ),
            1.30,
        ),
    ];
    let (mut baseline, mut times) = (Times::default(), Times::default());
    for _ in 0..timing::rounds() {
        baseline.measure(&Boot::new(arch, "none").cpus(2), &[&modes[0].0])?;
        times.measure(
            &Boot::new(arch, pmu).cpus(2),
            &modes.each_ref().map(|(mode, _)| mode),
        )?;
    }
    for (mode, target) in &modes {
        let (ratio, detail) = times.ratio(mode.label, &baseline, "idle");
        row(&format!("{pmu} {}", mode.label), ratio, ..=*target, &detail);
    }
    Ok((baseline, times))
}

type Section = (&'static str, fn() -> Result<(), Failed>);

const SECTIONS: &[Section] = &[
    ("start", startup::section),
    ("stat-start", profiling::start),
    ("stat-growth", profiling::growth),
    ("stat-peer", profiling::cachegrind),
    ("suite", suite::section),
    ("cache", cache::section),
    ("in-kernel", in_kernel::section),
    ("amd-zen4", || {
        overhead(
            "x86_64",
            "amd-zen4",
            "instructions,cycles,branches",
            "-e cycles",
        )
        .map(drop)
    }),
    ("arm-pmuv3", arm64::pmuv3),
    ("s390-z15", || {
        overhead(
            "s390x",
            "s390-z15",
            "instructions,cycles",
            "-e rB0000 -c 50000",
        )
        .map(drop)
    }),
];

fn main() -> Result<(), Failed> {
    let filter = std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'));
    for (name, section) in SECTIONS {
        if filter.as_ref().is_none_or(|filter| name.contains(filter)) {
            section()?;
        }
    }
    Ok(())
}
