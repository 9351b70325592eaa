//! The counter engine: a counter is a base plus a difference of source totals.

use super::{Selection, Source};

/// What a device needs from its back end for one running counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// What the source must keep counting.
    pub selection: Selection,
    /// The total of `selection` at which the device must be polled, if it has a deadline.
    pub due: Option<u64>,
}

/// A connection to a source, which yields the events since it was last asked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tap {
    selection: Option<Selection>,
    /// The source's total when last asked.
    mark: u64,
}

impl Tap {
    #[inline]
    fn new(selection: Option<Selection>, source: &mut dyn Source) -> Self {
        let mark = selection.map_or(0, |selection| source.total(selection));
        Self { selection, mark }
    }

    /// The events since the last call.
    #[inline]
    pub fn take(&mut self, source: &mut dyn Source) -> u64 {
        let Some(selection) = self.selection else {
            return 0;
        };
        let events = source.total(selection).saturating_sub(self.mark);
        self.mark += events;
        events
    }

    /// Switches to `selection`. Events of the old one that were not taken are dropped.
    pub fn connect(&mut self, selection: Option<Selection>, source: &mut dyn Source) {
        if selection != self.selection {
            *self = Self::new(selection, source);
        }
    }

    /// The demand to count, and to be polled `after` that many events beyond those taken.
    pub fn demand(&self, after: Option<u64>) -> Option<Demand> {
        self.selection.map(|selection| Demand {
            selection,
            due: after.and_then(|events| self.mark.checked_add(events)),
        })
    }
}

/// A hardware counter of a given width.
///
/// Each method that reads the source returns how often the counter overflowed meanwhile.
#[derive(Clone, Copy, Debug)]
pub struct Counter {
    tap: Tap,
    value: u64,
    value_mask: u64,
    /// A carry out of these bits is an overflow.
    overflow_mask: u64,
    interrupts: bool,
}

impl Counter {
    /// A stopped counter at zero, which overflows when its `width` bits (1 to 64) wrap.
    pub fn new(width: u32) -> Self {
        Self {
            tap: Tap::default(),
            value: 0,
            value_mask: low_bits(width),
            overflow_mask: low_bits(width),
            interrupts: false,
        }
    }

    /// Makes a carry out of the low `width` bits the overflow, while higher bits count on.
    pub fn set_overflow_width(&mut self, width: u32) {
        self.overflow_mask = low_bits(width) & self.value_mask;
    }

    /// Whether an overflow must be noticed on time, and so makes a deadline.
    pub fn interrupts(&self) -> bool {
        self.interrupts
    }

    /// Sets [`Counter::interrupts`].
    pub fn set_interrupts(&mut self, interrupts: bool) {
        self.interrupts = interrupts;
    }

    /// The value as of the last [`Counter::advance`].
    pub fn value(&self) -> u64 {
        self.value
    }

    /// Counts `events` that did not come from the source.
    pub fn add(&mut self, events: u64) -> u64 {
        let overflows = match events.checked_sub(self.headroom()) {
            None | Some(0) => 0,
            Some(beyond) => 1 + (beyond - 1).unbounded_shr(self.overflow_mask.count_ones()),
        };
        self.value = self.value.wrapping_add(events) & self.value_mask;
        overflows
    }

    /// Brings the value up to date.
    #[inline]
    pub fn advance(&mut self, source: &mut dyn Source) -> u64 {
        let events = self.tap.take(source);
        if events > self.headroom() {
            return self.overflow(events, source);
        }
        self.value += events;
        0
    }

    /// Counts `events` from the source that are more than the headroom.
    #[cold]
    fn overflow(&mut self, mut events: u64, source: &mut dyn Source) -> u64 {
        // A narrower counter is a prescaler, whose carries are not interrupts.
        let may_wait = self.interrupts && self.overflow_mask >= u32::MAX.into();
        if may_wait && source.defer_overflow() {
            self.tap.mark -= events - self.headroom();
            events = self.headroom();
        }
        self.add(events)
    }

    /// Replaces the value. Bits beyond the width are dropped.
    pub fn write(&mut self, value: u64, source: &mut dyn Source) -> u64 {
        let overflows = self.advance(source);
        self.value = value & self.value_mask;
        overflows
    }

    /// Counts `selection` from now on, or stops.
    #[inline]
    pub fn connect(&mut self, selection: Option<Selection>, source: &mut dyn Source) -> u64 {
        if selection == self.tap.selection {
            return 0;
        }
        let overflows = self.advance(source);
        self.tap = Tap::new(selection, source);
        overflows
    }

    /// What the counter needs from the back end, if it is running.
    pub fn demand(&self) -> Option<Demand> {
        let until_overflow = self.headroom().checked_add(1);
        self.tap.demand(until_overflow.filter(|_| self.interrupts))
    }

    /// The most events that do not overflow.
    #[inline]
    pub fn headroom(&self) -> u64 {
        !self.value & self.overflow_mask
    }
}

fn low_bits(width: u32) -> u64 {
    !u64::MAX.unbounded_shl(width)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::device::testing::{self, Work};
    use crate::device::{Event, Modes};

    const USER_INSTRUCTIONS: Selection = Selection {
        event: Event::Instructions,
        modes: Modes::USER,
    };

    #[test]
    fn counts_only_while_connected() {
        let (mut work, mut counter) = (Work::default(), Counter::new(48));
        work.run(Modes::USER, 5);
        counter.connect(Some(USER_INSTRUCTIONS), &mut work);
        work.run(Modes::USER, 7);
        work.run(Modes::KERNEL, 100);
        counter.connect(None, &mut work);
        work.run(Modes::USER, 11);
        counter.advance(&mut work);
        assert_eq!(counter.value(), 7);
        assert_eq!(counter.demand(), None);
    }

    #[test]
    fn deadline_is_the_event_that_overflows() {
        let (mut work, mut counter) = (Work::default(), Counter::new(48));
        work.run(Modes::USER, 1000);
        counter.write(10u64.wrapping_neg(), &mut work);
        counter.connect(Some(USER_INSTRUCTIONS), &mut work);
        assert_eq!(counter.demand().unwrap().due, None);
        counter.set_interrupts(true);
        assert_eq!(counter.demand().unwrap().due, Some(1010));
        work.run(Modes::USER, 9);
        assert_eq!(counter.advance(&mut work), 0);
        work.run(Modes::USER, 1);
        assert_eq!((counter.advance(&mut work), counter.value()), (1, 0));
    }

    #[test]
    fn a_deferred_overflow_stays_one_short_and_then_catches_up() {
        let (mut work, mut counter) = (Work::default(), Counter::new(48));
        counter.write(10u64.wrapping_neg(), &mut work);
        counter.connect(Some(USER_INSTRUCTIONS), &mut work);
        counter.set_interrupts(true);
        work.run(Modes::USER, 25);
        work.defers = true;
        assert_eq!((counter.advance(&mut work), counter.headroom()), (0, 0));
        work.defers = false;
        assert_eq!((counter.advance(&mut work), counter.value()), (1, 15));
    }

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn arithmetic_matches_wide_integers(
            start: u64, events: u64, shift in 0..64u32, a in 1..=64u32, b in 1..=64u32,
        ) {
            let (width, overflow_width, events) = (a.max(b), a.min(b), events >> shift);
            let mut counter = Counter::new(width);
            counter.set_overflow_width(overflow_width);
            counter.write(start, &mut Work::default());
            let before = u128::from(counter.value());
            let after = before + u128::from(events);
            let overflows = (after >> overflow_width) - (before >> overflow_width);
            prop_assert_eq!(u128::from(counter.add(events)), overflows);
            prop_assert_eq!(u128::from(counter.value()), after % (1 << width));
        }
    }
}
