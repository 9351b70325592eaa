//! What faults are made of: seeded chance, a timer, and a memory that a machine's vCPUs share.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;

use crate::device::{Demand, Event, Modes, Selection, Source};
use crate::lock::lock;

/// One fault's state for the whole machine.
#[derive(Default)]
pub struct Shared {
    strikes: AtomicU64,
    notes: Mutex<BTreeMap<u64, u64>>,
}

impl Shared {
    pub fn strikes(&self) -> u64 {
        self.strikes.load(Relaxed)
    }
}

/// One fault's chance on one vCPU.
pub struct Dice {
    pub rng: Rng,
    /// The fault's value.
    pub value: u64,
    /// The occasions up to and including the next that is picked, once drawn.
    countdown: u64,
    shared: Arc<Shared>,
}

impl Dice {
    pub fn new(rng: Rng, value: u64, shared: Arc<Shared>) -> Self {
        Self {
            rng,
            value,
            countdown: 0,
            shared,
        }
    }

    /// Strikes on one occasion in `n` on average, and never passes over `2 * n` in a row, so that a
    /// test meets the fault whatever the seed.
    pub fn strikes_one_in(&mut self, n: u64) -> bool {
        if self.countdown == 0 {
            self.countdown = self.rng.u64(1..2 * n);
        }
        self.countdown -= 1;
        if self.countdown == 0 {
            self.strike();
        }
        self.countdown == 0
    }

    /// Counts a strike for the report.
    pub fn strike(&self) {
        self.shared.strikes.fetch_add(1, Relaxed);
    }

    /// A timer that runs for between half the value and all of it.
    pub fn timer(&mut self) -> Timer {
        Timer::Starting(self.rng.u64(self.value.div_ceil(2)..=self.value))
    }

    /// What the fault remembers across vCPUs. The guest must have few keys to choose from.
    pub fn notes(&self) -> MutexGuard<'_, BTreeMap<u64, u64>> {
        lock(&self.shared.notes)
    }
}

/// Waits for a number of the vCPU's cycles, which pass only while it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timer {
    Idle,
    /// That many cycles, from the poll that it demands at once.
    Starting(u64),
    Until(u64),
    Expired,
}

impl Timer {
    const CLOCK: Selection = Selection {
        event: Event::Cycles,
        modes: Modes::all(),
    };

    pub fn demand(self) -> Option<Demand> {
        let due = match self {
            Self::Idle | Self::Expired => return None,
            Self::Starting(_) => 0,
            Self::Until(due) => due,
        };
        Some(Demand {
            selection: Self::CLOCK,
            due: Some(due),
        })
    }

    pub fn poll(&mut self, source: &mut dyn Source) {
        *self = match *self {
            Self::Starting(cycles) => Self::Until(source.total(Self::CLOCK).saturating_add(cycles)),
            Self::Until(due) if source.total(Self::CLOCK) >= due => Self::Expired,
            waiting => waiting,
        };
    }

    /// Whether it has expired since the last call.
    pub fn take(&mut self) -> bool {
        let expired = *self == Self::Expired;
        if expired {
            *self = Self::Idle;
        }
        expired
    }
}
