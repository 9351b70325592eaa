//! Pausing, saving and restoring, through the reference VMM and through the adapter's own calls.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use libtest_mimic::Trial;
use vpmu::device::Provenance;
use vpmu::kvm::Error::{AlreadyAttached, NoStrategy, NotPaused};
use vpmu::snapshot::{self, Error::*};
use vpmu::vmm::{self, End, Restore, Vmm};

use crate::arch::{
    self, BREAKPOINT, PATCH, PERF, Run, STILL, WATCHFUL, WATCHFUL_OF_INSTRUCTIONS, each,
};
use crate::plain::{self, Plain};

const RUNTIME: &str = "kvm.source=runtime";
const CTR0: u32 = 0xc001_0201;

pub fn trials() -> impl Iterator<Item = Trial> {
    let both = each!([PATCH, BREAKPOINT]; a_moved_guest_keeps_its_counts_hook_and_pmis);
    both.chain(each!([PATCH];
        a_bad_snapshot_is_refused_and_the_running_guest_never_knows,
        a_guest_with_a_feature_that_the_host_lacks_is_refused,
        the_memory_type_registers_move_too,
        only_paused_vcpus_are_saved_and_each_gets_its_own_state_back,
    ))
}

/// What needs a host with counters.
pub fn emulated_host_trials() -> impl Iterator<Item = Trial> {
    each!([PERF]; another_source_carries_on_with_cycles_and_refuses_instructions)
}

/// A machine that runs [`WATCHFUL`].
struct Guest {
    vmm: Vmm,
    port: UnixStream,
}

impl Guest {
    fn start(entry: &u8, setting: &str) -> Self {
        let (vmm, mut port) = arch::start(entry, "amd-zen4", setting).unwrap();
        port.read_exact(&mut [0; 8]).unwrap();
        Self { vmm, port }
    }

    fn restore(snapshot: &[u8], setting: &str) -> Result<Self, vmm::Error> {
        let (port, serial) = arch::port();
        let restore = Restore {
            serial,
            settings: arch::load("host", setting).kvm,
            monitor: None,
        };
        Vmm::restore(snapshot, restore).map(|vmm| Self { vmm, port })
    }

    fn save(&mut self) -> Vec<u8> {
        let mut snapshot = Vec::new();
        self.vmm.pause().unwrap().save(&mut snapshot).unwrap();
        snapshot
    }

    fn moved(mut self, setting: &str) -> Self {
        let (paused, mut snapshot) = (self.vmm.pause().unwrap(), Vec::new());
        paused.save(&mut snapshot).unwrap();
        paused.stop();
        assert_eq!(self.vmm.wait().unwrap().0, End::Stopped);
        Self::restore(&snapshot, setting).unwrap()
    }

    /// Waits for three more PMIs, and returns how many the guest has had.
    fn pmis(&mut self) -> u64 {
        let mut word = [0; 8];
        self.port.write_all(&[1]).unwrap();
        self.port.read_exact(&mut word).unwrap();
        u64::from_le_bytes(word)
    }

    /// Ends the guest, which must have seen nothing amiss.
    fn finish(mut self) -> Run {
        self.port.write_all(&[0]).unwrap();
        let run = arch::finish(self.vmm, self.port).unwrap();
        assert_eq!(run.results, [0, STILL, 0]);
        run
    }
}

fn a_moved_guest_keeps_its_counts_hook_and_pmis(setting: &str) {
    let (mut guest, mut pmis) = (Guest::start(&WATCHFUL, setting), 0);
    for _ in 0..5 {
        guest = guest.moved(setting);
        pmis = guest.pmis();
    }
    let interrupts = guest.finish().report.interrupts;
    assert!(
        pmis >= 18 && interrupts.delivered >= pmis,
        "{pmis}, {interrupts:?}"
    );
}

fn refusal(restored: Result<Guest, vmm::Error>) -> snapshot::Error {
    match restored.err().expect("it was restored") {
        vmm::Error::Snapshot(error) | vmm::Error::Pmu(vpmu::kvm::Error::Snapshot(error)) => error,
        other => panic!("{other}"),
    }
}

fn head_length(snapshot: &[u8]) -> usize {
    u32::from_le_bytes(snapshot.as_chunks().0[3]) as usize
}

/// Puts both checksums right after an edit.
fn reseal(snapshot: &mut [u8]) {
    for end in [head_length(snapshot), snapshot.len()] {
        let checksum = crc32fast::hash(&snapshot[..end - 4]);
        snapshot[end - 4..end].copy_from_slice(&checksum.to_le_bytes());
    }
}

fn the_memory_type_registers_move_too(setting: &str) {
    /// The saved MTRRdefType at its reset value, and the same with write-back as the default.
    const RESET: &[u8] = b"\x52\x03\x08\xff\x05";
    const WRITE_BACK: &[u8] = b"\x52\x05\x08\xff\x05\x10\x06";
    /// The one before it, which makes room.
    const BEFORE: &[u8] = b"\x52\x03\x08\xef\x04";

    let mut guest = Guest::start(&WATCHFUL, setting);
    let mut snapshot = guest.save();
    guest.finish();
    let old = [BEFORE, RESET].concat();
    let place = memchr::memmem::find(&snapshot, &old).expect("they are not saved");
    // An unknown field fills the rest.
    snapshot[place..][..old.len()].copy_from_slice(&[WRITE_BACK, b"\xa0\x06\0"].concat());
    reseal(&mut snapshot);
    let mut guest = Guest::restore(&snapshot, setting).unwrap();
    assert!(memchr::memmem::find(&guest.save(), WRITE_BACK).is_some());
    guest.finish();
}

fn a_guest_with_a_feature_that_the_host_lacks_is_refused(setting: &str) {
    /// A field of 40 bytes, which begins as CPUID's entry for leaf 7 and subleaf 0 does.
    const LEAF_7: &[u8] = b"\x0a\x28\x07\0\0\0\0\0\0\0";
    /// The byte of its EBX with bit 22, which was for an instruction that no processor got.
    const PCOMMIT: usize = 2 + 16 + 2;

    let mut guest = Guest::start(&WATCHFUL, setting);
    let mut snapshot = guest.save();
    guest.finish();
    let entry = memchr::memmem::find(&snapshot, LEAF_7).unwrap();
    snapshot[entry + PCOMMIT] |= 1 << 6;
    reseal(&mut snapshot);
    let error = Guest::restore(&snapshot, setting).err().unwrap();
    assert!(error.to_string().contains("0x7.0 EBX[22]"), "{error}");
}

fn a_bad_snapshot_is_refused_and_the_running_guest_never_knows(setting: &str) {
    let mut guest = Guest::start(&WATCHFUL, setting);
    let good = guest.save();
    let refused = |bytes: &[u8]| refusal(Guest::restore(bytes, setting));
    let head = head_length(&good);
    for place in [
        20,
        head - 1,
        head + 3,
        head + 9,
        good.len() / 2,
        good.len() - 1,
    ] {
        assert_eq!(refused(&good[..place]), Truncated);
        let mut bad = good.clone();
        bad[place] ^= 0x10;
        assert_eq!(refused(&bad), Corrupt, "at {place}");
    }
    assert_eq!(refused(b"#!/bin/sh\n"), NotASnapshot);

    let mut newer = good.clone();
    newer[8] += 1;
    reseal(&mut newer);
    assert_eq!(refused(&newer), Newer(snapshot::VERSION + 1));

    let error = refusal(Guest::restore(&good, BREAKPOINT)).to_string();
    assert!(error.contains("kvm.rdpmc=patch"), "{error}");

    // Nor does a save that fails harm it.
    assert!(guest.vmm.pause().unwrap().save(&mut [0; 100][..]).is_err());
    guest.pmis();
    guest.finish();
    Guest::restore(&good, setting).unwrap().finish();
}

fn another_source_carries_on_with_cycles_and_refuses_instructions(setting: &str) {
    let mut guest = Guest::start(&WATCHFUL, setting);
    for source in [RUNTIME, PERF] {
        guest = guest.moved(source);
        guest.pmis();
    }
    assert_eq!(
        guest.finish().report.events[0].provenance,
        Provenance::Modelled
    );

    let mut guest = Guest::start(&WATCHFUL_OF_INSTRUCTIONS, setting);
    let error = refusal(Guest::restore(&guest.save(), RUNTIME));
    assert_eq!(error, Unsupplied("instructions".into()));
    guest.finish();
}

fn only_paused_vcpus_are_saved_and_each_gets_its_own_state_back(_: &str) {
    let (mut old, mut profile) = (Plain::new(3), Plain::profile("amd-zen4"));
    let pmu = old.give(&profile);
    for (value, vcpu) in (100..).zip(&mut old.vcpus) {
        let mut attached = pmu.attach(vcpu).unwrap();
        assert!(matches!(pmu.attach(vcpu), Err(AlreadyAttached(_))));
        assert!(matches!(pmu.save(), Err(NotPaused(_))));
        plain::write(vcpu, &mut attached, CTR0, value);
        pmu.save().unwrap();
        plain::step(vcpu, &mut attached);
        assert!(matches!(pmu.save(), Err(NotPaused(id)) if u64::from(id) == value - 100));
        attached.pause().unwrap();
    }
    let snapshot = pmu.save().unwrap();

    let mut new = Plain::new(3);
    let pmu = new.restore(&snapshot, &profile).unwrap();
    assert_eq!(pmu.save().unwrap(), snapshot);
    for (value, vcpu) in [100, 101, 102].into_iter().zip(&mut new.vcpus).rev() {
        let mut attached = pmu.attach(vcpu).unwrap();
        assert_eq!(plain::read(vcpu, &mut attached, CTR0), value);
    }

    profile.kvm.rdpmc = None;
    let unasked = Plain::new(1).restore(&snapshot, &profile);
    assert!(matches!(unasked, Err(NoStrategy("kvm.rdpmc"))));
}
