//! The format: what is refused, what is tolerated, and what earlier releases wrote.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;

use super::*;
use crate::device::arm64::{self, Level, SystemRegister};
use crate::device::testing::Work;
use crate::device::{CacheSource, Event, Modes, Outcome, Provenance, Report, Tally, x86};
use crate::profile::Profile;

/// A profile, and writes that have some counter count instructions in user mode from 1000 and
/// interrupt. The first is to that counter. An arm64 register goes by its encoding.
const MACHINES: [(&str, &[(u32, u64)]); 5] = [
    (
        "amd-zen2",
        &[
            (0xc001_0201, 1000),
            (0xc001_0200, 0x51_00c0),
            (0xc001_0241, 77),
        ],
    ),
    (
        "amd-zen4",
        &[
            (0xc001_0203, 1000),
            (0xc001_0202, 0x51_00c0),
            (0xc000_0303, 1),
            (0xc001_0230, 0x0300_c000_0040_0104),
            (0xc001_0801, 1 << 48 | 5),
        ],
    ),
    (
        "intel-arch",
        &[
            (0x309, 1000),
            (0x38d, 0xa),
            (0x38f, 1 << 32),
            (0x1a6, 0x1_0001),
            (0x1d9, 1 << 12),
            (0xc91, 0xf0),
            (0xc8f, 1 << 32 | 5),
            (0xc8d, 5 << 32 | 2),
        ],
    ),
    (
        "arm-pmuv3",
        &[
            (0xdf40, 1000),
            (0xdf60, 0x8000_0008),
            (0xc4f1, 1),
            (0xdce1, 0x8000_0001),
            (0xdce0, 9),
        ],
    ),
    (
        "apple-m1",
        &[(0xd788, 1000), (0xcf88, 0x200), (0xcf80, 0x2402)],
    ),
];
const INSTRUCTIONS: u64 = 234;
const HOOK: u64 = 0xffff_ffff_8100_1234;
const SITE: PatchSite = PatchSite {
    instruction: 0xd538_0501,
    address: 0x4021_0100,
    stub: 0x4021_f040,
};
const QM_CTR: u32 = 0xc8e;

/// A cache in which every RMID has read this many lines.
struct Lines(u64);

impl CacheSource for Lines {
    fn provenance(&self, _: Event) -> Provenance {
        Provenance::Modelled
    }
    fn total(&self, _: usize, _: Event, _: u16) -> u64 {
        0
    }
    fn associate(&self, _: usize, _: u16, _: u8) {}
    fn allocate(&self, _: u8, _: u16) {}
    fn occupancy(&self, _: u16) -> Option<u64> {
        None
    }
    fn traffic(&self, _: u16) -> Option<u64> {
        Some(self.0)
    }
}

/// One vCPU of either architecture.
enum Device {
    X86(x86::Pmu),
    Arm64(arm64::Pmu),
}

fn system(number: u32) -> SystemRegister {
    let field = |shift: u32| (number >> shift & 0xf) as u16;
    SystemRegister::new(field(14), field(11), field(7), field(3), field(0))
}

impl Device {
    /// The first vCPU of `saved`.
    fn restore(saved: &Snapshot, work: &mut Work) -> Result<Self, Error> {
        Report::restore(saved)?;
        let (vcpu, tally) = (saved.vcpus.first().cloned(), Arc::<Tally>::default());
        let vcpu = vcpu.unwrap_or_default();
        let Some(machine) = &saved.x86 else {
            let pmu = arm64::Pmu::new(&arm64::Config::restore(saved)?, tally);
            return Ok(Self::Arm64(pmu.restored(&vcpu, work).expect("rehearsed")));
        };
        let (config, topology) = x86::Config::restore(saved)?;
        let package = x86::Package::new(&config, topology, Arc::new(Lines(16)), tally.clone());
        if let Some(saved) = machine.packages.first() {
            package.restore(saved).expect("rehearsed");
        }
        for (leaf, subleaf) in config.cpuid_leaves() {
            config.cpuid(&topology, vcpu.id, (leaf, subleaf), &mut Default::default());
        }
        let pmu = x86::Pmu::new(&config, tally).in_package(Arc::new(package), 0);
        Ok(Self::X86(pmu.restored(&vcpu, work).expect("rehearsed")))
    }

    fn read(&mut self, number: u32, work: &mut Work) -> Outcome<u64> {
        match self {
            Self::X86(pmu) => pmu.rdmsr(number, work),
            Self::Arm64(pmu) => pmu.mrs(system(number), Level::El2, work),
        }
    }

    fn deadlines(&self) -> usize {
        match self {
            Self::X86(pmu) => pmu.demands().filter_map(|demand| demand.due).count(),
            Self::Arm64(pmu) => pmu.demands().filter_map(|demand| demand.due).count(),
        }
    }
}

/// What this release saves of a machine, with the adapter's fields made up.
fn save((profile, writes): (&str, &[(u32, u64)])) -> Snapshot {
    let profile = Profile::load(profile, &[]).unwrap();
    let (tally, work) = (Arc::<Tally>::default(), &mut Work::default());
    let (mut x86, mut arm64) = (None, None);
    let mut vcpu: Vcpu;
    if profile.arm64.compatible().is_some() {
        let mut pmu = arm64::Pmu::new(&profile.arm64, tally.clone());
        for &(number, value) in writes {
            assert_eq!(
                pmu.msr(system(number), value, Level::El1, work),
                Outcome::Done(())
            );
        }
        work.run(Modes::USER, INSTRUCTIONS);
        vcpu = pmu.save(work);
        arm64 = Some(Arm64 {
            sites: vec![SITE],
            idle: vec![0x1_2344],
            ..profile.arm64.save()
        });
    } else {
        let (config, vcpus, smt, cache) = (&profile.x86, 4, false, profile.cache);
        let topology = x86::Topology { vcpus, smt, cache };
        let package = x86::Package::new(config, topology, Arc::new(Lines(4800)), tally.clone());
        let package = Arc::new(package);
        let mut pmu = x86::Pmu::new(config, tally.clone()).in_package(package.clone(), 1);
        for &(number, value) in writes {
            assert_eq!(pmu.wrmsr(number, value, work), Outcome::Done(()));
        }
        let _ = pmu.rdmsr(QM_CTR, work);
        work.run(Modes::USER, INSTRUCTIONS);
        vcpu = pmu.save(work);
        vcpu.hook = Some(HOOK);
        x86 = Some(X86 {
            packages: vec![package.save(2)],
            ..config.save(&topology)
        });
    }
    (vcpu.id, vcpu.interrupt) = (9, true);
    Snapshot {
        x86,
        arm64,
        vcpus: vec![vcpu],
        strategy: Some("patch".into()),
        interrupts_raised: 8,
        interrupts_delivered: 7,
        ..tally.report().save()
    }
}

fn golden_path(version: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("src/snapshot/golden/v{version}.snapshots"))
}

/// A golden file's snapshots, which follow one another in the order of [`MACHINES`].
fn golden(version: u32) -> Vec<Vec<u8>> {
    let mut rest = fs::read(golden_path(version)).expect("a golden file for each version");
    let next = || {
        let length = (!rest.is_empty()).then(|| envelope::length(MAGIC, &rest).unwrap())?;
        Some(rest.drain(..length).collect())
    };
    std::iter::from_fn(next).collect()
}

fn samples() -> Vec<Vec<u8>> {
    MACHINES
        .map(|machine| save(machine).to_bytes().unwrap())
        .into()
}

#[test]
#[ignore = "run once for each new version of the format"]
fn write_the_golden_file() {
    let mut file = fs::File::create_new(golden_path(VERSION)).unwrap();
    std::io::Write::write_all(&mut file, &samples().concat()).unwrap();
}

#[test]
fn what_each_version_saved_counts_on() {
    for snapshots in (1..=VERSION).map(golden).chain([samples()]) {
        assert_eq!(snapshots.len(), MACHINES.len());
        for (bytes, (profile, writes)) in snapshots.iter().zip(MACHINES) {
            let (saved, work) = (Snapshot::from_bytes(bytes).unwrap(), &mut Work::default());
            let body = &bytes[envelope::HEADER..bytes.len() - 4];
            assert_eq!(saved.encode_to_vec(), body, "{profile}: a field was lost");

            let mut device = Device::restore(&saved, work).unwrap();
            work.run(Modes::USER, 6);
            work.run(Modes::KERNEL, 100);
            assert_eq!(
                device.read(writes[0].0, work),
                Outcome::Done(1240),
                "{profile}"
            );
            assert_eq!(device.deadlines(), 1, "{profile}");
            for &(number, value) in writes[1..].iter().filter(|it| it.0 != 0xc000_0303) {
                // PMCR also shows the number of counters.
                let value = value | if number == 0xdce0 { 6 << 11 } else { 0 };
                assert_eq!(
                    device.read(number, work),
                    Outcome::Done(value),
                    "{number:#x}"
                );
            }
            match profile {
                "amd-zen4" => assert_eq!(device.read(0xc000_0300, work), Outcome::Done(1)),
                "intel-arch" => assert_eq!(device.read(QM_CTR, work), Outcome::Done(300)),
                "arm-pmuv3" => assert_eq!(saved.vcpus[0].cycle_divider, 2 * 234 % 64),
                _ => {}
            }

            let (vcpu, report) = (&saved.vcpus[0], Report::restore(&saved).unwrap());
            assert_eq!((vcpu.id, vcpu.interrupt), (9, true));
            assert_eq!(vcpu.hook, saved.x86.as_ref().map(|_| HOOK));
            assert!(
                saved
                    .arm64
                    .is_none_or(|it| it.sites == [SITE] && it.idle == [0x1_2344])
            );
            assert!(
                saved
                    .x86
                    .is_none_or(|it| it.package_size == 4 && it.packages[0].id == 2)
            );
            assert_eq!(saved.strategy.unwrap(), "patch");
            assert_eq!(
                (report.interrupts.raised, report.interrupts.delivered),
                (8, 7)
            );
            let mut events = report.events.iter();
            assert!(
                events.any(|it| it.name == "instructions" && it.provenance == Provenance::Exact)
            );
        }
    }
}

#[test]
fn every_truncation_and_every_flipped_bit_is_refused() {
    let bytes = save(MACHINES[1]).to_bytes().unwrap();
    for length in 0..bytes.len() {
        assert_eq!(
            Snapshot::from_bytes(&bytes[..length]),
            Err(Error::Truncated)
        );
    }
    for bit in 0..8 * bytes.len() {
        let mut bytes = bytes.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        match (bit / 8, Snapshot::from_bytes(&bytes).unwrap_err()) {
            (..8, Error::NotASnapshot) | (12..16, Error::Truncated | Error::TooLarge) => {}
            (8.., Error::Corrupt) => {}
            other => panic!("{other:?}"),
        }
    }
    let longer = [&bytes[..], b"\n"].concat();
    assert_eq!(Snapshot::from_bytes(&longer), Err(Error::Corrupt));
}

#[test]
fn a_new_field_is_skipped_but_a_new_version_is_refused() {
    // Field 100, as a string.
    const NEW_FIELD: &[u8] = b"\xa2\x06\x03new";

    let mut saved = save(MACHINES[0]);
    let (vcpus, mut body) = (std::mem::take(&mut saved.vcpus), saved.encode_to_vec());
    body.extend(NEW_FIELD);
    prost::encoding::bytes::encode(
        3,
        &[&vcpus[0].encode_to_vec(), NEW_FIELD].concat(),
        &mut body,
    );
    let open = |version| Snapshot::from_bytes(&envelope::wrap(MAGIC, version, &body).unwrap());
    assert_eq!(open(VERSION), Ok(Snapshot { vcpus, ..saved }));
    assert_eq!(open(VERSION + 1), Err(Error::Newer(VERSION + 1)));
}

#[test]
fn what_no_machine_could_have_saved_is_refused_with_the_reason() {
    type Flaw = fn(&mut Snapshot);
    fn x86(saved: &mut Snapshot) -> &mut X86 {
        saved.x86.as_mut().unwrap()
    }
    fn add(registers: &mut Vec<Register>, number: u32, value: u64) {
        registers.push(Register { number, value });
    }
    let flaws: [(usize, Flaw, &str); 16] = [
        (0, |s| s.vcpus.push(s.vcpus[0].clone()), "repeated"),
        (0, |s| s.vcpus[0].registers[1].value = 1 << 48, "0xc0010201"),
        (
            0,
            |s| add(&mut s.vcpus[0].registers, 0x10, 0),
            "register 0x10",
        ),
        (
            0,
            |s| add(&mut s.vcpus[0].registers, 0xc001_0241, 0),
            "0xc0010241",
        ),
        (
            0,
            |s| add(&mut x86(s).packages[0].registers, 0xc8f, 1),
            "0xc8f",
        ),
        (
            0,
            |s| x86(s).amd_core.as_mut().unwrap().counters = 262,
            "262",
        ),
        (
            0,
            |s| x86(s).amd_uncore.as_mut().unwrap().channels = 0,
            "1 to 12",
        ),
        (0, |s| x86(s).package_size = 0, "0 vCPUs"),
        (0, |s| x86(s).caches[2].ways = 0, "cache.l3.ways"),
        (0, |s| s.events[0].name = "\x1b[2J".into(), "no report's"),
        (2, |s| x86(s).packages[0].traffic[0].rmid = 64, "RMID 64"),
        (
            2,
            |s| x86(s).intel_core.as_mut().unwrap().events[0].event = "x".into(),
            "\"x\"",
        ),
        (3, |s| s.vcpus[0].cycle_divider = 64, "64 cycles"),
        (3, |s| add(&mut s.vcpus[0].registers, 0xdf46, 0), "0xdf46"),
        (4, |s| s.vcpus[0].cycle_divider = 1, "1 cycles"),
        (4, |s| s.arm64 = None, "another architecture"),
    ];
    for (machine, flaw, reason) in flaws {
        let mut saved = save(MACHINES[machine]);
        flaw(&mut saved);
        let restored = Snapshot::from_bytes(&saved.to_bytes().unwrap())
            .and_then(|saved| Device::restore(&saved, &mut Work::default()));
        let error = restored.err().expect(reason).to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_state_past_the_limit_is_not_written() {
    let mut saved = save(MACHINES[0]);
    saved.strategy = Some("x".repeat(MAX_BYTES));
    assert_eq!(saved.to_bytes(), Err(Error::TooLarge));
}

#[test]
fn a_restored_machine_reports_the_weaker_provenance_and_all_interrupts() {
    let report = |provenance: &str, name: &str| {
        let mut saved = save(MACHINES[4]);
        saved.events[0].provenance = provenance.into();
        saved.events.push(EventUse {
            name: name.into(),
            provenance: "unavailable".into(),
        });
        Report::restore(&saved).unwrap()
    };
    for order in [["measured", "modelled"], ["modelled", "measured"]] {
        let mut now = report(order[0], "r1");
        now.follow(&report(order[1], "r2"));
        assert_eq!(now.events[0].provenance, Provenance::Modelled);
        assert_eq!((now.events.len(), now.interrupts.delivered), (3, 14));
    }
}
