//! Which x86 devices a machine has, and how CPUID announces them.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::cpu::EXTENDED_LEAVES;
use super::{
    AmdCoreConfig, AmdUncoreConfig, Cpuid, Flaw, Identity, IntelCoreConfig, RdtConfig, Topology,
    Vendor, amd_core, amd_uncore, intel_core, rdt,
};
use crate::device::{Event, Provenance, SharedEvent};

/// The x86 hardware that a profile describes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Whether pairs of vCPUs are the two threads of a core.
    #[serde(default)]
    pub smt: bool,
    /// The processor that CPUID names. Without one, the guest keeps the back end's, with its caches
    /// and topology.
    pub cpu: Option<Identity>,
    /// AMD's core counters.
    pub amd_core: Option<AmdCoreConfig>,
    /// AMD's L3, data-fabric and memory-controller counters.
    pub amd_uncore: Option<AmdUncoreConfig>,
    /// Intel's core counters.
    pub intel_core: Option<IntelCoreConfig>,
    /// Resource monitoring and allocation.
    pub rdt: Option<RdtConfig>,
}

impl Config {
    /// Checks what the types of the fields cannot.
    pub(crate) fn check(&self) -> Result<(), Flaw> {
        self.check_devices()?;
        if self.cpu.is_none() && (self.smt || self.amd_uncore.is_some() || self.rdt.is_some()) {
            let message = "is missing, but SMT and the shared devices depend on its topology";
            return Err(("x86.cpu", message));
        }
        Ok(())
    }

    /// The checks that also hold where the topology is the back end's, and so `cpu` may be missing.
    pub(super) fn check_devices(&self) -> Result<(), Flaw> {
        if self.cpu.is_some_and(|cpu| cpu.stepping > 15) {
            return Err(("x86.cpu.stepping", "must be from 0 to 15"));
        }
        if self.amd_core.is_some() && self.intel_core.is_some() {
            return Err(("x86", "has both `amd_core` and `intel_core`"));
        }
        if self.amd_uncore.is_some() && self.amd_core.is_none() {
            return Err(("x86.amd_uncore", "needs `x86.amd_core`"));
        }
        self.amd_core.iter().try_for_each(AmdCoreConfig::check)?;
        (self.amd_uncore.iter()).try_for_each(AmdUncoreConfig::check)?;
        (self.intel_core.iter()).try_for_each(IntelCoreConfig::check)?;
        self.rdt.iter().try_for_each(RdtConfig::check)
    }

    /// The events that a core counter can select, each with its raw code.
    pub fn events(&self) -> impl Iterator<Item = (u64, Event)> {
        let amd = self.amd_core.iter().map(|core| &core.events);
        let intel = self.intel_core.iter().map(|core| &core.events);
        amd.chain(intel).flat_map(|events| events.iter())
    }

    /// The events of the shared devices, each with what selects it in Linux.
    pub fn shared_events(&self) -> impl Iterator<Item = (String, SharedEvent)> {
        let counters = self.amd_uncore.iter().flat_map(AmdUncoreConfig::events);
        let files = self.rdt.iter().flat_map(|_| {
            [
                ("llc_occupancy", SharedEvent::L3Occupancy),
                ("mbm_total_bytes", SharedEvent::MemoryBandwidth),
                ("mbm_local_bytes", SharedEvent::MemoryBandwidth),
            ]
        });
        counters
            .map(|(pmu, code, event)| (format!("{pmu}/r{code:x}/"), event))
            .chain(files.map(|(file, event)| (file.to_owned(), event)))
    }

    /// Where CPUID can say that an event is missing, has it say so of those that the back end's
    /// source lacks.
    pub fn withdraw_events(&mut self, provenance: impl Fn(Event) -> Provenance) {
        if let Some(core) = &mut self.intel_core {
            core.withdraw_events(provenance);
        }
    }

    /// The MSRs that a back end must route to the [`Pmu`](super::Pmu). No other is ever the PMU's.
    pub fn msr_ranges(&self) -> impl Iterator<Item = RangeInclusive<u32>> {
        (self.amd_core.iter().flat_map(|_| amd_core::MSR_RANGES))
            .chain(self.amd_uncore.iter().flat_map(|_| amd_uncore::MSR_RANGES))
            .chain(self.intel_core.iter().flat_map(|_| intel_core::MSR_RANGES))
            .chain(self.rdt.map(|_| rdt::MSR_RANGE))
    }

    /// The CPUID leaves and subleaves that the PMU needs, which a back end adds if it lacks them.
    pub fn cpuid_leaves(&self) -> impl Iterator<Item = (u32, u32)> {
        let topology = self.cpu.map(|cpu| Topology::cpuid_leaves(cpu.vendor));
        (self.amd_core.iter().flat_map(AmdCoreConfig::cpuid_leaves))
            .chain((self.intel_core.iter()).map(|_| (intel_core::PERF_MON_LEAF, 0)))
            .chain(self.rdt.iter().flat_map(RdtConfig::cpuid_leaves))
            .chain(topology.into_iter().flatten())
    }

    /// Amends the back end's answer to CPUID on the vCPU with `apic_id`, in a package of that
    /// `topology`.
    pub fn cpuid(
        &self,
        topology: &Topology,
        apic_id: u32,
        (leaf, subleaf): (u32, u32),
        answer: &mut Cpuid,
    ) {
        if let Some(identity) = &self.cpu {
            identity.cpuid(leaf, answer);
            topology.cpuid(identity.vendor, apic_id, leaf, subleaf, answer);
        }
        if let Some(core) = &self.amd_core {
            core.cpuid(leaf, answer);
        }
        if let Some(uncore) = &self.amd_uncore {
            uncore.cpuid(self.perfmon_v2(), leaf, answer);
        }
        if let Some(core) = &self.intel_core {
            core.cpuid(leaf, subleaf, answer);
        }
        if let Some(rdt) = &self.rdt {
            rdt.cpuid(topology.cache.l3.ways, leaf, subleaf, answer);
        }
        if leaf & !EXTENDED_LEAVES == 0 {
            let same_range = |(needed, _): &(u32, u32)| needed & EXTENDED_LEAVES == leaf;
            let needed = self
                .cpuid_leaves()
                .filter(same_range)
                .map(|(needed, _)| needed);
            answer.eax = needed.fold(answer.eax, u32::max);
        }
    }

    /// Whose manual the shared devices follow.
    pub(crate) fn vendor(&self) -> Vendor {
        match (self.cpu, &self.amd_core) {
            (Some(cpu), _) => cpu.vendor,
            (None, Some(_)) => Vendor::Amd,
            (None, None) => Vendor::Intel,
        }
    }

    pub(crate) fn perfmon_v2(&self) -> bool {
        self.amd_core.as_ref().is_some_and(|core| core.perfmon_v2)
    }
}
