//! The CPU-measurement counter facility. Its counters have 64 bits and never interrupt.

use std::cmp::Ordering;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use strum::VariantArray;
use zerocopy::big_endian::U64;

use super::port::Port;
use super::{Alerts, Flaw, Item};
use crate::device::{Counter, Demand, EventMap, Exception, Modes, Provenance, Selection};

/// One more than the highest counter number.
const NUMBERS: usize = 496;
const LARGEST_SET: usize = 160;

/// A group of counters that are started and stopped together. Its value is its control bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, VariantArray)]
#[serde(rename_all = "kebab-case")]
pub enum CounterSet {
    /// Cycles, instructions and the level-1 caches.
    Basic = 0x02,
    /// Cycles and instructions in the problem state.
    ProblemState = 0x04,
    /// The cryptographic coprocessor.
    Crypto = 0x08,
    /// Model-dependent counters.
    Extended = 0x01,
    /// Multithreading. The machine runs this set, and the guest can only read it.
    MtDiagnostic = 0x20,
}

impl CounterSet {
    fn bit(self) -> u16 {
        self as u16
    }

    fn bits(sets: &[Self]) -> u16 {
        sets.iter().fold(0, |bits, set| bits | set.bit())
    }

    /// The set that STCCTM's M3 field names.
    fn from_m3(m3: u8) -> Option<Self> {
        match m3 {
            0 => Some(Self::Extended),
            1 => Some(Self::Basic),
            2 => Some(Self::ProblemState),
            3 => Some(Self::Crypto),
            5 | 9 => Some(Self::MtDiagnostic),
            _ => None,
        }
    }
}

/// The counter facility that a profile has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CountersConfig {
    /// The first version number, which sizes the problem-state set.
    pub first_version: u16,
    /// The second, which sizes the crypto, extended and MT-diagnostic sets.
    pub second_version: u16,
    /// The sets that the guest may use.
    pub authorized: Vec<CounterSet>,
    /// The counters that count, by number.
    pub events: EventMap,
}

impl CountersConfig {
    pub(super) fn check(&self) -> Result<(), Flaw> {
        let is_controlled = |number: u64| {
            let set = u16::try_from(number).ok().and_then(|n| self.set_of(n));
            set.is_some_and(|set| set != CounterSet::MtDiagnostic)
        };
        Err(if ![1, 3].contains(&self.first_version) {
            ("s390.counters.first_version", "must be 1 or 3")
        } else if !(1..=7).contains(&self.second_version) {
            ("s390.counters.second_version", "must be from 1 to 7")
        } else if !self.events.iter().all(|(number, _)| is_controlled(number)) {
            (
                "s390.counters.events",
                "names a counter that is in none of the basic, problem-state, crypto and extended sets",
            )
        } else {
            return Ok(());
        })
    }

    /// The numbers of the set's installed counters.
    fn numbers(&self, set: CounterSet) -> Range<u16> {
        match (set, self.first_version, self.second_version) {
            (CounterSet::Basic, ..) => 0..6,
            (CounterSet::ProblemState, 1, _) => 32..38,
            (CounterSet::ProblemState, ..) => 32..34,
            (CounterSet::Crypto, _, ..=5) => 64..80,
            (CounterSet::Crypto, ..) => 64..84,
            (CounterSet::Extended, _, ..=1) => 128..160,
            (CounterSet::Extended, _, 2) => 128..176,
            (CounterSet::Extended, _, ..=5) => 128..256,
            (CounterSet::Extended, ..) => 128..288,
            (CounterSet::MtDiagnostic, _, ..=3) => 448..448,
            (CounterSet::MtDiagnostic, ..) => 448..496,
        }
    }

    fn set_of(&self, number: u16) -> Option<CounterSet> {
        CounterSet::VARIANTS
            .iter()
            .copied()
            .find(|set| self.numbers(*set).contains(&number))
    }
}

/// A counter that the profile gives an event.
struct Mapped {
    number: u16,
    set: CounterSet,
    selection: Selection,
    counter: Counter,
}

pub(super) struct Counters {
    // Configuration.
    config: CountersConfig,
    pub max_cpu_address: u16,

    // Guest-visible state.
    authorized: u16,
    enabled: u16,
    active: u16,
    /// A counter's content is its base, plus what it has counted if it is mapped.
    bases: Box<[u64; NUMBERS]>,
    mapped: Box<[Mapped]>,
}

impl Counters {
    pub fn new(config: &CountersConfig) -> Self {
        let mapped = config.events.iter().filter_map(|(number, event)| {
            let number = u16::try_from(number).ok()?;
            let set: CounterSet = config.set_of(number)?;
            let modes = match set {
                CounterSet::ProblemState => Modes::USER,
                _ => Modes::all(),
            };
            Some(Mapped {
                number,
                set,
                selection: Selection { event, modes },
                counter: Counter::new(u64::BITS),
            })
        });
        Self {
            config: config.clone(),
            max_cpu_address: 0,
            authorized: CounterSet::bits(&config.authorized),
            enabled: 0,
            active: 0,
            bases: Box::new([0; NUMBERS]),
            mapped: mapped.collect(),
        }
    }

    pub fn demands(&self) -> impl Iterator<Item = Demand> + Clone {
        self.mapped
            .iter()
            .filter_map(|mapped| mapped.counter.demand())
    }

    pub fn qctri(&mut self, address: u64, port: &mut Port) -> Result<(), Exception> {
        let halfwords = |fields: [u16; 4]| {
            let append = |word: u64, field: u16| word << 16 | u64::from(field);
            U64::new(fields.into_iter().fold(0, append))
        };
        let mut block = [U64::ZERO; 8];
        block[0] = halfwords([
            self.config.first_version,
            self.authorized,
            self.enabled | self.automatic(),
            self.active | self.automatic(),
        ]);
        block[1] = halfwords([self.max_cpu_address, self.config.second_version, 0, 0]);
        port.store(address, &mut block, Item::CounterInformation)
    }

    /// Returns the condition code.
    pub fn lcctl(&mut self, address: u64, port: &mut Port) -> Result<u8, Exception> {
        let [controls] = port.fetch(address, |_| Item::CounterControls)?;
        let [enabled, active] = [controls >> 16, controls]
            .map(|field| (field & 0xffff) as u16 & !CounterSet::MtDiagnostic.bit());
        if active & !enabled != 0 || enabled & !self.authorized != 0 {
            return Ok(3);
        }
        self.set_state(enabled, active, port);
        Ok(0)
    }

    /// Returns the counter's content, or nothing for condition code 3.
    pub fn ecctr(&mut self, number: u16, port: &mut Port) -> Option<u64> {
        self.config
            .set_of(number)
            .filter(|set| self.is_enabled(*set))?;
        let content: u64 = self.content(number, port);
        Some(port.read(Item::Counter(number), content))
    }

    /// Returns the condition code.
    pub fn scctr(&mut self, number: u16, value: u64, port: &mut Port) -> u8 {
        match self.config.set_of(number) {
            Some(set) if self.active & set.bit() != 0 => 2,
            Some(set) if self.enabled & set.bit() != 0 => {
                let value: u64 = port.write(Item::Counter(number), value);
                let change: u64 = value.wrapping_sub(self.content(number, port));
                let base: &mut u64 = &mut self.bases[usize::from(number)];
                *base = base.wrapping_add(change);
                0
            }
            _ => 3,
        }
    }

    /// Returns the condition code.
    pub fn stcctm(
        &mut self,
        m3: u8,
        count: u64,
        address: u64,
        port: &mut Port,
    ) -> Result<u8, Exception> {
        let Some(set) = CounterSet::from_m3(m3).filter(|set| self.is_enabled(*set)) else {
            return Ok(3);
        };
        let mut numbers: Range<u16> = self.config.numbers(set);
        let (installed, count) = (numbers.len(), count.try_into().unwrap_or(usize::MAX));
        let mut block = [U64::ZERO; LARGEST_SET];
        let block: &mut [U64] = &mut block[..installed.min(count)];
        for (word, number) in block.iter_mut().zip(numbers.clone()) {
            word.set(self.content(number, port));
        }
        port.store(address, block, |_| {
            Item::Counter(numbers.next().unwrap_or_default())
        })?;
        Ok(match count.cmp(&installed) {
            Ordering::Equal => 0,
            Ordering::Less => 1,
            Ordering::Greater => 2,
        })
    }

    pub fn authorize(&mut self, sets: &[CounterSet], port: &mut Port) {
        let authorized: u16 = CounterSet::bits(sets);
        if authorized != self.authorized {
            self.authorized = authorized;
            self.set_state(self.enabled & authorized, self.active & authorized, port);
            port.alerts.insert(Alerts::COUNTER_AUTHORIZATION_CHANGE);
        }
    }

    pub fn reset(&mut self, port: &mut Port) {
        self.set_state(0, 0, port);
    }

    /// The sets that are enabled and active whatever the guest loads.
    fn automatic(&self) -> u16 {
        self.authorized & CounterSet::MtDiagnostic.bit()
    }

    fn is_enabled(&self, set: CounterSet) -> bool {
        (self.enabled | self.automatic()) & set.bit() != 0
    }

    /// Sets start as a whole, so it is by reading a counter that the guest shows which it uses.
    fn content(&mut self, number: u16, port: &mut Port) -> u64 {
        let mapped = self.mapped.iter_mut().find(|each| each.number == number);
        let event = mapped.as_ref().map(|mapped| mapped.selection.event);
        port.tally.admit(number.into(), event, port.source);
        let counted: u64 = mapped.map_or(0, |mapped| {
            mapped.counter.advance(port.source);
            mapped.counter.value()
        });
        self.bases[usize::from(number)].wrapping_add(counted)
    }

    fn set_state(&mut self, enabled: u16, active: u16, port: &mut Port) {
        for mapped in &mut self.mapped {
            let counts = active & mapped.set.bit() != 0
                && port.source.provenance(mapped.selection.event) != Provenance::Unavailable;
            let selection: Option<Selection> = counts.then_some(mapped.selection);
            mapped.counter.connect(selection, port.source);
            if enabled & mapped.set.bit() == 0 {
                mapped.counter.write(0, port.source);
            }
        }
        for &set in CounterSet::VARIANTS {
            if self.enabled & !enabled & set.bit() != 0 {
                let numbers: Range<u16> = self.config.numbers(set);
                self.bases[numbers.start.into()..numbers.end.into()].fill(0);
            }
        }
        (self.enabled, self.active) = (enabled, active);
    }
}
