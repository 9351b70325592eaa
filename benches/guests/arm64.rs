//! PMUv3, beside QEMU's own.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Instant;

use libtest_mimic::Failed;

use crate::harness::{Boot, ensure};
use crate::overhead;
use crate::timing::{self, JOBS, Mode, Times, row};

const COUNTED: &str = "instructions,cycles";

/// QEMU counts instructions only with `-icount`.
fn peer() -> Boot {
    let arguments = ["-cpu", "cortex-a76,pmu=on", "-icount", "shift=0,sleep=off"];
    Boot::new("aarch64", "none")
        .cpus(2)
        .options(arguments.map(|argument| format!("--qemu-arg={argument}")))
}

/// With `-icount` the guest's clock follows its instructions, so this times each job from the
/// arrival of one line to that of the next.
fn time_on_the_host(boot: &Boot, mode: &Mode, times: &mut Times) -> Result<(), Failed> {
    let mut command = boot.command("bench.sh", &timing::script_arguments(boot, &[mode]))?;
    let mut guest = command.stdout(Stdio::piped()).spawn()?;
    let mut last = Instant::now();
    for line in BufReader::new(guest.stdout.take().ok_or("no pipe")?).lines() {
        let (line, took) = (line?, last.elapsed());
        last = Instant::now();
        if let Some(job) = JOBS.iter().find(|job| line.contains(&format!("-{job} "))) {
            times.record(mode.label, job, took.as_micros().try_into()?);
        }
    }
    ensure!(guest.wait()?.success(), "{command:?} failed");
    Ok(())
}

/// The error in `instructions:u` beside a busy vCPU, in percent.
fn count_error(boot: &Boot) -> Result<f64, Failed> {
    let run = boot.run("arm64/beside.sh", &[])?;
    let (counted, truth) = (run.fact("counted"), run.fact("true"));
    Ok(100.0 * counted.abs_diff(truth) as f64 / truth as f64)
}

pub fn pmuv3() -> Result<(), Failed> {
    let (baseline, ours) = overhead("aarch64", "arm-pmuv3", COUNTED, "-e cycles")?;
    let counting = Mode::new("counting", &format!("perf stat -o stat.txt -e {COUNTED}"));
    let mut theirs = Times::default();
    for _ in 0..timing::rounds() {
        time_on_the_host(&peer(), &counting, &mut theirs)?;
    }
    let [(ours, _), (theirs, jobs)] =
        [ours, theirs].map(|times| times.ratio(counting.label, &baseline, "idle"));
    row(
        "arm-pmuv3 added cost over QEMU's",
        (ours - 1.0) / (theirs - 1.0),
        ..0.25,
        &format!("QEMU's own PMU counting {theirs:.2}: {jobs}"),
    );
    row(
        "arm-pmuv3 count error, %",
        count_error(&Boot::new("aarch64", "arm-pmuv3").cpus(2))?,
        ..=0.001,
        &format!("QEMU's own PMU {:.1}", count_error(&peer())?),
    );
    Ok(())
}
