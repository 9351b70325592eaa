//! What every section needs: a clock, and a way to print a figure.

use std::fmt::Debug;
use std::ops::RangeBounds;
use std::process::{Command, Stdio};
use std::time::Instant;

use libtest_mimic::Failed;

use crate::harness::ensure;

/// How many turns each side of a long comparison gets. A short one gets three times as many.
pub fn rounds() -> u32 {
    std::env::var("VPMU_BENCH_ROUNDS").map_or(3, |rounds| {
        rounds.parse().expect("VPMU_BENCH_ROUNDS is a number")
    })
}

/// Prints a figure beside its target.
pub fn row(name: &str, figure: f64, target: impl RangeBounds<f64> + Debug, detail: &str) {
    let verdict = if target.contains(&figure) {
        "met"
    } else {
        "MISSED"
    };
    println!(
        "{name:<40} {figure:>7.3}  target {:<9} {verdict:<6}  {detail}",
        format!("{target:?}")
    );
}

/// How long `command` takes, which must succeed.
pub fn seconds(command: &mut Command) -> Result<f64, Failed> {
    let start = Instant::now();
    let status = command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .status()?;
    ensure!(status.success(), "{command:?} failed");
    Ok(start.elapsed().as_secs_f64())
}
