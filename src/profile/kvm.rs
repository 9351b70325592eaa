//! A profile's `[kvm]` table.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::device::Event;

/// How the KVM adapter works.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct KvmSettings {
    /// How `RDPMC` reaches the device on x86. Either way costs the guest something, so the
    /// adapter picks neither by itself.
    pub rdpmc: Option<RdpmcStrategy>,
    /// How system-register accesses reach the device on arm64. The adapter picks none by itself.
    pub sysreg: Option<SysregStrategy>,
    /// Where counts come from.
    pub source: SourceChoice,
    /// The most interrupts a second that one vCPU gets.
    pub max_interrupt_rate: NonZeroU32,
    /// The socket of the broker that is to open the host's events. With one, this process never does.
    pub broker: Option<PathBuf>,
    /// The events that the guest may count. See [`KvmSettings::allows`] for the default.
    pub events: Option<BTreeSet<Event>>,
    /// Whether the guest keeps KVM's own PMU, to be compared with. The reference VMM heeds it.
    pub in_kernel: bool,
}

impl KvmSettings {
    /// Whether the guest may count `event`, and what derives from it. By default it may count all
    /// but [`Event::L3Misses`], which its neighbours' use of the shared cache would show in.
    pub fn allows(&self, event: Event) -> bool {
        let events = self.events.as_ref();
        events.map_or(event != Event::L3Misses, |events| events.contains(&event))
    }
}

impl Default for KvmSettings {
    fn default() -> Self {
        Self {
            rdpmc: None,
            sysreg: None,
            source: SourceChoice::Auto,
            max_interrupt_rate: const { NonZeroU32::new(10_000).unwrap() },
            broker: None,
            events: None,
            in_kernel: false,
        }
    }
}

/// How the adapter learns of the #GP that KVM raises for `RDPMC`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RdpmcStrategy {
    /// Rewrite three bytes of the guest's #GP handler, which must be Linux's.
    Patch,
    /// Put a hardware breakpoint on the handler. The guest's own stop working.
    Breakpoint,
}

/// How the adapter learns of an arm64 guest's `MRS` and `MSR`, for which KVM has no exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SysregStrategy {
    /// Before the kernel starts, turn each access in its image into a branch to a hypercall.
    Patch,
}

/// Where the adapter's counts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SourceChoice {
    /// The host's perf events if it offers them, or else run time.
    Auto,
    /// The host's perf events.
    Perf,
    /// The vCPU's run time, which gives cycles alone.
    Runtime,
}
