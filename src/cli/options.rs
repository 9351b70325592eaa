//! The options that describe a guest.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::num::NonZeroU16;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueEnum, ValueHint};

use crate::profile::Arch;

/// The most vCPUs that every machine type takes.
const MAX_CPUS: i64 = 64;
/// Every machine type has the address space for this much memory.
const MAX_MEMORY: u64 = 512 << 30;

/// What runs the guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Accel {
    /// KVM for the profile `host`, TCG for the rest.
    #[default]
    Auto,
    /// QEMU's emulator, with the device as a plugin.
    Tcg,
    /// The reference VMM on this host's KVM.
    Kvm,
    /// The reference VMM inside a TCG guest.
    NestedKvm,
}

/// The options that pick a PMU.
#[derive(Args, Clone, Default)]
pub struct PmuOptions {
    /// A built-in profile (see `vpmu list profiles`) or a profile file.
    #[arg(long, value_name = "PROFILE|FILE")]
    pub pmu: Option<OsString>,
    /// Override one key of the profile (repeatable).
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// The guest's architecture [default: the profile's, or else --root's or the host's].
    #[arg(long, value_name = "x86_64|aarch64|s390x", value_parser = arch)]
    pub arch: Option<Arch>,
    /// Inject a fault (see `vpmu list faults`; repeatable).
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = lower_case)]
    pub fault: Vec<String>,
    /// The seed of all that is left to chance.
    #[arg(long, value_name = "N", default_value_t)]
    pub seed: u64,
    /// Make the same command and seed give the same counts, samples and timestamps (one vCPU).
    #[arg(long)]
    pub deterministic: bool,
}

/// Everything that describes a run.
#[derive(Args, Clone, Default)]
pub struct RunOptions {
    /// The PMU.
    #[command(flatten)]
    pub hardware: PmuOptions,
    /// What runs the guest.
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub accel: Accel,
    /// A Debian series (6.1, 6.12, latest), a kernel file or its build folder [default: 6.12].
    #[arg(long, value_name = "SERIES|FILE|BUILD_DIR")]
    pub kernel: Option<OsString>,
    /// Use this perf in the guest instead of Debian's.
    #[arg(long, value_name = "FILE")]
    pub perf: Option<PathBuf>,
    /// An initramfs to unpack over the guest's files.
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,
    /// Text for the end of the kernel's command line (repeatable).
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub append: Vec<String>,
    /// Load one of the kernel's modules at boot (repeatable).
    #[arg(long, value_name = "NAME")]
    pub module: Vec<String>,
    /// The number of vCPUs.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=MAX_CPUS))]
    pub cpus: u8,
    /// The guest's memory, such as 512M or 2G [default: 512M, or 2G for --root, stat and
    /// record, plus room for its files].
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory: Option<u64>,
    /// Stop the guest this long after it starts, and exit 124.
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<Duration>,
    /// Set a variable for the command (repeatable).
    #[arg(long, value_name = "NAME=VALUE", value_parser = OsStringValueParser::new().try_map(assignment))]
    pub env: Vec<OsString>,
    /// Copy a file or folder into the guest, by default into its working folder (repeatable).
    #[arg(long, value_name = "HOST[:GUEST]", value_parser = OsStringValueParser::new().try_map(copy))]
    pub copy: Vec<Copy>,
    /// Add a Debian package, with its dependencies, to the guest (repeatable).
    #[arg(long, value_name = "NAME", value_parser = package)]
    pub package: Vec<String>,
    /// Give the guest the host's files, or this tree, as its root. What it changes stays in its memory.
    #[arg(long, value_name = "host|DIR", value_hint = ValueHint::DirPath)]
    pub root: Option<PathBuf>,
    /// Bring the guest's /out back into this folder.
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Write the guest's console, with the whole kernel log, to this file.
    #[arg(long, value_name = "FILE")]
    pub console: Option<PathBuf>,
    /// Write a report to this file: a page if it ends in .html, or else JSON.
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// How the driver is watched.
    #[command(flatten)]
    pub debug: DebugOptions,
    /// Use this QEMU.
    #[arg(long, value_name = "FILE")]
    pub qemu: Option<PathBuf>,
    /// Pass one more argument to QEMU (repeatable).
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub qemu_arg: Vec<OsString>,
    /// Use the kernel, userland and QEMU that this file pins. `vpmu fetch` writes it.
    #[arg(long, value_name = "FILE")]
    pub lock: Option<PathBuf>,
    /// Download nothing, and fail if the cache lacks something.
    #[arg(long)]
    pub offline: bool,
    /// The command and its arguments.
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl RunOptions {
    /// Whether `--report` names a page.
    pub fn wants_html(&self) -> bool {
        let extension = self.report.as_deref().and_then(Path::extension);
        extension.is_some_and(|extension| extension.eq_ignore_ascii_case("html"))
    }
}

/// The options that watch a driver.
#[derive(Args, Clone, Default)]
pub struct DebugOptions {
    /// Exit 123 if the guest kernel warns, or its driver breaks a rule of severity `error`.
    #[arg(long)]
    pub strict: bool,
    /// Write each access to the PMU and each interrupt to this file, as one JSON object a line.
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Let gdb attach on this port of 127.0.0.1, and turn KASLR off.
    #[arg(long, value_name = "PORT")]
    pub gdb: Option<NonZeroU16>,
    /// Stop the guest for gdb when it breaks this rule (see `vpmu list rules`).
    #[arg(long, value_name = "RULE", value_parser = lower_case)]
    pub break_on: Option<String>,
}

/// One `--copy`.
#[derive(Clone, Debug, PartialEq)]
pub struct Copy {
    /// The file or folder on the host.
    pub host: PathBuf,
    /// Its path in the guest or, with a final slash, the folder to put it in.
    pub guest: String,
}

fn lower_case(text: &str) -> Result<String, Infallible> {
    Ok(text.to_ascii_lowercase())
}

fn arch(text: &str) -> Result<Arch, &'static str> {
    text.parse()
        .map_err(|_| "expected x86_64, aarch64 or s390x")
}

/// Bytes, from a number of MiB or a number with the unit M or G.
fn size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let scale: u64 = match unit.trim().to_ascii_uppercase().as_str() {
        "" | "M" | "MB" | "MIB" => 1 << 20,
        "G" | "GB" | "GIB" => 1 << 30,
        _ => 0,
    };
    let bytes = number
        .parse()
        .ok()
        .and_then(|number| scale.checked_mul(number));
    bytes
        .filter(|bytes| (1..=MAX_MEMORY).contains(bytes))
        .ok_or("expected a whole number of M or G, such as 512M or 2G, up to 512G")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a number of seconds above zero")
}

fn assignment(text: OsString) -> Result<OsString, &'static str> {
    let bytes = text.as_bytes();
    let name = bytes
        .iter()
        .take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'_')
        .count();
    let valid = name > 0 && !bytes[0].is_ascii_digit() && bytes.get(name) == Some(&b'=');
    valid
        .then_some(text)
        .ok_or("expected NAME=VALUE, with letters, digits and _ in NAME")
}

fn package(text: &str) -> Result<String, &'static str> {
    let valid = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    };
    text.splitn(2, '/')
        .all(valid)
        .then(|| text.to_ascii_lowercase())
        .ok_or("expected a Debian package's NAME or NAME/SUITE")
}

/// A path may have colons of its own, so HOST is the longest part that exists.
fn copy(text: OsString) -> Result<Copy, &'static str> {
    let bytes = text.as_bytes();
    let host = |end| Path::new(OsStr::from_bytes(&bytes[..end]));
    let colons = memchr::memrchr_iter(b':', bytes);
    let end = [bytes.len()]
        .into_iter()
        .chain(colons)
        .find(|&end| host(end).exists());
    let end = end.ok_or("no such file or folder on the host")?;
    let guest = match bytes.get(end + 1..) {
        None | Some([]) => "./",
        Some(guest) => str::from_utf8(guest).map_err(|_| "the guest's path is not UTF-8")?,
    };
    Ok(Copy {
        host: host(end).to_owned(),
        guest: guest.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units_and_default_to_mebibytes() {
        assert_eq!(size("512"), Ok(512 << 20));
        assert_eq!(size("2g"), Ok(2 << 30));
        for bad in ["", "0", "G", "1.5G", "-1", "5K", "513G", "99999999999999G"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_colon_in_a_host_path_is_not_the_separator() {
        let folder = tempfile::tempdir().unwrap();
        let host = folder.path().join("a:b");
        std::fs::write(&host, "").unwrap();
        let parse = |suffix| copy(format!("{}{suffix}", host.display()).into()).unwrap();
        assert_eq!(
            parse(""),
            Copy {
                host: host.clone(),
                guest: "./".into()
            }
        );
        assert_eq!(
            parse(":/c:d"),
            Copy {
                host: host.clone(),
                guest: "/c:d".into()
            }
        );
    }
}
