//! A level that belongs to one vCPU.

use std::array;

use wide::u32x4;

use super::keep_misses;
use super::set::{INVALID, Shape};
use crate::device::CacheLevel;

const LANES: usize = 4;

/// Each set lists its tags from the most recently used onwards, in vectors.
pub struct Private {
    shape: Shape,
    tags: Vec<u32x4>,
}

impl Private {
    pub fn new(level: CacheLevel) -> Self {
        Self {
            shape: Shape::new(level),
            tags: Vec::new(),
        }
    }

    /// Makes the accesses, and [keeps the misses](keep_misses).
    pub fn sift(&mut self, accesses: &mut [u64]) -> usize {
        match self.vectors() {
            2 => self.sift_with::<2>(accesses),
            _ => self.sift_with::<4>(accesses),
        }
    }

    /// Drops a line, so that its way is the next to be filled.
    pub fn flush(&mut self, line: u64) {
        let (vectors, tag) = (self.vectors(), self.shape.tag(line));
        let Some(set) = self.tags.chunks_mut(vectors).nth(self.shape.set(line)) else {
            return;
        };
        let tags: Vec<u32> = set.iter().flat_map(|tags| tags.to_array()).collect();
        let mut kept = tags.into_iter().filter(|held| *held != tag);
        set.fill_with(|| u32x4::from_array(array::from_fn(|_| kept.next().unwrap_or(INVALID))));
    }

    /// How many vectors a set takes.
    fn vectors(&self) -> usize {
        if self.shape.ways <= 8 { 2 } else { 4 }
    }

    fn sift_with<const VECTORS: usize>(&mut self, accesses: &mut [u64]) -> usize {
        let shape = self.shape;
        self.tags
            .resize(shape.sets() * VECTORS, u32x4::splat(INVALID));
        let (sets, _) = self.tags.as_chunks_mut::<VECTORS>();
        let last_way: u32 = 1 << (shape.ways - 1);
        keep_misses(accesses, |line| {
            let (set, tag) = (&mut sets[shape.set(line)], u32x4::splat(shape.tag(line)));
            let found: u32 = (0..VECTORS)
                .map(|at| set[at].simd_eq(tag).to_bitmask() << (LANES * at))
                .sum();
            // Every tag up to the one found, or else the last, moves along by one.
            let moving = &UP_TO[(found | last_way).trailing_zeros() as usize % UP_TO.len()];
            let mut before: u32x4 = tag;
            for (tags, moving) in set.iter_mut().zip(moving) {
                let ([.., carried], [a, b, c, _]) = (before.to_array(), tags.to_array());
                before = *tags;
                *tags ^=
                    (*tags ^ u32x4::from_array([carried, a, b, c])) & u32x4::from_array(*moving);
            }
            found != 0
        })
    }
}

/// For each way, a mask of the lanes up to and including it.
static UP_TO: [[[u32; LANES]; 4]; 16] = {
    let mut masks = [[[0; LANES]; 4]; 16];
    let mut cell = 0;
    while cell < 16 * 16 {
        let (way, lane) = (cell / 16, cell % 16);
        masks[way][lane / LANES][lane % LANES] = if lane <= way { u32::MAX } else { 0 };
        cell += 1;
    }
    masks
};
