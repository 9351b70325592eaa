//! The reference VMM, on this host's KVM.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};

use super::{Backend, Launch, Machine, kernel_command_line};
use crate::check::{Finding, JsonLines, Monitor, Report};
use crate::cli::host;
use crate::cli::image::kernel::Kernel;
use crate::cli::options::RunOptions;
use crate::cli::output::note;
use crate::cli::target::Target;
use crate::cli::transport::Transport;
use crate::profile::Arch;
use crate::rig::plan::{Account, Plan, Running};
use crate::source::host_events::EVENTS;

const KERNEL_ARGUMENTS: &str = "console=ttyS0 pci=off";
/// In a slow boot, Linux 7.3's clock watchdog can meet the change of clock source. It then waits
/// with interrupts off for the other vCPU, and its time-out goes by jiffies, which stand still.
const X86_ARGUMENTS: &str = "tsc=nowatchdog";

/// Why this host's KVM cannot boot Linux, if it cannot.
pub fn usable() -> Result<()> {
    // A paravirtual /dev/kvm exists without these flags, and cannot boot Linux.
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut flags = cpu.split_whitespace();
    ensure!(
        !cfg!(target_arch = "x86_64") || flags.any(|flag| flag == "vmx" || flag == "svm"),
        "the CPU shows neither vmx nor svm. Enable virtualization, or use --accel nested-kvm"
    );
    let device = File::options().read(true).write(true).open("/dev/kvm");
    device.context("cannot open /dev/kvm. Load KVM's module, and join the group kvm")?;
    Ok(())
}

/// The KVM back end.
pub struct Kvm;

impl Kvm {
    /// Checks that this host can run `target` as `options` ask.
    pub fn new(target: &Target, options: &RunOptions) -> Result<Self> {
        ensure!(
            options.qemu.is_none() && options.qemu_arg.is_empty(),
            "--accel kvm uses no QEMU, so it takes neither --qemu nor --qemu-arg"
        );
        let (guest, host) = (target.arch, host::arch()?);
        ensure!(guest == host, "KVM cannot run {guest} guests on {host}");
        usable().context("cannot use KVM")?;
        Ok(Self)
    }
}

impl Backend for Kvm {
    fn transport(&self, _: &Kernel) -> Transport {
        Transport::Uart
    }

    fn start(&self, launch: Launch) -> Result<Box<dyn Machine>> {
        let plan = Plan::of(&launch)?;
        let mut monitor = Monitor::default();
        if let Some(path) = &launch.trace {
            monitor.trace_to(JsonLines::create(path)?);
        }
        let ports = launch.ports.into_iter().map(Into::into).collect();
        Ok(Box::new(plan.start(
            launch.kernel.quickest(),
            launch.initramfs,
            ports,
            monitor,
        )?))
    }
}

impl Machine for Running {
    fn findings(&self) -> Vec<Finding> {
        self.monitor.findings()
    }

    fn stop(self: Box<Self>) -> Result<Report> {
        self.vmm.stopper().stop();
        Ok(Account::of(*self)?.tell())
    }
}

impl Plan {
    /// The plan for `launch`.
    pub fn of(launch: &Launch) -> Result<Self> {
        let mut profile = launch.target.profile.clone();
        // The guest is the user's own, and is shown nothing that the user could not count.
        profile.kvm.events.get_or_insert(EVENTS.into());
        let arch: Arch = launch.target.arch;
        let arguments: String = match arch {
            Arch::X86_64 => format!("{KERNEL_ARGUMENTS} {X86_ARGUMENTS}"),
            _ => KERNEL_ARGUMENTS.into(),
        };
        Ok(Self {
            cpus: launch.options.cpus.try_into()?,
            memory: launch.memory,
            command_line: kernel_command_line(launch.options, arch, &arguments),
            profile,
        })
    }
}

impl Account {
    /// Gives the user the notices, and returns the report.
    pub fn tell(self) -> Report {
        self.notices.iter().for_each(note);
        self.report
    }
}
