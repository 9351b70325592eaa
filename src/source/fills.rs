//! The shared devices' counts on KVM. A host's uncore cannot count for one guest, so they derive
//! from the cache misses that the host's core counters see on each vCPU's own thread.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use libc::pid_t;

use super::occupancy::Occupancy;
use super::perf::{self, Gap, HostPmu};
use crate::device::{CacheGeometry, CacheSource, Demand, Event, Provenance, Selection};
use crate::lock::lock;

const EVENTS: [Event; 2] = [Event::L2Misses, Event::L3Misses];

/// A host event on a vCPU's thread, which any thread may start, stop and read.
#[derive(Debug)]
struct Meter {
    /// Opened when first wanted.
    file: Result<File, Gap>,
    running: bool,
    count: u64,
    /// What the vCPU's earlier threads counted.
    earlier: u64,
}

impl Default for Meter {
    fn default() -> Self {
        Self {
            file: Err(Gap::Unserved),
            running: false,
            count: 0,
            earlier: 0,
        }
    }
}

#[derive(Debug, Default)]
struct Vcpu {
    thread: Option<pid_t>,
    meters: [Meter; EVENTS.len()],
    rmid: u16,
    /// The total of L3 misses that has been credited to RMIDs.
    credited: u64,
}

#[derive(Debug, Default)]
struct State {
    wanted: [Option<Selection>; EVENTS.len()],
    vcpus: BTreeMap<usize, Vcpu>,
    /// The lines read under each RMID.
    traffic: BTreeMap<u16, u64>,
}

/// The cache misses of one package's vCPUs. It sees no addresses, so every lane gets an equal
/// share, and it enforces no mask.
#[derive(Debug)]
pub struct Fills {
    host: Option<Arc<HostPmu>>,
    /// The whole machine's, of which this has the RMIDs of `package`.
    occupancy: Option<Arc<Occupancy>>,
    package: u32,
    state: Mutex<State>,
}

impl Fills {
    /// A source for the guest's `package`, which supplies what the `host`'s counters and
    /// `occupancy` do.
    pub fn new(
        host: Option<Arc<HostPmu>>,
        occupancy: Option<Arc<Occupancy>>,
        package: u32,
    ) -> Self {
        Self {
            host,
            occupancy,
            package,
            state: Mutex::default(),
        }
    }

    /// Notes that the calling thread runs `vcpu`.
    pub fn join(&self, vcpu: usize) {
        let mut state = lock(&self.state);
        let wanted = state.wanted;
        let joined = state.vcpus.entry(vcpu).or_default();
        self.release(joined);
        joined.thread = Some(perf::this_thread());
        self.run(joined, wanted);
    }

    /// Notes that the calling thread runs `vcpu` no more. Its totals stay.
    pub fn leave(&self, vcpu: usize) {
        let mut state = lock(&self.state);
        let own = |vcpu: &&mut Vcpu| vcpu.thread == Some(perf::this_thread());
        if let Some(vcpu) = state.vcpus.get_mut(&vcpu).filter(own) {
            self.release(vcpu);
        }
    }

    /// Has the host count what `demands` name on every vCPU, and nothing else.
    pub fn meet(&self, demands: impl Iterator<Item = Demand> + Clone) {
        // The demands are read under the lock, so that an older set cannot replace a newer.
        let mut state = lock(&self.state);
        let selections = demands.map(|demand| demand.selection);
        let wanted = EVENTS.map(|event| selections.clone().find(|wanted| wanted.event == event));
        state.wanted = wanted;
        for vcpu in state.vcpus.values_mut() {
            self.run(vcpu, wanted);
        }
    }

    fn release(&self, vcpu: &mut Vcpu) {
        for (meter, event) in vcpu.meters.iter_mut().zip(EVENTS) {
            *meter = Meter {
                earlier: self.read(meter, event),
                ..Meter::default()
            };
        }
        if let Some((thread, occupancy)) = vcpu.thread.take().zip(self.occupancy.as_ref()) {
            occupancy.forget(thread);
        }
    }

    fn run(&self, vcpu: &mut Vcpu, wanted: [Option<Selection>; EVENTS.len()]) {
        let Some((host, thread)) = self.host.as_ref().zip(vcpu.thread) else {
            return;
        };
        for ((meter, selection), event) in vcpu.meters.iter_mut().zip(wanted).zip(EVENTS) {
            if meter.running == selection.is_some() {
                continue;
            }
            self.read(meter, event);
            if let (Err(Gap::Unserved), Some(selection)) = (&meter.file, selection) {
                meter.file = host.open(selection, thread);
            }
            if let Ok(file) = &meter.file {
                meter.running = selection.is_some();
                if !perf::enable(file, meter.running) {
                    host.starve(event);
                }
            }
        }
    }

    fn read(&self, meter: &mut Meter, event: Event) -> u64 {
        if let Some(host) = self.host.as_ref().filter(|_| meter.running) {
            match host.count(&meter.file, event) {
                Some(count) => meter.count = count,
                None => meter.running = false,
            }
        }
        meter.earlier + meter.count
    }

    /// Credits a vCPU's latest misses to its RMID.
    fn credit(&self, vcpu: &mut Vcpu, traffic: &mut BTreeMap<u16, u64>) {
        let [_, meter] = &mut vcpu.meters;
        let total = self.read(meter, Event::L3Misses);
        *traffic.entry(vcpu.rmid).or_default() += total.saturating_sub(vcpu.credited);
        vcpu.credited = total;
    }
}

impl CacheSource for Fills {
    fn provenance(&self, event: Event) -> Provenance {
        match self.host.as_ref().map(|host| host.provenance(event)) {
            Some(Provenance::Measured) if EVENTS.contains(&event) => Provenance::Modelled,
            _ => Provenance::Unavailable,
        }
    }

    fn total(&self, vcpu: usize, event: Event, lanes: u16) -> u64 {
        let mut state = lock(&self.state);
        let index = EVENTS.iter().position(|known| *known == event);
        let meter = state.vcpus.get_mut(&vcpu).zip(index);
        let total = meter.map_or(0, |(vcpu, index)| self.read(&mut vcpu.meters[index], event));
        total.saturating_mul(lanes.count_ones().into()) / u64::from(u16::BITS)
    }

    fn associate(&self, vcpu: usize, rmid: u16, _: u8) {
        let State { vcpus, traffic, .. } = &mut *lock(&self.state);
        if let Some(vcpu) = vcpus.get_mut(&vcpu) {
            self.credit(vcpu, traffic);
            vcpu.rmid = rmid;
            if let Some((thread, occupancy)) = vcpu.thread.zip(self.occupancy.as_ref()) {
                occupancy.associate(thread, (self.package, rmid), Instant::now());
            }
        }
    }

    fn allocate(&self, _: u8, _: u16) {}

    fn occupancy(&self, rmid: u16) -> Option<u64> {
        let occupancy = self.occupancy.as_ref()?;
        let bytes = occupancy.bytes((self.package, rmid), Instant::now())?;
        Some(bytes / CacheGeometry::LINE_BYTES)
    }

    fn traffic(&self, rmid: u16) -> Option<u64> {
        let State {
            vcpus,
            traffic,
            wanted: [_, wanted],
        } = &mut *lock(&self.state);
        for vcpu in vcpus.values_mut().filter(|vcpu| vcpu.rmid == rmid) {
            self.credit(vcpu, traffic);
        }
        let counts = |vcpu: &Vcpu| vcpu.thread.is_none() || vcpu.meters[1].running;
        let supplied = self.provenance(Event::L3Misses) != Provenance::Unavailable
            && (wanted.is_none() || vcpus.values().all(counts));
        supplied.then(|| traffic.get(&rmid).copied().unwrap_or(0))
    }
}
