//! The seam at which fault injection attaches to a device.

use super::s390::CounterSet;
use super::{Demand, Register, Seams, Source};

/// May alter what passes between one vCPU and its device.
pub trait Perturbation: Send {
    /// The writes that an earlier owner made, which the guest finds in place of the reset state.
    /// They must start no counter.
    fn leftovers(&mut self) -> Vec<(Register, u64)> {
        Vec::new()
    }

    /// What the guest reads from `register`, which holds `value`.
    fn read(&mut self, _register: Register, value: u64) -> u64 {
        value
    }

    /// What `register` receives when the guest writes `value`.
    fn write(&mut self, _register: Register, value: u64) -> u64 {
        value
    }

    /// Whether the interrupt is raised now, given whether the device `wants` it.
    fn interrupt(&mut self, wants: bool) -> bool {
        wants
    }

    /// When it wants to be polled. The device passes this on with its own demands.
    fn demand(&self) -> Option<Demand> {
        None
    }

    /// The device is being polled, perhaps early.
    fn poll(&mut self, _source: &mut dyn Source) {}

    /// A change in what an s390 guest may use. Asked after each poll.
    fn authorization(&mut self) -> Option<Authorization> {
        None
    }
}

/// What an operator lets an s390 guest use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Authorization {
    /// Basic sampling.
    pub basic: bool,
    /// Diagnostic sampling.
    pub diagnostic: bool,
    /// The counter sets.
    pub sets: Vec<CounterSet>,
}

impl Seams {
    pub(crate) fn demand(&self) -> Option<Demand> {
        self.perturbation.as_ref()?.demand()
    }

    pub(crate) fn poll(&mut self, source: &mut dyn Source) {
        if let Some(perturbation) = &mut self.perturbation {
            perturbation.poll(source);
        }
    }

    pub(crate) fn authorization(&mut self) -> Option<Authorization> {
        self.perturbation.as_mut()?.authorization()
    }
}
