//! The L3, which all vCPUs share.

use std::sync::atomic::{
    AtomicU8, AtomicU16, AtomicU64, Ordering::Acquire, Ordering::Relaxed, Ordering::Release,
};
use std::sync::{Mutex, OnceLock, PoisonError};

use super::set::{Set, Shape, Tags, WAYS};
use crate::device::{CacheLevel, CacheSource, Event, MAX_CLASSES, MAX_RMIDS, Provenance};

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

#[repr(align(128))]
struct Guarded(Mutex<(Set, [u16; WAYS])>);

/// A model of the shared cache, in which each line carries the RMID that filled it and leaves only
/// by eviction. It takes its memory at the first access.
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

    /// Whether `line` was there. Only `vcpu`'s own thread may call this.
    pub(super) fn access(&self, vcpu: usize, line: u64) -> bool {
        let client: &Client = &self.clients[vcpu];
        let (rmid, class) = (client.rmid.load(Relaxed), client.class.load(Relaxed));
        let mask: u16 = self.classes[usize::from(class)].load(Relaxed);
        // Higher bits are mixed in so that a stride does not stay in one lane.
        let lane = ((line ^ line >> 4 ^ line >> 8 ^ line >> 12) & 0xf) as usize;
        client.accesses[lane].increment();

        let empty = || Guarded(Mutex::new((Set::EMPTY, [0; WAYS])));
        let sets = self
            .sets
            .get_or_init(|| (0..self.shape.sets()).map(|_| empty()).collect());
        let (set, owners) = &mut *sets[self.shape.set(line)]
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let placement = set.access(self.shape.tag(line), self.shape.ways, mask);
        let Some(replaced) = placement.replaced else {
            return true;
        };
        client.misses[lane].increment();
        let turnover = client
            .turnover
            .get_or_init(|| (0..MAX_RMIDS).map(|_| Turnover::default()).collect());
        turnover[usize::from(rmid)].filled.increment();
        let owner: u16 = std::mem::replace(&mut owners[placement.way], rmid);
        if replaced != Tags::INVALID {
            turnover[usize::from(owner)].evicted.increment();
        }
        false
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
            .flat_map(|set| set.0.lock().unwrap().0.tags.0);
        tags.filter(|tag| *tag != Tags::INVALID).count() as u64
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
