//! The first process of the machine that `--accel nested-kvm` boots.
//!
//! It stands apart from the command line, so that a build for another architecture is small.

mod migrate;
pub(crate) mod plan;
#[cfg(target_arch = "x86_64")]
mod template;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::mount::{MountFlags, mount};
use rustix::system::finit_module;

use crate::check::Monitor;
use plan::{Account, Plan, Running};

/// The folder of modules, which are named 0, 1 and so on, in the order of loading.
pub const MODULES: &str = "/modules";
/// The plan for the inner machine, as JSON.
pub const PLAN: &str = "/plan.json";
/// The inner machine's kernel.
pub const KERNEL: &str = "/kernel";
/// The inner machine's initramfs.
pub const INITRAMFS: &str = "/initramfs";

/// The end of the rig's kernel command line, which the kernel hands to this process.
pub const ARGUMENTS: &str = "LD_LIBRARY_PATH=/usr/lib -- nested-rig";
/// The kernel argument that has the inner machine moved, for which the rig needs room for a snapshot.
pub const MIGRATE: &str = "vpmu.migrate";
const CONTROL_PORT: u8 = 5;

/// How the inner machine ended. It is sent as one line of JSON.
pub(crate) type Reply = Result<Account, String>;

/// Runs the inner machine, replies, and waits to be stopped.
pub fn main() -> Result<u8> {
    if let Some(status) = migrate::run_if_leg() {
        return status;
    }
    ensure!(
        std::process::id() == 1,
        "only --accel nested-kvm may run this command"
    );
    mount("dev", "/dev", "devtmpfs", MountFlags::empty(), None).context("cannot mount /dev")?;
    for path in (0..).map(|index| format!("{MODULES}/{index}")) {
        let Ok(module) = File::open(&path) else { break };
        finit_module(module, c"", 0).with_context(|| format!("cannot load {path}"))?;
    }

    let mut control = port(CONTROL_PORT)?;
    writeln!(control)?;
    let reply: Reply = run(control.try_clone()?).map_err(|error| format!("{error:#}"));
    control.write_all((serde_json::to_string(&reply)? + "\n").as_bytes())?;
    loop {
        thread::park();
    }
}

fn run(control: File) -> Result<Account> {
    let plan: Plan = serde_json::from_slice(&fs::read(PLAN)?)?;
    let ports = (1..CONTROL_PORT).map(|number| port(number).map(OwnedFd::from));
    let ports: Vec<OwnedFd> = ports.collect::<Result<_>>()?;
    if let Some(moves) = plan.argument(MIGRATE) {
        return migrate::supervise(moves, &ports, &control);
    }
    let running = plan.start(
        KERNEL.as_ref(),
        INITRAMFS.as_ref(),
        ports,
        Monitor::default(),
    )?;
    stop_on_input(control, &running);
    Account::of(running)
}

fn stop_on_input(mut control: impl Read + Send + 'static, running: &Running) {
    let stopper = running.vmm.stopper();
    thread::spawn(move || {
        let _ = control.read(&mut [0]);
        stopper.stop();
    });
}

/// Opens a virtio port. They appear a moment after their driver has started, and can be opened a
/// moment after that.
fn port(number: u8) -> Result<File> {
    let pattern = format!("/dev/vport*p{number}");
    for _ in 0..10_000 {
        let open = |path| File::options().read(true).write(true).open(path).ok();
        if let Some(port) = glob::glob(&pattern)?.flatten().find_map(open) {
            return Ok(port);
        }
        thread::sleep(Duration::from_millis(2));
    }
    bail!("cannot open {pattern}")
}
