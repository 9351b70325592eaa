//! The KVM back end inside a TCG guest, the rig, whose own PMU is the plugin.
//!
//! This very program, or on a host of another architecture a build of it, is the rig's first
//! process: [`crate::rig`] is that end. The rig's port 0 is its own console, 1 to 4 are the inner
//! machine's ports, and 5 is for control. On that, the rig sends an empty line once it is up, and a
//! [`Reply`] once the inner machine has stopped. Any byte from the host stops it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::tcg::Tcg;
use super::{Backend, LEAN, Launch, Machine};
use crate::check::Report;
use crate::cli::console::{self, Log};
use crate::cli::image::kernel::Kernel;
use crate::cli::image::rig::RigFiles;
use crate::cli::image::{Image, Images};
use crate::cli::options::{Accel, PmuOptions, RunOptions};
use crate::cli::target::Target;
use crate::cli::transport::Transport;
use crate::cli::{cross, host};
use crate::device::Provenance;
use crate::profile::{Arch, Kind, SourceChoice};
use crate::rig::plan::Plan;
use crate::rig::{self, Reply};

/// The memory that the rig needs beyond its files and its guest's.
const OWN_MEMORY: u64 = 192 << 20;
/// How long a rig that is up gets to stop its machine and reply.
const GRACE: Duration = Duration::from_secs(30);
/// Longer than any reply.
const REPLY_LIMIT: u64 = 1 << 20;

/// The nested back end.
pub struct Nested {
    tcg: Tcg,
    kernel: Kernel,
    target: Target,
    modules: &'static [&'static str],
    /// QEMU's arguments that give the rig's processor virtualization.
    virtualization: &'static [&'static str],
    /// The rig's first process, unless this program can be.
    program: Option<PathBuf>,
}

impl Nested {
    /// Finds or fetches what makes a rig for `inner`.
    pub fn new(inner: &Target, options: &RunOptions, images: &mut Images) -> Result<Self> {
        ensure!(
            options.debug.trace.is_none() && !options.wants_html(),
            "--accel nested-kvm has no trace, so it takes neither --trace nor an HTML --report"
        );
        let arch = inner.arch;
        let (pmu, modules, virtualization): (_, &[_], &[_]) = match arch {
            Arch::X86_64 => ("amd-zen4", &["kvm_amd"], &[]),
            Arch::Aarch64 => ("arm-pmuv3", &[], &["-machine", "virtualization=on"]),
            _ => bail!("--accel nested-kvm cannot run {arch} guests"),
        };
        let program = (arch != host::arch()?).then(|| cross::build(arch));
        let counts = inner.profile.kind != Kind::None;
        let counts = counts && inner.profile.kvm.source != SourceChoice::Runtime;
        Ok(Self {
            tcg: Tcg::new(arch, options, images)?,
            kernel: images.kernel(arch, None)?,
            target: PmuOptions {
                pmu: Some(if counts { pmu } else { "none" }.into()),
                arch: Some(arch),
                ..PmuOptions::default()
            }
            .target(Accel::Tcg)?,
            modules,
            virtualization,
            program: program.transpose()?,
        })
    }
}

impl Backend for Nested {
    fn transport(&self, _: &Kernel) -> Transport {
        Transport::Uart
    }

    fn images(&self) -> Vec<&Image> {
        self.tcg
            .images()
            .into_iter()
            .chain(&self.kernel.image)
            .collect()
    }

    fn start(&self, inner: Launch) -> Result<Box<dyn Machine>> {
        let plan = Plan::of(&inner)?;
        let snapshot = plan.argument(rig::MIGRATE).map_or(0, |_| inner.memory);
        let initramfs = RigFiles {
            program: self.program.as_deref(),
            modules: self.modules,
            plan: serde_json::to_vec(&plan)?,
            kernel: inner.kernel.quickest(),
            initramfs: inner.initramfs,
        }
        .pack(self.target.arch, &self.kernel)?;
        let files = initramfs.file().metadata()?.len();

        let (console, rig_console) = UnixStream::pair()?;
        let (control, rig_control) = UnixStream::pair()?;
        let ports = [rig_console]
            .into_iter()
            .chain(inner.ports)
            .chain([rig_control]);
        let virtualization = self.virtualization.iter().map(Into::into);
        let machine = self.tcg.start(Launch {
            target: &self.target,
            options: &RunOptions {
                cpus: inner.options.cpus,
                append: vec![format!("{LEAN} {}", rig::ARGUMENTS)],
                qemu_arg: virtualization
                    .chain(inner.options.qemu_arg.clone())
                    .collect(),
                ..RunOptions::default()
            },
            kernel: &self.kernel,
            initramfs: &initramfs.path(),
            memory: OWN_MEMORY + 2 * files + inner.memory + inner.memory / 32 + snapshot,
            ports: ports.collect(),
            trace: None,
        })?;

        let (sender, outcome) = mpsc::channel();
        let up = Arc::new(AtomicBool::new(false));
        let rig = Rig {
            control: control.try_clone()?,
            up: Arc::clone(&up),
            outcome,
        };
        thread::spawn(move || {
            // QEMU opens the file after it has been started.
            let _initramfs = initramfs;
            let _ = sender.send(attend(machine, console, control, &up));
        });
        Ok(Box::new(rig))
    }
}

/// Waits for the rig's reply, and then stops it, which closes the inner machine's ports.
fn attend(
    machine: Box<dyn Machine>,
    console: UnixStream,
    control: UnixStream,
    up: &AtomicBool,
) -> Result<Report> {
    let log = thread::spawn(|| console::watch(console, None, false));
    let mut lines = BufReader::new(control.take(REPLY_LIMIT)).lines();
    up.store(lines.next().is_some(), SeqCst);
    let reply = lines.next().and_then(Result::ok);
    let outer = machine.stop()?;
    match reply.and_then(|line| serde_json::from_str::<Reply>(&line).ok()) {
        Some(reply) => {
            let mut report = reply.map_err(|message| anyhow!(message))?.tell();
            // The rig's PMU may have no way to tell the adapter that it lacks an event.
            let lacked = outer
                .device
                .events
                .iter()
                .filter(|used| used.provenance == Provenance::Unavailable);
            for lacked in lacked {
                let inner = report
                    .device
                    .events
                    .iter_mut()
                    .filter(|used| used.name == lacked.name);
                inner.for_each(|used| used.provenance = Provenance::Unavailable);
            }
            Ok(report)
        }
        None => {
            let Log { mut tail, .. } =
                log.join().ok().context("cannot read the rig's console")??;
            let tail = tail.make_contiguous().join("\n");
            bail!("the machine that runs KVM failed. Its console ended with:\n{tail}")
        }
    }
}

struct Rig {
    control: UnixStream,
    up: Arc<AtomicBool>,
    outcome: Receiver<Result<Report>>,
}

impl Machine for Rig {
    fn stop(mut self: Box<Self>) -> Result<Report> {
        if self.up.load(SeqCst) {
            // A rig that has replied already is gone.
            let _ = self.control.write_all(b"\n");
            if let Ok(outcome) = self.outcome.recv_timeout(GRACE) {
                return outcome;
            }
        }
        let _ = self.control.shutdown(Shutdown::Read);
        self.outcome.recv()?
    }
}
