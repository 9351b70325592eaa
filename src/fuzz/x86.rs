//! A guest of the x86 PMUs: core counters, and a package's shared counters and RDT.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use super::twins::{Cpu, Machine, Twins, VCPUS};
use super::{Input, profiles};
use crate::check::Monitor;
use crate::device::x86::{
    Config, Cpuid, Package, Pmu, Topology, Vendor, amd_core, intel_core, rdt,
};
use crate::device::{CacheSource, Demand, Event, Modes, Outcome, Provenance, Seams, Tally};
use crate::profile::Profile;
use crate::snapshot::{self, Error, Snapshot};

// Fields of an event select.
const USR_OS: u64 = 0b11 << 16;
const INT: u64 = 1 << 20;
const ENABLE: u64 = 1 << 22;

pub static AMD: LazyLock<Vec<Snapshot>> = LazyLock::new(|| {
    hardware(&[
        "amd-zen4",
        "amd-zen2",
        "amd-zen4 x86.rdt.classes=16",
        "amd-zen2 x86.amd_core.counters=4 x86.smt=true x86.rdt.rmids=2",
        "amd-zen4 x86.amd_core.counters=1 x86.smt=true x86.amd_uncore.channels=12",
    ])
});
pub static INTEL: LazyLock<Vec<Snapshot>> = LazyLock::new(|| {
    hardware(&[
        "intel-arch",
        "intel-arch x86.intel_core.counters=8 x86.smt=true x86.rdt.counter_bits=62",
        "intel-arch x86.intel_core.counters=1 x86.rdt.classes=0 x86.rdt.rmids=1",
    ])
});

/// AMD's core, L3, data-fabric and memory-controller counters, and RDT. Returns the PMIs.
pub fn amd(bytes: &[u8]) -> u64 {
    let input = &mut Input::new(bytes);
    Twins::<X86>::play(input.pick(&AMD), input)
}

/// Intel's core counters, and RDT with allocation. Returns the PMIs.
pub fn intel(bytes: &[u8]) -> u64 {
    let input = &mut Input::new(bytes);
    Twins::<X86>::play(input.pick(&INTEL), input)
}

fn hardware(lines: &[&str]) -> Vec<Snapshot> {
    let save = |Profile { x86, cache, .. }| {
        let (vcpus, smt) = (6, x86.smt);
        let topology = Topology { vcpus, smt, cache };
        let saved = Snapshot {
            x86: Some(x86.save(&topology)),
            ..Snapshot::default()
        };
        assert_eq!(Config::restore(&saved), Ok((x86, topology)));
        saved
    };
    profiles(lines).into_iter().map(save).collect()
}

/// What has happened in a cache, in lines, and what the devices have told it.
#[derive(Clone, Default)]
struct Books {
    /// Each vCPU's misses in each lane. It has had as many hits.
    misses: [u64; VCPUS],
    traffic: BTreeMap<u16, u64>,
    /// Each vCPU's RMID and class.
    seats: [(u16, u8); VCPUS],
    /// The masks that are not all ways.
    masks: BTreeMap<u8, u16>,
    /// The totals that the current step has asked for.
    reads: usize,
}

/// A source that holds the devices to the hardware's sizes.
struct Cache {
    vendor: Vendor,
    rmids: u16,
    classes: u8,
    all_ways: u16,
    books: Mutex<Books>,
}

impl Cache {
    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap()
    }
}

impl CacheSource for Cache {
    fn provenance(&self, _: Event) -> Provenance {
        Provenance::Modelled
    }

    fn total(&self, vcpu: usize, event: Event, lanes: u16) -> u64 {
        let mut books = self.books();
        books.reads += 1;
        let misses = books.misses.get(vcpu).unwrap_or(&0) * u64::from(lanes.count_ones());
        match event {
            Event::L2Misses => 2 * misses,
            Event::L3Misses => misses,
            _ => panic!("the device asked the cache for {event}"),
        }
    }

    fn associate(&self, vcpu: usize, rmid: u16, class: u8) {
        assert!(rmid < self.rmids.max(1) && class < self.classes.max(1));
        self.books().seats[vcpu] = (rmid, class);
    }

    fn allocate(&self, class: u8, ways: u16) {
        assert!(class < self.classes && ways & !self.all_ways == 0);
        assert!(ways != 0 || self.vendor == Vendor::Amd);
        let masks = &mut self.books().masks;
        masks.insert(class, ways);
        masks.retain(|_, ways| *ways != self.all_ways);
    }

    fn occupancy(&self, rmid: u16) -> Option<u64> {
        assert!(rmid < self.rmids);
        (rmid != 3).then_some(u64::from(rmid) << 10)
    }

    fn traffic(&self, rmid: u16) -> Option<u64> {
        assert!(rmid < self.rmids);
        (rmid != 3).then(|| *self.books().traffic.get(&rmid).unwrap_or(&0))
    }
}

#[derive(Debug)]
pub enum Action {
    Rdmsr(u32),
    Wrmsr(u32, u64),
    Rdpmc {
        index: u32,
        cpl: u8,
        cr4: u64,
    },
    Cpuid {
        apic_id: u32,
        leaf: (u32, u32),
    },
    /// Reads that many lines from memory in each lane.
    Stream(u64),
    /// Reads an RMID's counter.
    Monitor {
        select: u64,
    },
    /// Shows what a back end learns besides the demands.
    Needs,
}

pub struct X86 {
    config: Config,
    ranges: Vec<RangeInclusive<u32>>,
    cache: Arc<Cache>,
    package: Arc<Package>,
    pmus: Vec<Pmu>,
}

impl X86 {
    /// An MSR of the PMU's, most often one of a range's first. Or one beside them, or any.
    fn msr(&self, input: &mut Input) -> u32 {
        if self.ranges.is_empty() || input.one_in(32) {
            return input.any();
        }
        let range = input.pick(&self.ranges);
        let last = range.end() - range.start();
        match input.one_in(4) {
            true => range.start() - 1 + input.up_to(last + 2),
            false => range.start() + input.up_to(last.min(5)),
        }
    }

    /// A driver's step on one of two counters, so that overflows come often, with an interrupt or not.
    fn drive(&self, input: &mut Input) -> Action {
        const INSTRUCTIONS: u64 = 0xc0;

        let index: u32 = input.up_to(1);
        let (select, counter, status) = if self.config.amd_core.is_some() {
            let select = amd_core::LEGACY.start() + index;
            (select, select + 4, amd_core::GLOBAL_STATUS)
        } else {
            let select = intel_core::PERFEVTSEL.start() + index;
            let counter = intel_core::A_PMC.start() + index;
            (select, counter, intel_core::GLOBAL_STATUS)
        };
        // Both vendors' control and clear registers follow the status.
        match input.up_to(7_u8) {
            0 => Action::Wrmsr(select, INSTRUCTIONS | ENABLE | USR_OS | INT),
            1 => Action::Wrmsr(select, INSTRUCTIONS | ENABLE | USR_OS),
            2 | 3 => Action::Wrmsr(counter, input.near_overflow(&[48])),
            4 => Action::Wrmsr(status + 1, 3 - input.magnitude(2)),
            5 => Action::Wrmsr(status + 2, 1 << index),
            _ => Action::Rdmsr(status),
        }
    }

    fn value(&self, input: &mut Input) -> u64 {
        const UMC_ENABLE: u64 = 1 << 31;
        const OFFCORE_RESPONSE: u64 = 0x1b7;

        let Config {
            amd_uncore,
            intel_core,
            ..
        } = &self.config;
        let code = |codes: &mut dyn Iterator<Item = u64>, input: &mut Input| {
            *input.pick(&codes.chain([OFFCORE_RESPONSE]).collect::<Vec<_>>())
        };
        match input.up_to(9_u8) {
            0 => input.magnitude(64),
            1 => *input.pick(&[0x3c, 0x76, 0xc0, 0xc2, 0xc4]) | ENABLE | USR_OS | INT,
            2 => {
                let filter = input.any::<u64>() & (USR_OS | INT | 3 << (40 * input.up_to(1)));
                code(&mut self.config.events().map(|it| it.0), input) | ENABLE | filter
            }
            3 | 4 => input.near_overflow(&[32, 48, 48, 64]),
            // A bit for each counter, or an RMID and a class.
            5 => input.magnitude(8) | input.magnitude(4) << 32,
            6 => input.magnitude(12) << input.up_to(63),
            7 => input.magnitude(13),
            _ => {
                let shared = amd_uncore.iter().flat_map(|it| {
                    [&it.l3_events, &it.df_events, &it.umc_events].map(|events| events.iter())
                });
                let offcore = intel_core.iter().flat_map(|it| it.offcore_events.iter());
                let mut codes = (shared.flatten().map(|it| it.0)).chain(offcore.map(|it| it.0));
                let extra = amd_uncore.as_ref().map_or(0, |_| {
                    let filter = u64::from(input.any::<u32>()) << 32 & u64::MAX << 40;
                    ENABLE | UMC_ENABLE | filter | input.magnitude(2) << 6
                });
                code(&mut codes, input) | extra
            }
        }
    }

    fn routed<T>(&self, msr: u32, outcome: Outcome<T>) -> Outcome<T> {
        let routed = self.ranges.iter().any(|range| range.contains(&msr));
        assert_eq!(!matches!(outcome, Outcome::NotOurs), routed, "{msr:#x}");
        outcome
    }
}

impl Machine for X86 {
    type Action = Action;

    const MODES: Modes = Modes::HYPERVISOR.complement();

    fn restore(
        saved: &Snapshot,
        cpus: &mut [Cpu],
        tally: &Arc<Tally>,
        old: Option<&Self>,
    ) -> Result<Self, Error> {
        let (config, topology) = Config::restore(saved)?;
        let shared = saved.x86.as_ref().and_then(|x86| x86.packages.first());

        let before: Books = old.map_or_else(Books::default, |old| old.cache.books().clone());
        let mut traffic = before.traffic;
        // A counter that the guest has never read may start anywhere, so only the others' move.
        for counter in shared.iter().flat_map(|package| &package.traffic) {
            *traffic.entry(counter.rmid.try_into().unwrap()).or_default() += 48;
        }
        let cache = Arc::new(Cache {
            vendor: config.vendor(),
            rmids: config.rdt.map_or(0, |rdt| rdt.rmids),
            classes: config.rdt.map_or(0, |rdt| rdt.classes),
            all_ways: u16::MAX >> (16 - topology.cache.l3.ways),
            books: Mutex::new(Books {
                misses: before.misses.map(|misses| misses + 48),
                traffic,
                ..Books::default()
            }),
        });

        let package = Package::new(&config, topology, cache.clone(), Arc::clone(tally));
        let package = Arc::new(package);
        shared.inspect(|saved| package.restore(saved).expect("rehearsed"));
        let restore = |(place, (saved, cpu)): (_, (_, &mut Cpu))| {
            let pmu = Pmu::new(&config, Arc::clone(tally)).in_package(Arc::clone(&package), place);
            pmu.restored(saved, cpu).expect("rehearsed")
        };
        let pmus = (saved.vcpus.iter().zip(cpus).enumerate().map(restore)).collect();
        if old.is_some() {
            let books = cache.books();
            assert_eq!((books.seats, &books.masks), (before.seats, &before.masks));
        }
        Ok(Self {
            ranges: config.msr_ranges().collect(),
            config,
            cache,
            package,
            pmus,
        })
    }

    fn save(&mut self, cpus: &mut [Cpu]) -> Snapshot {
        let save = |(id, (pmu, cpu)): (u32, (&mut Pmu, &mut Cpu))| snapshot::Vcpu {
            id,
            ..pmu.save(cpu)
        };
        Snapshot {
            vcpus: ((0..).zip(self.pmus.iter_mut().zip(cpus)).map(save)).collect(),
            x86: Some(snapshot::X86 {
                packages: vec![self.package.save(0)],
                ..self.config.save(self.package.topology())
            }),
            ..Snapshot::default()
        }
    }

    fn observe(&mut self, monitor: &Arc<Monitor>) {
        for (vcpu, pmu) in self.pmus.iter_mut().enumerate() {
            pmu.seams.observer = Some(monitor.x86(vcpu, &self.config, &self.package));
        }
    }

    fn seams(&mut self, vcpu: usize) -> &mut Seams {
        &mut self.pmus[vcpu].seams
    }

    fn choose(&self, input: &mut Input) -> Action {
        match input.up_to(21_u8) {
            ..9 => Action::Wrmsr(self.msr(input), self.value(input)),
            9..11 => Action::Rdmsr(self.msr(input)),
            11 => Action::Rdpmc {
                index: input.up_to(31) | input.up_to(3) << 30 >> input.up_to(1),
                cpl: input.up_to(3),
                cr4: input.magnitude(10),
            },
            12 => Action::Cpuid {
                apic_id: input.any(),
                leaf: (input.up_to(0x27) | input.up_to(1) << 31, input.up_to(5)),
            },
            13 => Action::Stream(input.magnitude(46)),
            14 => Action::Monitor {
                select: input.magnitude(9) << 32 | input.up_to(4),
            },
            15 => Action::Needs,
            _ => self.drive(input),
        }
    }

    fn perform(&mut self, vcpu: usize, action: &Action, cpu: &mut Cpu) -> Outcome<u64> {
        let (pmu, topology) = (&mut self.pmus[vcpu], *self.package.topology());
        self.cache.books().reads = 0;
        let outcome = match *action {
            Action::Rdmsr(msr) => {
                let outcome = pmu.rdmsr(msr, cpu);
                self.routed(msr, outcome)
            }
            Action::Wrmsr(msr, value) => {
                let outcome = pmu.wrmsr(msr, value, cpu);
                self.routed(msr, outcome).map(|()| 0)
            }
            Action::Rdpmc { index, cpl, cr4 } => pmu.rdpmc(index, cpl, cr4, cpu).map(|count| {
                assert!(count < 1 << 48 && (cpl == 0 || cr4 & 1 << 8 != 0));
                count
            }),
            Action::Cpuid { apic_id, leaf } => {
                let mut answer = Cpuid::default();
                self.config.cpuid(&topology, apic_id, leaf, &mut answer);
                Outcome::Done((answer.eax ^ answer.ebx ^ answer.ecx ^ answer.edx).into())
            }
            Action::Stream(lines) => {
                let books = &mut *self.cache.books();
                books.misses[vcpu] += lines;
                *books.traffic.entry(books.seats[vcpu].0).or_default() += 16 * lines;
                Outcome::Done(0)
            }
            Action::Monitor { select } => {
                (pmu.wrmsr(rdt::QM_EVTSEL, select, cpu)).and_then(|()| pmu.rdmsr(rdt::QM_CTR, cpu))
            }
            Action::Needs => {
                let events = self.package.demands().map(|demand| demand.selection.event);
                let events = events.fold(0, |bits, event| bits | 2 << event as u8);
                Outcome::Done(events | u64::from(pmu.any_counter_enabled()))
            }
        };
        // Two totals of each vCPU, before the access and after it.
        assert!(self.cache.books().reads <= 4 * usize::from(topology.vcpus));
        outcome
    }

    fn poll(&mut self, vcpu: usize, cpu: &mut Cpu) {
        self.pmus[vcpu].poll(cpu);
    }

    fn demands(&self, vcpu: usize) -> Vec<Demand> {
        self.pmus[vcpu].demands().collect()
    }

    fn interrupt(&mut self, vcpu: usize) -> (bool, bool) {
        let raised = self.pmus[vcpu].take_pmi();
        (raised, raised)
    }
}
