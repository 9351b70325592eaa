//! The s390 CPU-measurement facilities under TCG.

use std::fs;
use std::process::{Command, Stdio};

use libtest_mimic::{Failed, Trial};

use crate::harness::{Boot, Run, VPMU, ensure, full, matrix, sampling_fails_without_a_pmu};

const KERNELS: [&str; 2] = ["6.1", "6.12"];

/// The report's account of the samples, once it has been found to balance.
pub struct Books {
    ring_blocks: u64,
    written: u64,
    lost: u64,
}

pub fn books(run: &Run) -> Result<Books, Failed> {
    let reported = |key: &str| run.reported(&format!("/sampling/{key}"));
    let (written, lost) = (reported("samples_written")?, reported("samples_lost")?);
    ensure!(
        reported("samples_due")? == written + lost,
        "the books do not balance: {}",
        run.report
    );
    let samples = run.fact("samples");
    ensure!(
        (1..=written).contains(&samples),
        "perf has {samples} samples of {written} written"
    );
    Ok(Books {
        ring_blocks: reported("ring_blocks")?,
        written,
        lost,
    })
}

/// With a driver that keeps up, perf gets all that the device took.
fn expect_no_loss(run: &Run, blocks: u64) -> Result<(), Failed> {
    let (books, samples) = (books(run)?, run.fact("samples"));
    ensure!(
        books.lost == 0 && books.written - samples <= books.written / 100,
        "perf has {samples} samples from {}",
        run.report
    );
    ensure!(
        books.ring_blocks == blocks,
        "not {blocks} blocks: {}",
        run.report
    );
    let (taken, delivered) = (run.fact("alerts"), run.reported("/interrupts/delivered")?);
    ensure!(
        taken == delivered,
        "the guest took {taken} of {delivered} alerts"
    );
    Ok(())
}

fn counters(boot: Boot) -> Result<(), Failed> {
    let run = boot
        .options(["--package", "s390-tools"])
        .run("cpum_cf/counters.sh", &[])?;
    run.expect_provenance("instructions", "exact")?;
    run.expect_provenance("cycles", "modelled")?;
    run.expect_provenance("r2", "unavailable")
}

fn profile(boot: Boot) -> Result<(), Failed> {
    // The first four have each pair of choices.
    let ways = [
        "rB0000:-c50021:",
        "rB0000:-F4000:-a",
        "cycles:-c50021:-a",
        "cycles:-F4000:",
        "rB0000:-c50021:-a",
        "rB0000:-F4000:",
        "cycles:-c50021:",
        "cycles:-F4000:-a",
    ];
    let ways = if full() { &ways } else { &ways[..4] };
    expect_no_loss(&boot.run("cpum_sf/profile.sh", ways)?, 16)
}

fn ring_at_20_khz(boot: Boot) -> Result<(), Failed> {
    let run = boot.run("cpum_sf/ring.sh", &["20000"])?;
    let (due, cycles) = (
        run.reported("/sampling/samples_due")?,
        run.reported("/sampling/cycles")?,
    );
    // Each vCPU may be part of the way through an interval.
    ensure!(
        (due..due + u64::from(boot.cpus)).contains(&(cycles / 10_000)),
        "{due} samples were due in {cycles} cycles"
    );
    expect_no_loss(&run, 17)
}

/// Runs a script that fills the ring.
fn overrun(boot: Boot, script: &str) -> Result<(), Failed> {
    let run = boot.run(script, &[])?;
    ensure!(books(&run)?.lost > 0, "nothing was lost: {}", run.report);
    Ok(())
}

/// Boots a program of its own in place of Linux, which reports on the console.
fn bare_machine() -> Result<(), Failed> {
    let folder = tempfile::tempdir()?;
    let (image, console) = (folder.path().join("image"), folder.path().join("console"));
    let built = Command::new("s390x-linux-gnu-gcc")
        .current_dir(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/guest-tests/cpum_sf/bare"
        ))
        .args([
            "-O1",
            "-march=z13",
            "-msoft-float",
            "-ffreestanding",
            "-nostdlib",
            "-static",
        ])
        .args([
            "-fno-pie",
            "--param=min-pagesize=0",
            "-Wall",
            "-Wextra",
            "-Werror",
        ])
        .args([
            "-Wl,--build-id=none",
            "-Timage.ld",
            "start.S",
            "checks.c",
            "-o",
        ])
        .arg(&image)
        .status()?;
    ensure!(built.success(), "the program did not build");
    let output = Command::new(VPMU)
        .args([
            "run",
            "--pmu=s390-z15",
            "--cpus=2",
            "--timeout=300",
            "--kernel",
        ])
        .arg(&image)
        .arg("--console")
        .arg(&console)
        .args(["--", "true"])
        .stdin(Stdio::null())
        .output()?;
    let checks: String = fs::read_to_string(console).unwrap_or_default();
    // It runs no command, which is a failure to `vpmu run`, but must not be a time-out.
    let stopped = output.status.code() == Some(125);
    ensure!(
        stopped && checks.contains("finished") && !checks.contains("FAIL"),
        "{checks}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let boot = Boot::new("s390x", "s390-z15");
    [
        vec![
            sampling_fails_without_a_pmu("s390x", "cycles"),
            Trial::test("s390-z15::bare_machine", bare_machine),
        ],
        matrix(
            "s390-z15::counters",
            &boot,
            &KERNELS,
            &[("6.12", 2)],
            counters,
        ),
        matrix(
            "s390-z15::profile",
            &boot,
            &KERNELS,
            &[("6.12", 2)],
            profile,
        ),
        matrix(
            "s390-z15::ring",
            &boot,
            &KERNELS,
            &[("6.1", 1)],
            ring_at_20_khz,
        ),
        matrix("s390-z15::stress", &boot, &KERNELS, &[("6.1", 2)], |boot| {
            overrun(boot, "cpum_sf/stress.sh")
        }),
        // Debian's 6.12 keeps a mutex when it opens a diagnostic event, and hangs.
        matrix(
            "s390-z15::diagnostic",
            &boot,
            &["6.1"],
            &[("6.1", 1)],
            |boot| overrun(boot, "cpum_sf/diagnostic.sh"),
        ),
    ]
    .into_iter()
    .flatten()
    .collect()
}
