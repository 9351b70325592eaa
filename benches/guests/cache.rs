//! The cost of the cache model, beside Cachegrind on the same programs.

use std::path::Path;
use std::time::Instant;

use libtest_mimic::Failed;
use vpmu::profile::Profile;

use crate::cachegrind::cachegrind;
use crate::harness::Boot;
use crate::timing::{rounds, row};
use crate::turns::{Contender, Guest, JOBS, Times};

const PMU: &str = "amd-zen4";
const WRAPPER: &str = "perf stat -o stat.txt -e cache-misses";
/// Enough for Cachegrind's own start to matter little.
const LINES: u32 = 40_000;

/// Cachegrind, on a folder with a guest's programs and their input.
struct Cachegrind<'a>(&'a Path);

impl Contender for Cachegrind<'_> {
    fn time(&mut self, job: &str) -> Result<f64, Failed> {
        let start = Instant::now();
        cachegrind(job, self.0, &Profile::load(PMU, &[])?.cache)?;
        Ok(start.elapsed().as_secs_f64())
    }
}

pub fn section() -> Result<(), Failed> {
    let out = tempfile::tempdir()?;
    let boot = |pmu| Boot::new("x86_64", pmu).options(["--package", "xz-utils"]);
    let exporting = boot("none").options(["--out", &out.path().to_string_lossy()]);
    drop(Guest::start(&exporting, LINES, 1, "")?);
    let peer = &mut Cachegrind(out.path());

    let none = &mut Guest::start(&boot("none"), LINES, 1, "")?;
    let ours = &mut Guest::start(&boot(PMU), LINES, 1, WRAPPER)?;
    let times = Times::measure(&mut [none, ours, peer], &JOBS, rounds())?;
    let (ratio, detail) = times.ratio(1, 0);
    row("cache model", ratio, ..=1.75, &detail);
    let (ratio, detail) = times.ratio(2, 1);
    row("Cachegrind to the model, one thread", ratio, 1.5.., &detail);

    let ours = &mut Guest::start(&boot(PMU).cpus(2), LINES, 1, WRAPPER)?;
    let (ratio, detail) = Times::measure(&mut [ours, peer], &["xz"], rounds())?.ratio(1, 0);
    row(
        "Cachegrind to the model, two threads",
        ratio,
        2.5..,
        &detail,
    );
    Ok(())
}
