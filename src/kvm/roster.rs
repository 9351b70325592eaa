//! The vCPUs of a machine, the states of those that are paused, and the machine's past: the part of
//! a snapshot that is the same on any architecture.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::Serialize;

use super::Error;
use super::machine::Machine;
use crate::device::saved::{name, named};
use crate::device::{Event, EventUse, Provenance, Report, SharedEvent};
use crate::lock::lock;
use crate::snapshot::{self, Snapshot};

#[derive(Default)]
struct Entry {
    attached: bool,
    /// Its state, unless it may have run since that was taken.
    saved: Option<snapshot::Vcpu>,
}

/// One machine's vCPUs, by their IDs.
#[derive(Default)]
pub struct Roster {
    vcpus: Mutex<BTreeMap<u32, Entry>>,
    /// The account of the machine that this one was restored from.
    earlier: Report,
    /// The trap strategy, if there is a PMU that needs one.
    strategy: Option<String>,
}

impl Roster {
    /// The roster of a new machine, whose guest is under `strategy`.
    pub fn new(strategy: Option<impl Serialize>) -> Self {
        Self {
            strategy: strategy.map(name),
            ..Self::default()
        }
    }

    /// Seats the paused vCPUs of `saved`, if this roster's strategy, which the setting `key` names,
    /// is theirs.
    pub fn restored(self, saved: Snapshot, key: &'static str) -> Result<Self, snapshot::Error> {
        let earlier = Report::restore(&saved)?;
        if saved.strategy != self.strategy {
            let plain = |name: &String| name.len() < 32 && name.chars().all(char::is_alphanumeric);
            return Err(match saved.strategy.filter(plain) {
                Some(saved) if self.strategy.is_some() => {
                    snapshot::Error::OtherStrategy { key, saved }
                }
                _ => snapshot::Error::invalid("its trap strategy does not suit its PMU"),
            });
        }
        let entry = |vcpu: snapshot::Vcpu| {
            let (id, attached, saved) = (vcpu.id, false, Some(vcpu));
            (id, Entry { attached, saved })
        };
        Ok(Self {
            vcpus: Mutex::new(saved.vcpus.into_iter().map(entry).collect()),
            earlier,
            ..self
        })
    }

    /// Checks that `machine` can count all that the guest has counted so far. It is not enough to
    /// look at the running counters: the guest's driver has other events waiting for their turn.
    pub fn check_supply(&self, machine: &Machine) -> Result<(), snapshot::Error> {
        let lacks = |event: &Event| machine.provenance(*event) == Provenance::Unavailable;
        let unsupplied = |used: &&EventUse| match named::<SharedEvent>(&used.name) {
            _ if used.provenance == Provenance::Unavailable => false,
            // Resource monitoring can itself tell the guest that a count is unavailable.
            Ok(shared) => !shared.is_per_rmid() && shared.basis().iter().any(lacks),
            Err(_) => named(&used.name).map_or(true, |event| lacks(&event)),
        };
        match self.earlier.events.iter().find(unsupplied) {
            Some(used) => Err(snapshot::Error::Unsupplied(used.name.clone())),
            None => Ok(()),
        }
    }

    /// Attaches the vCPU with `id`. Returns its place, and the state that it must take on, if any.
    pub fn join(self: &Arc<Self>, id: u32) -> Result<(Place, Option<snapshot::Vcpu>), Error> {
        let mut vcpus = self.vcpus();
        let entry = vcpus.entry(id).or_default();
        if std::mem::replace(&mut entry.attached, true) {
            return Err(Error::AlreadyAttached(id));
        }
        let place = Place {
            roster: Arc::clone(self),
            id,
            paused: entry.saved.is_some(),
        };
        Ok((place, entry.saved.clone()))
    }

    /// The account of `machine` and of those before it.
    pub fn report(&self, machine: &Machine) -> Report {
        let mut report = machine.report();
        report.follow(&self.earlier);
        report
    }

    /// A snapshot that lacks only its architecture's part.
    pub fn save(&self, machine: &Machine) -> Result<Snapshot, Error> {
        let saved = |(id, entry): (&u32, &Entry)| entry.saved.clone().ok_or(Error::NotPaused(*id));
        Ok(Snapshot {
            vcpus: self.vcpus().iter().map(saved).collect::<Result<_, _>>()?,
            strategy: self.strategy.clone(),
            ..self.report(machine).save()
        })
    }

    fn vcpus(&self) -> MutexGuard<'_, BTreeMap<u32, Entry>> {
        lock(&self.vcpus)
    }
}

/// An attached vCPU's place in the [`Roster`].
pub struct Place {
    roster: Arc<Roster>,
    id: u32,
    paused: bool,
}

impl Place {
    /// Hands in the vCPU's state.
    pub fn pause(&mut self, state: snapshot::Vcpu) {
        let id = self.id;
        self.roster.vcpus().entry(id).or_default().saved = Some(snapshot::Vcpu { id, ..state });
        self.paused = true;
    }

    /// The vCPU is about to run. Returns whether it was paused, and only then takes a lock.
    pub fn resume(&mut self) -> bool {
        if self.paused {
            self.roster.vcpus().entry(self.id).or_default().saved = None;
        }
        std::mem::take(&mut self.paused)
    }
}

/// A vCPU that is paused stays in the machine, and any other has been unplugged.
impl Drop for Place {
    fn drop(&mut self) {
        let mut vcpus = self.roster.vcpus();
        match vcpus.get_mut(&self.id) {
            Some(entry) if self.paused => entry.attached = false,
            _ => drop(vcpus.remove(&self.id)),
        }
    }
}
