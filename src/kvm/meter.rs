//! One vCPU's side of the adapter, on any architecture: it feeds a device with counts, comes back
//! at its deadlines and paces its interrupts.

use std::sync::Arc;
use std::time::Instant;

use kvm_ioctls::VcpuFd;

use super::Error;
use super::gate::Pass;
use super::kick::{Kick, Thread};
use super::machine::Machine;
use super::pace::Pace;
use crate::device::{Demand, Source};
use crate::source::perf::PerfEvents;
use crate::source::runtime::{Activity, RunTime, Stop};

/// What the PMU has cost one vCPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metrics {
    /// Exits that the adapter handled.
    pub exits: u64,
    /// Times that the adapter interrupted the vCPU.
    pub kicks: u64,
    /// Interrupts that had to wait for their turn.
    pub throttled: u64,
}

enum Counts {
    Perf(PerfEvents),
    RunTime(RunTime),
}

/// Before each run: [`Meter::kicked`]; then, if the device was touched, [`Meter::settle`]; then
/// [`Meter::enter`]. After it: [`Meter::leave`].
pub struct Meter {
    machine: Arc<Machine>,
    pass: Arc<Pass>,
    counts: Counts,
    kick: Kick,
    pace: Pace,
    /// Whether the guest accessed the device since it was last settled.
    accessed: bool,
    /// Whether an interrupt waits for its turn.
    held: bool,
    running_counters: usize,
    pub metrics: Metrics,
}

impl Meter {
    /// A meter for `vcpu`, which the calling thread runs. Modelled cycles pass at `khz`.
    pub fn new(machine: Arc<Machine>, vcpu: &VcpuFd, khz: u32) -> Result<Self, Error> {
        let thread = Thread::current(machine.kick_signal);
        Ok(Self {
            pass: machine.gate.join(thread),
            counts: match machine.host.clone() {
                Some(host) => Counts::Perf(PerfEvents::new(host, machine.kick_signal)),
                None => Counts::RunTime(RunTime::new(khz)),
            },
            kick: Kick::new(vcpu, thread)?,
            pace: Pace::new(machine.settings.max_interrupt_rate, Instant::now()),
            accessed: false,
            held: false,
            running_counters: 0,
            metrics: Metrics::default(),
            machine,
        })
    }

    /// The counts, for polling the device.
    pub fn source(&mut self) -> &mut dyn Source {
        match &mut self.counts {
            Counts::Perf(source) => source,
            Counts::RunTime(source) => source,
        }
    }

    /// The counts, for an access by the guest.
    pub fn access(&mut self) -> &mut dyn Source {
        self.accessed = true;
        self.source()
    }

    /// Whether the guest accessed the device since [`Meter::settle`].
    pub fn accessed(&self) -> bool {
        self.accessed
    }

    /// Whether the device must be polled.
    pub fn kicked(&mut self) -> bool {
        let kicked = self.kick.take();
        self.metrics.kicks += u64::from(kicked);
        kicked
    }

    /// Takes on the device's `demands`, and the interrupt if it `raised` one. Returns whether to
    /// interrupt the guest now.
    pub fn settle(
        &mut self,
        demands: impl Iterator<Item = Demand> + Clone,
        raised: bool,
    ) -> Result<bool, Error> {
        let now = Instant::now();
        if std::mem::take(&mut self.accessed) {
            self.pace.accessed(now);
        }
        let waiting = self.held || raised;
        let running_counters = demands.clone().count();
        // A driver takes an interrupt for a stray one once it has put the counter away.
        if waiting && running_counters < self.running_counters {
            self.pace.hurry(now);
        }
        self.running_counters = running_counters;

        let deliver = waiting && now >= self.pace.next();
        if deliver {
            self.pace.delivered(now);
        }
        self.metrics.throttled += u64::from(raised && !deliver && !self.held);
        self.held = waiting && !deliver;

        let wait = match &mut self.counts {
            Counts::Perf(source) => {
                source.meet(demands);
                None
            }
            Counts::RunTime(source) => source.meet(demands),
        };
        let due = if self.held {
            Some(now)
        } else {
            wait.map(|wait| now + wait)
        };
        let due = due.map(|due| due.max(self.pace.next()));
        self.kick.schedule(due, now)?;
        Ok(deliver)
    }

    /// The vCPU is about to run.
    pub fn enter(&mut self) {
        self.machine.gate.enter(&self.pass);
        if let Counts::RunTime(source) = &mut self.counts {
            source.enter();
        }
    }

    /// The vCPU has `exited`, or else was interrupted in the activity that `look` finds.
    pub fn leave(
        &mut self,
        exited: bool,
        look: impl FnOnce() -> Result<Activity, Error>,
    ) -> Result<(), Error> {
        self.pass.leave();
        match &mut self.counts {
            Counts::Perf(source) => source.leave(),
            Counts::RunTime(source) => {
                if let Some(spent) = source.leave() {
                    let stop = if exited {
                        Stop::Exit
                    } else {
                        Stop::Interrupted(source.counting().then(look).transpose()?)
                    };
                    source.account(spent, stop);
                }
            }
        }
        Ok(())
    }
}
