//! The adapter on `/dev/kvm`, with the source `runtime`: an access beside a bare exit, and snapshots.

#[path = "../../tests/kvm/plain.rs"]
mod plain;

use std::time::{Duration, Instant};

use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};

use crate::row;
use plain::{Plain, RDMSR, RDPMC, WRMSR};

const EVTSEL0: u32 = 0xc001_0200;
const CTR0: u32 = 0xc001_0201;
const GLOBAL_STATUS: u32 = 0xc000_0300;
const GLOBAL_CTL: u32 = 0xc000_0301;
const ENABLE: u64 = 1 << 22;
/// Cycles at either privilege level, with an interrupt, as `perf` asks for them.
const CYCLES: u64 = 0x13_0076 | ENABLE;
/// Where `perf stat` starts a counter.
const START: u64 = (1 << 47) + 1;

const BATCHES: usize = 101;
const ACCESSES: u32 = 200;
const MOVES: usize = 15;

pub fn section() {
    if let Err(error) = Kvm::new() {
        println!("the KVM adapter was not measured: cannot open /dev/kvm: {error}");
        return;
    }
    for (name, running, code) in [
        ("read a stopped counter", false, (RDMSR, CTR0, 0, 0)),
        ("read a running counter", true, (RDMSR, CTR0, 0, 0)),
        ("read GlobalStatus", true, (RDMSR, GLOBAL_STATUS, 0, 0)),
        ("write a running counter", true, (WRMSR, CTR0, START, 1)),
        (
            "start or stop by PerfEvtSel",
            true,
            (WRMSR, EVTSEL0, CYCLES, ENABLE),
        ),
        (
            "start or stop by GlobalCtl",
            true,
            (WRMSR, GLOBAL_CTL, 1, 1),
        ),
    ] {
        let (ratio, bare) = access(running, code);
        row(
            &format!("KVM: {name}"),
            ratio,
            1.15,
            &format!("x {bare:.1?}"),
        );
    }
    let (ratio, bare) = access(true, (RDPMC, 0, 0, 0));
    println!(
        "{:<40} {ratio:>7.2}  x {bare:.1?}",
        "KVM: RDPMC, through its #GP"
    );

    let [small, large] = [64, 256].map(snapshot);
    row("KVM: save and restore 64 vCPUs", small, 1.0, "ms");
    row("KVM: 256 vCPUs, to 64", large / small, 4.4, "x");
}

fn median<T: Copy + PartialOrd>(mut values: Vec<T>) -> T {
    values.sort_by(|a, b| a.partial_cmp(b).unwrap());
    values[values.len() / 2]
}

/// Does `work`, and adds how long it took to `times`.
fn timed<T>(times: &mut Vec<Duration>, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    times.push(start.elapsed());
    result
}

/// The time of an access over that of an MSR exit which the VMM answers at once, and that exit's.
/// Batches of the two take turns, so that both meet the same noise.
fn access(running: bool, (entry, index, value, flip): (u64, u32, u64, u64)) -> (f64, Duration) {
    let (mut ours, mut bare, profile) = (Plain::new(1), Plain::new(1), Plain::profile("amd-zen4"));
    // The bare machine needs only the filter.
    let (pmu, _filter) = (ours.give(&profile), bare.give(&profile));
    let (vcpu, bare) = (&mut ours.vcpus[0], &mut bare.vcpus[0]);
    let mut pmu = pmu.attach(vcpu).unwrap();
    if running {
        plain::write(vcpu, &mut pmu, CTR0, START);
        plain::write(vcpu, &mut pmu, EVTSEL0, CYCLES);
    }
    plain::point(vcpu, entry, index, value, flip);
    match entry {
        RDPMC => plain::point(bare, RDMSR, CTR0, 0, 0),
        _ => plain::point(bare, entry, index, value, flip),
    }
    let (mut accesses, mut exits) = (Vec::new(), Vec::new());
    for _ in 0..BATCHES {
        timed(&mut accesses, || {
            (0..ACCESSES).for_each(|_| plain::step(vcpu, &mut pmu))
        });
        timed(&mut exits, || (0..ACCESSES).for_each(|_| bare_exit(bare)));
    }
    let ratios = (accesses.iter().zip(&exits)).map(|(ours, bare)| ours.div_duration_f64(*bare));
    (median(ratios.collect()), median(exits) / ACCESSES)
}

fn bare_exit(vcpu: &mut VcpuFd) {
    match vcpu.run() {
        Ok(VcpuExit::X86Rdmsr(exit)) => (*exit.data, *exit.error) = (0, 0),
        Ok(VcpuExit::X86Wrmsr(exit)) => *exit.error = 0,
        // The other machine's kicks come to this thread too.
        Err(error) if error.errno() == libc::EINTR => bare_exit(vcpu),
        other => panic!("{other:?}"),
    }
}

/// The milliseconds to pause, save and restore the PMU of that many vCPUs, each with six counters
/// running, all on one thread. Of `attach`, which a boot needs too, only the extra is counted.
fn snapshot(cpus: u32) -> f64 {
    let profile = Plain::profile("amd-zen4");
    let mut old = Plain::new(cpus);
    let pmu = old.give(&profile);
    let mut attached = Vec::new();
    for vcpu in &mut old.vcpus {
        // A thread's kicks go to the vCPU that it attached last.
        let mut pmu = pmu.attach(vcpu).unwrap();
        for counter in 0..6 {
            plain::write(vcpu, &mut pmu, CTR0 + 2 * counter, START);
            plain::write(vcpu, &mut pmu, EVTSEL0 + 2 * counter, CYCLES);
        }
        attached.push(pmu);
    }

    let [mut saves, mut restores, mut with_state, mut at_boot] = Default::default();
    let mut size = 0;
    for _ in 0..MOVES {
        let snapshot = timed(&mut saves, || {
            attached.iter_mut().for_each(|pmu| pmu.pause().unwrap());
            pmu.save().unwrap()
        });
        // Both machines have a CPUID that announces the PMU, as a restored one does.
        let [mut fresh, mut new] = [(); 2].map(|()| {
            let machine = Plain::new(cpus);
            for (from, to) in old.vcpus.iter().zip(&machine.vcpus) {
                let cpuid = from.get_cpuid2(kvm_bindings::KVM_MAX_CPUID_ENTRIES);
                to.set_cpuid2(&cpuid.unwrap()).unwrap();
            }
            machine
        });
        let booted = fresh.give(&profile);
        let restored = timed(&mut restores, || new.restore(&snapshot, &profile).unwrap());
        let attach = |(fresh, new)| {
            let fresh = timed(&mut at_boot, || booted.attach(fresh).unwrap());
            (
                fresh,
                timed(&mut with_state, || restored.attach(new).unwrap()),
            )
        };
        let _both: Vec<_> = fresh.vcpus.iter().zip(&new.vcpus).map(attach).collect();
        size = snapshot.len();
    }
    let [save, restore, with_state, at_boot] = [saves, restores, with_state, at_boot].map(median);
    println!(
        "KVM: {cpus} vCPUs, {size} bytes: save {save:.0?}, restore {restore:.0?}, each attach \
         {with_state:.1?} against {at_boot:.1?} at boot"
    );
    (save + restore + cpus * with_state.saturating_sub(at_boot)).as_secs_f64() * 1e3
}
