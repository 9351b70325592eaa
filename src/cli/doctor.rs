//! `vpmu doctor`.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use anyhow::Result;
use strum::VariantArray;

use super::backend::kvm;
use super::cache::Cache;
use super::debian;
use super::image::kernel;
use super::image::qemu::Qemu;
use super::output::table;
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
    let kvm = kvm::usable().map_or_else(|error| format!("no: {error:#}"), |()| "yes".to_owned());
    rows.push(["kvm".to_owned(), kvm]);
    rows.push(["host counters".to_owned(), host_counters()]);
    Ok(table(rows))
}

fn signatures() -> &'static str {
    match Command::new("gpgv").arg("--version").output() {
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
