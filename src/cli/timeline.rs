//! What the HTML report keeps of a trace, in bounded space.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use crate::check::{Entry, Hex, Record, Rule, Transfer};

/// How many spans the run's time is cut into.
const BUCKETS: usize = 400;
/// The shortest span, in nanoseconds.
const FINEST: u64 = 100_000;
/// How many records are kept from before a finding.
const HISTORY: usize = 40;
/// How many counters are drawn for one vCPU.
const MOST_COUNTERS: usize = 12;
/// How many full blocks are followed: 256 MiB.
const MOST_BLOCKS: usize = 1 << 16;

/// What a row of the timeline shows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Track {
    /// The events that the driver read from this counter.
    Counter(String),
    /// The interrupts that were raised.
    Interrupts,
    /// The most blocks of the s390 ring that waited for the driver.
    RingFill,
}

impl Track {
    /// One figure for two spans.
    pub fn merge(&self, a: u64, b: u64) -> u64 {
        match self {
            Self::RingFill => a.max(b),
            _ => a.saturating_add(b),
        }
    }
}

/// One vCPU's part.
#[derive(Default)]
pub struct Lane {
    /// A figure for each span.
    pub tracks: BTreeMap<Track, Vec<u64>>,
    recent: VecDeque<Record>,
    counts: BTreeMap<String, u64>,
    /// The block that the sampler is filling, and those that it has left full.
    block: Option<u64>,
    full: BTreeSet<u64>,
}

/// A finding's first occurrence.
pub struct Incident {
    /// The rule and place, as in the finding.
    pub key: (Rule, Hex),
    /// When it happened.
    pub ns: u64,
    /// On which vCPU.
    pub vcpu: usize,
    /// What that did before, the latest last.
    pub history: Vec<Record>,
}

impl Incident {
    /// Where in the history the last access at the finding's PC is.
    pub fn culprit(&self) -> Option<usize> {
        self.history.iter().rposition(
            |record| matches!(&record.entry, Entry::Read(it) | Entry::Write(it) if it.pc == self.key.1),
        )
    }
}

/// A trace, condensed.
#[derive(Default)]
pub struct Timeline {
    /// By vCPU.
    pub lanes: BTreeMap<usize, Lane>,
    /// One for each finding.
    pub incidents: Vec<Incident>,
    /// The time of the last record.
    end: u64,
    doublings: u32,
}

impl Timeline {
    /// The length of a span, in nanoseconds.
    pub fn span(&self) -> u64 {
        FINEST << self.doublings
    }

    /// The spans from the first in which anything happened, which leaves out most of the boot.
    pub fn shown(&self) -> Range<usize> {
        let tracks = self.lanes.values().flat_map(|lane| lane.tracks.values());
        let starts = tracks.filter_map(|spans| spans.iter().position(|figure| *figure != 0));
        let incidents = self.incidents.iter().map(|it| self.bucket(it.ns));
        starts.chain(incidents).min().unwrap_or(0)..self.bucket(self.end) + 1
    }

    /// The span that `ns` is in.
    fn bucket(&self, ns: u64) -> usize {
        (ns / self.span()).try_into().unwrap_or(usize::MAX)
    }

    /// Takes in the next record.
    pub fn push(&mut self, record: Record) {
        self.end = self.end.max(record.ns);
        while self.bucket(self.end) >= BUCKETS {
            self.coarsen();
        }
        let bucket = self.bucket(record.ns);
        let lane = self.lanes.entry(record.vcpu).or_default();
        let figure = match &record.entry {
            Entry::Interrupt => Some((Track::Interrupts, 1)),
            Entry::Read(access) => lane
                .count(access, true)
                .or_else(|| lane.follow_ring(access)),
            Entry::Write(access) => lane
                .count(access, false)
                .or_else(|| lane.follow_ring(access)),
            Entry::Finding { rule, pc, .. } => {
                return self.incidents.push(Incident {
                    key: (*rule, *pc),
                    ns: record.ns,
                    vcpu: record.vcpu,
                    history: lane.recent.iter().cloned().collect(),
                });
            }
        };
        if let Some((track, figure)) = figure.filter(|(_, figure)| *figure != 0) {
            let spans = lane
                .tracks
                .entry(track.clone())
                .or_insert_with(|| vec![0; BUCKETS]);
            spans[bucket] = track.merge(spans[bucket], figure);
        }
        lane.remember(record);
    }

    fn coarsen(&mut self) {
        self.doublings += 1;
        for (track, spans) in self.lanes.values_mut().flat_map(|lane| &mut lane.tracks) {
            *spans = spans
                .chunks(2)
                .map(|pair| track.merge(pair[0], pair[1]))
                .collect();
            spans.resize(BUCKETS, 0);
        }
    }
}

impl Lane {
    /// The events since the counter was last read or written.
    fn count(&mut self, access: &Transfer, is_read: bool) -> Option<(Track, u64)> {
        let (name, Hex(now)) = (access.counter.as_ref()?, access.value?);
        let before = self.counts.get(name).copied();
        let drawn = |track: &&Track| matches!(track, Track::Counter(_));
        let track = Track::Counter(name.clone());
        let has_room = self.tracks.keys().filter(drawn).count() < MOST_COUNTERS;
        // Only a counter that exists has a value, so the names are few.
        if access.exception.is_some() || !has_room && !self.tracks.contains_key(&track) {
            return None;
        }
        self.counts.insert(name.clone(), now);
        let before = before.filter(|_| is_read)?;
        // It goes down by wrapping from the top half of its range, or else by a reset.
        let events = match before.leading_zeros() {
            _ if now >= before => now - before,
            unused @ (0 | 16 | 32) => now.wrapping_sub(before) & u64::MAX >> unused,
            _ => now,
        };
        Some((track, events))
    }

    fn follow_ring(&mut self, access: &Transfer) -> Option<(Track, u64)> {
        let has = |field: &str| access.fields.contains_key(field);
        match (access.register.as_str(), access.address) {
            ("SDB.trailer", Some(Hex(block))) => {
                let left = self.block.replace(block).filter(|left| *left != block);
                self.full
                    .extend(left.filter(|_| self.full.len() < MOST_BLOCKS));
                if !has("F") {
                    self.full.remove(&block);
                }
            }
            ("SDB.swap", Some(Hex(block))) if has("F") => {
                // The alert for a block comes before the sampler uses the next.
                self.full
                    .extend(self.block.take_if(|current| *current == block));
                let fill = self.full.len() as u64;
                self.full.remove(&block);
                return Some((Track::RingFill, fill));
            }
            ("LSCTL.controls", _) if !has("Es") && !has("Ed") => {
                (self.block, self.full) = Default::default();
            }
            _ => return None,
        }
        Some((Track::RingFill, self.full.len() as u64))
    }

    fn remember(&mut self, record: Record) {
        // The sampler reads its ring for each sample, which would crowd out what the driver did.
        let of_sampler = |record: &Record| matches!(&record.entry, Entry::Read(it) if ["SDBT.entry", "SDB.trailer"].contains(&&*it.register));
        let run = self
            .recent
            .iter()
            .rev()
            .take_while(|it| of_sampler(it))
            .count();
        if of_sampler(&record) && run == 4 {
            self.recent.remove(self.recent.len() - run);
        } else if self.recent.len() == HISTORY {
            self.recent.pop_front();
        }
        self.recent.push_back(record);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn push(timeline: &mut Timeline, ns: u64, mut entry: Value) {
        (entry["ns"], entry["vcpu"], entry["pc"]) = (ns.into(), 0.into(), "0x0".into());
        timeline.push(serde_json::from_value(entry).unwrap());
    }

    fn whole(timeline: &Timeline, track: &Track) -> u64 {
        let spans = timeline.lanes[&0].tracks[track].iter();
        spans.fold(0, |whole, span| track.merge(whole, *span))
    }

    #[test]
    fn a_long_run_keeps_its_totals_in_bounded_space() {
        let mut timeline = Timeline::default();
        let counter = |kind, value| json!({"kind": kind, "register": "", "counter": "core 0", "value": value});
        for round in 0..2000 {
            let ns = round * 1_000_000_007;
            push(&mut timeline, ns, counter("write", "0xffffffffff00"));
            push(&mut timeline, ns, json!({"kind": "interrupt"}));
            push(&mut timeline, ns, counter("read", "0x4"));
        }
        assert_eq!(whole(&timeline, &Track::Interrupts), 2000);
        assert_eq!(
            whole(&timeline, &Track::Counter("core 0".into())),
            2000 * 0x104
        );
        let lane = &timeline.lanes[&0];
        assert!(lane.recent.len() == HISTORY && lane.tracks.values().all(|it| it.len() == BUCKETS));
    }

    #[test]
    fn the_ring_fills_with_the_blocks_that_the_sampler_has_left_and_the_driver_has_not_reset() {
        let mut timeline = Timeline::default();
        for (register, block) in [
            ("trailer", 1),
            ("trailer", 2),
            ("swap", 1),
            ("trailer", 3),
            ("swap", 3),
        ] {
            let fields = if register == "swap" {
                json!({"F": 1})
            } else {
                json!({})
            };
            let (register, address) = (format!("SDB.{register}"), Hex(block << 12));
            let read =
                json!({"kind": "read", "register": register, "address": address, "fields": fields});
            push(&mut timeline, 0, read);
        }
        assert_eq!(whole(&timeline, &Track::RingFill), 2);
    }
}
