//! The device's own account of a run: which events the guest used, and its interrupts.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use strum::{EnumCount, VariantArray};

use super::{Event, Provenance, SharedEvent, Source};

/// How many unknown event codes a report names. A guest cannot make it longer.
const UNKNOWN_CODES: usize = 32;
/// How many events it names in all, however often the machine has been restored.
pub(super) const MAX_EVENTS: usize = 256;

/// What a machine's devices did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The events on which the guest started a counter.
    pub events: Vec<EventUse>,
    /// The interrupts of all vCPUs.
    pub interrupts: Interrupts,
    /// What the s390 sampling facility did, if the guest used it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sampling: Option<Sampling>,
    /// How often each injected fault struck, by its name. The back end fills it in.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub faults: BTreeMap<String, u64>,
}

impl Report {
    /// Adds the events and interrupts of the machine that this one was restored from. An event that
    /// both used is trusted no further than either says.
    pub fn follow(&mut self, earlier: &Self) {
        for old in &earlier.events {
            match self.events.iter_mut().find(|used| used.name == old.name) {
                Some(used) => used.provenance = used.provenance.max(old.provenance),
                None => self.events.push(old.clone()),
            }
        }
        // Each machine may add more unknown codes, so the unavailable are the ones to go.
        if self.events.len() > MAX_EVENTS {
            self.events.sort_by_key(|used| used.provenance);
            self.events.truncate(MAX_EVENTS);
        }
        let Interrupts { raised, delivered } = &mut self.interrupts;
        *raised = raised.saturating_add(earlier.interrupts.raised);
        *delivered = delivered.saturating_add(earlier.interrupts.delivered);
    }
}

/// An event that the guest used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventUse {
    /// An event's name, or a code that the profile lacks in `perf`'s raw form, such as `rc4`.
    pub name: String,
    /// Where its counts came from.
    pub provenance: Provenance,
}

/// Interrupt totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interrupts {
    /// Those that a device asked for.
    pub raised: u64,
    /// Those that the back end sent on to the guest, which may have masked the others.
    pub delivered: u64,
}

/// The sampling facility's totals over all vCPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sampling {
    /// The sample-data blocks in the largest ring that the guest loaded.
    pub ring_blocks: u64,
    /// The cycles for which sampling was active.
    pub cycles: u64,
    /// The sampling intervals that ended in those cycles.
    pub samples_due: u64,
    /// The samples that were stored in a block.
    pub samples_written: u64,
    /// Those that were not, most often because the ring was full.
    pub samples_lost: u64,
}

/// Collects a [`Report`] from all vCPUs of a machine, in fixed space.
#[derive(Debug, Default)]
pub struct Tally {
    events: [OnceLock<Provenance>; Event::COUNT],
    shared_events: [OnceLock<Provenance>; SharedEvent::COUNT],
    unknown_codes: [OnceLock<(Option<&'static str>, u64)>; UNKNOWN_CODES],
    raised: AtomicU64,
    delivered: AtomicU64,
    ring_blocks: AtomicU64,
    sampled_cycles: AtomicU64,
    samples_due: AtomicU64,
    samples_written: AtomicU64,
    samples_lost: AtomicU64,
}

impl Tally {
    /// Notes that the guest started a counter on `code`, which the profile maps to `event`.
    /// Returns the event if `source` can supply it.
    pub(crate) fn admit(
        &self,
        code: u64,
        event: Option<Event>,
        source: &dyn Source,
    ) -> Option<Event> {
        let Some(event) = event else {
            self.unknown(None, code);
            return None;
        };
        let provenance = source.provenance(event);
        self.events[event as usize].get_or_init(|| provenance);
        (provenance != Provenance::Unavailable).then_some(event)
    }

    /// Notes that the guest started a counter on a `code` that the profile lacks, in the core or in
    /// what Linux calls `pmu`.
    pub(crate) fn unknown(&self, pmu: Option<&'static str>, code: u64) {
        let _ = self
            .unknown_codes
            .iter()
            .any(|slot| *slot.get_or_init(|| (pmu, code)) == (pmu, code));
    }

    /// Notes that the guest used an event of a shared device.
    pub(crate) fn shared(&self, event: SharedEvent, provenance: Provenance) {
        self.shared_events[event as usize].get_or_init(|| provenance);
    }

    pub(crate) fn interrupt_raised(&self) {
        self.raised.fetch_add(1, Relaxed);
    }

    /// Notes that the back end sent an interrupt on to the guest.
    pub fn interrupt_delivered(&self) {
        self.delivered.fetch_add(1, Relaxed);
    }

    pub(crate) fn ring_loaded(&self, blocks: u64) {
        self.ring_blocks.fetch_max(blocks, Relaxed);
    }

    pub(crate) fn sampled(&self, cycles: u64, due: u64, written: u64, lost: u64) {
        self.sampled_cycles.fetch_add(cycles, Relaxed);
        self.samples_due.fetch_add(due, Relaxed);
        self.samples_written.fetch_add(written, Relaxed);
        self.samples_lost.fetch_add(lost, Relaxed);
    }

    /// The account so far.
    pub fn report(&self) -> Report {
        let sampling = Sampling {
            ring_blocks: self.ring_blocks.load(Relaxed),
            cycles: self.sampled_cycles.load(Relaxed),
            samples_due: self.samples_due.load(Relaxed),
            samples_written: self.samples_written.load(Relaxed),
            samples_lost: self.samples_lost.load(Relaxed),
        };
        let known = (Event::VARIANTS.iter().map(Event::to_string))
            .chain(SharedEvent::VARIANTS.iter().map(SharedEvent::to_string))
            .zip(self.events.iter().chain(&self.shared_events))
            .filter_map(|(name, used)| {
                Some(EventUse {
                    name,
                    provenance: *used.get()?,
                })
            });
        let unknown = self
            .unknown_codes
            .iter()
            .filter_map(OnceLock::get)
            .map(|(pmu, code)| EventUse {
                name: pmu.map_or(format!("r{code:x}"), |pmu| format!("{pmu}/r{code:x}/")),
                provenance: Provenance::Unavailable,
            });
        Report {
            events: known.chain(unknown).collect(),
            interrupts: Interrupts {
                raised: self.raised.load(Relaxed),
                delivered: self.delivered.load(Relaxed),
            },
            sampling: (sampling != Sampling::default()).then_some(sampling),
            faults: BTreeMap::new(),
        }
    }
}
