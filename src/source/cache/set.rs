//! How lines map to sets.

use super::index;
use crate::device::CacheLevel;

/// The tag of a way that holds nothing.
pub const INVALID: u32 = u32::MAX;

/// How a level splits a line's number into a set and a tag.
#[derive(Clone, Copy)]
pub struct Shape {
    set_bits: u32,
    pub ways: u32,
}

impl Shape {
    pub fn new(level: CacheLevel) -> Self {
        Self {
            set_bits: level.sets().ilog2(),
            ways: level.ways.into(),
        }
    }

    pub fn sets(self) -> usize {
        1 << self.set_bits
    }

    #[inline]
    pub fn set(self, line: u64) -> usize {
        index(line, self.sets())
    }

    /// Never [`INVALID`], and unique for any address below 8 TiB.
    #[inline]
    pub fn tag(self, line: u64) -> u32 {
        (line >> self.set_bits & 0x7fff_ffff) as u32
    }
}
