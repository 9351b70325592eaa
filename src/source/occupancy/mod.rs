//! A guest's L3 occupancy on KVM, from a few of the host's resctrl groups.
//!
//! A vCPU's thread moves to another group when the guest changes its RMID. It cannot always: groups
//! are few, moves are rationed, and the broker may be away. So the adapter remembers which RMIDs
//! have run in each group. An RMID has the lines of the groups that it had alone, and an unknown
//! share of those that it did not. It reads as unavailable until the latter are too few to matter.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use libc::pid_t;

use super::Failure;
use crate::lock::lock;

/// The group for threads that cannot have the right one. A move to it is never rationed.
pub const SPILL: u8 = 0;
/// A group with no more bytes than this is as good as empty.
const NEGLIGIBLE: u64 = 16 << 10;
/// A reading may lack one part in this many.
const TOLERANCE: u64 = 16;
/// How long a request that was refused is not made again. The broker's ration refills meanwhile.
const PAUSE: Duration = Duration::from_secs(1);

/// A guest's package, and an RMID in it.
pub type Tag = (u32, u16);

/// What the host says of a group's occupancy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// The size of its lines, in all of the host's L3 caches.
    Bytes(u64),
    /// The host cannot say now.
    Unavailable,
    /// There is no such group.
    Missing,
}

/// The host's monitoring groups for one machine.
pub trait Groups: Debug + Send + Sync {
    /// How many there can be, with [`SPILL`].
    fn count(&self) -> u8;

    /// Moves `thread` into `group`, which is made only if `create` says so.
    fn assign(&self, thread: pid_t, group: u8, create: bool) -> Result<(), Failure>;

    /// Reads a group.
    fn occupancy(&self, group: u8) -> Reading;
}

#[derive(Clone, Debug, Default)]
struct Group {
    /// The broker has said that it exists.
    exists: bool,
    /// The RMIDs whose lines it may hold.
    tags: BTreeSet<Tag>,
    /// The threads that may be in it. After an unanswered move, a thread is in two such sets.
    threads: BTreeSet<pid_t>,
}

impl Group {
    fn is_only_for(&self, tag: Tag) -> bool {
        self.tags.len() == 1 && self.tags.contains(&tag)
    }
}

#[derive(Debug)]
struct State {
    host: Arc<dyn Groups>,
    groups: Vec<Group>,
    /// What each vCPU's thread is running.
    running: BTreeMap<pid_t, Tag>,
    /// The threads that are certainly in some group.
    placed: BTreeSet<pid_t>,
    /// RMIDs with lines in no group of ours. Nothing tells when those have gone.
    lost: BTreeSet<Tag>,
    next_move: Instant,
    next_creation: Instant,
    next_spill: Instant,
    next_sweep: Instant,
}

/// The occupancy of all RMIDs of one machine.
#[derive(Debug)]
pub struct Occupancy {
    state: Mutex<State>,
    measured: AtomicBool,
}

impl Occupancy {
    /// Books over the `host`'s groups, none of which exists yet. It needs one besides [`SPILL`].
    pub fn new(host: Arc<dyn Groups>) -> Option<Self> {
        let (count, now) = (host.count(), Instant::now());
        (count > 1).then(|| Self {
            state: Mutex::new(State {
                host,
                groups: vec![Group::default(); count.into()],
                running: BTreeMap::new(),
                placed: BTreeSet::new(),
                lost: BTreeSet::new(),
                next_move: now,
                next_creation: now,
                next_spill: now,
                next_sweep: now,
            }),
            measured: AtomicBool::new(false),
        })
    }

    /// How many RMIDs can each have a group at once.
    pub fn rmids(&self) -> u16 {
        u16::from(lock(&self.state).host.count()) - 1
    }

    /// Whether the guest has had a reading.
    pub fn measured(&self) -> bool {
        self.measured.load(Relaxed)
    }

    /// From `now` on, `thread` fills the cache for `tag`.
    pub fn associate(&self, thread: pid_t, tag: Tag, now: Instant) {
        let mut state = lock(&self.state);
        state.running.insert(thread, tag);
        state.place(thread, tag, now);
    }

    /// `thread` runs no vCPU any more.
    pub fn forget(&self, thread: pid_t) {
        let mut state = lock(&self.state);
        state.running.remove(&thread);
        state.placed.remove(&thread);
        for group in &mut state.groups {
            group.threads.remove(&thread);
        }
    }

    /// The bytes of the L3 that `tag` has filled and still holds, unless that is in doubt.
    pub fn bytes(&self, tag: Tag, now: Instant) -> Option<u64> {
        let mut state = lock(&self.state);
        // A vCPU that is in the wrong group may not switch again for long.
        for (thread, tag) in state.running.clone() {
            state.place(thread, tag, now);
        }
        let (mut certain, mut doubtful) = (0u64, 0u64);
        for index in state.indices() {
            let group = state.group(index);
            if group.is_only_for(tag) {
                certain = certain.saturating_add(state.read(index)?);
            } else if group.tags.contains(&tag) {
                doubtful = doubtful.saturating_add(state.read_or_clear(index)?);
            }
        }
        let sound = doubtful <= certain / TOLERANCE && !state.lost.contains(&tag);
        self.measured.fetch_or(sound, Relaxed);
        sound.then_some(certain)
    }
}

impl State {
    fn indices(&self) -> std::ops::Range<u8> {
        SPILL..self.host.count()
    }

    fn group(&self, index: u8) -> &Group {
        &self.groups[usize::from(index)]
    }

    /// The group that `thread` is known to be in.
    fn home(&self, thread: pid_t) -> Option<u8> {
        let mut homes =
            (self.indices()).filter(|&index| self.group(index).threads.contains(&thread));
        let first = homes.next().filter(|_| self.placed.contains(&thread));
        first.filter(|_| homes.next().is_none())
    }

    /// Gets `thread` into the best group that can be had for `tag`, and notes where its lines go.
    fn place(&mut self, thread: pid_t, tag: Tag, now: Instant) {
        let home = self.home(thread);
        if home.is_some_and(|home| home != SPILL && self.group(home).is_only_for(tag)) {
            return;
        }
        let target = (now >= self.next_move).then(|| self.group_for(tag, now));
        let moved = (target.flatten()).is_some_and(|target| self.assign(thread, target, now));
        if !moved && self.home(thread) != Some(SPILL) && now >= self.next_spill {
            self.assign(thread, SPILL, now);
        }
        for group in (self.groups.iter_mut()).filter(|group| group.threads.contains(&thread)) {
            group.tags.insert(tag);
        }
        if !self.placed.contains(&thread) {
            self.lost.insert(tag);
        }
    }

    /// A group with no other lines than `tag`'s.
    fn group_for(&mut self, tag: Tag, now: Instant) -> Option<u8> {
        let find = |state: &Self| {
            let usable = |index: &u8| state.group(*index).exists || now >= state.next_creation;
            let usable = state.indices().skip(1).filter(usable);
            let own = usable.clone().find(|&i| state.group(i).is_only_for(tag));
            let empty = usable.filter(|&i| state.group(i).tags.is_empty());
            own.or(empty.min_by_key(|&i| !state.group(i).exists))
        };
        find(self).or_else(|| {
            if now < self.next_sweep {
                return None;
            }
            self.next_sweep = now + PAUSE;
            for index in self.indices() {
                if !self.group(index).tags.is_empty() {
                    self.read_or_clear(index);
                }
            }
            find(self)
        })
    }

    fn assign(&mut self, thread: pid_t, index: u8, now: Instant) -> bool {
        let create = !self.group(index).exists;
        let result = self.host.assign(thread, index, create);
        if result.is_ok() {
            self.placed.insert(thread);
            for group in &mut self.groups {
                group.threads.remove(&thread);
            }
        }
        match result {
            Ok(()) | Err(Failure::Unanswered) => {
                let group = &mut self.groups[usize::from(index)];
                group.threads.insert(thread);
                group.exists |= result.is_ok();
            }
            Err(Failure::Refused) if index == SPILL => self.next_spill = now + PAUSE,
            Err(Failure::Refused) if create => self.next_creation = now + PAUSE,
            Err(Failure::Refused) => self.next_move = now + PAUSE,
            Err(Failure::Away) => {}
        }
        result.is_ok()
    }

    fn read(&mut self, index: u8) -> Option<u64> {
        match self.host.occupancy(index) {
            Reading::Bytes(bytes) => Some(bytes),
            Reading::Unavailable => None,
            Reading::Missing => {
                let gone = std::mem::take(&mut self.groups[usize::from(index)]);
                if gone.exists {
                    self.lost.extend(gone.tags);
                    self.placed.retain(|thread| !gone.threads.contains(thread));
                }
                Some(0)
            }
        }
    }

    /// Reads a group, and forgets its past if that has been evicted.
    fn read_or_clear(&mut self, index: u8) -> Option<u64> {
        let bytes = self.read(index)?;
        if bytes > NEGLIGIBLE {
            return Some(bytes);
        }
        let group = &mut self.groups[usize::from(index)];
        let present = group
            .threads
            .iter()
            .filter_map(|thread| self.running.get(thread));
        group.tags = present.copied().collect();
        Some(0)
    }
}

#[cfg(test)]
mod tests;
