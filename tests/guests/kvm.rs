//! The KVM adapter and the reference VMM under stock kernels, in the nested rig.

use std::fs::{self, File};
use std::process::Command;
use std::time::Instant;

use libtest_mimic::{Failed, Trial};
use serde_json::Value;

use crate::harness::{Boot, Run, VPMU, ensure, full};

/// A kernel, its vCPUs, the profile, the source, the RDPMC strategy and a kernel argument.
const CELLS: [(&str, u32, &str, &str, &str, &str); 6] = [
    ("6.1", 1, "amd-zen2", "runtime", "breakpoint", ""),
    ("6.12", 2, "host", "auto", "patch", ""),
    ("6.1", 2, "amd-zen2", "perf", "patch", "clearcpuid=smap"),
    ("6.12", 1, "amd-zen4", "perf", "breakpoint", "pti=on"),
    ("latest", 1, "host", "perf", "patch", "pti=on"),
    (
        "latest",
        2,
        "host",
        "runtime",
        "breakpoint",
        "clearcpuid=smap",
    ),
];
/// How many of them run by default.
const USUAL_CELLS: usize = 2;

/// A boot in the nested rig, with that source and `RDPMC` strategy.
pub fn nested(pmu: &'static str, source: &str, rdpmc: &str) -> Boot {
    Boot::new("x86_64", pmu).options([
        "--accel=nested-kvm".to_owned(),
        format!("--set=kvm.source={source}"),
        format!("--set=kvm.rdpmc={rdpmc}"),
    ])
}

fn amd_core(boot: &Boot, source: &str) -> Result<(), Failed> {
    let (script, cycles, instructions) = match source {
        "runtime" => ("kvm/modelled.sh", "modelled", "unavailable"),
        _ => ("kvm/measured.sh", "measured", "measured"),
    };
    let run = boot.run(script, &[if boot.pmu == "amd-zen2" { "0" } else { "2" }])?;
    run.expect_interrupt_per_sample()?;
    run.expect_provenance("cycles", cycles)?;
    run.expect_provenance("instructions", instructions)
}

/// The first kernel is a bzImage, with KASLR, and the second runs without SMAP.
fn counting_survives_kexec(rdpmc: &str) -> Result<(), Failed> {
    let paths = Command::new(VPMU).args(["fetch", "--json"]).output()?;
    let paths: Value = serde_json::from_slice(&paths.stdout)?;
    let kernel = paths["kernel"].as_str().ok_or("no kernel")?;
    let boot = nested("host", "runtime", rdpmc).kernel(kernel);
    let boot = boot.options(["--copy", &format!("{kernel}:/vmlinuz")]);
    let Run { stdout, .. } = boot.run("kvm/kexec.sh", &[])?;
    ensure!(stdout.contains("ok smap"), "no second kernel:\n{stdout}");
    Ok(())
}

fn streams_pass_through_and_there_is_no_pmu() -> Result<(), Failed> {
    let folder = tempfile::tempdir()?;
    let path = |name| folder.path().join(name);
    // More than the guest takes in one piece.
    let data: Vec<u8> = (0..=255).cycle().take(20_000).collect();
    fs::write(path("data"), &data)?;
    let script = "cat >data; cat data; cat data >&2; cp data /out/; echo '<3>logged' >/dev/kmsg
        dmesg | grep -q 'Performance Events:.*software events only' && exit 42";
    let output = Command::new(VPMU)
        .args(["run", "--accel=nested-kvm", "--pmu=none", "--timeout=900"])
        .args([
            "--out".into(),
            path("out"),
            "--console".into(),
            path("console"),
        ])
        .args(["--", "sh", "-c", script])
        .stdin(File::open(path("data"))?)
        .output()?;
    ensure!(output.status.code() == Some(42), "{output:?}");
    ensure!(output.stdout == data, "standard output was changed");
    ensure!(output.stderr.ends_with(&data), "standard error was changed");
    ensure!(fs::read(path("out/data"))? == data, "/out was changed");
    let console = fs::read_to_string(path("console"))?;
    ensure!(console.contains("] logged\n"), "{console}");
    Ok(())
}

fn a_panic_stops_the_machine() -> Result<(), Failed> {
    // A crash exits 123 at the time-out too, so only the clock tells that the machine reset.
    const TIMEOUT: u64 = 600;

    let boot = nested("none", "auto", "patch");
    let boot = boot.options([
        "--append=rdinit=/missing",
        "--timeout",
        &TIMEOUT.to_string(),
    ]);
    let start = Instant::now();
    let Run { status, stderr, .. } = boot.attempt("none", &[])?;
    ensure!(
        status == Some(123) && stderr.contains("Kernel panic"),
        "{status:?}\n{stderr}"
    );
    ensure!(start.elapsed().as_secs() < TIMEOUT, "it ran on");
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        Trial::test("kvm::streams", streams_pass_through_and_there_is_no_pmu),
        Trial::test("kvm::panic", a_panic_stops_the_machine),
        Trial::test("kvm::kexec::patch", || counting_survives_kexec("patch")),
    ];
    let cells = if full() { CELLS.len() } else { USUAL_CELLS };
    for &(kernel, cpus, pmu, source, rdpmc, argument) in &CELLS[..cells] {
        let boot = nested(pmu, source, rdpmc).kernel(kernel).cpus(cpus);
        let boot = boot.options(["--append", argument]);
        let name = format!("kvm::{pmu}::linux-{kernel}::{cpus}-vcpu::{source}::{rdpmc}");
        trials.push(Trial::test(name, move || amd_core(&boot, source)));
    }
    if full() {
        trials.extend([
            Trial::test("kvm::kexec::breakpoint", || {
                counting_survives_kexec("breakpoint")
            }),
            Trial::test("kvm::default_frequency", || {
                let run = nested("host", "perf", "patch").run("kvm/frequency.sh", &[])?;
                run.expect_interrupt_per_sample()
            }),
        ]);
    }
    trials
}
