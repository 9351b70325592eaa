//! Faults of the s390 sampling facility.

use super::dice::{Dice, Timer};
use crate::device::s390::{Alerts, Item};
use crate::device::{Authorization, Demand, Perturbation, Register, Source};
use crate::profile::Profile;

/// Whether the guest is being told that a block is full.
fn is_request(register: Register, value: u64) -> bool {
    register == Register::S390(Item::Alert)
        && value & u64::from(Alerts::PROGRAM_REQUEST.bits()) != 0
}

/// Adds the loss of sample data to an alert.
pub struct SampleLoss(pub Dice);

impl Perturbation for SampleLoss {
    fn read(&mut self, register: Register, value: u64) -> u64 {
        if is_request(register, value) && self.0.strikes_one_in(self.0.value) {
            return value | u64::from(Alerts::LOSS_OF_SAMPLE_DATA.bits());
        }
        value
    }
}

/// Has the sampler read a table entry that is neither a block nor a link.
pub struct InvalidEntry(pub Dice);

impl Perturbation for InvalidEntry {
    fn read(&mut self, register: Register, value: u64) -> u64 {
        let is_entry = matches!(register, Register::S390(Item::TableEntry(_)));
        if is_entry && self.0.strikes_one_in(self.0.value) {
            return value | 2;
        }
        value
    }
}

/// Withdraws the authorization to sample, and later gives it back.
pub struct AuthChange {
    dice: Dice,
    one_in: u64,
    granted: Authorization,
    /// Runs while it is withdrawn.
    timer: Timer,
    withdraws: bool,
}

impl AuthChange {
    /// It starts after one alert in `one_in`.
    pub fn boxed(dice: Dice, one_in: u64, profile: &Profile) -> Box<dyn Perturbation> {
        let (sampling, counters) = (profile.s390.sampling.as_ref(), &profile.s390.counters);
        let sets = counters.iter().flat_map(|counters| &counters.authorized);
        Box::new(Self {
            dice,
            one_in,
            granted: Authorization {
                basic: sampling.is_some_and(|sampling| sampling.basic),
                diagnostic: sampling.is_some_and(|sampling| sampling.diagnostic),
                sets: sets.copied().collect(),
            },
            timer: Timer::Idle,
            withdraws: false,
        })
    }
}

impl Perturbation for AuthChange {
    fn read(&mut self, register: Register, value: u64) -> u64 {
        if is_request(register, value)
            && self.timer == Timer::Idle
            && self.dice.strikes_one_in(self.one_in)
        {
            (self.timer, self.withdraws) = (self.dice.timer(), true);
        }
        value
    }

    fn demand(&self) -> Option<Demand> {
        self.timer.demand()
    }

    fn poll(&mut self, source: &mut dyn Source) {
        self.timer.poll(source);
    }

    fn authorization(&mut self) -> Option<Authorization> {
        if std::mem::take(&mut self.withdraws) {
            return Some(Authorization {
                basic: false,
                diagnostic: false,
                ..self.granted.clone()
            });
        }
        self.timer.take().then(|| self.granted.clone())
    }
}
