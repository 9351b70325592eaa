//! The core PMU of Apple's processors. Apple publishes no manual, so this is the behaviour on which
//! the drivers of Linux and XNU both rely.

use std::sync::Arc;

use bitfield_struct::bitfield;
use serde::{Deserialize, Serialize};

use super::{Level, Model, SystemRegister, indices};
use crate::device::{
    Counter, Demand, Event, EventMap, Exception, Flaw, Modes, Outcome, Selection, Source, Tally,
};

const COUNTERS: usize = 10;
/// What PMC0 and PMC1 are wired to, with the numbers that the other counters know them by.
const FIXED: [(u64, Event); 2] = [(0x02, Event::Cycles), (0x8c, Event::Instructions)];

// Where a field with a bit for each counter starts, for PMC0 to 7. PMC8 and 9 are 32 bits higher.
pub(crate) const PMCR0_ENABLE: u32 = 0;
pub(crate) const PMCR0_PMI_ENABLE: u32 = 12;
const PMCR1_A64_EL0: u32 = 8;
const PMCR1_A64_EL1: u32 = 16;

/// The values of IMODE that signal: a PMI, an interrupt through the AIC, and an FIQ. A guest gets
/// the same interrupt for each.
const SIGNALLING_MODES: [u8; 3] = [1, 2, 4];

/// The bits of the ten counters in such a field.
pub(crate) fn per_counter(register: u64, field: u32) -> u32 {
    (register >> field & 0xff) as u32 | ((register >> (32 + field) & 3) as u32) << 8
}

#[bitfield(u64)]
pub(crate) struct Pmcr0 {
    __: u8,
    #[bits(3)]
    pub imode: u8,
    pub iact: bool,
    __: u8,
    stop_on_pmi: bool,
    #[bits(9)]
    __: u16,
    el0_access: bool,
    #[bits(33)]
    __: u64,
}

impl Pmcr0 {
    const DEFINED: u64 = 0x3003_40ff_ffff;
}

/// A kind of core, by its name in the device tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AppleCore {
    /// The M1's efficiency core.
    Icestorm,
    /// The M1's performance core.
    Firestorm,
    /// The M2's efficiency core.
    Blizzard,
    /// The M2's performance core.
    Avalanche,
}

impl AppleCore {
    pub(super) fn compatible(self) -> &'static str {
        match self {
            Self::Icestorm => "apple,icestorm-pmu",
            Self::Firestorm => "apple,firestorm-pmu",
            Self::Blizzard => "apple,blizzard-pmu",
            Self::Avalanche => "apple,avalanche-pmu",
        }
    }

    /// A counter's top bit, which says that it has overflowed.
    pub(crate) fn overflow_bit(self) -> u32 {
        match self {
            Self::Icestorm | Self::Firestorm => 47,
            Self::Blizzard | Self::Avalanche => 63,
        }
    }
}

/// Which of Apple's PMUs a profile has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AppleConfig {
    /// The kind of core, which sets the counters' width.
    pub core: AppleCore,
    /// The events of PMC2 to PMC9, by their numbers.
    pub events: EventMap,
}

impl AppleConfig {
    pub(super) fn check(&self) -> Result<(), Flaw> {
        if self.events.iter().any(|(code, _)| code > 0xff) {
            return Err(("arm64.apple.events", "must have numbers up to 0xff"));
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Register {
    Pmcr0,
    Pmcr1,
    /// PMCR2 to PMCR4, which match addresses and opcodes, and PMCR1_EL12, the filter for a nested
    /// guest. They hold their values and have no effect.
    Inert(usize),
    Pmesr(usize),
    Pmsr,
    Pmc(usize),
}

const PMCR1_EL12: usize = 3;

impl Register {
    pub(crate) fn decode(register: SystemRegister) -> Option<Self> {
        Some(match register.fields().map(usize::from) {
            [3, 1, 15, 0, 0] => Self::Pmcr0,
            [3, 1, 15, 1, 0] => Self::Pmcr1,
            [3, 1, 15, crm @ 2..=4, 0] => Self::Inert(crm - 2),
            [3, 1, 15, crm @ 5..=6, 0] => Self::Pmesr(crm - 5),
            [3, 1, 15, 7, 2] => Self::Inert(PMCR1_EL12),
            [3, 1, 15, 13, 0] => Self::Pmsr,
            [3, 2, 15, crm @ 0..=7, 0] => Self::Pmc(crm),
            [3, 2, 15, crm @ 9..=10, 0] => Self::Pmc(crm - 1),
            _ => return None,
        })
    }
}

pub(super) fn owns(register: SystemRegister) -> bool {
    Register::decode(register).is_some()
}

pub(super) struct Apple {
    // Configuration.
    config: AppleConfig,

    // Glue.
    tally: Arc<Tally>,

    // Guest-visible state.
    pmcr0: Pmcr0,
    pmcr1: u64,
    inert: [u64; PMCR1_EL12 + 1],
    pmesr: [u64; 2],
    counters: [Counter; COUNTERS],
}

impl Apple {
    pub fn new(config: &AppleConfig, tally: Arc<Tally>) -> Self {
        let mut counter = Counter::new(config.core.overflow_bit() + 1);
        counter.set_overflow_width(config.core.overflow_bit());
        Self {
            config: config.clone(),
            tally,
            pmcr0: Pmcr0::new(),
            pmcr1: 0,
            inert: Default::default(),
            pmesr: [0; 2],
            counters: [counter; COUNTERS],
        }
    }

    fn resolve(&self, register: SystemRegister, level: Level) -> Outcome<Register> {
        let Some(register) = Register::decode(register) else {
            return Outcome::NotOurs;
        };
        let lowest = match register {
            Register::Inert(PMCR1_EL12) => Level::El2,
            _ if self.pmcr0.el0_access() => Level::El0,
            _ => Level::El1,
        };
        if level >= lowest {
            Outcome::Done(register)
        } else {
            Outcome::Raise(Exception::Undefined)
        }
    }

    /// Neither driver writes PMSR. A bit clears when its counter is reloaded.
    fn pmsr(&self) -> u32 {
        let overflowed =
            |counter: &Counter| counter.value() >> self.config.core.overflow_bit() != 0;
        self.counters.iter().rfold(0, |pmsr, counter| {
            pmsr << 1 | u32::from(overflowed(counter))
        })
    }

    /// The counters whose overflow sets IACT.
    fn interrupting(&self) -> u32 {
        let enabled = per_counter(self.pmcr0.into_bits(), PMCR0_PMI_ENABLE);
        if self.pmcr0.imode() == 0 {
            0
        } else {
            enabled & self.running()
        }
    }

    /// IACT follows the overflow bits as a level, or Linux would lose an overflow that came while
    /// it had IMODE off. It needs the counter enabled, or XNU could not clear it before reloading.
    fn latch(&mut self, source: &mut dyn Source) {
        if !self.pmcr0.iact() && self.pmsr() & self.interrupting() != 0 {
            self.pmcr0.set_iact(true);
            self.connect(source);
        }
    }

    fn selection(&self, index: usize, source: &dyn Source) -> Option<Selection> {
        let has = |bits: u32| bits & 1 << index != 0;
        let mut modes = Modes::empty();
        modes.set(
            Level::El0.mode(),
            has(per_counter(self.pmcr1, PMCR1_A64_EL0)),
        );
        modes.set(
            Level::El1.mode() | Level::El2.mode(),
            has(per_counter(self.pmcr1, PMCR1_A64_EL1)),
        );
        if !has(self.running()) || modes.is_empty() {
            return None;
        }
        let (code, event) = match index.checked_sub(FIXED.len()) {
            None => (FIXED[index].0, Some(FIXED[index].1)),
            Some(slot) => {
                let code = self.pmesr[slot / 4] >> (slot % 4 * 8) & 0xff;
                (code, self.config.events.get(code))
            }
        };
        let event = self.tally.admit(code, event, source)?;
        Some(Selection { event, modes })
    }

    /// Makes each counter count what the registers now say.
    fn connect(&mut self, source: &mut dyn Source) {
        // An overflow while IMODE is off interrupts as soon as it is on again, so the source must
        // be able to defer that one too. Linux's handler leaves the counters running.
        let interrupting = per_counter(self.pmcr0.into_bits(), PMCR0_PMI_ENABLE);
        for index in 0..COUNTERS {
            let selection = self.selection(index, source);
            self.counters[index].connect(selection, source);
            self.counters[index].set_interrupts(interrupting & 1 << index != 0);
        }
    }
}

impl Model for Apple {
    fn mrs(
        &mut self,
        register: SystemRegister,
        level: Level,
        source: &mut dyn Source,
    ) -> Outcome<u64> {
        self.resolve(register, level).map(|register| {
            self.poll(source);
            match register {
                Register::Pmcr0 => self.pmcr0.into_bits(),
                Register::Pmcr1 => self.pmcr1,
                Register::Inert(index) => self.inert[index],
                Register::Pmesr(index) => self.pmesr[index],
                Register::Pmsr => self.pmsr().into(),
                Register::Pmc(index) => self.counters[index].value(),
            }
        })
    }

    fn msr(
        &mut self,
        register: SystemRegister,
        value: u64,
        level: Level,
        source: &mut dyn Source,
    ) -> Outcome<()> {
        self.resolve(register, level).map(|register| {
            // What has happened so far answers to the old settings.
            self.poll(source);
            match register {
                Register::Pmcr0 => self.pmcr0 = Pmcr0::from_bits(value & Pmcr0::DEFINED),
                Register::Pmcr1 => self.pmcr1 = value,
                Register::Inert(index) => self.inert[index] = value,
                Register::Pmesr(index) => self.pmesr[index] = value & 0xffff_ffff,
                Register::Pmsr => {}
                Register::Pmc(index) => drop(self.counters[index].write(value, source)),
            }
            self.connect(source);
            self.latch(source);
        })
    }

    fn poll(&mut self, source: &mut dyn Source) {
        for index in indices(self.running()) {
            self.counters[index].advance(source);
        }
        self.latch(source);
    }

    fn running(&self) -> u32 {
        let stopped = self.pmcr0.stop_on_pmi() && self.pmcr0.iact();
        if stopped {
            0
        } else {
            per_counter(self.pmcr0.into_bits(), PMCR0_ENABLE)
        }
    }

    fn demand(&self, index: usize) -> Option<Demand> {
        self.counters[index].demand()
    }

    fn interrupt_level(&self) -> bool {
        self.pmcr0.iact() && SIGNALLING_MODES.contains(&self.pmcr0.imode())
    }
}
