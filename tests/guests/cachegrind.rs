//! Runs a job of `guest-tests/job.sh` on the host, under Cachegrind.

use std::collections::HashMap;
use std::path::Path;
use std::process::{Command, Stdio};

use libtest_mimic::Failed;
use vpmu::device::CacheGeometry;

use crate::harness::{ensure, guest_tests};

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
        .arg(job)
        .args([folder.join("busybox"), folder.join("input.txt")])
        .args(["valgrind", "--tool=cachegrind", "--cache-sim=yes"])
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
