//! What runs a guest. A back end boots a kernel with some ports attached, and stops it when told.

pub mod kvm;
mod nested;
pub mod tcg;
mod tsc;

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::image::initramfs::INIT;
use super::image::kernel::Kernel;
use super::image::{Image, Images};
use super::options::{Accel, RunOptions};
use super::root;
use super::target::Target;
use super::transport::Transport;
use crate::check::{Finding, Report};
use crate::profile::Arch;

/// For every guest.
const KERNEL_ARGUMENTS: &str = concat!(
    // A panic stops the machine. A running watchdog would hold a counter.
    "panic=-1 printk.time=1 nmi_watchdog=0 hostname=vpmu ",
    // These skip slow work that a short-lived guest without a network has no use for.
    "audit=0 cryptomgr.notests init_on_alloc=0 initcall_blacklist=jent_mod_init lsm=capability retain_initrd",
);

/// For a guest that runs one program as root and traces nothing. It then starts and runs sooner.
pub const LEAN: &str = concat!(
    "mitigations=off initcall_blacklist=ftrace_check_for_weak_functions,param_sysfs_builtin_init,",
    "trace_eval_init,tracer_init_tracefs",
);

/// Interrupts are slow in a guest, so perf would lower its sample rate and put most samples just
/// after the tick that lifts its throttle. s390's driver does not time its interrupts.
const NO_THROTTLE: &str = "sysctl.kernel.perf_cpu_time_max_percent=0";

/// A machine to boot.
pub struct Launch<'a> {
    /// Its PMU and architecture.
    pub target: &'a Target,
    /// The user's options, for `cpus` and whatever else the back end honours.
    pub options: &'a RunOptions,
    /// Its kernel.
    pub kernel: &'a Kernel,
    /// Its initramfs.
    pub initramfs: &'a Path,
    /// Its memory, in bytes.
    pub memory: u64,
    /// The machine's ends of its ports. They must close when it stops, for whatever reason.
    pub ports: Vec<UnixStream>,
    /// Where its trace goes, if that is wanted.
    pub trace: Option<PathBuf>,
}

/// The kernel's command line. `machine` has the back end's own arguments, `console=` among them.
pub fn kernel_command_line(options: &RunOptions, arch: Arch, machine: &str) -> String {
    // Printing is slow, so unless the log is wanted only warnings and worse reach the console.
    // A deterministic run must not change when the user asks for its log.
    let all = options.console.is_some() || options.hardware.deterministic;
    let level = if all { 8 } else { 5 };
    // A debugger takes addresses from the kernel's file.
    let kaslr = options.debug.gdb.map_or("", |_| " nokaslr");
    let ours = format!("{machine}{kaslr} {KERNEL_ARGUMENTS} loglevel={level} rdinit={INIT}");
    let mut parts = vec![ours.as_str()];
    parts.extend((arch != Arch::S390x).then_some(NO_THROTTLE));
    parts.extend(options.root.as_ref().map(|_| root::KERNEL_ARGUMENTS));
    parts.extend(options.append.iter().map(String::as_str));
    parts.join(" ")
}

/// A way to run guests.
pub trait Backend {
    /// How the streams reach a guest that boots `kernel`.
    fn transport(&self, kernel: &Kernel) -> Transport;

    /// The cached images that the back end itself runs from.
    fn images(&self) -> Vec<&Image> {
        Vec::new()
    }

    /// Boots a machine. A guest's reboot or power-off must stop it.
    fn start(&self, launch: Launch) -> Result<Box<dyn Machine>>;
}

/// A machine that has been started.
pub trait Machine: Send {
    /// The findings so far, if they can be had while it runs.
    fn findings(&self) -> Vec<Finding> {
        Vec::new()
    }

    /// Stops the machine if it still runs, and says what its devices did.
    fn stop(self: Box<Self>) -> Result<Report>;
}

/// The back end for `target`.
pub fn select(
    target: &Target,
    options: &RunOptions,
    images: &mut Images,
) -> Result<Box<dyn Backend>> {
    ensure!(
        options.debug.gdb.is_none() || target.accel == Accel::Tcg,
        "--gdb needs --accel tcg"
    );
    match target.accel {
        Accel::Auto | Accel::Tcg => Ok(Box::new(tcg::Tcg::new(target.arch, options, images)?)),
        Accel::Kvm => Ok(Box::new(kvm::Kvm::new(target, options)?)),
        Accel::NestedKvm => Ok(Box::new(nested::Nested::new(target, options, images)?)),
    }
}
