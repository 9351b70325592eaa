//! The L3, which all vCPUs share.

use std::sync::atomic::{
    AtomicU8, AtomicU16, AtomicU64, Ordering::Acquire, Ordering::Relaxed, Ordering::Release,
};
use std::sync::{Mutex, OnceLock};

use wide::u32x16;

use super::keep_misses;
use super::set::{INVALID, Shape};
use crate::device::{CacheLevel, CacheSource, Event, MAX_CLASSES, MAX_RMIDS, Provenance};
use crate::lock::lock;

const WAYS: usize = CacheLevel::MAX_WAYS as usize;
const LANES: usize = u16::BITS as usize;

/// A total that one thread adds to, and any may read.
#[derive(Default)]
struct Total(AtomicU64);

impl Total {
    fn increment(&self) {
        self.0.store(self.0.load(Relaxed) + 1, Release);
    }

    fn get(&self) -> u64 {
        self.0.load(Acquire)
    }
}

/// What one vCPU has done to the lines of one RMID.
#[derive(Default)]
struct Turnover {
    filled: Total,
    evicted: Total,
}

/// One vCPU's dealings with the L3, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Client {
    rmid: AtomicU16,
    class: AtomicU8,
    accesses: [Total; LANES],
    misses: [Total; LANES],
    turnover: OnceLock<Box<[Turnover]>>,
}

impl Client {
    fn turnover(&self) -> &[Turnover] {
        self.turnover
            .get_or_init(|| (0..MAX_RMIDS).map(|_| Turnover::default()).collect())
    }
}

/// A set whose ways keep their places, because allocation masks name them.
struct Set {
    tags: [u32; WAYS],
    owners: [u16; WAYS],
    /// The ways, a nibble each, from the most recently used upwards.
    recency: u64,
}

impl Set {
    const EMPTY: Self = Self {
        tags: [INVALID; WAYS],
        owners: [0; WAYS],
        recency: 0xfedc_ba98_7654_3210,
    };

    fn find(&self, tag: u32) -> Option<usize> {
        let found = u32x16::from_array(self.tags)
            .simd_eq(u32x16::splat(tag))
            .to_bitmask();
        (found != 0).then_some(found.trailing_zeros() as usize)
    }

    fn touch(&mut self, way: usize) {
        const ONES: u64 = u64::MAX / 0xf;
        let differences = self.recency ^ (way as u64 * ONES);
        // The top bit of the lowest nibble that is zero, and then all bits up to that one.
        let zeros = differences.wrapping_sub(ONES) & !differences & (ONES << 3);
        let moved = zeros ^ zeros.wrapping_sub(1);
        self.recency = self.recency & !moved | (self.recency << 4) & moved | way as u64;
    }

    /// The first `ways` ways, from the least recently used onwards.
    fn by_age(&self, ways: u32) -> impl Iterator<Item = usize> + use<> {
        let recency: u64 = self.recency;
        (0..ways)
            .rev()
            .map(move |rank| (recency >> (4 * rank) & 0xf) as usize)
    }

    /// The least recently used of the first `ways` ways that is in the mask.
    fn victim(&self, ways: u32, mask: u16) -> Option<usize> {
        self.by_age(ways).find(|way| mask >> way & 1 != 0)
    }
}

#[repr(align(128))]
struct Guarded(Mutex<Set>);

/// A model of the shared cache, in which each line carries the RMID that filled it and leaves only
/// by eviction or a flush. It takes its memory at the first access.
pub struct L3 {
    shape: Shape,
    sets: OnceLock<Box<[Guarded]>>,
    classes: [AtomicU16; MAX_CLASSES],
    clients: Box<[Client]>,
}

impl L3 {
    /// An empty cache for that many vCPUs.
    pub fn new(level: CacheLevel, vcpus: usize) -> Self {
        Self {
            shape: Shape::new(level),
            sets: OnceLock::new(),
            classes: std::array::from_fn(|_| AtomicU16::new(u16::MAX)),
            clients: (0..vcpus).map(|_| Client::default()).collect(),
        }
    }

    /// Makes the accesses, and [keeps the misses](keep_misses). Only `vcpu`'s own thread may.
    pub(super) fn sift(&self, vcpu: usize, accesses: &mut [u64]) -> usize {
        let client: &Client = &self.clients[vcpu];
        let (rmid, class) = (client.rmid.load(Relaxed), client.class.load(Relaxed));
        let mask: u16 = self.classes[usize::from(class)].load(Relaxed);
        let turnover: &[Turnover] = client.turnover();
        let sets = self.sets.get_or_init(|| {
            (0..self.shape.sets())
                .map(|_| Guarded(Mutex::new(Set::EMPTY)))
                .collect()
        });
        keep_misses(accesses, |line| {
            // Higher bits are mixed in so that a stride does not stay in one lane.
            let lane = ((line ^ line >> 4 ^ line >> 8 ^ line >> 12) & 0xf) as usize;
            client.accesses[lane].increment();
            let mut set = lock(&sets[self.shape.set(line)].0);
            let tag = self.shape.tag(line);
            if let Some(way) = set.find(tag) {
                set.touch(way);
                return true;
            }
            client.misses[lane].increment();
            turnover[usize::from(rmid)].filled.increment();
            let Some(way) = set.victim(self.shape.ways, mask) else {
                // A class with no ways reads the line and keeps nothing.
                turnover[usize::from(rmid)].evicted.increment();
                return false;
            };
            if set.tags[way] != INVALID {
                turnover[usize::from(set.owners[way])].evicted.increment();
            }
            (set.tags[way], set.owners[way]) = (tag, rmid);
            set.touch(way);
            false
        })
    }

    /// Drops a line, so that its way is the next to be filled. Only `vcpu`'s own thread may.
    pub(super) fn flush(&self, vcpu: usize, line: u64) {
        let Some(sets) = self.sets.get() else {
            return;
        };
        let mut set = lock(&sets[self.shape.set(line)].0);
        if let Some(way) = set.find(self.shape.tag(line)) {
            set.tags[way] = INVALID;
            let owner: &Turnover = &self.clients[vcpu].turnover()[usize::from(set.owners[way])];
            owner.evicted.increment();
            let others = set.by_age(self.shape.ways).filter(|other| *other != way);
            others.for_each(|other| set.touch(other));
        }
    }

    fn sum(&self, rmid: u16, total: fn(&Turnover) -> &Total) -> Option<u64> {
        let each = self
            .clients
            .iter()
            .filter_map(|client| client.turnover.get()?.get(usize::from(rmid)));
        (usize::from(rmid) < MAX_RMIDS).then(|| each.map(|turnover| total(turnover).get()).sum())
    }

    #[cfg(test)]
    pub(super) fn valid_lines(&self) -> u64 {
        let tags = self
            .sets
            .get()
            .into_iter()
            .flatten()
            .flat_map(|set| lock(&set.0).tags);
        tags.filter(|tag| *tag != INVALID).count() as u64
    }
}

impl CacheSource for L3 {
    fn provenance(&self, event: Event) -> Provenance {
        match event {
            Event::L2Misses | Event::L3Misses => Provenance::Modelled,
            _ => Provenance::Unavailable,
        }
    }

    fn total(&self, vcpu: usize, event: Event, lanes: u16) -> u64 {
        let totals: &[Total] = match (self.clients.get(vcpu), event) {
            (Some(client), Event::L2Misses) => &client.accesses,
            (Some(client), Event::L3Misses) => &client.misses,
            _ => &[],
        };
        totals
            .iter()
            .enumerate()
            .filter(|(lane, _)| lanes >> lane & 1 != 0)
            .map(|(_, total)| total.get())
            .sum()
    }

    fn associate(&self, vcpu: usize, rmid: u16, class: u8) {
        if let Some(client) = self.clients.get(vcpu)
            && usize::from(rmid) < MAX_RMIDS
            && usize::from(class) < MAX_CLASSES
        {
            client.rmid.store(rmid, Relaxed);
            client.class.store(class, Relaxed);
        }
    }

    fn allocate(&self, class: u8, ways: u16) {
        if let Some(mask) = self.classes.get(usize::from(class)) {
            mask.store(ways, Relaxed);
        }
    }

    fn occupancy(&self, rmid: u16) -> Option<u64> {
        // Evictions first: the fill of each one that is seen is then seen too.
        let evicted = self.sum(rmid, |turnover| &turnover.evicted)?;
        Some(self.traffic(rmid)? - evicted)
    }

    fn traffic(&self, rmid: u16) -> Option<u64> {
        self.sum(rmid, |turnover| &turnover.filled)
    }
}
