//! The packages' part of a snapshot.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::device::x86::Package;
use crate::lock::lock;
use crate::snapshot::{self, Error};

enum State {
    /// None of its vCPUs has been attached since it was restored.
    Waiting(snapshot::Package),
    Live(Arc<Package>),
}

/// Each package of a machine, by its ID.
pub struct PackageStates(Mutex<BTreeMap<u32, State>>);

impl PackageStates {
    pub fn new(saved: Vec<snapshot::Package>) -> Self {
        let waiting = |saved: snapshot::Package| (saved.id, State::Waiting(saved));
        Self(Mutex::new(saved.into_iter().map(waiting).collect()))
    }

    /// Notes that a vCPU has joined `package`. The first restores it, and the others wait for that.
    pub fn join(&self, id: u32, package: &Arc<Package>) -> Result<(), Error> {
        let mut states = lock(&self.0);
        if let Some(State::Waiting(saved)) = states.get(&id) {
            package.restore(saved)?;
        }
        states.insert(id, State::Live(Arc::clone(package)));
        Ok(())
    }

    pub fn save(&self) -> Vec<snapshot::Package> {
        let save = |(id, state): (&u32, &State)| match state {
            State::Waiting(saved) => saved.clone(),
            State::Live(package) => package.save(*id),
        };
        lock(&self.0).iter().map(save).collect()
    }
}
