use std::collections::HashMap;

use proptest::prelude::*;

use super::*;
use crate::device::{CacheLevel, CacheSource, testing};

const SMALL: CacheGeometry = CacheGeometry {
    l1d: CacheLevel { kib: 16, ways: 2 },
    l2: CacheLevel { kib: 36, ways: 9 },
    l3: CacheLevel { kib: 64, ways: 16 },
};

/// How many levels an access misses.
fn misses(core: &mut Core, l3: &L3, address: u64, physical: u64) -> usize {
    while !core.offer(address, 0) {
        core.map(address, physical);
    }
    let mut levels = 0;
    core.settle(l3, |event, _, _| {
        levels += usize::from(MISSES[..3].contains(&event))
    });
    levels
}

fn stream(core: &mut Core, l3: &L3, lines: std::ops::Range<u64>) {
    lines.for_each(|line| _ = misses(core, l3, line * 64, line * 64));
}

/// A level as a textbook has it: each set is a list, with the most recent line last.
struct Plain(CacheLevel, HashMap<u64, Vec<u64>>);

impl Plain {
    fn hits(&mut self, line: u64) -> bool {
        let set = self.1.entry(line % self.0.sets()).or_default();
        let hit = set.contains(&line);
        set.retain(|held| *held != line);
        if set.len() == usize::from(self.0.ways) {
            set.remove(0);
        }
        set.push(line);
        hit
    }

    fn flush(&mut self, line: u64) {
        let set = self.1.entry(line % self.0.sets()).or_default();
        set.retain(|held| *held != line);
    }
}

#[test]
fn address_spaces_share_no_lines_but_aliases_do() {
    let (mut core, l3) = (Core::new(&SMALL, 0), L3::new(SMALL.l3, 1));
    assert_eq!(misses(&mut core, &l3, 0x1000, 0x5000), 3);
    assert_eq!(misses(&mut core, &l3, 0xffff_8880_0000_5000, 0x5000), 0);
    core.remap();
    assert_eq!(misses(&mut core, &l3, 0x1000, 0x6000), 3);
    core.remap();
    assert_eq!(misses(&mut core, &l3, 0x1000, 0x5000), 0);
}

#[test]
fn occupancy_outlives_its_owner_and_falls_by_eviction() {
    let (mut core, l3) = (Core::new(&SMALL, 0), L3::new(SMALL.l3, 1));
    l3.associate(0, 1, 0);
    stream(&mut core, &l3, 0..512);
    l3.associate(0, 2, 0);
    stream(&mut core, &l3, 512..1024);
    assert_eq!(l3.occupancy(1), Some(512));
    stream(&mut core, &l3, 1024..1280);
    assert_eq!(
        [1, 2].map(|rmid| l3.occupancy(rmid)),
        [Some(256), Some(768)]
    );
    assert_eq!(l3.traffic(1), Some(512));
}

#[test]
fn a_flushed_line_leaves_its_owner_and_misses_every_level() {
    let (mut core, l3) = (Core::new(&SMALL, 0), L3::new(SMALL.l3, 1));
    l3.associate(0, 1, 0);
    stream(&mut core, &l3, 0..2);
    l3.associate(0, 2, 0);
    core.flush(&l3, 0x48);
    core.flush(&l3, 0x48);
    assert_eq!(l3.occupancy(1), Some(1));
    assert_eq!([0, 0x40].map(|at| misses(&mut core, &l3, at, at)), [0, 3]);
}

#[test]
fn a_class_fills_only_its_ways() {
    let (mut core, l3) = (Core::new(&SMALL, 0), L3::new(SMALL.l3, 1));
    stream(&mut core, &l3, 0..1024);
    l3.allocate(3, 0b1_1100);
    l3.associate(0, 7, 3);
    stream(&mut core, &l3, 2000..9000);
    assert_eq!(
        [0, 7].map(|rmid| l3.occupancy(rmid)),
        [Some(13 * 64), Some(3 * 64)]
    );
}

#[test]
fn a_batch_counts_each_miss_in_its_own_mode_and_direction() {
    let (mut core, l3) = (Core::new(&SMALL, 0), L3::new(SMALL.l3, 1));
    for (page, mode) in [(0, 0), (1, STORE), (0, 1), (2, 3), (3, 0)] {
        core.map(page * PAGE, page * PAGE);
        assert!(core.offer(page * PAGE, mode));
    }
    let mut counts: HashMap<Event, [u64; Modes::COUNT]> = HashMap::new();
    core.settle(&l3, |event, mode, misses| {
        counts.entry(event).or_default()[mode] += misses
    });
    assert_eq!(counts[&Event::L3Misses], [3, 0, 0, 1, 0]);
    assert_eq!(counts[&Event::L1dLoadMisses], [2, 0, 0, 1, 0]);
    assert_eq!(counts[&Event::L1dStoreMisses], [1, 0, 0, 0, 0]);
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn each_access_ends_where_plain_lru_lists_say(
        accesses in prop::collection::vec((0..24u64, 0..256u64, 0..50u8), 0..2000),
    ) {
        let (mut core, l3) = (Core::new(&SMALL, 0), L3::new(SMALL.l3, 1));
        let mut levels = [SMALL.l1d, SMALL.l2, SMALL.l3].map(|level| Plain(level, HashMap::new()));
        let mut space = 0;
        for (page, offset, switch) in accesses {
            if switch == 0 {
                space = (space + 3) % 8;
                core.remap();
            }
            let physical = (page + space) << 12 | offset;
            if switch >= 45 {
                core.flush(&l3, physical);
                levels.iter_mut().for_each(|level| level.flush(physical / 64));
                continue;
            }
            let expected = levels.iter_mut().position(|level| level.hits(physical / 64)).unwrap_or(3);
            prop_assert_eq!(misses(&mut core, &l3, page << 44 | offset, physical), expected);
        }
    }

    #[test]
    fn occupancy_is_the_valid_lines_and_hits_and_misses_are_the_accesses(
        accesses in prop::collection::vec((0..2usize, 0..4000u64, 0..5u16, 0..3u8), 0..2000),
        masks: [u16; 3],
    ) {
        let l3 = L3::new(SMALL.l3, 2);
        let mut cores = [0, 1].map(|vcpu| Core::new(&SMALL, vcpu));
        (0..).zip(masks).for_each(|(class, mask)| l3.allocate(class, mask));
        let mut ended = [0u64; 4];
        for &(vcpu, line, rmid, class) in &accesses {
            l3.associate(vcpu, rmid, class);
            ended[misses(&mut cores[vcpu], &l3, line * 64, line * 64)] += 1;
        }
        let total = |event| (0..2).flat_map(|vcpu| [0x00ff, 0xff00].map(|lanes| l3.total(vcpu, event, lanes))).sum::<u64>();
        prop_assert_eq!(total(Event::L2Misses), ended[2] + ended[3]);
        prop_assert_eq!(total(Event::L3Misses), ended[3]);
        prop_assert_eq!((0..5).filter_map(|rmid| l3.traffic(rmid)).sum::<u64>(), ended[3]);
        prop_assert_eq!((0..5).filter_map(|rmid| l3.occupancy(rmid)).sum::<u64>(), l3.valid_lines());
    }
}
