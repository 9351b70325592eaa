//! One vCPU's side of the adapter, on any architecture: it feeds a device with counts, comes back
//! at its deadlines and paces its interrupts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvm_ioctls::VcpuFd;

use super::Error;
use super::gate::Pass;
use super::kick::{Kick, Thread};
use super::machine::Machine;
use super::pace::Pace;
use crate::device::{Demand, Event, Provenance, Selection, Source};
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
    /// Interrupts that the device raised.
    pub interrupts: u64,
    /// Overflows that had to wait for their turn.
    pub throttled: u64,
}

enum Counts {
    Perf(PerfEvents),
    RunTime(RunTime),
}

/// The [`Source`] of a vCPU's device.
///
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
    /// Whether a kick came since then.
    kicked: bool,
    pub metrics: Metrics,
}

impl Source for Meter {
    fn provenance(&self, event: Event) -> Provenance {
        self.machine.provenance(event)
    }

    fn total(&mut self, selection: Selection) -> u64 {
        match &mut self.counts {
            Counts::Perf(source) => source.total(selection),
            Counts::RunTime(source) => source.total(selection),
        }
    }

    fn defer_overflow(&mut self) -> bool {
        let already = self.pace.deferring();
        let defer = self.pace.defer(Instant::now());
        self.metrics.throttled += u64::from(defer && !already);
        defer
    }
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
            kicked: false,
            metrics: Metrics::default(),
            machine,
        })
    }

    /// The source for an access by the guest.
    pub fn access(&mut self) -> &mut dyn Source {
        self.accessed = true;
        self
    }

    /// Whether the guest accessed the device since [`Meter::settle`].
    pub fn accessed(&self) -> bool {
        self.accessed
    }

    /// Whether the device must be polled.
    pub fn kicked(&mut self) -> bool {
        let kicked = self.kick.take();
        self.metrics.kicks += u64::from(kicked);
        self.kicked |= kicked;
        // One that came during an access found the guest in its driver.
        if kicked && !self.accessed {
            self.pace.kicked(Instant::now());
        }
        kicked
    }

    /// Takes on the device's `demands`, and notes whether it has just `interrupted` the guest.
    pub fn settle(
        &mut self,
        demands: impl Iterator<Item = Demand> + Clone,
        interrupted: bool,
    ) -> Result<(), Error> {
        // A deferred deadline has passed already. The timer alone then brings the vCPU back.
        let deferring = self.pace.deferring() && demands.clone().next().is_some();
        let demands = demands.map(|demand| Demand {
            due: demand.due.filter(|_| !deferring),
            ..demand
        });
        let (kicked, now) = (std::mem::take(&mut self.kicked), Instant::now());
        let (wait, review, now) = match &mut self.counts {
            Counts::Perf(source) => (None, source.meet(demands, kicked, now), Instant::now()),
            Counts::RunTime(source) => (source.meet(demands), None, now),
        };
        if std::mem::take(&mut self.accessed) {
            self.pace.accessed(now);
        }
        if interrupted {
            self.pace.interrupted(now);
            self.metrics.interrupts += 1;
        }
        let wait = if deferring {
            Some(Duration::ZERO)
        } else {
            wait
        };
        let due = wait.map(|wait| (now + wait).max(self.pace.next()));
        self.kick.schedule(due.or(review), now)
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
