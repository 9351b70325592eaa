//! What a device takes from the host's heap.

use std::sync::Arc;

use vpmu::device::x86::Pmu;
use vpmu::device::{Event, Provenance, Selection, Source, Tally};
use vpmu::profile::{Profile, builtin_names};
use vpmu::source::cache::{Core, L3};

struct Ticker(u64);

impl Source for Ticker {
    fn provenance(&self, _: Event) -> Provenance {
        Provenance::Exact
    }

    fn total(&mut self, _: Selection) -> u64 {
        self.0 += 1 << 40;
        self.0
    }
}

#[test]
fn x86_state_is_under_64_kib_and_no_access_allocates() {
    for name in builtin_names() {
        let (config, tally) = (
            Profile::load(name, &[]).unwrap().x86,
            Arc::<Tally>::default(),
        );
        let mut pmu = None;
        let state = allocation_counter::measure(|| pmu = Some(Box::new(Pmu::new(&config, tally))));
        assert!(state.bytes_current < 64 << 10, "{name}: {state:?}");

        let (mut pmu, mut source) = (pmu.unwrap(), Ticker(0));
        let accesses = allocation_counter::measure(|| {
            for msr in config.msr_ranges().flatten() {
                for value in [0x53_00c0, 0x53_1234, u64::MAX, 1] {
                    let _ = pmu.wrmsr(msr, value, &mut source);
                    let _ = pmu.rdmsr(msr, &mut source);
                    let _ = pmu.rdpmc(msr & 7, 0, 0, &mut source);
                    pmu.poll(&mut source);
                    std::hint::black_box((pmu.take_pmi(), pmu.demands().count()));
                }
            }
        });
        assert_eq!(accesses.count_total, 0, "{name}");
    }
}

#[test]
fn cache_model_takes_nothing_until_used_and_then_under_a_quarter_of_the_cache() {
    for name in builtin_names() {
        let geometry = Profile::load(name, &[]).unwrap().cache;
        let mut model = None;
        let unused = allocation_counter::measure(|| {
            model = Some((Core::new(&geometry, 0), L3::new(geometry.l3, 1)))
        });
        assert!(unused.bytes_current < 1024, "{name}: {unused:?}");

        let (mut core, l3) = model.unwrap();
        let used = allocation_counter::measure(|| {
            for address in (0..64 << 20).step_by(256) {
                while !core.offer(address, 0) {
                    core.settle(&l3, |_, _, _| {});
                    core.map(address, address);
                }
            }
        });
        let modelled = u64::from(geometry.l1d.kib + geometry.l2.kib + geometry.l3.kib) * 1024;
        println!(
            "{name}: {:.3} of the cache",
            used.bytes_max as f64 / modelled as f64
        );
        assert!(used.bytes_max <= modelled / 4, "{name}: {used:?}");
    }
}
