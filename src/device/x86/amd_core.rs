//! AMD's core performance counters (AMD64 Architecture Programmer's Manual, volume 2, 13.2).

use std::ops::RangeInclusive;
use std::sync::Arc;

use bitfield_struct::bitfield;
use serde::{Deserialize, Serialize};

use super::bank::{Bank, Core, gp_unless};
use super::{Cpuid, Flaw};
use crate::device::{Event, EventMap, Modes, Outcome, Selection, Source, Tally};

const LEGACY_COUNTERS: u8 = 4;
const EXTENDED_COUNTERS: u8 = 6;
const MAX_COUNTERS: usize = EXTENDED_COUNTERS as usize;

/// PerfEvtSel0 to 3, then PerfCtr0 to 3.
pub(crate) const LEGACY: RangeInclusive<u32> = 0xc001_0000..=0xc001_0007;
/// Pairs of PerfEvtSel and PerfCtr, for as many counters as CPUID can announce.
pub(crate) const EXTENDED: RangeInclusive<u32> = 0xc001_0200..=0xc001_021f;
pub(crate) const GLOBAL_STATUS: u32 = 0xc000_0300;
pub(crate) const GLOBAL_CTL: u32 = 0xc000_0301;
pub(crate) const GLOBAL_STATUS_CLR: u32 = 0xc000_0302;
pub(crate) const GLOBAL_STATUS_SET: u32 = 0xc000_0303;
pub(super) const MSR_RANGES: [RangeInclusive<u32>; 3] =
    [LEGACY, EXTENDED, GLOBAL_STATUS..=GLOBAL_STATUS_SET];

pub(super) const FEATURES_LEAF: u32 = 0x8000_0001;
const PERF_CTR_EXT_CORE: u32 = 1 << 23;
pub(super) const PERF_MON_LEAF: u32 = 0x8000_0022;

#[bitfield(u64)]
pub(crate) struct PerfEvtSel {
    event_select_low: u8,
    unit_mask: u8,
    usr: bool,
    os: bool,
    edge: bool,
    __: bool,
    int: bool,
    __: bool,
    pub en: bool,
    inv: bool,
    cnt_mask: u8,
    #[bits(4)]
    event_select_high: u8,
    #[bits(4)]
    __: u8,
    guest_only: bool,
    host_only: bool,
    #[bits(22)]
    __: u32,
}

impl PerfEvtSel {
    /// The fields that say what is counted, which make up `perf`'s raw event code.
    const CODE: u64 = Self::new()
        .with_event_select_low(0xff)
        .with_event_select_high(0xf)
        .with_unit_mask(0xff)
        .with_edge(true)
        .with_inv(true)
        .with_cnt_mask(0xff)
        .into_bits();
    pub(crate) const DEFINED: u64 = Self::from_bits(Self::CODE)
        .with_usr(true)
        .with_os(true)
        .with_int(true)
        .with_en(true)
        .with_guest_only(true)
        .with_host_only(true)
        .into_bits();

    fn modes(self) -> Modes {
        let mut modes = Modes::empty();
        modes.set(Modes::USER | Modes::NESTED_USER, self.usr());
        modes.set(Modes::KERNEL | Modes::NESTED_KERNEL, self.os());
        match (self.host_only(), self.guest_only()) {
            (true, false) => modes & (Modes::USER | Modes::KERNEL),
            (false, true) => modes & (Modes::NESTED_USER | Modes::NESTED_KERNEL),
            _ => modes,
        }
    }
}

/// Which generation of AMD's core counters a profile has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AmdCoreConfig {
    /// How many counters there are. Without PerfMonV2, four means the legacy MSRs alone.
    pub counters: u8,
    /// Whether there are global control and status registers.
    pub perfmon_v2: bool,
    /// The events, by `perf`'s raw code.
    pub events: EventMap,
}

impl AmdCoreConfig {
    pub(super) fn check(&self) -> Result<(), Flaw> {
        const KEY: &str = "x86.amd_core.counters";
        match (self.perfmon_v2, self.counters) {
            (true, 1..=EXTENDED_COUNTERS) | (false, LEGACY_COUNTERS | EXTENDED_COUNTERS) => Ok(()),
            (true, _) => Err((KEY, "must be from 1 to 6")),
            (false, _) => Err((KEY, "must be 4 or 6 without perfmon_v2")),
        }
    }

    fn has_extended_msrs(&self) -> bool {
        self.perfmon_v2 || self.counters > LEGACY_COUNTERS
    }

    pub(super) fn cpuid_leaves(&self) -> Option<(u32, u32)> {
        self.perfmon_v2.then_some((PERF_MON_LEAF, 0))
    }

    pub(super) fn cpuid(&self, leaf: u32, answer: &mut Cpuid) {
        match leaf {
            FEATURES_LEAF if self.has_extended_msrs() => answer.ecx |= PERF_CTR_EXT_CORE,
            FEATURES_LEAF => answer.ecx &= !PERF_CTR_EXT_CORE,
            // EAX[0] is PerfMonV2, and EBX[3:0] is NumPerfCtrCore.
            PERF_MON_LEAF if self.perfmon_v2 => {
                *answer = Cpuid {
                    eax: 1,
                    ebx: self.counters.into(),
                    ..Cpuid::default()
                };
            }
            PERF_MON_LEAF => *answer = Cpuid::default(),
            _ => {}
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Msr {
    PerfEvtSel(usize),
    PerfCtr(usize),
    GlobalStatus,
    GlobalCtl,
    GlobalStatusClr,
    GlobalStatusSet,
}

impl Msr {
    /// The register at `msr`, on a processor that has it.
    pub fn at(msr: u32) -> Option<Self> {
        let counter = |index: u32, is_ctr: bool| match is_ctr {
            true => Self::PerfCtr(index as usize),
            false => Self::PerfEvtSel(index as usize),
        };
        Some(match msr {
            _ if EXTENDED.contains(&msr) => counter((msr - EXTENDED.start()) / 2, msr & 1 != 0),
            _ if LEGACY.contains(&msr) => counter(msr & 3, msr & 4 != 0),
            GLOBAL_STATUS => Self::GlobalStatus,
            GLOBAL_CTL => Self::GlobalCtl,
            GLOBAL_STATUS_CLR => Self::GlobalStatusClr,
            GLOBAL_STATUS_SET => Self::GlobalStatusSet,
            _ => return None,
        })
    }
}

pub(super) struct AmdCore {
    // Configuration.
    config: AmdCoreConfig,
    count: usize,

    // Glue.
    tally: Arc<Tally>,

    // Guest-visible state.
    selects: [PerfEvtSel; MAX_COUNTERS],
    bank: Bank,
}

impl AmdCore {
    pub fn new(config: &AmdCoreConfig, tally: Arc<Tally>) -> Self {
        let count = usize::from(config.counters).min(MAX_COUNTERS);
        let all = (1 << count) - 1;
        Self {
            config: config.clone(),
            count,
            tally,
            selects: [PerfEvtSel::new(); MAX_COUNTERS],
            // Enabled at reset, so that software that predates GlobalCtl can count.
            bank: Bank::new(all, all),
        }
    }

    fn decode(&self, msr: u32) -> Outcome<Msr> {
        Outcome::of(Msr::at(msr), |register| {
            let exists = match register {
                Msr::PerfEvtSel(index) | Msr::PerfCtr(index) => {
                    index < self.count && (LEGACY.contains(&msr) || self.config.has_extended_msrs())
                }
                _ => self.config.perfmon_v2,
            };
            gp_unless(exists, register)
        })
    }

    fn select(&mut self, index: usize, value: u64, source: &mut dyn Source) {
        let select = PerfEvtSel::from_bits(value & PerfEvtSel::DEFINED);
        let (code, modes) = (value & PerfEvtSel::CODE, select.modes());
        let event: Option<Event> = if select.en() && !modes.is_empty() {
            self.tally.admit(code, self.config.events.get(code), source)
        } else {
            None
        };
        self.selects[index] = select;
        let selection = event.map(|event| Selection { event, modes });
        self.bank.select(index, selection, select.int(), source);
    }
}

impl Core for AmdCore {
    fn bank(&self) -> &Bank {
        &self.bank
    }

    fn any_enabled(&self) -> bool {
        self.selects.iter().any(PerfEvtSel::en)
    }

    fn pmi(&mut self) -> &mut bool {
        &mut self.bank.interrupt
    }

    fn poll(&mut self, source: &mut dyn Source) {
        self.bank.poll(source);
    }

    fn rdpmc(&mut self, index: u32, source: &mut dyn Source) -> Outcome<u64> {
        let index = index as usize;
        gp_unless(index < self.count, index).map(|index| self.bank.read(index, source))
    }

    fn rdmsr(&mut self, msr: u32, source: &mut dyn Source) -> Outcome<u64> {
        self.decode(msr).map(|msr| match msr {
            Msr::PerfEvtSel(index) => self.selects[index].into_bits(),
            Msr::PerfCtr(index) => self.bank.read(index, source),
            Msr::GlobalStatus => {
                self.poll(source);
                self.bank.status
            }
            Msr::GlobalCtl => self.bank.enabled(),
            Msr::GlobalStatusClr | Msr::GlobalStatusSet => 0,
        })
    }

    fn wrmsr(&mut self, msr: u32, value: u64, source: &mut dyn Source) -> Outcome<()> {
        let counter_bits = value & ((1 << self.count) - 1);
        self.decode(msr).map(|msr| match msr {
            Msr::PerfEvtSel(index) => self.select(index, value, source),
            Msr::PerfCtr(index) => self.bank.write(index, value, source),
            Msr::GlobalStatus => {}
            Msr::GlobalCtl => self.bank.enable(counter_bits, source),
            Msr::GlobalStatusClr => {
                self.poll(source);
                self.bank.status &= !counter_bits;
            }
            Msr::GlobalStatusSet => self.bank.status |= counter_bits,
        })
    }
}
