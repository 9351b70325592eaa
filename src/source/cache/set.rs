//! One set of a cache, with true least-recently-used replacement.

use wide::u32x16;

use crate::device::CacheLevel;

pub const WAYS: usize = CacheLevel::MAX_WAYS as usize;

/// What a set holds for each way.
#[derive(Clone, Copy)]
pub struct Tags(pub [u32; WAYS]);

impl Tags {
    /// The tag of a way that holds nothing.
    pub const INVALID: u32 = u32::MAX;
    pub const EMPTY: Self = Self([Self::INVALID; WAYS]);

    #[inline]
    pub fn find(&self, tag: u32) -> Option<usize> {
        let way = u32x16::from_array(self.0)
            .simd_eq(u32x16::splat(tag))
            .to_bitmask()
            .trailing_zeros() as usize;
        (way < WAYS).then_some(way)
    }
}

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

    /// The shape whose tags hold every bit that translation can change.
    pub fn within_page(self) -> Self {
        const LINES_IN_PAGE: u32 = 64;
        Self {
            set_bits: self.set_bits.min(LINES_IN_PAGE.ilog2()),
            ..self
        }
    }

    pub fn sets(self) -> usize {
        1 << self.set_bits
    }

    #[inline]
    #[allow(clippy::cast_possible_truncation, reason = "an index is the low bits")]
    pub fn set(self, line: u64) -> usize {
        line as usize & (self.sets() - 1)
    }

    /// Never [`Tags::INVALID`]. It is unique for any address below 2 TiB; higher bits, which only
    /// virtual addresses have, are mixed in.
    #[inline]
    pub fn tag(self, line: u64) -> u32 {
        let tag = line >> self.set_bits;
        (tag.wrapping_add((tag >> 31).wrapping_mul(0x9e37_79b1)) & 0x7fff_ffff) as u32
    }
}

/// The ways of a set, a nibble each, from the most recently used upwards.
#[derive(Clone, Copy)]
pub struct Recency(u64);

impl Recency {
    pub const NEW: Self = Self(0xfedc_ba98_7654_3210);

    #[inline]
    pub fn touch(&mut self, way: usize) {
        const ONES: u64 = u64::MAX / 0xf;
        let differences = self.0 ^ (way as u64 * ONES);
        // The top bit of the lowest nibble that is zero, and then all bits up to that one.
        let zeros = differences.wrapping_sub(ONES) & !differences & (ONES << 3);
        let moved = zeros ^ zeros.wrapping_sub(1);
        self.0 = self.0 & !moved | (self.0 << 4) & moved | way as u64;
    }

    /// The least recently used of the first `ways` ways that is in the mask, or of all if none is.
    #[inline]
    pub fn victim(self, ways: u32, mask: u16) -> usize {
        let way_at = |rank: u32| (self.0 >> (4 * rank) & 0xf) as usize;
        (0..ways)
            .rev()
            .map(way_at)
            .find(|way| mask >> way & 1 != 0)
            .unwrap_or(way_at(ways - 1))
    }
}

#[derive(Clone, Copy)]
pub struct Set {
    pub tags: Tags,
    pub recency: Recency,
}

/// Where an access left its line.
#[derive(Clone, Copy)]
pub struct Placement {
    pub way: usize,
    /// On a miss, the tag that the way held.
    pub replaced: Option<u32>,
}

impl Set {
    pub const EMPTY: Self = Self {
        tags: Tags::EMPTY,
        recency: Recency::NEW,
    };

    /// Looks `tag` up in all ways, and on a miss fills one of those in `mask`.
    #[inline]
    pub fn access(&mut self, tag: u32, ways: u32, mask: u16) -> Placement {
        let placement = match self.tags.find(tag) {
            Some(way) => Placement {
                way,
                replaced: None,
            },
            None => {
                let way = self.recency.victim(ways, mask);
                Placement {
                    way,
                    replaced: Some(std::mem::replace(&mut self.tags.0[way], tag)),
                }
            }
        };
        self.recency.touch(placement.way);
        placement
    }
}
