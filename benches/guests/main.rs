//! What a PMU costs a guest, as ratios to `--pmu none` in the same run. An argument selects the
//! sections whose names contain it.

mod cache;
#[path = "../../tests/guests/cachegrind.rs"]
mod cachegrind;
#[path = "../../tests/guests/cloud.rs"]
mod cloud;
mod desk;
mod growth;
#[path = "../../tests/guests/harness.rs"]
mod harness;
mod in_kernel;
mod overhead;
mod profiling;
mod startup;
mod suite;
mod timing;
mod turns;

use libtest_mimic::Failed;

type Section = (&'static str, fn() -> Result<(), Failed>);

const SECTIONS: &[Section] = &[
    ("start", startup::section),
    ("stat-start", profiling::start),
    ("stat-memory", profiling::memory),
    ("stat-peer", profiling::cachegrind),
    ("growth", growth::section),
    ("suite", suite::section),
    ("cache", cache::section),
    ("in-kernel", in_kernel::section),
    ("amd-zen4", overhead::amd),
    ("arm-pmuv3", overhead::pmuv3),
    ("s390-z15", overhead::s390),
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
