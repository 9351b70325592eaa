//! What a PMU costs a guest on two vCPUs: idle, counting and sampling.

use libtest_mimic::Failed;

use crate::harness::Boot;
use crate::timing::{rounds, row};
use crate::turns::{Contender, Guest, JOBS, Times};

const LINES: u32 = 10_000;
const CPUS: u32 = 2;

// The order of the contenders.
const NONE: usize = 0;
const COUNTING: usize = 2;
const PEER: usize = 4;

/// Prints the ratios to a guest with no PMU, and that of a `peer` that counts the same events.
fn compare(boot: Boot, counted: &str, sampled: &str, peer: Option<Boot>) -> Result<(), Failed> {
    let counting = format!("perf stat -o stat.txt -e {counted}");
    let sampling = format!("perf record -q -B -N --no-bpf-event -o perf.data {sampled}");
    let modes = [
        ("idle", "", 1.03),
        ("counting", &counting, 1.25),
        ("sampling", &sampling, 1.30),
    ];
    let start = |boot: &Boot, wrapper| Guest::start(&boot.clone().cpus(CPUS), LINES, CPUS, wrapper);
    let mut guests = vec![start(&Boot::new(boot.arch, "none"), "")?];
    for (_, wrapper, _) in modes {
        guests.push(start(&boot, wrapper)?);
    }
    guests.extend(
        peer.as_ref()
            .map(|peer| start(peer, &counting))
            .transpose()?,
    );

    let mut contenders: Vec<&mut dyn Contender> = guests.iter_mut().map(|it| it as _).collect();
    let times = Times::measure(&mut contenders, &JOBS, 3 * rounds())?;
    for (index, (label, _, target)) in (NONE + 1..).zip(modes) {
        let (ratio, detail) = times.ratio(index, NONE);
        row(&format!("{} {label}", boot.pmu), ratio, ..=target, &detail);
    }
    if peer.is_some() {
        let [(ours, _), (theirs, jobs)] = [COUNTING, PEER].map(|index| times.ratio(index, NONE));
        row(
            &format!("{} added cost over QEMU's", boot.pmu),
            (ours - 1.0) / (theirs - 1.0),
            ..0.25,
            &format!("QEMU's own PMU counting {theirs:.2}: {jobs}"),
        );
    }
    Ok(())
}

pub fn amd() -> Result<(), Failed> {
    let boot = Boot::new("x86_64", "amd-zen4");
    compare(boot, "instructions,cycles,branches", "-e cycles", None)
}

pub fn s390() -> Result<(), Failed> {
    let boot = Boot::new("s390x", "s390-z15");
    compare(boot, "instructions,cycles", "-e rB0000 -c 50000", None)
}

/// PMUv3, beside QEMU's own, which counts instructions only with `-icount`.
pub fn pmuv3() -> Result<(), Failed> {
    let arguments = ["-cpu", "cortex-a76,pmu=on", "-icount", "shift=0"];
    let arguments = arguments.map(|argument| format!("--qemu-arg={argument}"));
    let ours = Boot::new("aarch64", "arm-pmuv3");
    let peer = Boot::new("aarch64", "none").options(arguments);
    let events = "instructions,cycles";
    compare(ours.clone(), events, "-e cycles", Some(peer.clone()))?;
    row(
        "arm-pmuv3 count error, %",
        count_error(ours)?,
        ..=0.001,
        &format!("QEMU's own PMU {:.1}", count_error(peer)?),
    );
    Ok(())
}

/// The error in `instructions:u` beside a busy vCPU, in percent.
fn count_error(boot: Boot) -> Result<f64, Failed> {
    let run = boot.cpus(CPUS).run("arm64/beside.sh", &[])?;
    let (counted, truth) = (run.fact("counted"), run.fact("true"));
    Ok(100.0 * counted.abs_diff(truth) as f64 / truth as f64)
}
