//! Times real programs inside guests.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::RangeBounds;
use std::process::{Command, Stdio};
use std::time::Instant;

use libtest_mimic::Failed;

use crate::harness::{Boot, ensure};

/// The programs of `guest-tests/job.sh`.
pub const JOBS: [&str; 4] = ["awk", "bzip2", "gzip", "sort"];

/// How many boots each side of a comparison gets, in turns.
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

/// A way to run the jobs: under `wrapper`, a command such as `perf stat`.
pub struct Mode {
    pub label: &'static str,
    wrapper: String,
}

impl Mode {
    pub fn new(label: &'static str, wrapper: &str) -> Self {
        Self {
            label,
            wrapper: wrapper.to_owned(),
        }
    }
}

/// What `guest-tests/bench.sh` takes, to run each job twice in each mode, a copy for each vCPU.
pub fn script_arguments(boot: &Boot, modes: &[&Mode]) -> Vec<String> {
    let mut arguments = vec!["2".to_owned(), boot.cpus.to_string(), JOBS.join(" ")];
    arguments.extend(
        modes
            .iter()
            .map(|mode| format!("{}={}", mode.label, mode.wrapper)),
    );
    arguments
}

/// The shortest time of each job in each mode, in microseconds. Noise only ever adds.
#[derive(Default)]
pub struct Times(BTreeMap<(&'static str, &'static str), u64>);

impl Times {
    /// Boots once, and times the jobs in each mode.
    pub fn measure(&mut self, boot: &Boot, modes: &[&Mode]) -> Result<(), Failed> {
        let arguments = script_arguments(boot, modes);
        let run = boot.run(
            "bench.sh",
            &arguments.iter().map(String::as_str).collect::<Vec<_>>(),
        )?;
        for mode in modes {
            for job in JOBS {
                for time in run.facts(&format!("{}-{job}", mode.label)) {
                    self.record(mode.label, job, time);
                }
            }
        }
        Ok(())
    }

    pub fn record(&mut self, label: &'static str, job: &'static str, microseconds: u64) {
        let best = self.0.entry((label, job)).or_insert(microseconds);
        *best = microseconds.min(*best);
    }

    /// The geometric mean of the jobs' ratios to those of `other`, and a list of them.
    pub fn ratio(
        &self,
        label: &'static str,
        other: &Self,
        other_label: &'static str,
    ) -> (f64, String) {
        let ratios =
            JOBS.map(|job| self.0[&(label, job)] as f64 / other.0[&(other_label, job)] as f64);
        let list: Vec<String> = JOBS
            .iter()
            .zip(ratios)
            .map(|(job, ratio)| format!("{job} {ratio:.2}"))
            .collect();
        (
            ratios.iter().product::<f64>().powf(1.0 / JOBS.len() as f64),
            list.join(", "),
        )
    }
}
