//! Counts of the blocks that QEMU's TCG executes.

use crate::device::{Event, Provenance};

/// How `event` is obtained under TCG.
pub fn provenance(event: Event) -> Provenance {
    match event {
        Event::Instructions | Event::Branches => Provenance::Exact,
        Event::Cycles => Provenance::Modelled,
        _ => Provenance::Unavailable,
    }
}
