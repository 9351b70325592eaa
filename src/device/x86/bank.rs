//! What both vendors' core PMUs are made of: counters behind a global enable, whose overflows
//! latch in a status register.

use std::slice::SliceIndex;

use super::GP;
use crate::device::{Counter, Outcome, Selection, Source};

/// The width of every core counter.
pub const WIDTH: u32 = 48;

/// A vendor's registers over a [`Bank`].
pub trait Core: Send {
    fn bank(&self) -> &Bank;

    /// Whether the guest has enabled some counter, even one that cannot count.
    fn any_enabled(&self) -> bool;

    /// Whether an overflow has raised a PMI that the back end has yet to take.
    fn pmi(&mut self) -> &mut bool;

    fn poll(&mut self, source: &mut dyn Source);

    fn rdpmc(&mut self, index: u32, source: &mut dyn Source) -> Outcome<u64>;

    fn rdmsr(&mut self, msr: u32, source: &mut dyn Source) -> Outcome<u64>;

    fn wrmsr(&mut self, msr: u32, value: u64, source: &mut dyn Source) -> Outcome<()>;
}

/// `Done` if `condition` holds, or else #GP.
pub fn gp_unless<T>(condition: bool, value: T) -> Outcome<T> {
    if condition {
        Outcome::Done(value)
    } else {
        Outcome::Raise(GP)
    }
}

struct Slot {
    /// The counter's bit in the global control and status registers.
    bit: u64,
    /// What it selects, before the global enable is applied.
    selection: Option<Selection>,
    counter: Counter,
}

impl Slot {
    #[inline]
    fn connect(&mut self, enabled: u64, source: &mut dyn Source) -> u64 {
        let selection = self.selection.filter(|_| enabled & self.bit != 0);
        self.counter.connect(selection, source)
    }
}

pub struct Bank {
    slots: Box<[Slot]>,
    enabled: u64,
    /// The counters that have overflowed.
    pub status: u64,
    /// Whether a counter that interrupts has overflowed since this was cleared.
    pub interrupt: bool,
}

impl Bank {
    /// A counter for each set bit of `bits`, indexed from the lowest, and which are `enabled`.
    pub fn new(bits: u64, enabled: u64) -> Self {
        let slot = |bit| Slot {
            bit,
            selection: None,
            counter: Counter::new(WIDTH),
        };
        let each = (0..u64::BITS).map(|position| bits & 1 << position);
        Self {
            slots: each.filter(|bit| *bit != 0).map(slot).collect(),
            enabled,
            status: 0,
            interrupt: false,
        }
    }

    pub fn counters(&self) -> impl Iterator<Item = &Counter> + Clone {
        self.slots.iter().map(|slot| &slot.counter)
    }

    pub fn enabled(&self) -> u64 {
        self.enabled
    }

    pub fn poll(&mut self, source: &mut dyn Source) {
        self.update(.., |slot| slot.counter.advance(source));
    }

    pub fn read(&mut self, index: usize, source: &mut dyn Source) -> u64 {
        self.update(index..=index, |slot| slot.counter.advance(source));
        self.slots[index].counter.value()
    }

    pub fn write(&mut self, index: usize, value: u64, source: &mut dyn Source) {
        self.update(index..=index, |slot| slot.counter.write(value, source));
    }

    pub fn select(
        &mut self,
        index: usize,
        selection: Option<Selection>,
        interrupts: bool,
        source: &mut dyn Source,
    ) {
        // An overflow that has already happened answers to the old interrupt enable.
        self.read(index, source);
        self.slots[index].selection = selection;
        let enabled = self.enabled;
        self.update(index..=index, |slot| slot.connect(enabled, source));
        self.slots[index].counter.set_interrupts(interrupts);
    }

    /// Lets only the counters whose bits are in `enabled` run.
    pub fn enable(&mut self, enabled: u64, source: &mut dyn Source) {
        self.enabled = enabled;
        self.update(.., |slot| slot.connect(enabled, source));
    }

    /// Latches the overflows that `step` brings to light in each of `slots`.
    fn update(
        &mut self,
        slots: impl SliceIndex<[Slot], Output = [Slot]>,
        mut step: impl FnMut(&mut Slot) -> u64,
    ) {
        for slot in &mut self.slots[slots] {
            if step(slot) != 0 {
                self.status |= slot.bit;
                self.interrupt |= slot.counter.interrupts();
            }
        }
    }
}
