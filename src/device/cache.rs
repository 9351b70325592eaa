//! The cache hierarchy as devices see it: its geometry, and the counts that vCPUs share.

use serde::{Deserialize, Serialize};

use super::{Event, Provenance};

/// One level's size and associativity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CacheLevel {
    /// The capacity in KiB.
    pub kib: u32,
    /// The lines in a set.
    pub ways: u8,
}

impl CacheLevel {
    /// The highest associativity.
    pub const MAX_WAYS: u8 = 16;

    /// The capacity in lines.
    pub fn lines(self) -> u64 {
        u64::from(self.kib) * 1024 / CacheGeometry::LINE_BYTES
    }

    /// The number of sets.
    pub fn sets(self) -> u64 {
        self.lines() / u64::from(self.ways.max(1))
    }
}

/// The data caches that a profile describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct CacheGeometry {
    /// Each core's first level.
    pub l1d: CacheLevel,
    /// Each core's second level.
    pub l2: CacheLevel,
    /// The level that all cores share.
    pub l3: CacheLevel,
}

impl Default for CacheGeometry {
    fn default() -> Self {
        Self {
            l1d: CacheLevel { kib: 32, ways: 8 },
            l2: CacheLevel { kib: 1024, ways: 8 },
            l3: CacheLevel {
                kib: 32 * 1024,
                ways: 16,
            },
        }
    }
}

impl CacheGeometry {
    /// The size of a line at every level.
    pub const LINE_BYTES: u64 = 64;

    /// The key that makes the geometry impossible, and why.
    pub(crate) fn check(&self) -> Result<(), (&'static str, String)> {
        let mut inner_kib: u32 = 0;
        for (level, max_sets, kib, ways) in [
            (self.l1d, 1 << 10, "cache.l1d.kib", "cache.l1d.ways"),
            (self.l2, 1 << 14, "cache.l2.kib", "cache.l2.ways"),
            (self.l3, 1 << 19, "cache.l3.kib", "cache.l3.ways"),
        ] {
            if !(1..=CacheLevel::MAX_WAYS).contains(&level.ways) {
                return Err((ways, format!("must be from 1 to {}", CacheLevel::MAX_WAYS)));
            }
            let sets = level.sets();
            if sets * u64::from(level.ways) != level.lines()
                || !sets.is_power_of_two()
                || !(64..=max_sets).contains(&sets)
            {
                let CacheLevel {
                    kib: size,
                    ways: count,
                } = level;
                let message = format!(
                    "{size} KiB in {count} ways of 64-byte lines does not make a number of sets \
                     that is a power of two from 64 to {max_sets}; change `{kib}` or `{ways}`"
                );
                return Err((kib, message));
            }
            if level.kib <= inner_kib {
                return Err((kib, "must be larger than the level before it".to_owned()));
            }
            inner_kib = level.kib;
        }
        Ok(())
    }
}

/// What the devices that vCPUs share count from. Any thread may call it.
///
/// Counts advance only while some vCPU's [`Demand`](super::Demand) names a cache event.
pub trait CacheSource: Send + Sync {
    /// How [`CacheSource::total`] obtains `event`.
    fn provenance(&self, event: Event) -> Provenance;

    /// One vCPU's running total of [`Event::L2Misses`], which are the L3's accesses, or of
    /// [`Event::L3Misses`], which are the lines read from memory.
    ///
    /// Addresses are spread evenly over 16 lanes, and `lanes` is a mask of those to include. A
    /// device folds them onto its slices or channels.
    fn total(&self, vcpu: usize, event: Event, lanes: u16) -> u64;

    /// Tags the lines that `vcpu` fills from now on with `rmid`, and confines them to the ways of
    /// `class`.
    fn associate(&self, vcpu: usize, rmid: u16, class: u8);

    /// Sets the mask of L3 ways that `class` may fill, which may be empty. At first it may fill all.
    fn allocate(&self, class: u8, ways: u16);

    /// The lines of the L3 that carry `rmid`, unless that is not known.
    fn occupancy(&self, rmid: u16) -> Option<u64>;

    /// The running total of lines read from memory under `rmid`, unless that is not known.
    fn traffic(&self, rmid: u16) -> Option<u64>;
}

/// How many RMIDs a [`CacheSource`] tells apart.
pub const MAX_RMIDS: usize = 1024;
/// How many classes of service a [`CacheSource`] tells apart.
pub const MAX_CLASSES: usize = 16;
