//! A model of the data caches, driven by a guest's memory accesses. `docs/cache-model.md` states
//! its assumptions.

mod set;
mod shared;
#[cfg(test)]
mod tests;

pub use shared::L3;

use crate::device::{CacheGeometry, Event};
use set::{Set, Shape, Tags};

/// The miss events of the levels, from the first outwards.
pub const MISSES: [Event; 3] = [Event::L1dMisses, Event::L2Misses, Event::L3Misses];

/// No address is in this line.
const NO_LINE: u64 = u64::MAX;

/// One vCPU's own caches.
///
/// Translating an address costs more than the rest of a hit, so the L1 also knows its lines by the
/// virtual address last used for them, until the address space changes.
#[repr(C, align(128))]
pub struct Core {
    set_mask: u64,
    /// The virtual line last used in each L1 set. Using it again changes nothing.
    latest: [u64; CacheGeometry::MAX_L1_SETS],
    vcpu: usize,
    l1_shape: Shape,
    l2_shape: Shape,
    // Empty until the first access.
    aliases: Box<[Tags]>,
    l1: Box<[Set]>,
    l2: Box<[Set]>,
}

impl Core {
    /// Empty caches for the vCPU with that index.
    pub fn new(geometry: &CacheGeometry, vcpu: usize) -> Self {
        Self {
            set_mask: geometry.l1d.sets() - 1,
            latest: [NO_LINE; CacheGeometry::MAX_L1_SETS],
            vcpu,
            l1_shape: Shape::new(geometry.l1d),
            l2_shape: Shape::new(geometry.l2),
            aliases: Box::default(),
            l1: Box::default(),
            l2: Box::default(),
        }
    }

    /// Whether an access to this virtual address is a hit that changes nothing, as most are.
    #[inline]
    pub fn repeats(&self, address: u64) -> bool {
        let line = address / CacheGeometry::LINE_BYTES;
        self.latest[(line & self.set_mask & 0xff) as usize] == line
    }

    /// Whether the L1 knows this virtual address. If so, the access is done.
    #[inline]
    pub fn recalls(&mut self, address: u64) -> bool {
        let line = address / CacheGeometry::LINE_BYTES;
        let index = self.l1_shape.set(line);
        let Some(way) = self
            .aliases
            .get(index)
            .and_then(|aliases| aliases.find(self.l1_shape.tag(line)))
        else {
            return false;
        };
        self.l1[index].recency.touch(way);
        self.latest[index] = line;
        true
    }

    /// Accesses memory that the L1 does not [recall](Core::recalls). Returns the events of the
    /// levels that missed.
    pub fn access(&mut self, l3: &L3, address: u64, physical: u64) -> &'static [Event] {
        if self.l1.is_empty() {
            self.aliases = vec![Tags::EMPTY; self.l1_shape.sets()].into();
            self.l1 = vec![Set::EMPTY; self.l1_shape.sets()].into();
            self.l2 = vec![Set::EMPTY; self.l2_shape.sets()].into();
        }
        let (alias, line) = (
            address / CacheGeometry::LINE_BYTES,
            physical / CacheGeometry::LINE_BYTES,
        );
        let (l1, l2) = (self.l1_shape, self.l2_shape);
        // The virtual address picks the set, so the tag must be the whole physical page.
        let index = l1.set(alias);
        let placement = self.l1[index].access(l1.within_page().tag(line), l1.ways, u16::MAX);
        self.aliases[index].0[placement.way] = l1.tag(alias);
        self.latest[index] = alias;

        let levels = if placement.replaced.is_none() {
            0
        } else if self.l2[l2.set(line)]
            .access(l2.tag(line), l2.ways, u16::MAX)
            .replaced
            .is_none()
        {
            1
        } else if l3.access(self.vcpu, line) {
            2
        } else {
            3
        };
        &MISSES[..levels]
    }

    /// Forgets virtual addresses, because they may now mean other memory. The lines stay.
    pub fn remap(&mut self) {
        self.latest[..self.aliases.len()].fill(NO_LINE);
        self.aliases.fill(Tags::EMPTY);
    }
}
