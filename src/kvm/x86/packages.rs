//! The devices that vCPUs share, with their source, for each of the guest's packages.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::device::x86::{Config, Package, RdtConfig, Topology};
use crate::kvm::machine::Machine;
use crate::lock::lock;
use crate::source::fills::Fills;

/// Fits the resource monitoring of `config` to `machine`. No mask is ever enforced, so none is
/// offered. A `derived` PMU has only the RMIDs that the broker can back: without occupancy, Linux
/// would never reuse one.
pub fn fit(config: &mut Config, derived: bool, machine: &Machine) {
    let occupancy = machine.occupancy.as_ref();
    config.rdt = config.rdt.and_then(|rdt| {
        Some(RdtConfig {
            rmids: if derived {
                occupancy?.rmids()
            } else {
                rdt.rmids
            },
            classes: 0,
            ..rdt
        })
    });
}

/// One vCPU's hold on its package's devices, and on the host events behind them.
pub struct Shared {
    pub package: Arc<Package>,
    fills: Arc<Fills>,
    place: usize,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.fills.leave(self.place);
    }
}

impl Shared {
    /// Starts or stops host events after an access to `msr`. One to a core counter takes no lock.
    pub fn settle(&self, msr: u32) {
        if Package::may_own(msr) {
            self.fills.meet(self.package.demands());
        }
    }
}

type Devices = (Arc<Package>, Arc<Fills>);

/// The packages whose vCPUs have been attached so far.
pub struct Packages {
    pub topology: Topology,
    by_id: Mutex<BTreeMap<u32, Devices>>,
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
        let (id, place) = (apic_id >> bits, (apic_id % (1 << bits)) as usize);
        let create = || {
            let occupancy = config.rdt.and(machine.occupancy.clone());
            let fills = Arc::new(Fills::new(machine.host.clone(), occupancy, id));
            let tally = Arc::clone(&machine.tally);
            let package = Arc::new(Package::new(config, self.topology, fills.clone(), tally));
            (package, fills)
        };
        let mut by_id = lock(&self.by_id);
        let (package, fills) = by_id.entry(id).or_insert_with(create).clone();
        fills.join(place);
        (
            Shared {
                package,
                fills,
                place,
            },
            place,
        )
    }
}
