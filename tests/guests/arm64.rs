//! The arm64 PMUs under TCG.

use std::process::{Command, Stdio};

use libtest_mimic::{Failed, Trial};
use serde_json::Value;

use crate::harness::{
    Boot, KERNELS, Run, VPMU, ensure, guest_tests, matrix, sampling_fails_without_a_pmu,
};

const ARCH: &str = "aarch64";

fn expect_exact_core(run: &Run) -> Result<(), Failed> {
    run.expect_interrupt_per_sample()?;
    // A level that falls while the guest has interrupts masked is never taken.
    let (taken, delivered) = (
        run.fact("interrupts"),
        run.reported("/interrupts/delivered")?,
    );
    ensure!(
        (delivered - delivered / 50..=delivered).contains(&taken),
        "the guest took {taken} of {delivered} interrupts"
    );
    run.expect_provenance("instructions", "exact")?;
    run.expect_provenance("branches", "exact")?;
    run.expect_provenance("cycles", "modelled")
}

fn pmuv3(boot: Boot) -> Result<(), Failed> {
    let run = boot.run("armv8_pmuv3/exact.sh", &[])?;
    expect_exact_core(&run)?;
    run.expect_provenance("loads", "exact")?;
    run.expect_provenance("exceptions-taken", "exact")
}

fn apple(boot: Boot) -> Result<(), Failed> {
    let core = if boot.pmu == "apple-m1" {
        "firestorm"
    } else {
        "avalanche"
    };
    let run = boot.run("apple_m1_cpu_pmu/exact.sh", &[core])?;
    expect_exact_core(&run)?;
    run.expect_provenance("branch-misses", "unavailable")
}

fn output_of(command: &mut Command) -> Result<String, Failed> {
    let output = command.stdin(Stdio::null()).output()?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(
        output.status.success(),
        "{command:?}: {}\n{stdout}{stderr}",
        output.status
    );
    Ok(stdout.into_owned())
}

/// Runs a driver folder's `bare.c` on a QEMU command line of our own, as `vpmu qemu-args` allows.
fn bare(folder: &str, pmu: &[&str], machine: &str) -> Result<(), Failed> {
    let program = tempfile::NamedTempFile::new()?;
    output_of(
        Command::new(format!("{ARCH}-linux-gnu-gcc"))
            .args(
                "-O1 -Wall -Wextra -Werror -march=armv8.2-a -mgeneral-regs-only -mstrict-align"
                    .split(' '),
            )
            .args(
                "-ffreestanding -nostdlib -static -fno-pie -Wl,-Ttext-segment=0x41000000 -o"
                    .split(' '),
            )
            .arg(program.path())
            .args(["arm64", folder].map(|folder| guest_tests().join(folder).join("bare.c"))),
    )?;
    let fetched =
        output_of(Command::new(VPMU).args(["fetch", "--json", "--pmu", "none", "--arch", ARCH]))?;
    let fetched: Value = serde_json::from_str(&fetched)?;
    let arguments = output_of(Command::new(VPMU).arg("qemu-args").args(pmu))?;
    let console = output_of(
        Command::new("sh")
            .args(["-c", &format!("exec timeout 300 \"$@\" {arguments}"), "sh"])
            .arg(fetched["qemu"].as_str().ok_or("fetch names no QEMU")?)
            .args("-nodefaults -display none -nic none -serial stdio -machine".split(' '))
            .args([machine, "-kernel"])
            .arg(program.path()),
    )?;
    ensure!(
        console.ends_with("finished\n") && !console.contains("FAIL"),
        "{console}"
    );
    Ok(())
}

fn kernel_builder_names_missing_tools() -> Result<(), Failed> {
    let nothing = tempfile::tempdir()?;
    std::os::unix::fs::symlink("/usr/bin/gpgv", nothing.path().join("gpgv"))?;
    let output = Command::new(VPMU)
        .args(["fetch", "--pmu", "apple-m1"])
        .envs(["PATH", "VPMU_CACHE_DIR"].map(|name| (name, nothing.path())))
        .output()?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.code() == Some(125) && message.contains("install bc bison flex gcc make"),
        "{message}"
    );
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        sampling_fails_without_a_pmu(ARCH, "cycles:u"),
        Trial::test(
            "apple-m1::kernel_builder_names_missing_tools",
            kernel_builder_names_missing_tools,
        ),
        Trial::test("apple-m1::bare", || {
            bare(
                "apple_m1_cpu_pmu",
                &["--pmu", "apple-m1"],
                "virt,gic-version=3",
            )
        }),
    ];
    for machine in [
        "gic-version=2",
        "gic-version=3",
        "gic-version=4,virtualization=on",
    ] {
        trials.push(Trial::test(
            format!("arm-pmuv3::bare::{machine}"),
            move || {
                let pmu = ["--pmu", "arm-pmuv3", "--set", "arm64.pmuv3.counters=4"];
                bare("armv8_pmuv3", &pmu, &format!("virt,{machine}"))
            },
        ));
    }

    let boot = Boot::new(ARCH, "arm-pmuv3");
    let on = |machine: &str| {
        boot.clone()
            .options(["--qemu-arg=-machine", "--qemu-arg", machine])
    };
    let oldest = on("gic-version=2").options(["--set", "arm64.pmuv3.version=v3.0"]);
    trials.extend(matrix(
        "arm-pmuv3",
        &boot,
        &KERNELS,
        &[("latest", 2)],
        pmuv3,
    ));
    trials.extend(matrix(
        "arm-pmuv3::v3.0-gicv2",
        &oldest,
        &["6.1"],
        &[],
        pmuv3,
    ));
    trials.extend(matrix(
        "arm-pmuv3::el2",
        &on("virtualization=on"),
        &["6.12"],
        &[],
        pmuv3,
    ));
    // Each series is another kernel to build.
    for (pmu, cpus) in [("apple-m1", 2), ("apple-m2", 1)] {
        trials.extend(matrix(
            pmu,
            &Boot::new(ARCH, pmu),
            &["6.12"],
            &[("6.12", cpus)],
            apple,
        ));
    }
    trials
}
