//! `vpmu stat` and `vpmu record`, timed as whole commands.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use libtest_mimic::Failed;

use crate::desk::Desk;
use crate::harness::ensure;
use crate::timing::{rounds, row, seconds};

/// How long Cachegrind is to take over a job, with some to spare.
const LONG: f64 = 34.0;
/// The lines of text on which its speed is found.
const TRIAL_LINES: f64 = 40_000.0;

/// Until a program that prints at once has printed, and until the table is out.
pub fn start() -> Result<(), Failed> {
    let desk = Desk::new()?;
    let (mut first, mut whole, mut plain) = (f64::MAX, f64::MAX, f64::MAX);
    for _ in 0..3 * rounds() {
        let start = Instant::now();
        let mut stat = desk.command("vpmu stat --root host ./workload text 1");
        let mut stat = stat.stderr(Stdio::piped()).spawn()?;
        let mut said = stat.stderr.take().ok_or("it has no standard error")?;
        said.read_exact(&mut [0])?;
        first = first.min(start.elapsed().as_secs_f64());
        io::copy(&mut said, &mut io::sink())?;
        ensure!(stat.wait()?.success(), "vpmu stat failed");
        whole = whole.min(start.elapsed().as_secs_f64());
        plain = plain.min(seconds(&mut desk.command("vpmu run true"))?);
    }
    let detail = format!("{whole:.2} s in all; vpmu run true takes {plain:.2} s");
    row(
        "stat, to the program's first output, s",
        first,
        ..2.0,
        &detail,
    );
    Ok(())
}

/// The most memory that `vpmu` had, and QEMU, in MiB.
fn peaks(mut command: Command) -> Result<[f64; 2], Failed> {
    let mut child = command.spawn()?;
    let (own, mut peaks) = (child.id().to_string(), HashMap::new());
    while child.try_wait()?.is_none() {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let children = read(format!("/proc/{own}/task/{own}/children"));
        for process in children.split_whitespace().chain([own.as_str()]) {
            let status = read(format!("/proc/{process}/status"));
            let peak = status.lines().find_map(|it| it.strip_prefix("VmHWM:"));
            if let Some(peak) = peak.and_then(|it| it.split_whitespace().next()) {
                peaks.insert(process == own, peak.parse::<f64>()? / 1024.0);
            }
        }
        thread::sleep(Duration::from_millis(20));
    }
    ensure!(
        child.wait()?.success() && peaks.len() == 2,
        "{command:?} failed"
    );
    Ok([peaks[&true], peaks[&false]])
}

pub fn memory() -> Result<(), Failed> {
    let desk = Desk::new()?;
    let stat = |root| format!("vpmu stat --root {root} ./workload loop 1000000");
    let small = peaks(desk.command(&stat(".")))?;
    let large = peaks(desk.command(&stat("host")))?;
    row(
        "memory, host's root to one file",
        large.iter().sum::<f64>() / small.iter().sum::<f64>(),
        ..=1.05,
        &format!("vpmu and QEMU take {large:.0?} MiB against {small:.0?}"),
    );
    Ok(())
}

pub fn cachegrind() -> Result<(), Failed> {
    let desk = Desk::new()?;
    let peer = "valgrind --tool=cachegrind --cache-sim=no --cachegrind-out-file=/dev/null";
    // Blocks make the work proportional to the input, and give each thread its share.
    let job = |threads| format!("xz -T{threads} --block-size=1MiB -k -f input");
    desk.write_text(TRIAL_LINES)?;
    let trial = seconds(&mut desk.command(&format!("{peer} {}", job(1))))?;
    let idle = seconds(&mut desk.command(&format!("{peer} xz --version")))?;
    desk.write_text(TRIAL_LINES * LONG / (trial - idle))?;

    for (threads, target) in [(1, 1.2), (2, 2.0)] {
        let stat = format!("vpmu stat --root host --cpus {threads} -e instructions:u");
        let ways = [peer, &stat, &format!("{stat} --pmu none"), ""];
        let [peer, ours, none, native] =
            desk.best(ways.map(|it| format!("{it} {}", job(threads))))?;
        row(
            &format!("Cachegrind to stat, xz -T{threads}"),
            peer / ours,
            target..,
            &format!(
                "{peer:.1} s against {ours:.1} s; --pmu none {none:.1} s, native {native:.1} s"
            ),
        );
    }
    Ok(())
}
