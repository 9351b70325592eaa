//! Findings on their way from a stock kernel to the user. Each rule's edges are in `src/check/`.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use libtest_mimic::{Failed, Trial};
use vpmu::check::{Entry, Hex, Record};

use crate::harness::{Boot, KERNELS, VPMU, ensure, matrix};

fn throttled(kernel: &str) -> Boot {
    let options = ["--strict", "--set=s390.sampling.max_interval=45000"];
    Boot::new("s390x", "s390-z15")
        .kernel(kernel)
        .options(options)
}

fn interval_bug_is_named_and_traced() -> Result<(), Failed> {
    let trace = tempfile::NamedTempFile::new()?;
    let boot = throttled("6.1").options([format!("--trace={}", trace.path().display())]);
    let run = boot.attempt("cpum_sf/interval.sh", &[])?;
    let finding = &run.report["findings"][0];
    let named = finding["rule"] == "s390.interval-out-of-range"
        && finding["severity"] == "error"
        && (finding["symbol"].as_str()).is_some_and(|name| name.starts_with("cpumsf_pmu_"));
    ensure!(
        named && run.status == Some(123),
        "{}{}",
        run.stderr,
        run.report
    );

    let (mut interrupts, mut swaps, mut refusals) = (0, 0, Vec::new());
    for line in fs::read_to_string(trace)?.lines() {
        match serde_json::from_str::<Record>(line)?.entry {
            Entry::Interrupt => interrupts += 1,
            Entry::Read(read) if read.register == "SDB.swap" => swaps += 1,
            Entry::Read(read) if read.register == "LSCTL" && read.value == Some(Hex(3)) => {
                refusals.push(read.pc.to_string());
            }
            _ => {}
        }
    }
    ensure!(
        interrupts == run.reported("/interrupts/raised")?
            && swaps > 0
            && refusals.first().is_some_and(|pc| finding["pc"] == *pc),
        "the trace has {interrupts} interrupts, {swaps} swaps and refusals at {refusals:?}: {}",
        run.report
    );
    Ok(())
}

fn fixed_kernel_breaks_no_rule() -> Result<(), Failed> {
    let run = throttled("6.12").run("cpum_sf/interval.sh", &[])?;
    ensure!(
        run.fact("throttles") >= 2,
        "too few throttles: {}",
        run.stdout
    );
    Ok(())
}

/// Sends a packet of gdb's remote protocol, and returns the next that starts with `reply`.
fn exchange(gdb: &mut TcpStream, packet: &str, reply: &str) -> Result<String, Failed> {
    let sum = packet.bytes().fold(0, u8::wrapping_add);
    write!(gdb, "+${packet}#{sum:02x}")?;
    for received in BufReader::with_capacity(1, gdb).split(b'#') {
        let received = String::from_utf8(received?)?;
        if let Some((_, rest)) = received.split_once(&format!("${reply}")) {
            return Ok(rest.to_owned());
        }
    }
    Err(format!("the stub did not answer {packet}").into())
}

fn break_on_holds_the_guest_for_gdb() -> Result<(), Failed> {
    const SCRIPT: &str = r"modprobe msr
        printf '\0\0\0\0\0\0\0\200' | dd of=/dev/cpu/0/msr bs=8 seek=$((0xc001020a)) oflag=seek_bytes status=none";
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
        .local_addr()?
        .port();
    let page = tempfile::Builder::new().suffix(".html").tempfile()?;
    let mut vpmu = Command::new(VPMU)
        .args([
            "run",
            "--pmu=amd-zen4",
            "--timeout=300",
            "--break-on=x86.reserved-bits",
        ])
        .args([
            format!("--gdb={port}"),
            format!("--report={}", page.path().display()),
        ])
        .args(["--", "sh", "-c", SCRIPT])
        .stdin(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let (mut stderr, mut said) = (BufReader::new(vpmu.stderr.take().unwrap()), String::new());
    while !said.contains("stopped for gdb") {
        ensure!(
            stderr.read_line(&mut said)? != 0,
            "it never stopped: {said}"
        );
    }

    // Attaching would stop the guest too, so it first gets time to run on.
    std::thread::sleep(Duration::from_secs(3));
    let mut gdb = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    gdb.set_read_timeout(Some(Duration::from_secs(120)))?;
    exchange(&mut gdb, "?", "T05")?;
    // RCX is the third register, and still names the MSR.
    let registers = exchange(&mut gdb, "g", "")?;
    exchange(&mut gdb, "D", "OK")?;
    stderr.read_to_string(&mut said)?;
    ensure!(
        vpmu.wait()?.success(),
        "without --strict, a finding is no failure: {said}"
    );
    ensure!(
        registers.get(32..40) == Some("0a0201c0"),
        "it stopped with {registers}"
    );

    let page = fs::read_to_string(page)?;
    for text in [
        "x86.reserved-bits",
        "write PerfEvtSel5",
        "in native_write_msr_safe+",
        "from __wrmsr_safe_on_cpu+",
    ] {
        ensure!(page.contains(text), "the page lacks {text}: {said}");
    }
    Ok(())
}

/// The harness fails a run that has an `error` finding.
fn no_false_alarms(boot: Boot) -> Result<(), Failed> {
    let run = boot.run("repeats.sh", &["20"])?;
    // s390 alerts only when a block is full, and a short job's samples are collected before that.
    let samples = run.reported(match boot.arch {
        "s390x" => "/sampling/samples_written",
        _ => "/interrupts/delivered",
    })?;
    ensure!(samples > 0, "nothing was sampled: {}", run.report);
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        Trial::test(
            "rules::interval_bug_is_named_and_traced",
            interval_bug_is_named_and_traced,
        ),
        Trial::test(
            "rules::fixed_kernel_breaks_no_rule",
            fixed_kernel_breaks_no_rule,
        ),
        Trial::test(
            "rules::break_on_holds_the_guest_for_gdb",
            break_on_holds_the_guest_for_gdb,
        ),
    ];
    for (arch, pmu, kernels) in [
        ("x86_64", "amd-zen2", &KERNELS[..]),
        ("x86_64", "amd-zen4", &KERNELS),
        ("x86_64", "intel-arch", &KERNELS),
        ("aarch64", "arm-pmuv3", &KERNELS),
        ("aarch64", "apple-m1", &KERNELS[1..2]),
        ("aarch64", "apple-m2", &KERNELS[1..2]),
        ("s390x", "s390-z15", &KERNELS[..2]),
    ] {
        let name = format!("rules::no_false_alarms::{pmu}");
        let boot = Boot::new(arch, pmu).cpus(2);
        trials.extend(matrix(&name, &boot, kernels, &[], no_false_alarms));
    }
    trials
}
