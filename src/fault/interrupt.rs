//! Interrupts that come late, for no reason, or not at all.

use super::dice::{Dice, Timer};
use crate::device::{Demand, Perturbation, Source};

/// Raises an interrupt some time after one that the device wanted.
pub struct Later {
    dice: Dice,
    one_in: u64,
    /// Whether it comes as well as the device's, not in its place.
    echoes: bool,
    timer: Timer,
}

impl Later {
    /// Holds back one interrupt in `one_in`. Any that the device raises meanwhile merge with it.
    pub fn delay(dice: Dice, one_in: u64) -> Box<dyn Perturbation> {
        Self::boxed(dice, one_in, false)
    }

    /// Follows one interrupt in `one_in` with another.
    pub fn echo(dice: Dice, one_in: u64) -> Box<dyn Perturbation> {
        Self::boxed(dice, one_in, true)
    }

    fn boxed(dice: Dice, one_in: u64, echoes: bool) -> Box<dyn Perturbation> {
        Box::new(Self {
            dice,
            one_in,
            echoes,
            timer: Timer::Idle,
        })
    }
}

impl Perturbation for Later {
    fn interrupt(&mut self, wants: bool) -> bool {
        if self.timer.take() {
            return true;
        }
        if wants && self.timer == Timer::Idle && self.dice.strikes_one_in(self.one_in) {
            self.timer = self.dice.timer();
        }
        wants && (self.echoes || self.timer == Timer::Idle)
    }

    fn demand(&self) -> Option<Demand> {
        self.timer.demand()
    }

    fn poll(&mut self, source: &mut dyn Source) {
        self.timer.poll(source);
    }
}

/// Drops interrupts. The overflow stays in the status register.
pub struct Lost(pub Dice);

impl Perturbation for Lost {
    fn interrupt(&mut self, wants: bool) -> bool {
        wants && !self.0.strikes_one_in(self.0.value)
    }
}
