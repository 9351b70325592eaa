//! Runs a job of `guest-tests/job.sh` on the host, under Cachegrind.

use std::collections::HashMap;
use std::path::Path;
use std::process::{Command, Stdio};

use libtest_mimic::Failed;
use vpmu::device::CacheGeometry;

use crate::harness::{ensure, guest_tests};

const CACHEGRIND: [&str; 4] = ["env", "-i", "valgrind", "--tool=cachegrind"];

/// The variables that a job in `folder` has under Cachegrind, with spaces between them. awk copies
/// them to its heap, which shifts its data within the lines, and so its misses by up to a fifth.
#[allow(dead_code, reason = "the benchmarks compare no counts")]
pub fn environment(folder: &Path) -> Result<String, Failed> {
    let output = Command::new(CACHEGRIND[0])
        .args(&CACHEGRIND[1..])
        .args(["--cachegrind-out-file=/dev/null", "/usr/bin/env"])
        .current_dir(folder)
        .output()?;
    Ok(String::from_utf8(output.stdout)?.replace('\n', " "))
}

/// Cachegrind's totals by their names. `folder` has the guest's `busybox` and `input.txt`.
pub fn cachegrind(
    job: &str,
    folder: &Path,
    geometry: &CacheGeometry,
) -> Result<HashMap<String, u64>, Failed> {
    let output = tempfile::NamedTempFile::new()?;
    let levels = [("D1", geometry.l1d), ("LL", geometry.l3)];
    let status = Command::new("sh")
        .arg(guest_tests().join("job.sh"))
        .args([job, "./busybox", "input.txt"])
        .current_dir(folder)
        .args(CACHEGRIND)
        .arg("--cache-sim=yes")
        .args(
            levels.map(|(name, level)| format!("--{name}={},{},64", level.kib * 1024, level.ways)),
        )
        .arg(format!("--cachegrind-out-file={}", output.path().display()))
        .stderr(Stdio::null())
        .status()?;
    ensure!(
        status.success(),
        "valgrind failed on {job}; scripts/test installs it"
    );
    let text = std::fs::read_to_string(output.path())?;
    let words = |key| {
        text.lines()
            .find_map(|line| line.strip_prefix(key))
            .unwrap_or_default()
            .split_whitespace()
    };
    Ok(words("events:")
        .zip(words("summary:"))
        .map(|(name, total)| (name.to_owned(), total.parse().unwrap()))
        .collect())
}
