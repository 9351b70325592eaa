//! The Performance Monitors Extension, PMUv3 to PMUv3p5 (Arm Architecture Reference Manual for
//! A-profile, "The Performance Monitors Extension" and "Performance Monitors registers").

use std::sync::Arc;

use bitfield_struct::bitfield;
use serde::{Deserialize, Serialize};

use super::{Direction, Level, Model, SystemRegister, indices};
use crate::device::{
    Counter, Demand, Event, EventMap, Exception, Flaw, Modes, Outcome, Provenance, Selection,
    Source, Tally,
};

/// The cycle counter's place in the registers that have a bit for each counter, and in PMSELR.
pub(crate) const CYCLE: usize = 31;
/// PMCR.D divides cycles by 64.
const DIVIDER_WIDTH: u32 = 6;

const SW_INCR: u64 = 0x00;
const CPU_CYCLES: u64 = 0x11;
const CHAIN: u64 = 0x1e;
/// The first of the common events that the high halves of PMCEID0 and PMCEID1 describe.
const EXTENDED_EVENTS: u64 = 0x4000;

#[bitfield(u64)]
pub(crate) struct Pmcr {
    pub e: bool,
    p: bool,
    c: bool,
    d: bool,
    __: bool,
    dp: bool,
    lc: bool,
    lp: bool,
    #[bits(3)]
    __: u8,
    #[bits(5)]
    n: u8,
    #[bits(48)]
    __: u64,
}

/// PMEVTYPER<n>, and PMCCFILTR, which has no event number.
#[bitfield(u64)]
struct Pmevtyper {
    evt_count: u16,
    #[bits(11)]
    __: u16,
    nsh: bool,
    #[bits(2)]
    __: u8,
    u: bool,
    p: bool,
    __: u32,
}

impl Pmevtyper {
    const FILTER: Self = Self::new().with_nsh(true).with_u(true).with_p(true);

    fn modes(self) -> Modes {
        let mut modes = Modes::empty();
        modes.set(Level::El0.mode(), !self.u());
        modes.set(Level::El1.mode(), !self.p());
        modes.set(Level::El2.mode(), self.nsh());
        modes
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    struct Pmuserenr: u64 {
        const EN = 1 << 0;
        const SW = 1 << 1;
        const CR = 1 << 2;
        const ER = 1 << 3;
    }
}

/// A version of PMUv3, numbered as in ID_AA64DFR0_EL1.PMUVer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Version {
    /// The first.
    #[serde(rename = "v3.0")]
    V3 = 1,
    /// Adds 16-bit event numbers.
    #[serde(rename = "v3.1")]
    V3p1 = 4,
    /// Adds PMMIR_EL1.
    #[serde(rename = "v3.4")]
    V3p4 = 5,
    /// Adds 64-bit event counters.
    #[serde(rename = "v3.5")]
    V3p5 = 6,
}

/// Which PMUv3 a profile has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pmuv3Config {
    /// The version of the architecture.
    pub version: Version,
    /// How many event counters there are, besides the cycle counter.
    pub counters: u8,
    /// The events, by their numbers. SW_INCR and CHAIN are part of the device.
    pub events: EventMap,
}

impl Pmuv3Config {
    pub(super) fn check(&self) -> Result<(), Flaw> {
        if usize::from(self.counters) > CYCLE {
            return Err(("arm64.pmuv3.counters", "must be from 0 to 31"));
        }
        let unusable =
            |code: u64| code > self.last_event().into() || matches!(code, SW_INCR | CHAIN);
        if self.events.iter().any(|(code, _)| unusable(code)) {
            return Err((
                "arm64.pmuv3.events",
                "must have numbers up to 0xffff (0x3ff in v3.0), other than 0x0 and 0x1e",
            ));
        }
        Ok(())
    }

    fn last_event(&self) -> u16 {
        if self.version >= Version::V3p1 {
            0xffff
        } else {
            0x3ff
        }
    }
}

/// The registers that have a bit for each counter, and an address each to set and to clear it.
#[derive(Clone, Copy)]
pub(crate) enum Bits {
    Pmcnten,
    Pminten,
    Pmovs,
}

#[derive(Clone, Copy)]
pub(crate) enum Register {
    Pmcr,
    Set(Bits),
    Clear(Bits),
    Pmswinc,
    Pmselr,
    Pmceid(u64),
    Pmuserenr,
    Pmmir,
    /// PMEVCNTR<n> or PMCCNTR.
    Count(usize),
    /// PMEVTYPER<n> or PMCCFILTR.
    Type(usize),
    Pmxevcntr,
    Pmxevtyper,
}

impl Register {
    pub(crate) fn decode(register: SystemRegister) -> Option<Self> {
        let index = usize::from(register.0 & 31);
        Some(match register.fields() {
            [3, 3, 9, 12, 0] => Self::Pmcr,
            [3, 3, 9, 12, 1] => Self::Set(Bits::Pmcnten),
            [3, 3, 9, 12, 2] => Self::Clear(Bits::Pmcnten),
            [3, 3, 9, 12, 3] => Self::Clear(Bits::Pmovs),
            [3, 3, 9, 12, 4] => Self::Pmswinc,
            [3, 3, 9, 12, 5] => Self::Pmselr,
            [3, 3, 9, 12, 6] => Self::Pmceid(0),
            [3, 3, 9, 12, 7] => Self::Pmceid(1),
            [3, 3, 9, 13, 0] => Self::Count(CYCLE),
            [3, 3, 9, 13, 1] => Self::Pmxevtyper,
            [3, 3, 9, 13, 2] => Self::Pmxevcntr,
            [3, 3, 9, 14, 0] => Self::Pmuserenr,
            [3, 0, 9, 14, 1] => Self::Set(Bits::Pminten),
            [3, 0, 9, 14, 2] => Self::Clear(Bits::Pminten),
            [3, 3, 9, 14, 3] => Self::Set(Bits::Pmovs),
            [3, 0, 9, 14, 6] => Self::Pmmir,
            [3, 3, 14, 8..=11, _] if index != CYCLE => Self::Count(index),
            [3, 3, 14, 12..=15, _] => Self::Type(index),
            _ => return None,
        })
    }
}

pub(super) fn owns(register: SystemRegister) -> bool {
    Register::decode(register).is_some()
}

pub(super) struct Pmuv3 {
    // Configuration.
    config: Pmuv3Config,
    /// A bit for each counter that exists.
    present: u32,

    // Glue.
    tally: Arc<Tally>,

    // Guest-visible state.
    pmcr: Pmcr,
    pmcnten: u32,
    pminten: u32,
    pmovs: u32,
    pmselr: usize,
    pmuserenr: Pmuserenr,
    types: [Pmevtyper; CYCLE + 1],
    counters: [Counter; CYCLE + 1],
    /// Takes the cycle counter's place at the source while PMCR.D applies, and carries into it.
    divider: Counter,
}

impl Pmuv3 {
    pub fn new(config: &Pmuv3Config, tally: Arc<Tally>) -> Self {
        let count = config.counters.min(31);
        let width = if config.version >= Version::V3p5 {
            64
        } else {
            32
        };
        let mut counters = [Counter::new(width); CYCLE + 1];
        counters[CYCLE] = Counter::new(64);
        counters
            .iter_mut()
            .for_each(|counter| counter.set_overflow_width(32));
        let mut divider = Counter::new(DIVIDER_WIDTH);
        divider.set_interrupts(true);
        Self {
            config: config.clone(),
            present: ((1 << count) - 1) | 1 << CYCLE,
            tally,
            pmcr: Pmcr::new().with_n(count),
            pmcnten: 0,
            pminten: 0,
            pmovs: 0,
            pmselr: 0,
            pmuserenr: Pmuserenr::empty(),
            types: [Pmevtyper::new(); CYCLE + 1],
            counters,
            divider,
        }
    }

    /// The register that an access reaches. It is `Pmxev*` only if PMSELR names no counter, where
    /// we take the permitted choice of reading zero and ignoring writes.
    fn resolve(
        &self,
        register: SystemRegister,
        direction: Direction,
        level: Level,
    ) -> Outcome<Register> {
        let Some(register) = Register::decode(register) else {
            return Outcome::NotOurs;
        };
        let (reads, privileged) = (direction == Direction::Read, level != Level::El0);
        let exists = |index: usize| self.present & 1 << index != 0;
        let defined = match register {
            Register::Set(Bits::Pminten) | Register::Clear(Bits::Pminten) => privileged,
            Register::Pmswinc => !reads,
            Register::Pmceid(_) => reads,
            Register::Pmuserenr => reads || privileged,
            Register::Pmmir => reads && privileged && self.config.version >= Version::V3p4,
            Register::Count(index) | Register::Type(index) => exists(index),
            _ => true,
        };
        if !defined {
            return Outcome::Raise(Exception::Undefined);
        }
        let allows = |bit: Pmuserenr| privileged || self.pmuserenr.intersects(bit | Pmuserenr::EN);
        let allowed = match register {
            Register::Pmuserenr => true,
            Register::Pmswinc => allows(Pmuserenr::SW),
            Register::Pmselr => allows(Pmuserenr::ER),
            Register::Count(CYCLE) if reads => allows(Pmuserenr::CR),
            Register::Count(_) | Register::Pmxevcntr if reads => allows(Pmuserenr::ER),
            _ => allows(Pmuserenr::EN),
        };
        match (register, self.pmselr) {
            _ if !allowed => Outcome::Raise(Exception::SystemRegisterTrap),
            (Register::Pmxevtyper, index) if exists(index) => Outcome::Done(Register::Type(index)),
            (Register::Pmxevcntr, index) if exists(index) && index != CYCLE => {
                Outcome::Done(Register::Count(index))
            }
            _ => Outcome::Done(register),
        }
    }

    fn bits(&mut self, bits: Bits) -> &mut u32 {
        match bits {
            Bits::Pmcnten => &mut self.pmcnten,
            Bits::Pminten => &mut self.pminten,
            Bits::Pmovs => &mut self.pmovs,
        }
    }

    /// PMCEID<half> lists 32 of the common events, and 32 of the extended ones.
    fn pmceid(&self, half: u64, source: &dyn Source) -> u64 {
        let supplied = |code: u64| match self.config.events.get(code) {
            Some(event) => source.provenance(event) != Provenance::Unavailable,
            None => matches!(code, SW_INCR | CHAIN),
        };
        let code = |bit: u64| bit / 32 * EXTENDED_EVENTS + half * 32 + bit % 32;
        (0..64)
            .map(|bit| u64::from(supplied(code(bit))) << bit)
            .sum()
    }

    fn event_number(&self, index: usize) -> u64 {
        if index == CYCLE {
            CPU_CYCLES
        } else {
            self.types[index].evt_count().into()
        }
    }

    fn divides(&self) -> bool {
        self.pmcr.d() && !self.pmcr.lc()
    }

    /// The counter that counts the overflows of the one at `index`. Its filter applies to them, but
    /// a total does not say at which level one came, so any level in common lets all through.
    fn chained_to(&self, index: usize) -> Option<usize> {
        let odd = index | 1;
        let counts = odd != index && self.running() & 1 << odd != 0 && !self.pmcr.lp();
        let passes = || {
            self.types[odd]
                .modes()
                .intersects(self.types[index].modes())
        };
        (counts && self.event_number(odd) == CHAIN && passes()).then_some(odd)
    }

    fn interrupts(&self, index: usize) -> bool {
        self.pminten & 1 << index != 0
    }

    /// The counter whose overflow interrupts: the one at `index`, or else the one chained to it.
    fn interrupter(&self, index: usize) -> Option<usize> {
        match self.interrupts(index) {
            true => Some(index),
            false => self.chained_to(index).filter(|odd| self.interrupts(*odd)),
        }
    }

    fn write_pmcr(&mut self, value: Pmcr, source: &mut dyn Source) {
        self.pmcr = Pmcr::new()
            .with_n(self.pmcr.n())
            .with_e(value.e())
            .with_d(value.d())
            .with_dp(value.dp())
            .with_lc(value.lc())
            .with_lp(value.lp() && self.config.version >= Version::V3p5);
        for index in indices(self.present) {
            let (long, reset) = match index {
                CYCLE => (self.pmcr.lc(), value.c()),
                _ => (self.pmcr.lp(), value.p()),
            };
            self.counters[index].set_overflow_width(if long { 64 } else { 32 });
            if reset {
                self.write_count(index, 0, source);
            }
        }
    }

    fn write_count(&mut self, index: usize, value: u64, source: &mut dyn Source) {
        let overflows = self.counters[index].write(value, source);
        self.record(index, overflows);
    }

    fn software_increment(&mut self, counters: u32, level: Level) {
        for index in indices(counters & self.running()) {
            if self.event_number(index) == SW_INCR
                && self.types[index].modes().contains(level.mode())
            {
                self.add(index, 1);
            }
        }
    }

    /// Makes each of `counters` count what the registers now say.
    fn connect(&mut self, counters: u32, source: &mut dyn Source) {
        for index in indices(counters) {
            let (code, modes) = (self.event_number(index), self.types[index].modes());
            let counts = self.running() & 1 << index != 0 && !modes.is_empty();
            let event: Option<Event> = match code {
                _ if !counts => None,
                SW_INCR | CHAIN => None,
                _ if index == CYCLE => self.tally.admit(code, Some(Event::Cycles), source),
                _ => self.tally.admit(code, self.config.events.get(code), source),
            };
            let mut selection = event.map(|event| Selection { event, modes });
            if index == CYCLE {
                let divided = selection.take_if(|_| self.divides());
                let carries = self.divider.connect(divided, source);
                self.add(CYCLE, carries);
            }
            let overflows = self.counters[index].connect(selection, source);
            self.record(index, overflows);
        }
        for index in indices(self.running()) {
            let interrupts = self.interrupter(index).is_some();
            self.counters[index].set_interrupts(interrupts);
        }
    }

    fn advance(&mut self, index: usize, source: &mut dyn Source) {
        if index == CYCLE {
            let carries = self.divider.advance(source);
            self.add(CYCLE, carries);
        }
        let overflows = self.counters[index].advance(source);
        self.record(index, overflows);
    }

    fn add(&mut self, index: usize, events: u64) {
        let overflows = self.counters[index].add(events);
        self.record(index, overflows);
    }

    fn record(&mut self, index: usize, overflows: u64) {
        if overflows != 0 {
            self.pmovs |= 1 << index;
            if let Some(odd) = self.chained_to(index) {
                self.add(odd, overflows);
            }
        }
    }
}

impl Model for Pmuv3 {
    fn mrs(
        &mut self,
        register: SystemRegister,
        level: Level,
        source: &mut dyn Source,
    ) -> Outcome<u64> {
        self.resolve(register, Direction::Read, level)
            .map(|register| match register {
                Register::Pmcr => self.pmcr.into_bits(),
                Register::Set(bits) | Register::Clear(bits) => {
                    self.poll(source);
                    (*self.bits(bits)).into()
                }
                Register::Pmselr => self.pmselr as u64,
                Register::Pmceid(half) => self.pmceid(half, source),
                Register::Pmuserenr => self.pmuserenr.bits(),
                Register::Count(index) => {
                    let chained = self.chained_to(index & !1) == Some(index);
                    self.advance(index - usize::from(chained), source);
                    self.counters[index].value()
                }
                Register::Type(index) => self.types[index].into_bits(),
                // PMMIR's fields are zero where there is nothing to tell of slots and buses.
                Register::Pmmir
                | Register::Pmswinc
                | Register::Pmxevcntr
                | Register::Pmxevtyper => 0,
            })
    }

    fn msr(
        &mut self,
        register: SystemRegister,
        value: u64,
        level: Level,
        source: &mut dyn Source,
    ) -> Outcome<()> {
        self.resolve(register, Direction::Write, level)
            .map(|register| {
                // What has happened so far answers to the old settings.
                self.poll(source);
                let (counters, ran) = ((value & 0xffff_ffff) as u32 & self.present, self.running());
                let mut retargeted: u32 = 0;
                match register {
                    Register::Pmcr => {
                        self.write_pmcr(Pmcr::from_bits(value), source);
                        retargeted = 1 << CYCLE;
                    }
                    Register::Set(bits) => *self.bits(bits) |= counters,
                    Register::Clear(bits) => *self.bits(bits) &= !counters,
                    Register::Pmswinc => self.software_increment(counters, level),
                    Register::Pmselr => self.pmselr = (value & 31) as usize,
                    Register::Pmuserenr => self.pmuserenr = Pmuserenr::from_bits_truncate(value),
                    Register::Count(index) => self.write_count(index, value, source),
                    Register::Type(index) => {
                        let events = if index == CYCLE {
                            0
                        } else {
                            self.config.last_event()
                        };
                        let defined = Pmevtyper::FILTER.with_evt_count(events);
                        self.types[index] = Pmevtyper::from_bits(value & defined.into_bits());
                        retargeted = 1 << index;
                    }
                    Register::Pmceid(_)
                    | Register::Pmmir
                    | Register::Pmxevcntr
                    | Register::Pmxevtyper => {}
                }
                self.connect(retargeted | (ran ^ self.running()), source);
            })
    }

    fn poll(&mut self, source: &mut dyn Source) {
        for index in indices(self.running()) {
            self.advance(index, source);
        }
    }

    fn running(&self) -> u32 {
        if self.pmcr.e() { self.pmcnten } else { 0 }
    }

    fn demand(&self, index: usize) -> Option<Demand> {
        // The deadline of a counter that `low`, of `width` bits, carries into.
        let carried = |low: Demand, width: u32, high: usize| {
            let carries = self.counters[high].headroom().checked_mul(1 << width)?;
            low.due?.checked_add(carries)
        };
        let mut demand: Demand;
        if index == CYCLE && self.divides() {
            demand = self.divider.demand()?;
            demand.due = carried(demand, DIVIDER_WIDTH, CYCLE);
        } else {
            demand = self.counters[index].demand()?;
        }
        demand.due = match self.interrupter(index) {
            Some(odd) if odd != index => carried(demand, 32, odd),
            own => own.and(demand.due),
        };
        Some(demand)
    }

    fn interrupt_level(&self) -> bool {
        self.pmcr.e() && self.pmovs & self.pminten != 0
    }

    #[cfg(feature = "snapshot")]
    fn divider(&mut self) -> Option<&mut Counter> {
        Some(&mut self.divider)
    }
}
