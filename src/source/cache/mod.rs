//! A model of the data caches, driven by a guest's memory accesses. `docs/cache-model.md` states
//! its assumptions.

mod private;
mod set;
mod shared;
#[cfg(test)]
mod tests;

pub use shared::L3;

use crate::device::{CacheGeometry, Event, Modes};
use private::Private;

/// The events that the model supplies, starting with the misses of each level.
pub const MISSES: [Event; 5] = [
    Event::L1dMisses,
    Event::L2Misses,
    Event::L3Misses,
    Event::L1dLoadMisses,
    Event::L1dStoreMisses,
];

/// Added to the index of an access's mode, this makes it a write.
pub const STORE: usize = Modes::COUNT.next_power_of_two();

/// Whether `event` is counted as memory is accessed, not as a block starts.
pub fn is_cache_event(event: Event) -> bool {
    event == Event::L1dAccesses || MISSES.contains(&event)
}

const LINE: u64 = CacheGeometry::LINE_BYTES;
const PAGE: u64 = 4096;
const LINES_IN_PAGE: usize = 64;
const PAGES: usize = 1024;
const BATCH: usize = 256;
/// No line or page has this number.
const NONE: u64 = u64::MAX;

/// One vCPU's own caches.
///
/// A branch on whether a level hits is mispredicted so often that it costs more than the lookup.
/// So accesses are queued, and each level takes a batch of them without branching.
#[repr(C, align(128))]
pub struct Core {
    /// The virtual line last used at each place in a page. It is the most recent line of its L1
    /// set, so using it again changes nothing.
    latest: [u64; LINES_IN_PAGE],
    /// Virtual pages, with their physical addresses.
    pages: [(u64, u64); PAGES],
    /// The physical addresses of lines, with each access's kind in the low bits.
    queue: [u64; BATCH],
    queued: usize,
    has_pages: bool,
    vcpu: usize,
    levels: [Private; 2],
}

impl Core {
    /// Empty caches for the vCPU with that index. They take their memory at the first access.
    pub fn new(geometry: &CacheGeometry, vcpu: usize) -> Self {
        Self {
            latest: [NONE; LINES_IN_PAGE],
            pages: [(NONE, 0); PAGES],
            queue: [0; BATCH],
            queued: 0,
            has_pages: false,
            vcpu,
            levels: [geometry.l1d, geometry.l2].map(Private::new),
        }
    }

    /// Takes an access to a virtual address, whose `kind` is its mode's index, perhaps plus
    /// [`STORE`]. If it returns false, call
    /// [`Core::settle`] if it [is full](Core::is_full), else [`Core::map`], and repeat.
    #[inline]
    #[must_use]
    pub fn offer(&mut self, address: u64, kind: usize) -> bool {
        let line = address / LINE;
        let latest = &mut self.latest[index(line, LINES_IN_PAGE)];
        if *latest == line {
            return true;
        }
        let (page, frame) = self.pages[index(address / PAGE, PAGES)];
        let Some(place) = self
            .queue
            .get_mut(self.queued)
            .filter(|_| page == address / PAGE)
        else {
            return false;
        };
        *place = frame | address & (PAGE - LINE) | kind as u64;
        *latest = line;
        self.queued += 1;
        true
    }

    /// Whether the queue has no room.
    pub fn is_full(&self) -> bool {
        self.queued == BATCH
    }

    /// Learns the physical address of a virtual one.
    pub fn map(&mut self, address: u64, physical: u64) {
        self.pages[index(address / PAGE, PAGES)] = (address / PAGE, physical & !(PAGE - 1));
        self.has_pages = true;
    }

    /// Forgets virtual addresses, because they may now mean other memory. The lines stay.
    pub fn remap(&mut self) {
        if std::mem::take(&mut self.has_pages) {
            self.latest.fill(NONE);
            self.pages.fill((NONE, 0));
        }
    }

    /// Takes the line at a physical address out of this vCPU's levels and the L3. Call
    /// [`Core::settle`] first, or a queued access brings it back.
    pub fn flush(&mut self, l3: &L3, physical: u64) {
        let line = physical / LINE;
        self.latest[index(line, LINES_IN_PAGE)] = NONE;
        self.levels.iter_mut().for_each(|level| level.flush(line));
        l3.flush(self.vcpu, line);
    }

    /// Passes the queued accesses through the levels, and tells `count` how many missed each, by
    /// the index of the mode.
    pub fn settle(&mut self, l3: &L3, mut count: impl FnMut(Event, usize, u64)) {
        let mut left: usize = std::mem::take(&mut self.queued);
        for (level, event) in MISSES.into_iter().take(self.levels.len() + 1).enumerate() {
            let accesses = &mut self.queue[..left];
            if accesses.is_empty() {
                return;
            }
            left = match self.levels.get_mut(level) {
                Some(private) => private.sift(accesses),
                None => l3.sift(self.vcpu, accesses),
            };
            let mode = |access: &u64| index(*access, STORE);
            for run in accesses[..left].chunk_by(|a, b| mode(a) == mode(b)) {
                let (mode, misses) = (mode(&run[0]), run.len() as u64);
                count(event, mode, misses);
                if event == Event::L1dMisses {
                    let stores: u64 = run.iter().map(|access| access / STORE as u64 % 2).sum();
                    count(Event::L1dStoreMisses, mode, stores);
                    count(Event::L1dLoadMisses, mode, misses - stores);
                }
            }
        }
    }
}

/// Where `number` goes in a table whose `length` is a power of two.
#[inline]
#[allow(
    clippy::cast_possible_truncation,
    reason = "only the low bits are wanted"
)]
fn index(number: u64, length: usize) -> usize {
    number as usize & (length - 1)
}

/// Moves the accesses whose lines miss to the front, in order, and returns their number.
#[inline]
fn keep_misses(accesses: &mut [u64], mut hits: impl FnMut(u64) -> bool) -> usize {
    let mut misses: usize = 0;
    for start in (0..accesses.len()).step_by(u64::BITS as usize) {
        // Moved afterwards: a store whose address waits for a lookup would hold up the next one.
        let chunk = accesses[start..].iter().zip(0..u64::BITS);
        let mut missed = chunk.fold(0, |missed, (access, bit)| {
            missed | u64::from(!hits(access / LINE)) << bit
        });
        while missed != 0 {
            accesses[misses] = accesses[start + missed.trailing_zeros() as usize];
            misses += 1;
            missed &= missed - 1;
        }
    }
    misses
}
