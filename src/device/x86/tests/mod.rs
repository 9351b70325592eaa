mod amd_core;
mod amd_uncore;
mod intel_core;
mod rdt;
#[cfg(feature = "snapshot")]
mod saved;
mod topology;

use super::*;
use crate::device::testing::Work;
use crate::device::{CacheGeometry, CacheSource, Event, Modes, Provenance};
use crate::profile::Profile;
use crate::source::cache::{self, L3};

const INSTRUCTIONS: u64 = 0xc0;
const USR: u64 = 1 << 16;
const OS: u64 = 1 << 17;
const INT: u64 = 1 << 20;
const EN: u64 = 1 << 22;

const VCPUS: u16 = 6;
const SMALL_CACHES: [&str; 2] = ["cache.l2.kib=64", "cache.l3={kib=256,ways=16}"];

/// vCPU 0 of a package, over the cache model.
struct Rig {
    config: Config,
    tally: Arc<Tally>,
    package: Arc<Package>,
    pmu: Pmu,
    work: Work,
    l3: Arc<L3>,
    /// The next line that has never been touched.
    fresh: u64,
}

fn load(profile: &str, overrides: &[&str]) -> Result<Profile, crate::profile::Error> {
    let overrides: Vec<String> = overrides.iter().map(|text| text.to_string()).collect();
    Profile::load(profile, &overrides)
}

impl Rig {
    fn new(profile: &str, overrides: &[&str]) -> Self {
        let Profile { x86, cache, .. } = load(profile, overrides).unwrap();
        let l3 = Arc::new(L3::new(cache.l3, VCPUS.into()));
        Self::over(x86, cache, l3.clone(), l3)
    }

    /// A rig whose shared devices have a source that supplies nothing.
    fn without_source(profile: &str) -> Self {
        struct Nothing;
        impl CacheSource for Nothing {
            fn provenance(&self, _: Event) -> Provenance {
                Provenance::Unavailable
            }
            fn total(&self, _: usize, event: Event, _: u16) -> u64 {
                panic!("the device read {event}, which is unavailable")
            }
            fn associate(&self, _: usize, _: u16, _: u8) {}
            fn allocate(&self, _: u8, _: u16) {}
            fn occupancy(&self, _: u16) -> Option<u64> {
                None
            }
            fn traffic(&self, _: u16) -> Option<u64> {
                None
            }
        }
        let Self {
            config,
            package,
            l3,
            ..
        } = Self::new(profile, &[]);
        Self::over(config, package.topology().cache, l3, Arc::new(Nothing))
    }

    fn over(
        config: Config,
        cache: CacheGeometry,
        l3: Arc<L3>,
        source: Arc<dyn CacheSource>,
    ) -> Self {
        let tally = Arc::<Tally>::default();
        let topology = Topology {
            vcpus: VCPUS,
            smt: config.smt,
            cache,
        };
        let package = Arc::new(Package::new(&config, topology, source, Arc::clone(&tally)));
        Self {
            pmu: Pmu::new(&config, Arc::clone(&tally)).in_package(Arc::clone(&package), 0),
            config,
            tally,
            package,
            work: Work::default(),
            l3,
            fresh: 0,
        }
    }

    fn zen4() -> Self {
        Self::new("amd-zen4", &[])
    }

    #[track_caller]
    fn write(&mut self, msr: u32, value: u64) {
        assert_eq!(
            self.pmu.wrmsr(msr, value, &mut self.work),
            Outcome::Done(())
        );
    }

    #[track_caller]
    fn read(&mut self, msr: u32) -> u64 {
        match self.pmu.rdmsr(msr, &mut self.work) {
            Outcome::Done(value) => value,
            other => panic!("{msr:#x}: {other:?}"),
        }
    }

    #[track_caller]
    fn assert_refuses(&mut self, msr: u32, value: u64) {
        let before = self.pmu.rdmsr(msr, &mut self.work);
        let outcome = self.pmu.wrmsr(msr, value, &mut self.work);
        assert_eq!(outcome, Outcome::Raise(GP), "{value:#x} to {msr:#x}");
        assert_eq!(self.pmu.rdmsr(msr, &mut self.work), before, "{msr:#x}");
    }

    fn rdpmc(&mut self, index: u32) -> Outcome<u64> {
        self.pmu.rdpmc(index, 0, 0, &mut self.work)
    }

    fn cpuid(&self, leaf: u32) -> Cpuid {
        self.cpuid_on(0, leaf, 0)
    }

    fn cpuid_on(&self, apic_id: u32, leaf: u32, subleaf: u32) -> Cpuid {
        let (mut answer, topology) = (Cpuid::default(), self.package.topology());
        (self.config).cpuid(topology, apic_id, (leaf, subleaf), &mut answer);
        answer
    }

    fn run_and_take_pmi(&mut self, instructions: u64) -> bool {
        self.work.run(Modes::USER, instructions);
        self.pmu.poll(&mut self.work);
        self.pmu.take_pmi()
    }

    /// Has `vcpu`, whose own caches are empty, read those lines.
    fn touch(&self, vcpu: usize, lines: std::ops::Range<u64>) {
        let mut core = cache::Core::new(&self.package.topology().cache, vcpu);
        for address in lines.map(|line| line * CacheGeometry::LINE_BYTES) {
            core.map(address, address);
            assert!(core.offer(address, 0));
            core.settle(&self.l3, |_, _, _| {});
        }
    }

    /// Has `vcpu` read that many lines from memory.
    fn stream(&mut self, vcpu: usize, lines: u64) {
        self.touch(vcpu, self.fresh..self.fresh + lines);
        self.fresh += lines;
    }

    fn shared_demands(&self) -> Vec<Event> {
        let demands = self.package.demands();
        demands.map(|demand| demand.selection.event).collect()
    }

    /// Each event of the report, as `NAME PROVENANCE`.
    fn reported(&self) -> Vec<String> {
        let events = self.tally.report().events.into_iter();
        events
            .map(|used| format!("{} {}", used.name, used.provenance))
            .collect()
    }
}

#[test]
fn profile_out_of_range_is_refused_with_the_key_named() {
    for (profile, key, value) in [
        ("intel-arch", "x86.intel_core.counters", "9"),
        ("intel-arch", "x86.rdt.rmids", "0"),
        ("intel-arch", "x86.rdt.rmids", "1025"),
        ("intel-arch", "x86.rdt.counter_bits", "23"),
        ("intel-arch", "x86.rdt.unit_bytes", "0"),
        ("intel-arch", "x86.rdt.unit_bytes", "100"),
        ("intel-arch", "x86.rdt.classes", "17"),
        ("amd-zen4", "x86.amd_uncore.channels", "0"),
        ("amd-zen4", "x86.amd_uncore.l3_layout", "zen"),
    ] {
        let error = load(profile, &[&format!("{key}={value}")]).unwrap_err();
        assert!(error.to_string().contains(&format!("`{key}`")), "{error}");
    }
}
