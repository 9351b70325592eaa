//! The devices that a package's vCPUs share, and each vCPU's way to them.

use std::sync::Arc;

use super::amd_uncore::{self, AmdUncore};
use super::rdt::{self, Rdt, ThreadRegisters};
use super::{Config, Topology};
use crate::device::{
    CacheSource, Demand, Event, Modes, Outcome, Provenance, Selection, SharedEvent, Tally,
};

/// What the shared devices are connected to.
pub(super) struct Wiring {
    pub topology: Topology,
    pub source: Arc<dyn CacheSource>,
    pub tally: Arc<Tally>,
}

impl Wiring {
    /// Notes that the guest started a counter on `event`, and says whether it can count.
    pub fn admit(&self, event: SharedEvent) -> bool {
        let supplied = event.basis().iter().all(|basis| self.supplies(*basis));
        self.note(event, supplied);
        supplied
    }

    /// Notes that the guest used `event`, and whether the source `supplied` it.
    pub fn note(&self, event: SharedEvent, supplied: bool) {
        let provenance = match supplied {
            true => self.source.provenance(event.basis()[0]),
            false => Provenance::Unavailable,
        };
        self.tally.shared(event, provenance);
    }

    fn supplies(&self, event: Event) -> bool {
        self.source.provenance(event) != Provenance::Unavailable
    }
}

/// The L3, data-fabric and memory-controller counters and the resource monitoring of one package.
/// Each vCPU reaches them through [`Pmu::in_package`](super::Pmu::in_package).
pub struct Package {
    pub(super) wiring: Wiring,
    pub(super) uncore: Option<AmdUncore>,
    pub(super) rdt: Option<Rdt>,
}

impl Package {
    /// The shared devices of `config` in their reset state, which account to the machine's `tally`.
    pub fn new(
        config: &Config,
        topology: Topology,
        source: Arc<dyn CacheSource>,
        tally: Arc<Tally>,
    ) -> Self {
        let uncore = config.amd_uncore.as_ref();
        Self {
            uncore: uncore.map(|uncore| AmdUncore::new(uncore, config.perfmon_v2())),
            rdt: config
                .rdt
                .map(|rdt| Rdt::new(rdt, config.vendor(), topology.cache.l3.ways)),
            wiring: Wiring {
                topology,
                source,
                tally,
            },
        }
    }

    /// The package's shape.
    pub fn topology(&self) -> &Topology {
        &self.wiring.topology
    }

    /// What its devices count from.
    pub fn source(&self) -> &dyn CacheSource {
        &*self.wiring.source
    }

    /// Follows a reset of the machine.
    pub fn reset(&self) {
        self.uncore.iter().for_each(AmdUncore::reset);
        self.rdt.iter().for_each(|rdt| rdt.reset(&self.wiring));
    }

    /// Whether `msr` is among those of a package's devices.
    pub fn may_own(msr: u32) -> bool {
        let mut ranges = amd_uncore::MSR_RANGES.into_iter().chain([rdt::MSR_RANGE]);
        ranges.any(|range| range.contains(&msr))
    }

    /// What the source must count on every vCPU. An access to the package's MSRs may change it.
    pub fn demands(&self) -> impl Iterator<Item = Demand> + Clone {
        let needed = |event: &Event| {
            let counts = self
                .uncore
                .as_ref()
                .is_some_and(|uncore| uncore.needs(*event));
            let monitors = *event == Event::L3Misses && self.rdt.as_ref().is_some_and(Rdt::in_use);
            counts || monitors && self.wiring.supplies(*event)
        };
        let demand = |event| Demand {
            selection: Selection {
                event,
                modes: Modes::all(),
            },
            due: None,
        };
        let events = [Event::L2Misses, Event::L3Misses].into_iter();
        events.filter(needed).map(demand)
    }
}

/// One vCPU's place in a package.
pub(super) struct Seat {
    package: Arc<Package>,
    vcpu: usize,
    pub registers: ThreadRegisters,
}

impl Seat {
    pub fn new(package: Arc<Package>, vcpu: usize) -> Self {
        package.wiring.source.associate(vcpu, 0, 0);
        Self {
            package,
            vcpu,
            registers: ThreadRegisters::default(),
        }
    }

    pub fn any_enabled(&self) -> bool {
        self.package.uncore.iter().any(AmdUncore::any_enabled)
    }

    pub fn rdpmc(&self, index: u32) -> Outcome<u64> {
        let Package { wiring, uncore, .. } = &*self.package;
        Outcome::of(uncore.as_ref(), |uncore| uncore.rdpmc(index, wiring))
    }

    pub fn rdmsr(&self, msr: u32) -> Outcome<u64> {
        let Package {
            wiring,
            uncore,
            rdt,
        } = &*self.package;
        Outcome::of(uncore.as_ref(), |uncore| uncore.rdmsr(msr, wiring))
            .or_else(|| Outcome::of(rdt.as_ref(), |rdt| rdt.rdmsr(&self.registers, msr, wiring)))
    }

    pub fn wrmsr(&mut self, msr: u32, value: u64) -> Outcome<()> {
        let Package {
            wiring,
            uncore,
            rdt,
        } = &*self.package;
        let thread = (self.vcpu, &mut self.registers);
        Outcome::of(uncore.as_ref(), |uncore| uncore.wrmsr(msr, value, wiring))
            .or_else(|| Outcome::of(rdt.as_ref(), |rdt| rdt.wrmsr(thread, msr, value, wiring)))
    }
}
