//! AMD's core performance counters (AMD64 Architecture Programmer's Manual, volume 2, 13.2).

use std::ops::RangeInclusive;
use std::sync::Arc;

use bitfield_struct::bitfield;
use serde::{Deserialize, Serialize};

use super::{Cpuid, GP};
use crate::device::{Counter, Event, EventMap, Modes, Outcome, Selection, Source, Tally};

const WIDTH: u32 = 48;
const LEGACY_COUNTERS: u8 = 4;
const EXTENDED_COUNTERS: u8 = 6;
const MAX_COUNTERS: usize = EXTENDED_COUNTERS as usize;

/// PerfEvtSel0 to 3, then PerfCtr0 to 3.
const LEGACY: RangeInclusive<u32> = 0xc001_0000..=0xc001_0007;
/// Pairs of PerfEvtSel and PerfCtr, for as many counters as CPUID can announce.
const EXTENDED: RangeInclusive<u32> = 0xc001_0200..=0xc001_021f;
const GLOBAL_STATUS: u32 = 0xc000_0300;
const GLOBAL_CTL: u32 = 0xc000_0301;
const GLOBAL_STATUS_CLR: u32 = 0xc000_0302;
const GLOBAL_STATUS_SET: u32 = 0xc000_0303;
pub(super) const MSR_RANGES: [RangeInclusive<u32>; 3] =
    [LEGACY, EXTENDED, GLOBAL_STATUS..=GLOBAL_STATUS_SET];

const FEATURES_LEAF: u32 = 0x8000_0001;
const PERF_CTR_EXT_CORE: u32 = 1 << 23;
const PERF_MON_LEAF: u32 = 0x8000_0022;

#[bitfield(u64)]
struct PerfEvtSel {
    event_select_low: u8,
    unit_mask: u8,
    usr: bool,
    os: bool,
    edge: bool,
    __: bool,
    int: bool,
    __: bool,
    en: bool,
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
    const DEFINED: u64 = Self::from_bits(Self::CODE)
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
    /// Why CPUID cannot announce this number of counters, if it cannot.
    pub(crate) fn check_counters(&self) -> Result<(), &'static str> {
        match (self.perfmon_v2, self.counters) {
            (true, 1..=EXTENDED_COUNTERS) | (false, LEGACY_COUNTERS | EXTENDED_COUNTERS) => Ok(()),
            (true, _) => Err("must be from 1 to 6"),
            (false, _) => Err("must be 4 or 6 without perfmon_v2"),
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
enum Msr {
    PerfEvtSel(usize),
    PerfCtr(usize),
    GlobalStatus,
    GlobalCtl,
    GlobalStatusClr,
    GlobalStatusSet,
}

pub(super) struct AmdCore {
    // Configuration.
    config: AmdCoreConfig,
    count: usize,

    // Glue.
    tally: Arc<Tally>,
    /// What each PerfEvtSel selects, before the global enable is applied.
    selections: [Option<Selection>; MAX_COUNTERS],

    // Guest-visible state.
    selects: [PerfEvtSel; MAX_COUNTERS],
    counters: [Counter; MAX_COUNTERS],
    global_ctl: u64,
    global_status: u64,
    pmi: bool,
}

impl AmdCore {
    pub fn new(config: &AmdCoreConfig, tally: Arc<Tally>) -> Self {
        let count = usize::from(config.counters).min(MAX_COUNTERS);
        Self {
            config: config.clone(),
            count,
            tally,
            selections: [None; MAX_COUNTERS],
            selects: [PerfEvtSel::new(); MAX_COUNTERS],
            counters: [Counter::new(WIDTH); MAX_COUNTERS],
            // Enabled at reset, so that software that predates the register can count.
            global_ctl: (1 << count) - 1,
            global_status: 0,
            pmi: false,
        }
    }

    pub fn counters(&self) -> &[Counter] {
        &self.counters[..self.count]
    }

    pub fn any_enabled(&self) -> bool {
        self.selects.iter().any(PerfEvtSel::en)
    }

    pub fn take_pmi(&mut self) -> bool {
        std::mem::take(&mut self.pmi)
    }

    pub fn poll(&mut self, source: &mut dyn Source) {
        for index in 0..self.count {
            self.advance(index, source);
        }
    }

    pub fn rdpmc(&mut self, index: u32, source: &mut dyn Source) -> Outcome<u64> {
        match index as usize {
            index if index < self.count => Outcome::Done(self.advance(index, source)),
            _ => Outcome::Raise(GP),
        }
    }

    pub fn rdmsr(&mut self, msr: u32, source: &mut dyn Source) -> Outcome<u64> {
        self.decode(msr).map(|msr| match msr {
            Msr::PerfEvtSel(index) => self.selects[index].into_bits(),
            Msr::PerfCtr(index) => self.advance(index, source),
            Msr::GlobalStatus => {
                self.poll(source);
                self.global_status
            }
            Msr::GlobalCtl => self.global_ctl,
            Msr::GlobalStatusClr | Msr::GlobalStatusSet => 0,
        })
    }

    pub fn wrmsr(&mut self, msr: u32, value: u64, source: &mut dyn Source) -> Outcome<()> {
        let counter_bits = value & ((1 << self.count) - 1);
        self.decode(msr).map(|msr| match msr {
            Msr::PerfEvtSel(index) => self.select(index, value, source),
            Msr::PerfCtr(index) => {
                let overflows = self.counters[index].write(value, source);
                self.record(index, overflows);
            }
            Msr::GlobalStatus => {}
            Msr::GlobalCtl => {
                self.global_ctl = counter_bits;
                for index in 0..self.count {
                    self.connect(index, source);
                }
            }
            Msr::GlobalStatusClr => {
                self.poll(source);
                self.global_status &= !counter_bits;
            }
            Msr::GlobalStatusSet => self.global_status |= counter_bits,
        })
    }

    fn decode(&self, msr: u32) -> Outcome<Msr> {
        let counter = |index: u32, is_ctr: bool, exists: bool| {
            let index = index as usize;
            let register = if is_ctr {
                Msr::PerfCtr(index)
            } else {
                Msr::PerfEvtSel(index)
            };
            (register, exists && index < self.count)
        };
        let v2 = self.config.perfmon_v2;
        let (register, exists) = match msr {
            _ if EXTENDED.contains(&msr) => counter(
                (msr - EXTENDED.start()) / 2,
                msr & 1 != 0,
                self.config.has_extended_msrs(),
            ),
            _ if LEGACY.contains(&msr) => counter(msr & 3, msr & 4 != 0, true),
            GLOBAL_STATUS => (Msr::GlobalStatus, v2),
            GLOBAL_CTL => (Msr::GlobalCtl, v2),
            GLOBAL_STATUS_CLR => (Msr::GlobalStatusClr, v2),
            GLOBAL_STATUS_SET => (Msr::GlobalStatusSet, v2),
            _ => return Outcome::NotOurs,
        };
        if exists {
            Outcome::Done(register)
        } else {
            Outcome::Raise(GP)
        }
    }

    fn select(&mut self, index: usize, value: u64, source: &mut dyn Source) {
        // An overflow that has already happened answers to the old interrupt enable.
        self.advance(index, source);
        let select = PerfEvtSel::from_bits(value & PerfEvtSel::DEFINED);
        let (code, modes) = (value & PerfEvtSel::CODE, select.modes());
        let event: Option<Event> = if select.en() && !modes.is_empty() {
            self.tally.admit(code, self.config.events.get(code), source)
        } else {
            None
        };
        self.selects[index] = select;
        self.selections[index] = event.map(|event| Selection { event, modes });
        self.connect(index, source);
        self.counters[index].set_interrupts(select.int());
    }

    fn connect(&mut self, index: usize, source: &mut dyn Source) {
        let selection = self.selections[index].filter(|_| self.global_ctl & (1 << index) != 0);
        let overflows = self.counters[index].connect(selection, source);
        self.record(index, overflows);
    }

    fn advance(&mut self, index: usize, source: &mut dyn Source) -> u64 {
        let overflows = self.counters[index].advance(source);
        self.record(index, overflows);
        self.counters[index].value()
    }

    fn record(&mut self, index: usize, overflows: u64) {
        if overflows != 0 {
            self.global_status |= 1 << index;
            self.pmi |= self.counters[index].interrupts();
        }
    }
}
