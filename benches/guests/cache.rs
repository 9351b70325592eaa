//! The cost of the cache model, beside Cachegrind on the same programs.

use std::path::Path;
use std::time::Instant;

use libtest_mimic::Failed;
use vpmu::profile::Profile;

use crate::cachegrind::cachegrind;
use crate::harness::Boot;
use crate::timing::{JOBS, Mode, Times, rounds, row};

const PMU: &str = "amd-zen4";
const WRAPPER: &str = "perf stat -o stat.txt -e cache-misses";

fn cachegrind_microseconds(job: &str, folder: &Path) -> Result<u64, Failed> {
    let start = Instant::now();
    cachegrind(job, folder, &Profile::load(PMU, &[])?.cache)?;
    Ok(start.elapsed().as_micros().try_into()?)
}

pub fn section() -> Result<(), Failed> {
    let out = tempfile::tempdir()?;
    let boot = |pmu| Boot::new("x86_64", pmu);
    let exporting = boot(PMU).options([
        "--package",
        "xz-utils",
        "--out",
        &out.path().to_string_lossy(),
    ]);
    let (mut none, mut ours, mut peer) = (Times::default(), Times::default(), Times::default());
    let [mut our_xz, mut peer_xz] = [u64::MAX; 2];
    for _ in 0..rounds() {
        none.measure(&boot("none"), &[&Mode::new("plain", "")])?;
        ours.measure(&boot(PMU), &[&Mode::new("model", WRAPPER)])?;
        let xz = exporting
            .clone()
            .cpus(2)
            .run("bench.sh", &["2", "1", "xz", &format!("model={WRAPPER}")])?;
        our_xz = xz.facts("model-xz").into_iter().fold(our_xz, u64::min);
        peer_xz = peer_xz.min(cachegrind_microseconds("xz", out.path())?);
        for job in JOBS {
            peer.record("peer", job, cachegrind_microseconds(job, out.path())?);
        }
    }
    let (ratio, detail) = ours.ratio("model", &none, "plain");
    row("cache model", ratio, ..=1.75, &detail);
    let (ratio, detail) = peer.ratio("peer", &ours, "model");
    row("Cachegrind to the model, one thread", ratio, 1.5.., &detail);
    row(
        "Cachegrind to the model, two threads",
        peer_xz as f64 / our_xz as f64,
        2.5..,
        "xz -T2",
    );
    Ok(())
}
