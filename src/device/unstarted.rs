//! What a device counts from before it has a back end.

use super::{CacheSource, Event, Provenance, Selection, Source};

/// The source of a machine that has not started.
pub(super) struct Unstarted;

impl Source for Unstarted {
    fn provenance(&self, _: Event) -> Provenance {
        Provenance::Unavailable
    }

    fn total(&mut self, _: Selection) -> u64 {
        0
    }
}

impl CacheSource for Unstarted {
    fn provenance(&self, _: Event) -> Provenance {
        Provenance::Unavailable
    }

    fn total(&self, _: usize, _: Event, _: u16) -> u64 {
        0
    }

    fn associate(&self, _: usize, _: u16, _: u8) {}

    fn allocate(&self, _: u8, _: u16) {}

    fn occupancy(&self, _: u16) -> Option<u64> {
        None
    }

    fn traffic(&self, _: u16) -> Option<u64> {
        None
    }
}
