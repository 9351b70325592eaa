//! Counts of the blocks that QEMU's TCG executes.
//!
//! Translated code adds each block's events to a cell as the block starts, and can call back when
//! a cell stops being negative. So a cell holds minus the events left until the next deadline,
//! and a ledger turns cells into totals.

#[cfg(any(test, feature = "qemu-plugin"))]
#[cfg_attr(not(feature = "qemu-plugin"), allow(dead_code))]
pub(crate) mod ledger;

use super::cache::is_cache_event;
use crate::device::{Event, Provenance};
use crate::profile::Arch;

/// How `event` is obtained under TCG for a guest of `arch`.
pub fn provenance(arch: Arch, event: Event) -> Provenance {
    match event {
        Event::Instructions | Event::Branches => Provenance::Exact,
        Event::Loads | Event::Stores | Event::ExceptionsTaken | Event::ExceptionsReturned
            if arch == Arch::Aarch64 =>
        {
            Provenance::Exact
        }
        _ if is_cache_event(event) && arch != Arch::S390x => Provenance::Modelled,
        Event::Cycles | Event::RefCycles => Provenance::Modelled,
        _ => Provenance::Unavailable,
    }
}
