//! The devices that vCPUs share, with their source, for each of the guest's packages.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::device::x86::{Config, Package, Topology};
use crate::kvm::machine::Machine;
use crate::source::fills::Fills;

/// One package's devices, and the host events behind them.
#[derive(Clone)]
pub struct Shared {
    pub package: Arc<Package>,
    fills: Arc<Fills>,
}

impl Shared {
    /// Starts or stops host events after an access to `msr`. One to a core counter takes no lock.
    pub fn settle(&self, msr: u32) {
        if Package::may_own(msr) {
            self.fills.meet(self.package.demands());
        }
    }
}

/// The packages whose vCPUs have been attached so far.
pub struct Packages {
    pub topology: Topology,
    by_id: Mutex<BTreeMap<u32, Shared>>,
}

impl Packages {
    pub fn new(topology: Topology) -> Self {
        Self {
            topology,
            by_id: Mutex::default(),
        }
    }

    /// Seats the vCPU with `apic_id`, which the calling thread runs. Returns its place too.
    pub fn join(&self, apic_id: u32, config: &Config, machine: &Machine) -> (Shared, usize) {
        let bits = self.topology.id_bits();
        let create = || {
            let fills = Arc::new(Fills::new(machine.host.clone()));
            let tally = Arc::clone(&machine.tally);
            let package = Arc::new(Package::new(config, self.topology, fills.clone(), tally));
            Shared { package, fills }
        };
        let mut by_id = self.by_id.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = by_id.entry(apic_id >> bits).or_insert_with(create).clone();
        let place = (apic_id % (1 << bits)) as usize;
        shared.fills.join(place);
        (shared, place)
    }
}
