//! The fixed cost of a run, beside bare QEMU booting the same kernel to an empty init.

use std::process::Command;

use libtest_mimic::Failed;
use serde::Deserialize;

use crate::harness::{VPMU, workload};
use crate::timing::{rounds, row, seconds};

/// What `vpmu fetch --json` says.
#[derive(Deserialize)]
struct Fetched {
    qemu: String,
    machine: Vec<String>,
    append: String,
    kernel: String,
    vmlinux: String,
}

pub fn section() -> Result<(), Failed> {
    let options = ["--pmu", "amd-zen4"];
    let fetched = Command::new(VPMU)
        .args(["fetch", "--json"])
        .args(options)
        .output()?;
    let Fetched {
        qemu,
        machine,
        append,
        kernel,
        vmlinux,
    } = serde_json::from_slice(&fetched.stdout)?;

    let mut initramfs = tempfile::NamedTempFile::new()?;
    let init = (
        cpio::NewcBuilder::new("init").mode(0o100755),
        std::fs::File::open(workload("x86_64")?)?,
    );
    cpio::write_cpio([init].into_iter(), &mut initramfs)?;
    let bare = |kernel: &str, machine: &[String], append: &str| {
        let mut command = Command::new(&qemu);
        command.args([
            "-nodefaults",
            "-display",
            "none",
            "-nic",
            "none",
            "-no-reboot",
            "-m",
            "512",
        ]);
        command
            .args(["-serial", "null", "-kernel", kernel, "-initrd"])
            .arg(initramfs.path());
        command
            .args(machine)
            .args(["-append", &format!("{append} rdinit=/init -- reboot")]);
        command
    };
    let mut run = Command::new(VPMU);
    run.arg("run").args(options).args(["--", "true"]);

    let mut commands = [
        run,
        bare(&kernel, &[], "console=ttyS0 quiet"),
        bare(&vmlinux, &machine, &append),
    ];
    let mut best = [f64::MAX; 3];
    for _ in 0..3 * rounds() {
        for (command, best) in commands.iter_mut().zip(&mut best) {
            *best = best.min(seconds(command)?);
        }
    }
    let [run, plain, tuned] = best;
    for (name, bare) in [
        ("start, to bare QEMU", plain),
        ("start, to bare QEMU with our tuning", tuned),
    ] {
        row(
            name,
            run / bare,
            ..=1.2,
            &format!("{run:.2} s against {bare:.2} s"),
        );
    }
    Ok(())
}
