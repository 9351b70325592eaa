//! The shared devices' counts on KVM. A host's uncore cannot count for one guest, so they derive
//! from the cache misses that the host's core counters see on each vCPU's own thread.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use libc::pid_t;

use super::perf::{self, HostPmu};
use crate::device::{CacheSource, Demand, Event, Provenance, Selection};

const EVENTS: [Event; 2] = [Event::L2Misses, Event::L3Misses];

/// A host event on a vCPU's thread, which any thread may start, stop and read.
#[derive(Debug, Default)]
struct Meter {
    /// Opened when first wanted.
    file: Option<File>,
    running: bool,
    total: u64,
}

#[derive(Debug)]
struct Vcpu {
    thread: pid_t,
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
/// share, and it knows no occupancy and enforces no mask.
#[derive(Debug)]
pub struct Fills {
    host: Option<Arc<HostPmu>>,
    state: Mutex<State>,
}

impl Fills {
    /// A source over the `host`'s counters. Without them it supplies nothing.
    pub fn new(host: Option<Arc<HostPmu>>) -> Self {
        Self {
            host,
            state: Mutex::default(),
        }
    }

    /// Notes that the calling thread runs `vcpu`.
    pub fn join(&self, vcpu: usize) {
        let mut state = self.state();
        let wanted = state.wanted;
        let mut joined = Vcpu {
            // SAFETY: the call has no arguments, and cannot fail.
            thread: unsafe { libc::gettid() },
            meters: Default::default(),
            rmid: 0,
            credited: 0,
        };
        self.run(&mut joined, wanted);
        state.vcpus.insert(vcpu, joined);
    }

    /// Has the host count what `demands` name on every vCPU, and nothing else.
    pub fn meet(&self, demands: impl Iterator<Item = Demand> + Clone) {
        // The demands are read under the lock, so that an older set cannot replace a newer.
        let mut state = self.state();
        let selections = demands.map(|demand| demand.selection);
        let wanted = EVENTS.map(|event| selections.clone().find(|wanted| wanted.event == event));
        if std::mem::replace(&mut state.wanted, wanted) != wanted {
            for vcpu in state.vcpus.values_mut() {
                self.run(vcpu, wanted);
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, vcpu: &mut Vcpu, wanted: [Option<Selection>; EVENTS.len()]) {
        for ((meter, selection), event) in vcpu.meters.iter_mut().zip(wanted).zip(EVENTS) {
            if meter.running == selection.is_some() {
                continue;
            }
            self.read(meter, event);
            if let (None, Some(selection)) = (&meter.file, selection) {
                meter.file = perf::open(selection, vcpu.thread).ok();
            }
            meter.running = selection.is_some();
            if !(meter.file.as_ref()).is_some_and(|file| perf::enable(file, meter.running)) {
                self.starve(event);
            }
        }
    }

    fn read(&self, meter: &mut Meter, event: Event) -> u64 {
        if meter.running {
            match meter.file.as_ref().and_then(perf::count) {
                Some(total) => meter.total = total,
                None => self.starve(event),
            }
        }
        meter.total
    }

    fn starve(&self, event: Event) {
        self.host.iter().for_each(|host| host.starve(event));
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
        let mut state = self.state();
        let index = EVENTS.iter().position(|known| *known == event);
        let meter = state.vcpus.get_mut(&vcpu).zip(index);
        let total = meter.map_or(0, |(vcpu, index)| self.read(&mut vcpu.meters[index], event));
        total.saturating_mul(lanes.count_ones().into()) / u64::from(u16::BITS)
    }

    fn associate(&self, vcpu: usize, rmid: u16, _: u8) {
        let State { vcpus, traffic, .. } = &mut *self.state();
        if let Some(vcpu) = vcpus.get_mut(&vcpu) {
            self.credit(vcpu, traffic);
            vcpu.rmid = rmid;
        }
    }

    fn allocate(&self, _: u8, _: u16) {}

    fn occupancy(&self, _: u16) -> Option<u64> {
        None
    }

    fn traffic(&self, rmid: u16) -> Option<u64> {
        let State { vcpus, traffic, .. } = &mut *self.state();
        for vcpu in vcpus.values_mut().filter(|vcpu| vcpu.rmid == rmid) {
            self.credit(vcpu, traffic);
        }
        let supplied = self.provenance(Event::L3Misses) != Provenance::Unavailable;
        supplied.then(|| traffic.get(&rmid).copied().unwrap_or(0))
    }
}
