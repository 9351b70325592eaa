//! The x86 PMUs, as CPUID, MSRs, `RDPMC` and the performance-monitoring interrupt.

pub(crate) mod amd_core;
pub(crate) mod amd_uncore;
mod bank;
mod config;
mod cpu;
pub(crate) mod intel_core;
mod package;
pub(crate) mod rdt;
#[cfg(feature = "snapshot")]
mod saved;
#[cfg(test)]
mod tests;
mod topology;

use std::sync::Arc;

pub use amd_core::AmdCoreConfig;
pub use amd_uncore::{AmdUncoreConfig, L3Layout};
pub use config::Config;
pub use cpu::{Cpuid, ExceptionFrame, Identity, Lvt, RDPMC, Vendor, rdpmc_allowed};
pub use intel_core::IntelCoreConfig;
pub use package::Package;
pub use rdt::RdtConfig;
pub use topology::Topology;

use super::unstarted::Unstarted;
use super::{
    Counter, Demand, Exception, Flaw, Outcome, Perturbation, Register, Seams, Source, Tally,
};
use amd_core::AmdCore;
use bank::{Bank, Core};
use intel_core::IntelCore;
use package::Seat;

const GP: Exception = Exception::GeneralProtection;

/// One vCPU's PMU. After any call that takes a source, the back end checks [`Pmu::take_pmi`]
/// and rereads [`Pmu::demands`].
///
/// ```
/// use vpmu::device::{Event, Outcome, Provenance, Selection, Source, x86::Pmu};
/// use vpmu::profile::Profile;
///
/// struct Retired(u64);
/// impl Source for Retired {
///     fn provenance(&self, event: Event) -> Provenance {
///         if event == Event::Instructions { Provenance::Exact } else { Provenance::Unavailable }
///     }
///     fn total(&mut self, _: Selection) -> u64 {
///         self.0
///     }
/// }
///
/// let mut pmu = Pmu::new(&Profile::load("amd-zen4", &[])?.x86, Default::default());
/// let mut source = Retired(0);
/// assert_eq!(pmu.wrmsr(0xc001_0200, 0x43_00c0, &mut source), Outcome::Done(()));
/// source.0 += 1000;
/// assert_eq!(pmu.rdmsr(0xc001_0201, &mut source), Outcome::Done(1000));
/// # Ok::<(), vpmu::profile::Error>(())
/// ```
pub struct Pmu {
    /// The observer and the perturbation.
    pub seams: Seams,
    tally: Arc<Tally>,
    core: Option<Box<dyn Core>>,
    seat: Option<Seat>,
}

impl Pmu {
    /// A vCPU's own counters in their reset state, which account to the machine's `tally`.
    pub fn new(config: &Config, tally: Arc<Tally>) -> Self {
        let core: Option<Box<dyn Core>> = match (&config.amd_core, &config.intel_core) {
            (Some(core), _) => Some(Box::new(AmdCore::new(core, Arc::clone(&tally)))),
            (_, Some(core)) => Some(Box::new(IntelCore::new(core, Arc::clone(&tally)))),
            (None, None) => None,
        };
        Self {
            seams: Seams::default(),
            tally,
            core,
            seat: None,
        }
    }

    /// Adds the shared devices of `package`, in which this is the vCPU at that `place`. The back
    /// end then meets [`Package::demands`] too.
    #[must_use]
    pub fn in_package(mut self, package: Arc<Package>, place: usize) -> Self {
        self.seat = Some(Seat::new(package, place));
        self
    }

    /// Attaches `perturbation`, if there is one, to a PMU in its reset state.
    #[must_use]
    pub fn perturbed(mut self, mut perturbation: Option<Box<dyn Perturbation>>) -> Self {
        for (register, value) in perturbation.iter_mut().flat_map(|each| each.leftovers()) {
            if let (Register::Msr(msr), Some(core)) = (register, &mut self.core) {
                let _ = core.wrmsr(msr, value, &mut Unstarted);
            }
        }
        self.seams.perturbation = perturbation;
        self
    }

    /// `RDMSR` at CPL 0.
    pub fn rdmsr(&mut self, msr: u32, source: &mut dyn Source) -> Outcome<u64> {
        let outcome = Outcome::of(self.core.as_mut(), |core| core.rdmsr(msr, source))
            .or_else(|| Outcome::of(self.seat.as_ref(), |seat| seat.rdmsr(msr)));
        self.seams.read(Register::Msr(msr), outcome)
    }

    /// `WRMSR` at CPL 0.
    pub fn wrmsr(&mut self, msr: u32, value: u64, source: &mut dyn Source) -> Outcome<()> {
        self.seams.write(Register::Msr(msr), value, |value| {
            Outcome::of(self.core.as_mut(), |core| core.wrmsr(msr, value, source))
                .or_else(|| Outcome::of(self.seat.as_mut(), |seat| seat.wrmsr(msr, value)))
        })
    }

    /// `RDPMC` with `index` in ECX, at privilege level `cpl` and with that value of CR4.
    pub fn rdpmc(
        &mut self,
        index: u32,
        cpl: u8,
        cr4: u64,
        source: &mut dyn Source,
    ) -> Outcome<u64> {
        let outcome = match &mut self.core {
            None => Outcome::NotOurs,
            Some(_) if !rdpmc_allowed(cpl, cr4) => Outcome::Raise(GP),
            Some(core) => Outcome::of(self.seat.as_ref(), |seat| seat.rdpmc(index))
                .or_else(|| core.rdpmc(index, source)),
        };
        self.seams.read(Register::Rdpmc(index), outcome)
    }

    /// Notices overflows. The back end calls it when a deadline has passed; early calls are harmless.
    pub fn poll(&mut self, source: &mut dyn Source) {
        self.seams.poll(source);
        if let Some(core) = &mut self.core {
            core.poll(source);
        }
    }

    /// What the running counters need. Without any, the back end has nothing to do.
    pub fn demands(&self) -> impl Iterator<Item = Demand> + Clone {
        let bank = self.core.as_ref().map(|core| core.bank());
        (bank.into_iter().flat_map(Bank::counters))
            .filter_map(Counter::demand)
            .chain(self.seams.demand())
    }

    /// Whether the guest has enabled some counter, even one that cannot count. It may then use
    /// `RDPMC` at any time.
    pub fn any_counter_enabled(&self) -> bool {
        self.core.as_ref().is_some_and(|core| core.any_enabled())
            || self.seat.as_ref().is_some_and(Seat::any_enabled)
    }

    /// Whether an overflow since the last call raised the PMI. The back end sends it as the
    /// [`Lvt`] says, and tells [`Tally::interrupt_delivered`].
    pub fn take_pmi(&mut self) -> bool {
        let wanted = (self.core.as_mut()).is_some_and(|core| std::mem::take(core.pmi()));
        let raised = self.seams.interrupt(wanted);
        if raised {
            self.tally.interrupt_raised();
        }
        raised
    }
}
