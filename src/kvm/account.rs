//! What a VMM can learn of its machine's PMU, on any architecture.

use std::sync::Arc;

use super::{Notice, VmPmu};
use crate::check::Monitor;
use crate::device::Report;
use crate::profile::KvmSettings;

impl VmPmu {
    /// Has `monitor` check and trace the vCPUs that are attached from now on. Only the first call
    /// counts.
    pub fn observe(&self, monitor: Arc<Monitor>) {
        self.machine.monitor.get_or_init(|| monitor);
    }

    /// The events that the guest has used, and its interrupts, before any snapshot too.
    pub fn report(&self) -> Report {
        self.roster.report(&self.machine)
    }

    /// The settings in force.
    pub fn settings(&self) -> &KvmSettings {
        &self.machine.settings
    }

    /// What the user should be told about the host's counters, so far.
    pub fn notices(&self) -> Vec<Notice> {
        self.machine.notices()
    }
}
