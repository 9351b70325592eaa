//! A profile's `[kvm]` table.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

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
}

impl Default for KvmSettings {
    fn default() -> Self {
        Self {
            rdpmc: None,
            sysreg: None,
            source: SourceChoice::Auto,
            max_interrupt_rate: const { NonZeroU32::new(10_000).unwrap() },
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
