use std::sync::MutexGuard;

use proptest::prelude::*;

use super::*;
use crate::device::testing;

const MIB: u64 = 1 << 20;
const A: Tag = (0, 1);
const B: Tag = (0, 2);
const C: Tag = (0, 3);

/// How the broker treats a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Mood {
    #[default]
    Willing,
    Rationing,
    OutOfRmids,
    Away,
    /// It dies before answering, having acted or not.
    Dying(bool),
}

#[derive(Debug, Default)]
struct Cache {
    mood: Mood,
    requests: usize,
    groups: BTreeSet<u8>,
    homes: BTreeMap<pid_t, u8>,
    /// Each fill, with the group that the hardware tagged it with.
    lines: Vec<(Tag, Option<u8>, u64)>,
}

#[derive(Debug, Default)]
struct Host(Mutex<Cache>);

impl Groups for Host {
    fn count(&self) -> u8 {
        3
    }

    fn assign(&self, thread: pid_t, group: u8, create: bool) -> Result<(), Failure> {
        let mut cache = self.0.lock().unwrap();
        cache.requests += 1;
        let exists = cache.groups.contains(&group);
        let result = match cache.mood {
            Mood::Away => return Err(Failure::Away),
            Mood::Dying(false) => return Err(Failure::Unanswered),
            _ if !exists && !create => return Err(Failure::Refused),
            Mood::Rationing if group != SPILL => return Err(Failure::Refused),
            Mood::OutOfRmids if !exists => return Err(Failure::Refused),
            Mood::Dying(true) => Err(Failure::Unanswered),
            _ => Ok(()),
        };
        cache.groups.insert(group);
        cache.homes.insert(thread, group);
        result
    }

    fn occupancy(&self, group: u8) -> Reading {
        let cache = self.0.lock().unwrap();
        let lines = cache.lines.iter().filter(|line| line.1 == Some(group));
        match cache.mood {
            Mood::Away | Mood::Dying(_) => Reading::Unavailable,
            _ if !cache.groups.contains(&group) => Reading::Missing,
            _ => Reading::Bytes(lines.map(|line| line.2).sum()),
        }
    }
}

struct World {
    host: Arc<Host>,
    books: Occupancy,
    now: Instant,
}

impl World {
    fn new() -> Self {
        let host = Arc::new(Host::default());
        let books = Occupancy::new(host.clone()).unwrap();
        let now = Instant::now();
        Self { host, books, now }
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.host.0.lock().unwrap()
    }

    fn fill(&self, thread: pid_t, tag: Tag, bytes: u64) {
        let mut cache = self.cache();
        let home = cache.homes.get(&thread).copied();
        cache.lines.push((tag, home, bytes));
    }

    fn run(&self, tag: Tag, bytes: u64) {
        self.books.associate(1, tag, self.now);
        self.fill(1, tag, bytes);
    }

    fn read<const N: usize>(&self, tags: [Tag; N]) -> [Option<u64>; N] {
        tags.map(|tag| self.books.bytes(tag, self.now))
    }
}

#[test]
fn rmids_that_share_a_vcpu_each_get_their_own_lines() {
    let world = World::new();
    for _ in 0..2 {
        world.run(A, MIB);
        world.run(B, 2 * MIB);
    }
    assert_eq!(world.read([A, B, C]), [2 * MIB, 4 * MIB, 0].map(Some));
}

#[test]
fn an_rmid_without_a_group_harms_no_other_and_gets_one_that_has_emptied() {
    let mut world = World::new();
    [A, B, C].into_iter().for_each(|tag| world.run(tag, MIB));
    world.run((0, 4), MIB);
    assert_eq!(world.read([A, B, C]), [Some(MIB), Some(MIB), None]);
    world.cache().lines.retain(|line| line.0 == B);
    world.now += PAUSE;
    world.run(C, 3 * MIB);
    assert_eq!(world.read([A, B, C]), [0, MIB, 3 * MIB].map(Some));
}

#[test]
fn past_the_ration_the_broker_is_left_alone_and_readings_return_with_eviction() {
    let mut world = World::new();
    world.run(A, MIB);
    world.run(B, MIB);
    world.cache().mood = Mood::Rationing;
    for _ in 0..100 {
        world.run(A, MIB);
        world.run(B, MIB);
    }
    assert_eq!(world.cache().requests, 4);
    assert_eq!(world.read([A, B]), [None, None]);

    world.cache().lines.clear();
    world.cache().mood = Mood::Willing;
    world.now += PAUSE;
    world.run(A, MIB);
    assert_eq!(world.read([A, B]), [MIB, 0].map(Some));
}

#[test]
fn an_outage_without_a_switch_leaves_no_trace() {
    let world = World::new();
    world.run(A, MIB);
    world.cache().mood = Mood::Away;
    world.run(A, MIB);
    assert_eq!(world.read([A]), [None]);
    world.cache().mood = Mood::Willing;
    assert_eq!(world.read([A]), [Some(2 * MIB)]);
}

#[derive(Clone, Debug)]
enum Step {
    Switch(pid_t, u16),
    Fill(pid_t, u64),
    Evict(usize),
    Read(u16),
    Wait,
    Become(Mood),
    RemoveGroup(u8),
}

fn step() -> impl Strategy<Value = Step> {
    use Mood::*;
    let moods = [
        Willing,
        Willing,
        Rationing,
        OutOfRmids,
        Away,
        Dying(false),
        Dying(true),
    ];
    prop_oneof![
        20 => (0..2, 0..4u16).prop_map(|(thread, rmid)| Step::Switch(thread, rmid)),
        20 => (0..2, 1..40 * MIB).prop_map(|(thread, bytes)| Step::Fill(thread, bytes + MIB)),
        10 => (0..8usize).prop_map(Step::Evict),
        30 => (0..4u16).prop_map(Step::Read),
        10 => Just(Step::Wait),
        10 => prop::sample::select(moods.to_vec()).prop_map(Step::Become),
        1 => (0..3u8).prop_map(Step::RemoveGroup),
    ]
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn a_reading_is_right_or_unavailable(steps in prop::collection::vec(step(), 0..200)) {
        let mut world = World::new();
        let mut running = BTreeMap::new();
        for step in steps {
            match step {
                Step::Switch(thread, rmid) => {
                    running.insert(thread, (0, rmid));
                    world.books.associate(thread, (0, rmid), world.now);
                }
                Step::Fill(thread, bytes) => {
                    running.get(&thread).into_iter().for_each(|tag| world.fill(thread, *tag, bytes));
                }
                Step::Evict(count) => {
                    let lines = &mut world.cache().lines;
                    lines.drain(..count.min(lines.len()));
                }
                Step::Wait => world.now += PAUSE,
                Step::Become(mood) => world.cache().mood = mood,
                Step::RemoveGroup(group) => {
                    // A group whose making was never confirmed cannot be missed.
                    if lock(&world.books.state).group(group).exists {
                        let mut cache = world.cache();
                        cache.groups.remove(&group);
                        cache.homes.retain(|_, home| *home != group);
                        cache.lines.iter_mut().for_each(|line| line.1 = line.1.filter(|g| *g != group));
                    }
                }
                Step::Read(rmid) => if let [Some(bytes)] = world.read([(0, rmid)]) {
                    let cache = world.cache();
                    let own = cache.lines.iter().filter(|line| line.0 == (0, rmid));
                    let truth: u64 = own.map(|line| line.2).sum();
                    prop_assert!((bytes..=bytes + bytes / TOLERANCE).contains(&truth), "{bytes} of {truth}");
                },
            }
        }
    }
}
