//! The commands that boot nothing: `fetch`, `list`, `kconfig`, `qemu-args` and `doctor`.

use std::fmt::Write;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde_json::{Value, json};
use strum::VariantArray;

use super::backend::tcg::{self, Board, Tcg};
use super::backend::{self, kernel_command_line, kvm};
use super::cache::Cache;
use super::debian::lock::Lock;
use super::image::qemu::Qemu;
use super::image::{Images, initramfs, kconfig, kernel};
use super::options::{Accel, PmuOptions, RunOptions};
use super::{debian, debug, quote};
use crate::check::Rule;
use crate::fault::{FAULTS, Fault};
use crate::profile::{self, Arch, Profile};
use crate::source;

/// `vpmu fetch`.
#[derive(Args)]
pub struct Fetch {
    /// Print JSON, which also has the arguments that boot the kernel on bare QEMU.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: RunOptions,
}

impl Fetch {
    /// Fetches, and says where things are.
    pub fn text(&self) -> Result<String> {
        let options = &self.options;
        let target = options.target()?;
        let cache = Cache::locate()?;
        let lock = options.lock.as_deref().map(Lock::extend).transpose()?;
        let mut images = Images::with_lock(&cache, options, lock);
        let kernel = images.kernel_for(&target, options.kernel.as_deref())?;
        let userland = images.userland(target.arch, &options.package)?;
        if target.accel == Accel::NestedKvm {
            backend::select(&target, options, &mut images)?;
        }
        let tcg = (target.accel != Accel::Kvm)
            .then(|| Tcg::new(target.arch, options, &mut images))
            .transpose()?;
        images.lock.as_ref().map(Lock::save).transpose()?;
        let paths = [
            ("kernel", Some(kernel.file)),
            ("vmlinux", kernel.vmlinux),
            ("userland", Some(userland.folder.join(initramfs::USERLAND))),
            ("qemu", tcg.map(|tcg| tcg.qemu.program)),
        ];
        let paths = paths
            .into_iter()
            .filter_map(|(key, path)| Some((key, path?.display().to_string())));
        if !self.json {
            return Ok(table(paths.map(|(key, path)| [key.to_owned(), path])));
        }
        let board = Board::of(target.arch);
        let mut json: Value = paths.collect();
        json["machine"] =
            json!([board.qemu, &["-cpu", &target.profile.qemu_cpu(target.arch)]].concat());
        json["append"] = json!(kernel_command_line(options, board.kernel));
        Ok(serde_json::to_string_pretty(&json)?)
    }
}

/// `vpmu list`.
#[derive(Args)]
pub struct List {
    /// What to list.
    #[arg(value_enum, default_value = "profiles")]
    topic: Topic,
    /// Print JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hardware: PmuOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum Topic {
    /// The built-in profiles.
    Profiles,
    /// The events of --pmu, and where their counts come from under TCG.
    Events,
    /// The faults, or those that fit --pmu. The JSON says what a correct driver does under each.
    Faults,
    /// The rules, or those that fit --pmu. The JSON has each one's reason and hint.
    Rules,
}

impl List {
    /// The list, as a table or as JSON.
    pub fn text(&self) -> Result<String> {
        let mut rows = Vec::new();
        let keys = match self.topic {
            Topic::Profiles => {
                for name in profile::builtin_names() {
                    let profile = Profile::load(name, &[])?;
                    let arch = profile
                        .arch
                        .map_or("any".to_owned(), |arch| arch.to_string());
                    rows.push([name.to_owned(), arch, profile.description]);
                }
                ["name", "arch", "description"]
            }
            Topic::Events => {
                let target = self.hardware.target(Accel::Tcg)?;
                for (code, event) in target.profile.events() {
                    rows.push([
                        event.to_string(),
                        format!("r{code:x}"),
                        source::tcg::provenance(target.arch, event).to_string(),
                    ]);
                }
                for (code, event) in target.profile.x86.shared_events() {
                    let provenance = source::tcg::provenance(target.arch, event.basis()[0]);
                    rows.push([event.to_string(), code, provenance.to_string()]);
                }
                ["name", "code", "provenance"]
            }
            Topic::Faults => return self.faults(),
            Topic::Rules => return self.rules(),
        };
        if self.json {
            let objects: Vec<Value> = rows
                .into_iter()
                .map(|row| keys.into_iter().zip(row).collect())
                .collect();
            return Ok(serde_json::to_string_pretty(&objects)?);
        }
        Ok(table([keys.map(str::to_uppercase)].into_iter().chain(rows)))
    }

    fn rules(&self) -> Result<String> {
        let named = self.hardware.pmu.as_ref();
        let target = named
            .map(|_| self.hardware.target(Accel::Auto))
            .transpose()?;
        let rules = debug::rules(target.as_ref().map(|target| &target.profile));
        if self.json {
            let object = |rule: Rule| {
                json!({
                    "id": rule, "severity": rule.severity(), "description": rule.summary(),
                    "reason": rule.reason(), "hint": rule.hint(),
                })
            };
            return Ok(serde_json::to_string_pretty(
                &rules.map(object).collect::<Value>(),
            )?);
        }
        let rows = rules.map(|rule| {
            [
                rule.to_string(),
                rule.severity().to_string(),
                rule.summary().to_owned(),
            ]
        });
        let heading = ["ID", "SEVERITY", "DESCRIPTION"].map(String::from);
        Ok(table([heading].into_iter().chain(rows)))
    }

    fn faults(&self) -> Result<String> {
        let mut faults: Vec<&Fault> = FAULTS.iter().collect();
        if self.hardware.pmu.is_some() {
            let profile = self.hardware.target(Accel::Auto)?.profile;
            faults.retain(|fault| fault.fits(&profile));
        }
        let builtin = profile::builtin_names().map(|name| Ok((name, Profile::load(name, &[])?)));
        let builtin: Vec<_> = builtin.collect::<Result<_>>()?;
        let (mut objects, mut rows) = (Vec::new(), Vec::new());
        for fault in faults {
            let fitting = builtin.iter().filter(|(_, profile)| fault.fits(profile));
            let mut object = serde_json::to_value(fault)?;
            object["profiles"] = fitting.map(|(name, _)| *name).collect();
            objects.push(object);
            let value = fault.value.as_ref();
            let default = value.map(|value| format!("{}={}", value.name, value.default));
            let default = default.unwrap_or_default();
            rows.push([fault.name.to_owned(), default, fault.summary.to_owned()]);
        }
        if self.json {
            return Ok(serde_json::to_string_pretty(&objects)?);
        }
        let heading = ["NAME", "DEFAULT", "DESCRIPTION"].map(String::from);
        Ok(table([heading].into_iter().chain(rows)))
    }
}

/// `vpmu qemu-args`: one line, quoted for a shell where that is needed.
pub fn qemu_args(options: &PmuOptions) -> Result<String> {
    let arguments = tcg::pmu_arguments(&options.target(Accel::Tcg)?, "".as_ref())?;
    let words: Vec<_> = arguments
        .iter()
        .map(|argument| quote(argument.as_bytes()))
        .collect();
    Ok(String::from_utf8(words.join(&b' '))?)
}

/// `vpmu kconfig`.
#[derive(Args)]
pub struct Kconfig {
    #[command(flatten)]
    hardware: PmuOptions,
    /// Add what the kernel needs for `vpmu run --root`.
    #[arg(long)]
    root: bool,
}

impl Kconfig {
    /// The fragment.
    pub fn text(&self) -> Result<String> {
        Ok(kconfig::fragment(&self.hardware.target(Accel::Tcg)?, self.root).join("\n"))
    }
}

/// `vpmu doctor`.
pub fn doctor() -> Result<String> {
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

fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let mut text = String::new();
    for row in &rows {
        let cells: Vec<_> = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:0$}", width(column)))
            .collect();
        let _ = writeln!(text, "{}", cells.join("  ").trim_end());
    }
    text
}
