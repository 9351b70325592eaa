//! `vpmu doctor`.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use strum::VariantArray;

use super::backend::kvm;
use super::cache::Cache;
use super::image::qemu::Qemu;
use super::image::{build, kernel};
use super::output::table;
use super::{debian, host};
use crate::profile::Arch;

/// `vpmu doctor`.
pub fn text() -> Result<String> {
    let mut rows = vec![
        [
            "cache".to_owned(),
            Cache::locate()?.root().display().to_string(),
        ],
        ["mirror".to_owned(), debian::mirror_url()],
        ["signatures".to_owned(), signatures().to_owned()],
    ];
    for &arch in Arch::VARIANTS {
        let qemu = Qemu::on_host(arch).map_or_else(
            |_| "Debian's QEMU, fetched on first use".to_owned(),
            |qemu| qemu.program.display().to_string(),
        );
        rows.push([
            format!("tcg {arch}"),
            format!(
                "yes, with {qemu}; kernels {}",
                kernel::series(arch).join(", ")
            ),
        ]);
    }
    rows.push(["kvm".to_owned(), answer(kvm::usable())]);
    rows.push(["host counters".to_owned(), host_counters()]);
    for &arch in Arch::VARIANTS {
        let compiler = host::require([host::compiler(arch)]);
        rows.push([format!("vpmu test {arch}"), answer(compiler)]);
    }
    rows.push(["apple kernels".to_owned(), answer(build::check_tools())]);
    rows.push(["scripts/test".to_owned(), answer(test_tools())]);
    Ok(table(rows))
}

fn answer(check: Result<()>) -> String {
    check.map_or_else(|error| format!("no: {error:#}"), |()| "yes".to_owned())
}

/// Asks the script that has the list what the project's own tests lack.
fn test_tools() -> Result<()> {
    let script = include_str!("../../scripts/install-tools");
    let output = Command::new("bash")
        .args(["-c", script, "install-tools", "--check"])
        .output()
        .context("cannot run bash")?;
    let lacking = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), lacking.trim().replace('\n', " "));
    Ok(())
}

fn signatures() -> &'static str {
    match which::which("gpgv") {
        Ok(_) => "yes, with gpgv",
        Err(_) => "no, so nothing can be fetched: install the package gpgv or gnupg",
    }
}

fn host_counters() -> String {
    let is_core_pmu =
        |name: &[u8]| name == b"cpu" || name == b"cpu_core" || name.starts_with(b"armv");
    let mut devices = fs::read_dir("/sys/bus/event_source/devices")
        .into_iter()
        .flatten()
        .flatten();
    if !devices.any(|device| is_core_pmu(device.file_name().as_bytes())) {
        return "no: the host has no PMU, so KVM guests get only cycles, modelled from run time"
            .to_owned();
    }
    let paranoid = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    match paranoid.trim().parse::<i32>() {
        Ok(level @ 2..) if !rustix::process::geteuid().is_root() => {
            format!(
                "no: kernel.perf_event_paranoid is {level}. Set it to 1 with sysctl, or grant CAP_PERFMON"
            )
        }
        _ => "yes".to_owned(),
    }
}
