//! What a device takes from the host's heap.

use std::sync::Arc;

use vpmu::device::x86::Pmu;
use vpmu::device::{Event, Provenance, Selection, Source, Tally, s390};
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

/// A CPU whose storage is one endless table, and whose blocks are never full.
struct EndlessRing {
    operand: [u64; 4],
}

impl s390::Processor for EndlessRing {
    fn read(&mut self, space: s390::Space, address: u64, bytes: &mut [u8]) -> bool {
        for (index, word) in (0..).zip(bytes.chunks_exact_mut(8)) {
            let address: u64 = address + 8 * u64::from(index);
            let value: u64 = match (space, address % 4096) {
                (s390::Space::Logical, _) => self.operand[usize::from(index % 4u16)],
                (_, 4088) => address + 8 + 1,
                _ if address < 1 << 40 => address << 20,
                _ => 0,
            };
            word.copy_from_slice(&value.to_be_bytes());
        }
        true
    }

    fn write(&mut self, _: s390::Space, _: u64, _: &[u8]) -> bool {
        true
    }

    fn psw(&mut self, _: u64) -> s390::Psw {
        s390::Psw::default()
    }

    fn cr0(&mut self) -> u64 {
        0
    }

    fn primary_asn(&mut self) -> u16 {
        0
    }

    fn program_parameter(&mut self) -> u64 {
        0
    }

    fn tod(&mut self) -> u64 {
        0
    }
}

#[test]
fn s390_state_does_not_grow_with_the_ring_or_the_run() {
    let (config, tally) = (
        Profile::load("s390-z15", &[]).unwrap().s390,
        Arc::<Tally>::default(),
    );
    let mut pmu = s390::Pmu::new(&config, Arc::clone(&tally));
    let (operand, mut source) = ([0x202, 1000, 1 << 30, 1 << 50], Ticker(0));
    let mut cpu = EndlessRing { operand };
    let run = allocation_counter::measure(|| {
        let _ = pmu.execute(s390::Instruction::Lsctl(0), &mut cpu, &mut source);
        (0..100).for_each(|_| pmu.poll(&mut cpu, &mut source));
    });
    assert_eq!(run.count_total, 0);
    assert!(tally.report().sampling.unwrap().samples_written > 100_000);
}
