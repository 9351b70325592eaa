//! Moves the inner machine from process to process while it runs, to test snapshots.
//!
//! The kernel argument `vpmu.migrate=100:perf,250:runtime` has it moved once its PMU has delivered
//! 100 interrupts, and again at 250, each time onto that source. Each leg is a child of the rig's
//! first process, and nothing passes from one to the next but a file and the ports.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{self, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use serde::{Deserialize, Serialize};

use super::plan::{Account, Plan, Running};
use super::{INITRAMFS, KERNEL, PLAN};
use crate::check::Monitor;
use crate::device::saved::named;
use crate::profile::SourceChoice;
use crate::vmm::{self, Restore, Vmm};

const SNAPSHOT: &str = "/snapshot";
/// The variable that holds a child's [`Leg`], as JSON.
const LEG: &str = "VPMU_RIG_LEG";
const POLL: Duration = Duration::from_millis(20);

#[derive(Deserialize, Serialize)]
struct Leg {
    /// The source to restore onto. The first leg boots instead.
    source: Option<SourceChoice>,
    /// The interrupts after which to save. The last leg runs to the end.
    until: Option<u64>,
    /// The first process's descriptors for the machine's ports.
    ports: Vec<i32>,
}

/// Runs the machine through `moves`, or until a byte on `control` stops it.
pub fn supervise(moves: &str, ports: &[OwnedFd], control: &File) -> Result<Account> {
    let parse = |text: &str| {
        let (interrupts, source) = text.split_once(':')?;
        Some((interrupts.parse().ok()?, named(source).ok()?))
    };
    let moves: Option<Vec<(u64, SourceChoice)>> = moves.split(',').map(parse).collect();
    let mut moves = moves
        .context("vpmu.migrate is a list of INTERRUPTS:SOURCE")?
        .into_iter();

    let (mut source, mut findings, mut notices) = (None, Vec::new(), Vec::new());
    loop {
        let (until, next_source) = moves.next().unzip();
        let leg = Leg {
            source: std::mem::replace(&mut source, next_source),
            until,
            ports: ports.iter().map(AsRawFd::as_raw_fd).collect(),
        };
        let mut arguments = env::args_os();
        let output = Command::new(arguments.next().context("this program has no name")?)
            .args(arguments)
            .env(LEG, serde_json::to_string(&leg)?)
            .stdin(control.try_clone()?)
            .stderr(Stdio::inherit())
            .output()?;
        let reply: super::Reply = serde_json::from_slice(&output.stdout)
            .with_context(|| format!("the VMM ended with {}", output.status))?;
        let mut account = reply.map_err(|message| anyhow!(message))?;
        findings.append(&mut account.report.findings);
        notices.append(&mut account.notices);
        if !fs::exists(SNAPSHOT)? {
            (account.report.findings, account.notices) = (findings, notices);
            return Ok(account);
        }
    }
}

/// If this process is a leg, runs it and replies on standard output.
pub fn run_if_leg() -> Option<Result<u8>> {
    let leg = env::var(LEG).ok()?;
    let reply: super::Reply = run(&leg).map_err(|error| format!("{error:#}"));
    let sent = serde_json::to_writer(io::stdout(), &reply);
    Some(sent.map(|()| 0).map_err(Into::into))
}

fn run(leg: &str) -> Result<Account> {
    let leg: Leg = serde_json::from_str(leg)?;
    let plan: Plan = serde_json::from_slice(&fs::read(PLAN)?)?;
    // A port that was closed in between would drop its input.
    let first = pidfd_open(Pid::INIT, PidfdFlags::empty())?;
    let take = |port: &i32| pidfd_getfd(&first, *port, PidfdGetfdFlags::empty());
    let serial = leg.ports.iter().map(take).collect::<Result<_, _>>()?;

    let mut notices = Vec::new();
    let mut running = match leg.source {
        None => plan.start(
            KERNEL.as_ref(),
            INITRAMFS.as_ref(),
            serial,
            Monitor::default(),
        )?,
        Some(source) => {
            let (mut settings, monitor) = (plan.profile.kvm, Arc::<Monitor>::default());
            settings.source = source;
            let restore = Restore {
                serial,
                settings,
                monitor: Some(Arc::clone(&monitor)),
            };
            let vmm = Vmm::restore(File::open(SNAPSHOT)?, restore)?;
            fs::remove_file(SNAPSHOT)?;
            notices.push(format!("process {} restored the machine", process::id()));
            Running { vmm, monitor }
        }
    };
    super::stop_on_input(io::stdin(), &running);

    let vmm = &mut running.vmm;
    while let Some(until) = leg.until.filter(|_| vmm.is_running()) {
        if vmm.pmu().report().interrupts.delivered >= until {
            let paused = match vmm.pause() {
                // The guest has just finished.
                Err(vmm::Error::Stopped) => break,
                paused => paused?,
            };
            paused.save(File::create(SNAPSHOT)?)?;
            paused.stop();
            notices.push(format!("process {} saved the machine", process::id()));
            break;
        }
        thread::sleep(POLL);
    }
    let mut account = Account::of(running)?;
    account.notices.append(&mut notices);
    Ok(account)
}
