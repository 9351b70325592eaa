//! The x86 PMU of one vCPU, as CPUID, MSRs, `RDPMC` and the performance-monitoring interrupt.

mod amd_core;
mod cpu;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use amd_core::AmdCoreConfig;
pub use cpu::{Cpuid, ExceptionFrame, Identity, Lvt, RDPMC, Vendor, rdpmc_allowed};

use super::{Counter, Demand, Exception, Outcome, Register, Seams, Source, Tally};
use amd_core::AmdCore;

const GP: Exception = Exception::GeneralProtection;

/// The x86 hardware that a profile describes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The processor that CPUID names. Without one, the guest keeps the back end's.
    pub cpu: Option<Identity>,
    /// AMD's core counters.
    pub amd_core: Option<AmdCoreConfig>,
}

impl Config {
    /// The MSRs that a back end must route to the [`Pmu`]. No other is ever the PMU's.
    pub fn msr_ranges(&self) -> impl Iterator<Item = RangeInclusive<u32>> {
        self.amd_core.iter().flat_map(|_| amd_core::MSR_RANGES)
    }

    /// The CPUID leaves and subleaves that the PMU needs, which a back end adds if it lacks them.
    pub fn cpuid_leaves(&self) -> impl Iterator<Item = (u32, u32)> {
        self.amd_core.iter().flat_map(AmdCoreConfig::cpuid_leaves)
    }

    /// Amends the back end's answer to CPUID.
    pub fn cpuid(&self, leaf: u32, _subleaf: u32, answer: &mut Cpuid) {
        if let Some(identity) = &self.cpu {
            identity.cpuid(leaf, answer);
        }
        if let Some(core) = &self.amd_core {
            core.cpuid(leaf, answer);
        }
        if leaf & !cpu::EXTENDED_LEAVES == 0 {
            let same_range = |(needed, _): &(u32, u32)| needed & cpu::EXTENDED_LEAVES == leaf;
            let needed = self
                .cpuid_leaves()
                .filter(same_range)
                .map(|(needed, _)| needed);
            answer.eax = needed.fold(answer.eax, u32::max);
        }
    }
}

/// One vCPU's PMU. After any call that takes a source, the back end checks [`Pmu::take_pmi`];
/// after a write or a poll, it also rereads [`Pmu::demands`].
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
    core: Option<AmdCore>,
}

impl Pmu {
    /// A PMU in its reset state, which accounts to the machine's `tally`.
    pub fn new(config: &Config, tally: Arc<Tally>) -> Self {
        let core = config
            .amd_core
            .as_ref()
            .map(|core| AmdCore::new(core, Arc::clone(&tally)));
        Self {
            seams: Seams::default(),
            tally,
            core,
        }
    }

    /// `RDMSR` at CPL 0.
    pub fn rdmsr(&mut self, msr: u32, source: &mut dyn Source) -> Outcome<u64> {
        let outcome = self
            .core
            .as_mut()
            .map_or(Outcome::NotOurs, |core| core.rdmsr(msr, source));
        self.seams.read(Register::Msr(msr), outcome)
    }

    /// `WRMSR` at CPL 0.
    pub fn wrmsr(&mut self, msr: u32, value: u64, source: &mut dyn Source) -> Outcome<()> {
        self.seams.write(Register::Msr(msr), value, |value| {
            self.core
                .as_mut()
                .map_or(Outcome::NotOurs, |core| core.wrmsr(msr, value, source))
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
            Some(core) => core.rdpmc(index, source),
        };
        self.seams.read(Register::Rdpmc(index), outcome)
    }

    /// Notices overflows. The back end calls it when a deadline has passed; early calls are harmless.
    pub fn poll(&mut self, source: &mut dyn Source) {
        if let Some(core) = &mut self.core {
            core.poll(source);
        }
    }

    /// What the running counters need. Without any, the back end has nothing to do.
    pub fn demands(&self) -> impl Iterator<Item = Demand> + Clone {
        self.core
            .as_ref()
            .map_or(&[][..], AmdCore::counters)
            .iter()
            .filter_map(Counter::demand)
    }

    /// Whether the guest has enabled some counter, even one that cannot count. It may then use
    /// `RDPMC` at any time.
    pub fn any_counter_enabled(&self) -> bool {
        self.core.as_ref().is_some_and(AmdCore::any_enabled)
    }

    /// Whether an overflow since the last call raised the PMI. The back end sends it as the
    /// [`Lvt`] says, and tells [`Tally::interrupt_delivered`].
    pub fn take_pmi(&mut self) -> bool {
        let raised = self
            .seams
            .interrupt(self.core.as_mut().is_some_and(AmdCore::take_pmi));
        if raised {
            self.tally.interrupt_raised();
        }
        raised
    }
}
