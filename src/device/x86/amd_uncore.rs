//! AMD's L3, data-fabric (DF) and memory-controller (UMC) counters, which a package's vCPUs share
//! (AMD64 Architecture Programmer's Manual, volume 2, 13.2, and each family's Processor
//! Programming Reference).

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use bitfield_struct::bitfield;
use serde::{Deserialize, Serialize};

use super::amd_core::{FEATURES_LEAF, PERF_MON_LEAF};
use super::bank::gp_unless;
use super::package::Wiring;
use super::{Cpuid, Flaw};
use crate::device::{Event, EventMap, Outcome, SharedEvent};
use crate::lock::lock;

const MAX_COUNT: u64 = (1 << 48) - 1;
/// A UMC counter stops at its highest count and sets this bit. The others wrap.
pub(crate) const UMC_OVERFLOW: u64 = 1 << 48;
pub(crate) const ENABLE: u64 = 1 << 22;
const UMC_ENABLE: u64 = 1 << 31;

const L3_COUNTERS: u32 = 6;
const DF_COUNTERS: u32 = 4;
const DF_COUNTERS_V2: u32 = 16;
const COUNTERS_PER_UMC: u32 = 4;
const MAX_CHANNELS: u8 = 12;

// Pairs of a control register and a counter.
pub(crate) const L3: RangeInclusive<u32> = 0xc001_0230..=0xc001_023b;
pub(crate) const DF: RangeInclusive<u32> = 0xc001_0240..=0xc001_025f;
pub(crate) const UMC: RangeInclusive<u32> = 0xc001_0800..=0xc001_085f;
pub(super) const MSR_RANGES: [RangeInclusive<u32>; 3] = [L3, DF, UMC];

// The bits of each control register that make up `perf`'s raw code.
const L3_CODE: u64 = 0xffff;
const DF_CODE: u64 = 0x1800_000f_0000_ffff;
const DF_CODE_V2: u64 = 0x3f_0f00_ffff;
const UMC_CODE: u64 = 0x3ff;
/// The part of a DF event that names a component of the fabric. The first are the channels.
const DF_INSTANCE: u64 = 0x3_0000_00c0;

/// The top of the L3 control register in families 17h and 18h.
#[bitfield(u64)]
struct Masks {
    #[bits(48)]
    __: u64,
    #[bits(4)]
    slice_mask: u8,
    #[bits(4)]
    __: u8,
    thread_mask: u8,
}

/// The top of the L3 control register from family 19h on.
#[bitfield(u64)]
struct Ids {
    #[bits(42)]
    __: u64,
    #[bits(3)]
    core_id: usize,
    #[bits(1)]
    __: u8,
    en_all_slices: bool,
    en_all_cores: bool,
    #[bits(3)]
    slice_id: usize,
    #[bits(5)]
    __: u8,
    #[bits(2)]
    thread_mask: u8,
    #[bits(6)]
    __: u8,
}

/// How an L3 counter is told which slices and threads to count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum L3Layout {
    /// Families 17h and 18h: a mask of four slices, and one of four cores' threads.
    Masks,
    /// From family 19h on: one or all of eight slices and of eight cores, and a mask of two threads.
    Ids,
}

impl L3Layout {
    fn filter_bits(self) -> u64 {
        match self {
            Self::Masks => 0xff0f << 48,
            Self::Ids => 0x0307_dc00 << 32,
        }
    }

    pub(crate) fn lanes(self, control: u64) -> u16 {
        let (masks, ids) = (Masks::from_bits(control), Ids::from_bits(control));
        lanes(|lane| match self {
            Self::Masks => masks.slice_mask() >> (lane % 4) & 1 != 0,
            Self::Ids => ids.en_all_slices() || ids.slice_id() == lane % 8,
        })
    }

    pub(crate) fn selects(self, control: u64, (core, thread): (usize, usize)) -> bool {
        let (masks, ids) = (Masks::from_bits(control), Ids::from_bits(control));
        match self {
            Self::Masks => masks.thread_mask() >> (2 * (core % 4) + thread) & 1 != 0,
            Self::Ids => {
                (ids.en_all_cores() || ids.core_id() == core % 8)
                    && ids.thread_mask() >> thread & 1 != 0
            }
        }
    }
}

/// The mask of a source's address lanes that are `wanted`.
fn lanes(wanted: impl Fn(usize) -> bool) -> u16 {
    (0..16).fold(0, |mask, lane| mask | u16::from(wanted(lane)) << lane)
}

/// AMD's shared counters. With the core's PerfMonV2 come twelve more DF counters, and the UMCs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AmdUncoreConfig {
    /// The layout of the L3 control registers.
    pub l3_layout: L3Layout,
    /// How many memory channels there are, each with its UMC.
    pub channels: u8,
    /// The L3's events, by `perf`'s raw code.
    pub l3_events: EventMap<SharedEvent>,
    /// The data fabric's events for channel 0, by `perf`'s raw code.
    pub df_events: EventMap<SharedEvent>,
    /// Each UMC's events, by `perf`'s raw code.
    #[serde(default)]
    pub umc_events: EventMap<SharedEvent>,
}

impl AmdUncoreConfig {
    /// Each event with the name of Linux's PMU for it, and its code.
    pub(super) fn events(&self) -> impl Iterator<Item = (&'static str, u64, SharedEvent)> {
        [Unit::L3, Unit::Df, Unit::Umc]
            .into_iter()
            .flat_map(|unit| {
                let events = self.events_of(unit).iter();
                events.map(move |(code, event)| (unit.name(), code, event))
            })
    }

    fn events_of(&self, unit: Unit) -> &EventMap<SharedEvent> {
        match unit {
            Unit::L3 => &self.l3_events,
            Unit::Df => &self.df_events,
            Unit::Umc => &self.umc_events,
        }
    }

    pub(super) fn check(&self) -> Result<(), Flaw> {
        if !(1..=MAX_CHANNELS).contains(&self.channels) {
            return Err(("x86.amd_uncore.channels", "must be from 1 to 12"));
        }
        if self.events().any(|(.., event)| event.is_per_rmid()) {
            let message = "maps a code to an event that only resource monitoring has";
            return Err(("x86.amd_uncore", message));
        }
        Ok(())
    }

    /// Amends an answer that the core has already amended.
    pub(super) fn cpuid(&self, perfmon_v2: bool, leaf: u32, answer: &mut Cpuid) {
        const PERF_CTR_EXT_DF: u32 = 1 << 24;
        const PERF_CTR_EXT_L3: u32 = 1 << 28;

        match leaf {
            FEATURES_LEAF => answer.ecx |= PERF_CTR_EXT_DF | PERF_CTR_EXT_L3,
            // EBX[15:10] is NumPerfCtrDF, EBX[21:16] NumPerfCtrUMC, and ECX ActiveUmcMask.
            PERF_MON_LEAF if perfmon_v2 => {
                let umc_counters = u32::from(self.channels) * COUNTERS_PER_UMC;
                answer.ebx |= DF_COUNTERS_V2 << 10 | umc_counters << 16;
                answer.ecx = (1 << self.channels) - 1;
            }
            _ => {}
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unit {
    L3,
    Df,
    Umc,
}

impl Unit {
    /// The counter with that `RDPMC` index, unless it is the core's. The first four DF counters come
    /// before the L3's, and the rest after them.
    pub fn of_rdpmc(index: u32) -> Option<(Self, usize)> {
        match index as usize {
            ..6 => None,
            index @ 6..10 => Some((Self::Df, index - 6)),
            index @ 10..16 => Some((Self::L3, index - 10)),
            index => Some((Self::Df, index - 12)),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::L3 => "amd_l3",
            Self::Df => "amd_df",
            Self::Umc => "amd_umc",
        }
    }
}

/// A control register and its counter.
#[derive(Clone, Copy, Default)]
struct Pair {
    control: u64,
    value: u64,
    enabled: bool,
    /// What is being counted, and in which address lanes.
    counting: Option<(SharedEvent, u16)>,
    /// The source's total when `value` was brought up to date.
    mark: u64,
}

/// The pairs of each [`Unit`].
type Pairs = [Box<[Pair]>; 3];

pub(super) struct AmdUncore {
    // Configuration.
    config: AmdUncoreConfig,
    perfmon_v2: bool,

    // Glue.
    /// A summary of the pairs, for those who must not take their lock.
    activity: AtomicU8,

    // Guest-visible state.
    pairs: Mutex<Pairs>,
}

impl AmdUncore {
    // The bits of `activity`.
    const ENABLED: u8 = 1 << 0;
    const NEEDS_L2_MISSES: u8 = 1 << 1;
    const NEEDS_L3_MISSES: u8 = 1 << 2;

    pub fn new(config: &AmdUncoreConfig, perfmon_v2: bool) -> Self {
        let umc = u32::from(config.channels) * COUNTERS_PER_UMC;
        let counts = match perfmon_v2 {
            true => [L3_COUNTERS, DF_COUNTERS_V2, umc],
            false => [L3_COUNTERS, DF_COUNTERS, 0],
        };
        Self {
            config: config.clone(),
            perfmon_v2,
            activity: AtomicU8::new(0),
            pairs: Mutex::new(counts.map(|count| vec![Pair::default(); count as usize].into())),
        }
    }

    pub fn reset(&self) {
        let mut pairs = lock(&self.pairs);
        pairs.iter_mut().for_each(|unit| unit.fill(Pair::default()));
        self.summarize(&pairs);
    }

    pub fn any_enabled(&self) -> bool {
        self.activity.load(Relaxed) & Self::ENABLED != 0
    }

    /// Whether a running counter needs the source's totals of `event`.
    pub fn needs(&self, event: Event) -> bool {
        self.activity.load(Relaxed) & Self::need_of(event) != 0
    }

    pub fn rdpmc(&self, index: u32, wiring: &Wiring) -> Outcome<u64> {
        let Some((unit, index)) = Unit::of_rdpmc(index) else {
            return Outcome::NotOurs;
        };
        let pairs = &mut lock(&self.pairs)[unit as usize];
        gp_unless(index < pairs.len(), ()).map(|()| self.advance(unit, &mut pairs[index], wiring))
    }

    pub fn rdmsr(&self, msr: u32, wiring: &Wiring) -> Outcome<u64> {
        self.decode(msr).map(|(mut pairs, unit, index)| {
            let pair = &mut pairs[unit as usize][index];
            match msr & 1 {
                0 => pair.control,
                _ => self.advance(unit, pair, wiring),
            }
        })
    }

    pub fn wrmsr(&self, msr: u32, value: u64, wiring: &Wiring) -> Outcome<()> {
        self.decode(msr).map(|(mut pairs, unit, index)| {
            let pair = &mut pairs[unit as usize][index];
            self.advance(unit, pair, wiring);
            match (msr & 1, unit) {
                (0, _) => self.program(unit, index, pair, value, wiring),
                (_, Unit::Umc) => pair.value = value & (UMC_OVERFLOW | MAX_COUNT),
                _ => pair.value = value & MAX_COUNT,
            }
            self.summarize(&pairs);
        })
    }

    /// Locks the pairs if `msr` is in one, and says which.
    fn decode(&self, msr: u32) -> Outcome<(MutexGuard<'_, Pairs>, Unit, usize)> {
        let mut units = [Unit::L3, Unit::Df, Unit::Umc].into_iter().zip(MSR_RANGES);
        let Some((unit, range)) = units.find(|(_, range)| range.contains(&msr)) else {
            return Outcome::NotOurs;
        };
        let (pairs, index) = (lock(&self.pairs), (msr - range.start()) as usize / 2);
        gp_unless(index < pairs[unit as usize].len(), (pairs, unit, index))
    }

    fn program(&self, unit: Unit, index: usize, pair: &mut Pair, value: u64, wiring: &Wiring) {
        let layout = self.config.l3_layout;
        let (code_bits, filter_bits, enable) = match unit {
            Unit::L3 => (L3_CODE, layout.filter_bits(), ENABLE),
            Unit::Df if self.perfmon_v2 => (DF_CODE_V2, 0, ENABLE),
            Unit::Df => (DF_CODE, 0, ENABLE),
            Unit::Umc => (UMC_CODE, 0, UMC_ENABLE),
        };
        let code = value & code_bits;
        let channel = |channel| lanes(|lane| lane % usize::from(self.config.channels) == channel);
        let (key, lanes) = match unit {
            Unit::L3 => (code, layout.lanes(value)),
            Unit::Df => {
                let instance = (code >> 6 & 0x3) as u8 | (code >> 30 & 0xc) as u8;
                // Beyond the channels, the same event number means something else.
                let generic = if instance < MAX_CHANNELS {
                    code & !DF_INSTANCE
                } else {
                    code
                };
                (generic, channel(instance.into()))
            }
            Unit::Umc => (code, channel(index / COUNTERS_PER_UMC as usize)),
        };
        pair.control = value & (code_bits | filter_bits | enable);
        pair.enabled = value & enable != 0;
        pair.counting = match self.config.events_of(unit).get(key) {
            _ if !pair.enabled => None,
            Some(event) => wiring.admit(event).then_some((event, lanes)),
            None => {
                wiring.tally.unknown(Some(unit.name()), code);
                None
            }
        };
        pair.mark = self.total(unit, pair, wiring);
    }

    fn total(&self, unit: Unit, pair: &Pair, wiring: &Wiring) -> u64 {
        let Some((event, lanes)) = pair.counting else {
            return 0;
        };
        let selected = |vcpu: &usize| {
            let place = wiring.topology.core_and_thread(*vcpu);
            unit != Unit::L3 || self.config.l3_layout.selects(pair.control, place)
        };
        let vcpus = (0..wiring.topology.vcpus.into()).filter(selected);
        let mut totals = event.basis().iter().map(|basis| {
            let total = |vcpu| wiring.source.total(vcpu, *basis, lanes);
            vcpus.clone().map(total).sum::<u64>()
        });
        let first = totals.next().unwrap_or(0);
        // The totals have arbitrary origins, so either may be the larger.
        totals.fold(first, u64::wrapping_sub)
    }

    fn advance(&self, unit: Unit, pair: &mut Pair, wiring: &Wiring) -> u64 {
        // A difference of two totals that other threads are adding to can dip.
        let events = self.total(unit, pair, wiring).wrapping_sub(pair.mark);
        let events = events.cast_signed().max(0).cast_unsigned();
        pair.mark = pair.mark.wrapping_add(events);
        let count = (pair.value & MAX_COUNT).saturating_add(events);
        pair.value = match unit {
            Unit::Umc if count > MAX_COUNT => UMC_OVERFLOW | MAX_COUNT,
            _ => pair.value & UMC_OVERFLOW | count & MAX_COUNT,
        };
        pair.value
    }

    fn need_of(event: Event) -> u8 {
        match event {
            Event::L2Misses => Self::NEEDS_L2_MISSES,
            _ => Self::NEEDS_L3_MISSES,
        }
    }

    fn summarize(&self, pairs: &Pairs) {
        let mut activity = 0;
        for pair in pairs.iter().flatten().filter(|pair| pair.enabled) {
            let basis = pair.counting.iter().flat_map(|(event, _)| event.basis());
            activity |= basis.fold(Self::ENABLED, |bits, event| bits | Self::need_of(*event));
        }
        self.activity.store(activity, Relaxed);
    }
}
