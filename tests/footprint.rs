//! What a device takes from the host's heap.

use std::sync::Arc;

use vpmu::device::x86::Pmu;
use vpmu::device::{Event, Provenance, Selection, Source, Tally};
use vpmu::profile::{Profile, builtin_names};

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
