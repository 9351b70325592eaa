//! What can be counted, and the interface to whatever counts it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use strum::{Display, EnumCount, VariantArray};

/// Something that a processor does, named as `perf` names it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumCount,
    VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Event {
    /// Clock cycles while not halted.
    Cycles,
    /// Retired instructions.
    Instructions,
    /// Retired branch instructions, taken or not.
    Branches,
    /// Retired branches that were mispredicted.
    BranchMisses,
    /// Cycles while not halted, of a clock whose rate is fixed.
    RefCycles,
    /// Cycles in which the front end supplied nothing.
    StalledCyclesFrontend,
    /// Retired instructions that read memory.
    Loads,
    /// Retired instructions that write memory.
    Stores,
    /// Exceptions, interrupts among them, counted in the mode that they leave.
    ExceptionsTaken,
    /// Retired returns from an exception.
    ExceptionsReturned,
    /// Reads and writes of the first-level data cache.
    L1dAccesses,
    /// Those that missed, and so went to the second level.
    L1dMisses,
    /// The reads among them.
    L1dLoadMisses,
    /// The writes among them.
    L1dStoreMisses,
    /// Accesses that missed the second level too, and so went to the shared one.
    L2Misses,
    /// Those that missed there too, and so read a line from memory.
    L3Misses,
}

/// Something that happens in the parts that processors share.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumCount, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum SharedEvent {
    /// Look-ups in the L3.
    UncoreL3Accesses,
    /// Those that hit.
    UncoreL3Hits,
    /// Those that missed.
    UncoreL3Misses,
    /// Lines read from a memory channel.
    MemoryReads,
    /// The lines of the L3 that carry an RMID.
    L3Occupancy,
    /// Lines read from memory under an RMID.
    MemoryBandwidth,
}

impl SharedEvent {
    /// The vCPUs' event from which it derives, less any further one.
    pub fn basis(self) -> &'static [Event] {
        match self {
            Self::UncoreL3Accesses => &[Event::L2Misses],
            Self::UncoreL3Hits => &[Event::L2Misses, Event::L3Misses],
            _ => &[Event::L3Misses],
        }
    }

    pub(crate) fn is_per_rmid(self) -> bool {
        matches!(self, Self::L3Occupancy | Self::MemoryBandwidth)
    }
}

/// How far a count can be trusted, from most to least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Provenance {
    /// Every occurrence in the guest's execution is counted.
    Exact,
    /// The host's hardware counted it.
    Measured,
    /// It comes from a stated model.
    Modelled,
    /// Nothing supplies it, and its counter stays still.
    Unavailable,
}

bitflags::bitflags! {
    /// The execution modes that a counter's privilege filter lets through.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Modes: u8 {
        /// The guest's own programs.
        const USER = 1 << 0;
        /// The guest's own kernel.
        const KERNEL = 1 << 1;
        /// Programs in a virtual machine that the guest runs.
        const NESTED_USER = 1 << 2;
        /// The kernel of a virtual machine that the guest runs.
        const NESTED_KERNEL = 1 << 3;
        /// Arm's EL2.
        const HYPERVISOR = 1 << 4;
    }
}

impl Modes {
    /// How many single modes there are.
    pub const COUNT: usize = Self::all().bits().count_ones() as usize;

    /// The position of each mode in the set, below [`Modes::COUNT`].
    pub fn indices(self) -> impl Iterator<Item = usize> {
        (0..Self::COUNT).filter(move |index| self.bits() & (1 << index) != 0)
    }
}

/// An event, counted in some modes only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Selection {
    /// What is counted.
    pub event: Event,
    /// Where it is counted.
    pub modes: Modes,
}

/// Where a device's counts come from.
pub trait Source {
    /// How this source obtains `event`. The answer never changes.
    fn provenance(&self, event: Event) -> Provenance;

    /// A running total that never decreases. Its origin is arbitrary, and it need only advance
    /// while a [`Demand`](super::Demand) names the same selection.
    fn total(&mut self, selection: Selection) -> u64;

    /// Asked when a counter is due to overflow and interrupt. While the answer is yes, the counter
    /// stays one short; if the guest stops it meanwhile, the events beyond that are lost. This is
    /// how a back end limits the interrupt rate.
    fn defer_overflow(&mut self) -> bool {
        false
    }
}

/// A vendor's event codes and what they mean. In a profile: `0xc0 = "instructions"`.
///
/// Clones share the map, so it costs a vCPU nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventMap<E = Event>(Arc<BTreeMap<Code, E>>);

impl<E> Default for EventMap<E> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<E: Serialize> Serialize for EventMap<E> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de, E: Deserialize<'de>> Deserialize<'de> for EventMap<E> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BTreeMap::deserialize(deserializer).map(|map| Self(Arc::new(map)))
    }
}

impl<E> FromIterator<(u64, E)> for EventMap<E> {
    fn from_iter<I: IntoIterator<Item = (u64, E)>>(entries: I) -> Self {
        let entries = entries.into_iter().map(|(code, event)| (Code(code), event));
        Self(Arc::new(entries.collect()))
    }
}

impl<E: Copy> EventMap<E> {
    pub(crate) fn retain(&mut self, keep: impl Fn(u64, E) -> bool) {
        Arc::make_mut(&mut self.0).retain(|code, event| keep(code.0, *event));
    }

    /// The event that the guest means by `code`.
    pub fn get(&self, code: u64) -> Option<E> {
        self.0.get(&Code(code)).copied()
    }

    /// Each code with its event, in the order of the codes.
    pub fn iter(&self) -> impl Iterator<Item = (u64, E)> {
        self.0.iter().map(|(code, event)| (code.0, *event))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct Code(u64);

impl TryFrom<String> for Code {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.to_ascii_lowercase()
            .strip_prefix("0x")
            .and_then(|digits| u64::from_str_radix(digits, 16).ok())
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a hexadecimal event code such as 0xc0"))
    }
}

impl From<Code> for String {
    fn from(code: Code) -> Self {
        format!("{:#x}", code.0)
    }
}
