//! Intel's architectural performance monitoring, version 4 (Software Developer's Manual, volume 3,
//! "Performance Monitoring").

use std::ops::RangeInclusive;
use std::sync::Arc;

use bitfield_struct::bitfield;
use serde::{Deserialize, Serialize};

use super::bank::{Bank, Core, WIDTH, gp_unless};
use super::{Cpuid, Flaw, GP};
use crate::device::{Event, EventMap, Modes, Outcome, Provenance, Selection, Source, Tally};

const VERSION: u32 = 4;
const MAX_GENERAL: u8 = 8;
/// What each fixed counter counts, by `perf`'s raw code.
const FIXED_EVENTS: [u64; 3] = [0x00c0, 0x003c, 0x0300];
/// The architectural events, in the order of their bits in CPUID.0AH:EBX.
const ARCHITECTURAL_EVENTS: [u64; 7] = [0x003c, 0x00c0, 0x013c, 0x4f2e, 0x412e, 0x00c4, 0x00c5];
/// The events that count what each OFFCORE_RSP describes: up to Ice Lake, and after it.
const OFFCORE_EVENTS: [[u64; 2]; 2] = [[0x01b7, 0x012a], [0x01bb, 0x012b]];

pub(crate) const PMC: RangeInclusive<u32> = 0xc1..=0xc8;
pub(crate) const PERFEVTSEL: RangeInclusive<u32> = 0x186..=0x18d;
pub(crate) const OFFCORE_RSP: RangeInclusive<u32> = 0x1a6..=0x1a7;
pub(crate) const DEBUGCTL: u32 = 0x1d9;
pub(crate) const FIXED_CTR: RangeInclusive<u32> = 0x309..=0x30b;
pub(crate) const PERF_CAPABILITIES: u32 = 0x345;
pub(crate) const FIXED_CTR_CTRL: u32 = 0x38d;
pub(crate) const GLOBAL_STATUS: u32 = 0x38e;
pub(crate) const GLOBAL_CTRL: u32 = 0x38f;
pub(crate) const GLOBAL_STATUS_RESET: u32 = 0x390;
pub(crate) const GLOBAL_STATUS_SET: u32 = 0x391;
pub(crate) const GLOBAL_INUSE: u32 = 0x392;
/// The full-width aliases of the general counters.
pub(crate) const A_PMC: RangeInclusive<u32> = 0x4c1..=0x4c8;
pub(super) const MSR_RANGES: [RangeInclusive<u32>; 8] = [
    PMC,
    PERFEVTSEL,
    OFFCORE_RSP,
    DEBUGCTL..=DEBUGCTL,
    FIXED_CTR,
    PERF_CAPABILITIES..=PERF_CAPABILITIES,
    FIXED_CTR_CTRL..=GLOBAL_INUSE,
    A_PMC,
];

pub(super) const PERF_MON_LEAF: u32 = 0xa;
pub(crate) const RDPMC_FIXED: u32 = 1 << 30;
const FULL_WIDTH_WRITES: u64 = 1 << 13;

// IA32_DEBUGCTL. LBR and BTF are kept, but nothing records branches.
const LBR_AND_BTF: u64 = 0b11;
const FREEZE_LBRS_ON_PMI: u64 = 1 << 11;
const FREEZE_PERFMON_ON_PMI: u64 = 1 << 12;

// The global registers, above the general counters' bits.
const FIRST_FIXED: usize = 32;
const LBR_FRZ: u64 = 1 << 58;
const CTR_FRZ: u64 = 1 << 59;
/// ASCI, Ovf_Uncore and OvfBuf, which only software sets here.
const OTHER_UNITS: u64 = 0b111 << 60;
const COND_CHGD: u64 = 1 << 63;
const PMI_IN_USE: u64 = 1 << 63;

#[bitfield(u32)]
struct PerfEvtSel {
    event_select: u8,
    unit_mask: u8,
    usr: bool,
    os: bool,
    edge: bool,
    pin_control: bool,
    int: bool,
    any_thread: bool,
    en: bool,
    inv: bool,
    counter_mask: u8,
}

impl PerfEvtSel {
    /// The fields that say what is counted, which make up `perf`'s raw event code.
    fn code(self) -> u64 {
        let unfiltered = self.with_usr(false).with_os(false).with_en(false);
        let code = unfiltered.with_int(false).with_pin_control(false);
        code.into_bits().into()
    }

    fn modes(self) -> Modes {
        let mut modes = Modes::empty();
        modes.set(Modes::USER | Modes::NESTED_USER, self.en() && self.usr());
        modes.set(Modes::KERNEL | Modes::NESTED_KERNEL, self.en() && self.os());
        modes
    }
}

/// One counter's four bits of IA32_FIXED_CTR_CTRL.
#[bitfield(u8)]
struct FixedCtrl {
    os: bool,
    usr: bool,
    any_thread: bool,
    pmi: bool,
    #[bits(4)]
    __: u8,
}

/// The size of Intel's architectural PMU, and its events.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IntelCoreConfig {
    /// How many general counters there are, beside the three fixed ones.
    pub counters: u8,
    /// The events, by `perf`'s raw code. CPUID denies an architectural event that is not here.
    pub events: EventMap,
    /// What the off-core response events count, by the value of their OFFCORE_RSP.
    #[serde(default)]
    pub offcore_events: EventMap,
}

impl IntelCoreConfig {
    pub(super) fn check(&self) -> Result<(), Flaw> {
        match self.counters {
            1..=MAX_GENERAL => Ok(()),
            _ => Err(("x86.intel_core.counters", "must be from 1 to 8")),
        }
    }

    pub(super) fn withdraw_events(&mut self, provenance: impl Fn(Event) -> Provenance) {
        self.events.retain(|code, event| {
            !ARCHITECTURAL_EVENTS.contains(&code) || provenance(event) != Provenance::Unavailable
        });
    }

    pub(super) fn cpuid(&self, leaf: u32, subleaf: u32, answer: &mut Cpuid) {
        const PDCM: u32 = 1 << 15;
        const BUS_LOCK_DETECT: u32 = 1 << 24;
        const ARCH_LBR: u32 = 1 << 19;
        const ARCH_PERFMON_EXT: u32 = 1 << 8;

        match (leaf, subleaf) {
            (1, _) => answer.ecx |= PDCM,
            // These have bits in IA32_DEBUGCTL, or registers, that this PMU lacks.
            (7, 0) => {
                answer.ecx &= !BUS_LOCK_DETECT;
                answer.edx &= !ARCH_LBR;
            }
            (7, 1) => answer.eax &= !ARCH_PERFMON_EXT,
            (PERF_MON_LEAF, _) => {
                let (mut missing, mut length) = (0, 0);
                for code in ARCHITECTURAL_EVENTS {
                    missing |= u32::from(self.events.get(code).is_none()) << length;
                    length += 1;
                }
                *answer = Cpuid {
                    eax: VERSION | u32::from(self.counters) << 8 | WIDTH << 16 | length << 24,
                    ebx: missing,
                    ecx: 0,
                    edx: (FIXED_CTR.end() - FIXED_CTR.start() + 1) | WIDTH << 5,
                };
            }
            _ => {}
        }
    }
}

/// A register. A counter's index is the bank's, in which the fixed counters follow the general.
#[derive(Clone, Copy)]
enum Msr {
    Pmc(usize),
    FullWidth(usize),
    PerfEvtSel(usize),
    OffcoreRsp(usize),
    DebugCtl,
    PerfCapabilities,
    FixedCtrCtrl,
    GlobalStatus,
    GlobalCtrl,
    GlobalStatusReset,
    GlobalStatusSet,
    GlobalInUse,
}

pub(super) struct IntelCore {
    // Configuration.
    config: IntelCoreConfig,
    general: usize,
    /// The bits that the counters have in the global registers.
    counter_bits: u64,

    // Glue.
    tally: Arc<Tally>,

    // Guest-visible state.
    bank: Bank,
    selects: [PerfEvtSel; MAX_GENERAL as usize],
    offcore_rsp: [u64; 2],
    fixed_ctrl: u64,
    global_ctrl: u64,
    debugctl: u64,
    pmi: bool,
}

impl IntelCore {
    pub fn new(config: &IntelCoreConfig, tally: Arc<Tally>) -> Self {
        let general = usize::from(config.counters.min(MAX_GENERAL));
        let general_bits = (1 << general) - 1;
        let counter_bits = general_bits | ((1 << FIXED_EVENTS.len()) - 1) << FIRST_FIXED;
        Self {
            config: config.clone(),
            general,
            counter_bits,
            tally,
            // The general counters are enabled at reset, for software that predates the register.
            bank: Bank::new(counter_bits, general_bits),
            selects: [PerfEvtSel::new(); MAX_GENERAL as usize],
            offcore_rsp: [0; 2],
            fixed_ctrl: 0,
            global_ctrl: general_bits,
            debugctl: 0,
            pmi: false,
        }
    }

    fn decode(&self, msr: u32) -> Outcome<Msr> {
        let index = |range: RangeInclusive<u32>| (msr - range.start()) as usize;
        let general = |range, register: fn(usize) -> Msr| {
            let index = index(range);
            gp_unless(index < self.general, register(index))
        };
        Outcome::Done(match msr {
            _ if PMC.contains(&msr) => return general(PMC, Msr::Pmc),
            _ if A_PMC.contains(&msr) => return general(A_PMC, Msr::FullWidth),
            _ if PERFEVTSEL.contains(&msr) => return general(PERFEVTSEL, Msr::PerfEvtSel),
            _ if FIXED_CTR.contains(&msr) => Msr::FullWidth(self.general + index(FIXED_CTR)),
            _ if OFFCORE_RSP.contains(&msr) => Msr::OffcoreRsp(index(OFFCORE_RSP)),
            DEBUGCTL => Msr::DebugCtl,
            PERF_CAPABILITIES => Msr::PerfCapabilities,
            FIXED_CTR_CTRL => Msr::FixedCtrCtrl,
            GLOBAL_STATUS => Msr::GlobalStatus,
            GLOBAL_CTRL => Msr::GlobalCtrl,
            GLOBAL_STATUS_RESET => Msr::GlobalStatusReset,
            GLOBAL_STATUS_SET => Msr::GlobalStatusSet,
            GLOBAL_INUSE => Msr::GlobalInUse,
            _ => return Outcome::NotOurs,
        })
    }

    /// The bits that a write may set, unless the register is read-only.
    fn writable(&self, msr: Msr) -> Option<u64> {
        let status = self.counter_bits | LBR_FRZ | CTR_FRZ | OTHER_UNITS;
        Some(match msr {
            // Which bits OFFCORE_RSP has is not architectural.
            Msr::Pmc(_) | Msr::OffcoreRsp(_) => u64::MAX,
            Msr::FullWidth(_) => (1 << WIDTH) - 1,
            Msr::PerfEvtSel(_) => u32::MAX.into(),
            Msr::DebugCtl => LBR_AND_BTF | FREEZE_LBRS_ON_PMI | FREEZE_PERFMON_ON_PMI,
            Msr::FixedCtrCtrl => (1 << (4 * FIXED_EVENTS.len())) - 1,
            Msr::GlobalCtrl => self.counter_bits,
            Msr::GlobalStatusReset => status | COND_CHGD,
            Msr::GlobalStatusSet => status,
            Msr::PerfCapabilities | Msr::GlobalStatus | Msr::GlobalInUse => return None,
        })
    }

    fn write(&mut self, msr: Msr, value: u64, source: &mut dyn Source) {
        let low = (value & 0xffff_ffff) as u32;
        match msr {
            Msr::Pmc(index) => {
                let extended = i64::from(low.cast_signed()).cast_unsigned();
                self.bank.write(index, extended, source);
            }
            Msr::FullWidth(index) => self.bank.write(index, value, source),
            Msr::PerfEvtSel(index) => {
                self.selects[index] = PerfEvtSel::from_bits(low);
                self.program(index, self.selects[index], source);
            }
            Msr::OffcoreRsp(register) => {
                self.offcore_rsp[register] = value;
                for index in 0..self.general {
                    self.program(index, self.selects[index], source);
                }
            }
            Msr::DebugCtl => {
                self.poll(source);
                self.debugctl = value;
            }
            Msr::FixedCtrCtrl => {
                self.fixed_ctrl = value;
                for index in 0..FIXED_EVENTS.len() {
                    self.program(self.general + index, self.fixed_select(index), source);
                }
            }
            Msr::GlobalCtrl => self.global_ctrl = value,
            Msr::GlobalStatusReset => {
                self.poll(source);
                self.bank.status &= !value;
            }
            Msr::GlobalStatusSet => self.bank.status |= value,
            Msr::PerfCapabilities | Msr::GlobalStatus | Msr::GlobalInUse => {}
        }
    }

    /// A fixed counter's controls, as a general counter would have them.
    fn fixed_select(&self, index: usize) -> PerfEvtSel {
        let control = FixedCtrl::from_bits((self.fixed_ctrl >> (4 * index) & 0xf) as u8);
        PerfEvtSel::from_bits((FIXED_EVENTS[index] & 0xffff) as u32)
            .with_en(control.os() || control.usr())
            .with_os(control.os())
            .with_usr(control.usr())
            .with_any_thread(control.any_thread())
            .with_int(control.pmi())
    }

    /// Each counter's bit in the global registers, and its controls.
    fn all_selects(&self) -> impl Iterator<Item = (usize, PerfEvtSel)> {
        let fixed = (0..FIXED_EVENTS.len()).map(|i| (FIRST_FIXED + i, self.fixed_select(i)));
        self.selects.into_iter().enumerate().chain(fixed)
    }

    fn program(&mut self, index: usize, select: PerfEvtSel, source: &mut dyn Source) {
        let (code, modes) = (select.code(), select.modes());
        let event: Option<Event> = match OFFCORE_EVENTS.iter().position(|c| c.contains(&code)) {
            Some(register) => self.config.offcore_events.get(self.offcore_rsp[register]),
            None => self.config.events.get(code),
        };
        let event = (!modes.is_empty()).then(|| self.tally.admit(code, event, source));
        let selection = event.flatten().map(|event| Selection { event, modes });
        self.bank.select(index, selection, select.int(), source);
    }

    fn in_use(&self) -> u64 {
        self.all_selects().fold(0, |bits, (position, select)| {
            let used = match position {
                ..FIRST_FIXED => select.event_select() != 0,
                _ => select.en(),
            };
            bits | u64::from(used) << position | if select.int() { PMI_IN_USE } else { 0 }
        })
    }

    /// Turns overflows into the PMI with its freezes, and runs the counters that may then run.
    fn settle(&mut self, source: &mut dyn Source) {
        // Stopping a counter may bring an overflow to light, so it can take a second round.
        loop {
            if std::mem::take(&mut self.bank.interrupt) {
                self.pmi = true;
                for (asked, frozen) in [
                    (FREEZE_LBRS_ON_PMI, LBR_FRZ),
                    (FREEZE_PERFMON_ON_PMI, CTR_FRZ),
                ] {
                    if self.debugctl & asked != 0 {
                        self.bank.status |= frozen;
                    }
                }
            }
            let frozen = self.bank.status & CTR_FRZ != 0;
            let enabled = if frozen { 0 } else { self.global_ctrl };
            if enabled == self.bank.enabled() {
                return;
            }
            self.bank.enable(enabled, source);
        }
    }
}

impl Core for IntelCore {
    fn bank(&self) -> &Bank {
        &self.bank
    }

    fn any_enabled(&self) -> bool {
        self.all_selects().any(|(_, select)| select.en())
    }

    fn pmi(&mut self) -> &mut bool {
        &mut self.pmi
    }

    fn poll(&mut self, source: &mut dyn Source) {
        self.bank.poll(source);
        self.settle(source);
    }

    fn rdpmc(&mut self, index: u32, source: &mut dyn Source) -> Outcome<u64> {
        let (first, count) = match index & RDPMC_FIXED {
            0 => (0, self.general),
            _ => (self.general, FIXED_EVENTS.len()),
        };
        let index = (index & !RDPMC_FIXED) as usize;
        if index >= count {
            return Outcome::Raise(GP);
        }
        let value = self.bank.read(first + index, source);
        self.settle(source);
        Outcome::Done(value)
    }

    fn rdmsr(&mut self, msr: u32, source: &mut dyn Source) -> Outcome<u64> {
        let outcome = self.decode(msr).map(|msr| match msr {
            Msr::Pmc(index) | Msr::FullWidth(index) => self.bank.read(index, source),
            Msr::PerfEvtSel(index) => self.selects[index].into_bits().into(),
            Msr::OffcoreRsp(register) => self.offcore_rsp[register],
            Msr::DebugCtl => self.debugctl,
            Msr::PerfCapabilities => FULL_WIDTH_WRITES,
            Msr::FixedCtrCtrl => self.fixed_ctrl,
            Msr::GlobalStatus => {
                self.poll(source);
                self.bank.status
            }
            Msr::GlobalCtrl => self.global_ctrl,
            Msr::GlobalStatusReset | Msr::GlobalStatusSet => 0,
            Msr::GlobalInUse => self.in_use(),
        });
        self.settle(source);
        outcome
    }

    fn wrmsr(&mut self, msr: u32, value: u64, source: &mut dyn Source) -> Outcome<()> {
        self.decode(msr).and_then(|msr| {
            let allowed = self.writable(msr).is_some_and(|bits| value & !bits == 0);
            gp_unless(allowed, ()).map(|()| {
                self.write(msr, value, source);
                self.settle(source);
            })
        })
    }
}
