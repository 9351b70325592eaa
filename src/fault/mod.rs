//! Fault injection: the rare conditions that drivers get wrong, on demand and from a seed.
//!
//! [`FAULTS`] says what each fault does and what a correct driver makes of it. A [`Plan`] is the
//! user's choice among them, and an [`Injector`] carries it out on one machine.

mod catalogue;
mod dice;
mod interrupt;
mod leftovers;
mod rdt;
mod s390;
#[cfg(test)]
mod tests;
mod x86;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::Serialize;
use strum::Display;

pub use catalogue::FAULTS;

use crate::device::{Authorization, Demand, Perturbation, Register, Source};
use crate::profile::Profile;
use dice::{Dice, Shared};

/// Something that the device can be made to do.
#[derive(Debug, Serialize)]
pub struct Fault {
    /// What `--fault` takes.
    pub name: &'static str,
    /// What it does, in terms of its value.
    pub summary: &'static str,
    /// The number that may follow its name.
    pub value: Option<Parameter>,
    /// The devices that it fits, and what it leads to on each.
    pub cases: &'static [Case],
    #[serde(skip)]
    build: fn(Dice, &Profile) -> Box<dyn Perturbation>,
}

/// A fault's value.
#[derive(Debug, Serialize)]
pub struct Parameter {
    /// What the summary calls it.
    pub name: &'static str,
    /// What it is if the user gives none.
    pub default: u64,
    /// What it may be.
    pub range: RangeInclusive<u64>,
}

/// What a correct driver does under a fault. Patterns are extended regular expressions.
#[derive(Debug, Serialize)]
pub struct Case {
    /// The devices for which this holds.
    pub devices: &'static [Device],
    /// The script in `guest-tests/` that provokes the fault at its default value, and checks that
    /// the driver takes the path that it should. It needs [`Case::environment`].
    pub script: &'static str,
    /// The lines that the kernel logs once the fault has been provoked.
    pub logs: &'static [&'static str],
    /// Other alarming lines that it may log.
    pub may_log: &'static [&'static str],
    /// The rules that may have findings which are the fault's doing, not the driver's.
    pub findings: &'static [&'static str],
    /// By how many percent the device's counts may be off. At 100 they cannot be trusted at all.
    pub count_error: u8,
    /// Whether a recording may lack samples.
    pub loses_samples: bool,
}

impl Case {
    /// The variables that tell `guest-tests/` of this declaration, each as `NAME=VALUE`.
    pub fn environment(&self) -> Vec<String> {
        let excused = [self.logs, self.may_log].concat();
        vec![
            format!("FAULT_LOGS={}", self.logs.join("\n")),
            format!("FAULT_MAY_LOG={}", excused.join("|")),
            format!("FAULT_COUNT_ERROR={}", self.count_error),
        ]
    }
}

/// A part of a profile that a fault can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Device {
    /// AMD's core counters without global registers.
    AmdCore,
    /// AMD's core counters with PerfMonV2.
    AmdCoreV2,
    /// AMD's memory-controller counters.
    AmdUmc,
    /// Intel's core counters.
    IntelCore,
    /// Resource monitoring, of either vendor.
    Rdt,
    /// Arm's PMU.
    Pmuv3,
    /// Apple's.
    Apple,
    /// The s390 sampling facility.
    S390Sampling,
}

impl Device {
    /// Whether `profile` has this device.
    pub fn is_in(self, profile: &Profile) -> bool {
        let perfmon_v2 = profile.x86.amd_core.as_ref().map(|core| core.perfmon_v2);
        match self {
            Self::AmdCore => perfmon_v2 == Some(false),
            Self::AmdCoreV2 => perfmon_v2 == Some(true),
            Self::AmdUmc => perfmon_v2 == Some(true) && profile.x86.amd_uncore.is_some(),
            Self::IntelCore => profile.x86.intel_core.is_some(),
            Self::Rdt => profile.x86.rdt.is_some(),
            Self::Pmuv3 => profile.arm64.pmuv3.is_some(),
            Self::Apple => profile.arm64.apple.is_some(),
            Self::S390Sampling => profile.s390.sampling.is_some(),
        }
    }
}

impl Fault {
    /// The cases that hold for `profile`.
    pub fn cases_for(&self, profile: &Profile) -> impl Iterator<Item = &'static Case> {
        let holds = |case: &&Case| case.devices.iter().any(|device| device.is_in(profile));
        self.cases.iter().filter(holds)
    }

    /// Whether `profile` has a device on which it can act.
    pub fn fits(&self, profile: &Profile) -> bool {
        self.cases_for(profile).next().is_some()
    }
}

/// Why a fault cannot be injected.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is none of that name.
    #[error("unknown fault {0:?}; {1}")]
    Unknown(String, Choices),
    /// The profile lacks its devices.
    #[error("the fault {0} does not fit this profile; {1}")]
    Misfit(&'static str, Choices),
    /// Its value is not a number in its range.
    #[error("the value of the fault {0} must be a number from {start} to {end}", start = .1.start(), end = .1.end())]
    Range(&'static str, RangeInclusive<u64>),
    /// It was given a value, and has none.
    #[error("the fault {0} takes no value")]
    Valueless(&'static str),
    /// It was named twice.
    #[error("the fault {0} is given twice")]
    Repeated(&'static str),
}

/// The names of the faults that fit a profile.
#[derive(Debug)]
pub struct Choices(Vec<&'static str>);

impl fmt::Display for Choices {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.0[..] {
            [] => write!(formatter, "it has no device that takes a fault"),
            names => write!(formatter, "those that fit are {}", names.join(", ")),
        }
    }
}

/// A fault with its value. It displays as `--fault` takes it.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// The fault.
    pub fault: &'static Fault,
    value: Option<u64>,
}

impl Setting {
    fn parse(text: &str, profile: &Profile) -> Result<Self, Error> {
        let (name, value) = match text.split_once('=') {
            Some((name, value)) => (name, Some(value)),
            None => (text, None),
        };
        let choices = || {
            let fitting = FAULTS.iter().filter(|fault| fault.fits(profile));
            Choices(fitting.map(|fault| fault.name).collect())
        };
        let fault = (FAULTS.iter().find(|fault| fault.name == name))
            .ok_or_else(|| Error::Unknown(name.to_owned(), choices()))?;
        if !fault.fits(profile) {
            return Err(Error::Misfit(fault.name, choices()));
        }
        let value = match (&fault.value, value) {
            (parameter, None) => parameter.as_ref().map(|parameter| parameter.default),
            (None, Some(_)) => return Err(Error::Valueless(fault.name)),
            (Some(Parameter { range, .. }), Some(value)) => {
                let number = value.parse().ok().filter(|number| range.contains(number));
                Some(number.ok_or_else(|| Error::Range(fault.name, range.clone()))?)
            }
        };
        Ok(Self { fault, value })
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.fault.name)?;
        (self.value.iter()).try_for_each(|value| write!(formatter, "={value}"))
    }
}

/// The faults of one run.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// They apply in this order.
    pub settings: Vec<Setting>,
    /// Decides when each strikes.
    pub seed: u64,
}

impl Plan {
    /// Checks each `NAME` or `NAME=VALUE` against the catalogue and `profile`.
    pub fn new(faults: &[String], seed: u64, profile: &Profile) -> Result<Self, Error> {
        let mut settings: Vec<Setting> = Vec::new();
        for text in faults {
            let setting = Setting::parse(text, profile)?;
            let name = setting.fault.name;
            if settings.iter().any(|other| other.fault.name == name) {
                return Err(Error::Repeated(name));
            }
            settings.push(setting);
        }
        Ok(Self { settings, seed })
    }
}

/// Carries out a [`Plan`] on one machine.
pub struct Injector {
    profile: Profile,
    seed: u64,
    faults: Vec<(Setting, Arc<Shared>)>,
}

impl Injector {
    /// For a machine of `profile`, against which `plan` was checked.
    pub fn new(plan: Plan, profile: &Profile) -> Self {
        let faults = plan.settings.into_iter();
        Self {
            profile: profile.clone(),
            seed: plan.seed,
            faults: faults.map(|setting| (setting, Arc::default())).collect(),
        }
    }

    /// What a vCPU's device needs after each reset, unless there are no faults.
    pub fn perturbation(&self, vcpu: usize) -> Option<Box<dyn Perturbation>> {
        let mut seeds = fastrand::Rng::with_seed(self.seed ^ (vcpu as u64) << 48);
        let build = |(setting, shared): &(Setting, Arc<Shared>)| {
            let value: u64 = setting.value.unwrap_or(0);
            let dice = Dice::new(seeds.fork(), value, Arc::clone(shared));
            (setting.fault.build)(dice, &self.profile)
        };
        let chain = Chain(self.faults.iter().map(build).collect());
        (!self.faults.is_empty()).then(|| Box::new(chain) as _)
    }

    /// How often each fault has struck, by its name.
    pub fn strikes(&self) -> BTreeMap<String, u64> {
        (self.faults.iter())
            .map(|(setting, shared)| (setting.fault.name.to_owned(), shared.strikes()))
            .collect()
    }
}

/// Several faults, each of which gets what the one before has made of things.
struct Chain(Vec<Box<dyn Perturbation>>);

impl Perturbation for Chain {
    fn leftovers(&mut self) -> Vec<(Register, u64)> {
        let faults = self.0.iter_mut();
        faults.flat_map(|fault| fault.leftovers()).collect()
    }

    fn read(&mut self, register: Register, value: u64) -> u64 {
        (self.0.iter_mut()).fold(value, |value, fault| fault.read(register, value))
    }

    fn write(&mut self, register: Register, value: u64) -> u64 {
        (self.0.iter_mut()).fold(value, |value, fault| fault.write(register, value))
    }

    fn interrupt(&mut self, wants: bool) -> bool {
        (self.0.iter_mut()).fold(wants, |wants, fault| fault.interrupt(wants))
    }

    /// All timers run on the same clock, so the earliest serves for the rest.
    fn demand(&self) -> Option<Demand> {
        let demands = self.0.iter().filter_map(|fault| fault.demand());
        demands.min_by_key(|demand| demand.due)
    }

    fn poll(&mut self, source: &mut dyn Source) {
        self.0.iter_mut().for_each(|fault| fault.poll(source));
    }

    fn authorization(&mut self) -> Option<Authorization> {
        self.0.iter_mut().find_map(|fault| fault.authorization())
    }
}
