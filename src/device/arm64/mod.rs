//! The arm64 PMU of one vCPU, as system registers and a level-triggered interrupt.

pub(crate) mod apple;
mod cpu;
pub(crate) mod pmuv3;
#[cfg(feature = "snapshot")]
mod saved;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use apple::{AppleConfig, AppleCore};
pub use cpu::{Direction, Level, Move, SystemRegister};
pub use pmuv3::{Pmuv3Config, Version};

use super::unstarted::Unstarted;
use super::{Demand, EventMap, Flaw, Outcome, Perturbation, Register, Seams, Source, Tally};
use apple::Apple;
use pmuv3::Pmuv3;

/// The PMU's private peripheral interrupt, as a device tree numbers it.
pub const PPI: u32 = 7;
/// The same interrupt as the GIC numbers it, which is the one that Arm's Base System Architecture
/// assigns.
pub const INTID: u32 = 16 + PPI;

const PMUVER_SHIFT: u32 = 8;
const PMUVER_IMPLEMENTATION_DEFINED: u64 = 0xf;

/// The arm64 hardware that a profile describes: one of the two PMUs, or neither.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Arm's own PMU.
    pub pmuv3: Option<Pmuv3Config>,
    /// Apple's.
    pub apple: Option<AppleConfig>,
}

impl Config {
    /// Whether a back end must route accesses to `register` to the [`Pmu`]. No other is ever the
    /// PMU's, but see [`Config::id_aa64dfr0`].
    pub fn owns(&self, register: SystemRegister) -> bool {
        match (&self.pmuv3, &self.apple) {
            (Some(_), _) => pmuv3::owns(register),
            (None, Some(_)) => apple::owns(register),
            (None, None) => false,
        }
    }

    /// Amends the back end's value of [`SystemRegister::ID_AA64DFR0_EL1`].
    pub fn id_aa64dfr0(&self, value: u64) -> u64 {
        let pmuver: u64 = match (&self.pmuv3, &self.apple) {
            (Some(pmuv3), _) => pmuv3.version as u64,
            (None, Some(_)) => PMUVER_IMPLEMENTATION_DEFINED,
            (None, None) => 0,
        };
        value & !(0xf << PMUVER_SHIFT) | pmuver << PMUVER_SHIFT
    }

    /// The `compatible` property of the device tree's PMU node, whose interrupt is [`PPI`].
    pub fn compatible(&self) -> Option<&'static str> {
        let pmuv3 = self.pmuv3.as_ref().map(|_| "arm,armv8-pmuv3");
        pmuv3.or(self.apple.as_ref().map(|apple| apple.core.compatible()))
    }

    /// The events, by their numbers.
    pub fn events(&self) -> Option<&EventMap> {
        let pmuv3 = self.pmuv3.as_ref().map(|pmuv3| &pmuv3.events);
        pmuv3.or(self.apple.as_ref().map(|apple| &apple.events))
    }

    /// The profile key whose value no such hardware could have, and why.
    pub(crate) fn check(&self) -> Result<(), Flaw> {
        match (&self.pmuv3, &self.apple) {
            (Some(_), Some(_)) => Err(("arm64", "has room for pmuv3 or apple, but not both")),
            (Some(pmuv3), None) => pmuv3.check(),
            (None, Some(apple)) => apple.check(),
            (None, None) => Ok(()),
        }
    }
}

/// What the two PMUs have in common.
trait Model: Send {
    fn mrs(
        &mut self,
        register: SystemRegister,
        level: Level,
        source: &mut dyn Source,
    ) -> Outcome<u64>;

    fn msr(
        &mut self,
        register: SystemRegister,
        value: u64,
        level: Level,
        source: &mut dyn Source,
    ) -> Outcome<()>;

    fn poll(&mut self, source: &mut dyn Source);

    /// A bit for each counter that may have a demand.
    fn running(&self) -> u32;

    fn demand(&self, index: usize) -> Option<Demand>;

    fn interrupt_level(&self) -> bool;

    /// The counter that divides cycles, if there is one. No register shows it.
    #[cfg(feature = "snapshot")]
    fn divider(&mut self) -> Option<&mut super::Counter> {
        None
    }
}

/// The positions of the bits that are set.
fn indices(mut bits: u32) -> impl Iterator<Item = usize> + Clone {
    std::iter::from_fn(move || {
        let lowest = bits.trailing_zeros() as usize;
        bits &= bits.checked_sub(1)?;
        Some(lowest)
    })
}

/// One vCPU's PMU. After any call that takes a source, the back end sets the interrupt line to
/// [`Pmu::interrupt_level`] and rereads [`Pmu::demands`].
///
/// ```
/// use vpmu::device::arm64::{Level, Pmu, SystemRegister};
/// use vpmu::device::{Event, Outcome, Provenance, Selection, Source};
/// use vpmu::profile::Profile;
///
/// struct Cycles(u64);
/// impl Source for Cycles {
///     fn provenance(&self, event: Event) -> Provenance {
///         if event == Event::Cycles { Provenance::Measured } else { Provenance::Unavailable }
///     }
///     fn total(&mut self, _: Selection) -> u64 {
///         self.0
///     }
/// }
///
/// let [pmcr, pmcntenset, pmccntr] =
///     [(12, 0), (12, 1), (13, 0)].map(|(crm, op2)| SystemRegister::new(3, 3, 9, crm, op2));
/// let mut pmu = Pmu::new(&Profile::load("arm-pmuv3", &[])?.arm64, Default::default());
/// let mut source = Cycles(0);
/// assert_eq!(pmu.msr(pmcntenset, 1 << 31, Level::El1, &mut source), Outcome::Done(()));
/// assert_eq!(pmu.msr(pmcr, 1, Level::El1, &mut source), Outcome::Done(()));
/// source.0 += 1000;
/// assert_eq!(pmu.mrs(pmccntr, Level::El1, &mut source), Outcome::Done(1000));
/// # Ok::<(), vpmu::profile::Error>(())
/// ```
pub struct Pmu {
    /// The observer and the perturbation.
    pub seams: Seams,
    tally: Arc<Tally>,
    model: Option<Box<dyn Model>>,
    /// The model's interrupt level when it was last asked.
    requested: bool,
    /// The level after the perturbation.
    asserted: bool,
}

impl Pmu {
    /// A PMU in its reset state, which accounts to the machine's `tally`.
    pub fn new(config: &Config, tally: Arc<Tally>) -> Self {
        let model: Option<Box<dyn Model>> = match (&config.pmuv3, &config.apple) {
            (Some(pmuv3), _) => Some(Box::new(Pmuv3::new(pmuv3, Arc::clone(&tally)))),
            (None, Some(apple)) => Some(Box::new(Apple::new(apple, Arc::clone(&tally)))),
            (None, None) => None,
        };
        Self {
            seams: Seams::default(),
            tally,
            model,
            requested: false,
            asserted: false,
        }
    }

    /// Attaches `perturbation`, if there is one, to a PMU in its reset state.
    #[must_use]
    pub fn perturbed(mut self, mut perturbation: Option<Box<dyn Perturbation>>) -> Self {
        for (register, value) in perturbation.iter_mut().flat_map(|each| each.leftovers()) {
            if let (Register::System(register), Some(model)) = (register, &mut self.model) {
                let _ = model.msr(register, value, Level::El1, &mut Unstarted);
            }
        }
        self.seams.perturbation = perturbation;
        self
    }

    /// `MRS` at `level`.
    pub fn mrs(
        &mut self,
        register: SystemRegister,
        level: Level,
        source: &mut dyn Source,
    ) -> Outcome<u64> {
        let outcome = Outcome::of(self.model.as_mut(), |it| it.mrs(register, level, source));
        self.seams.read(Register::System(register), outcome)
    }

    /// `MSR` at `level`.
    pub fn msr(
        &mut self,
        register: SystemRegister,
        value: u64,
        level: Level,
        source: &mut dyn Source,
    ) -> Outcome<()> {
        self.seams
            .write(Register::System(register), value, |value| {
                Outcome::of(self.model.as_mut(), |model| {
                    model.msr(register, value, level, source)
                })
            })
    }

    /// Notices overflows. The back end calls it when a deadline has passed; early calls are harmless.
    pub fn poll(&mut self, source: &mut dyn Source) {
        self.seams.poll(source);
        if let Some(model) = &mut self.model {
            model.poll(source);
        }
    }

    /// What the running counters need. Without any, the back end has nothing to do.
    pub fn demands(&self) -> impl Iterator<Item = Demand> + Clone {
        let model: Option<&dyn Model> = self.model.as_deref();
        indices(model.map_or(0, Model::running))
            .filter_map(move |index| model?.demand(index))
            .chain(self.seams.demand())
    }

    /// The level of the interrupt line. Each time that it rises, the back end passes that on and
    /// tells [`Tally::interrupt_delivered`].
    pub fn interrupt_level(&mut self) -> bool {
        let requested = self.model.as_deref().is_some_and(Model::interrupt_level);
        let raised = self.seams.interrupt(requested && !self.requested);
        if raised {
            self.tally.interrupt_raised();
        }
        self.requested = requested;
        self.asserted = raised || self.asserted && requested;
        self.asserted
    }
}
