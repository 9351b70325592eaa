//! Other people's tests and tools, run against the devices. `docs/witnesses.md` lists them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use libtest_mimic::{Failed, Trial};
use vpmu::profile::Profile;

use crate::harness::{Boot, ensure, full, guest_tests};

/// The folder of the kernel's selftests, compiled for `arch`.
fn selftests(arch: &str) -> Result<PathBuf, Failed> {
    static BUILDING: Mutex<()> = Mutex::new(());
    let _building = BUILDING.lock().unwrap();
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("selftests");
    if !folder.exists() {
        let script = guest_tests().join("witnesses/build-selftests");
        let status = Command::new(&script).arg(&folder).status()?;
        ensure!(status.success(), "{} failed", script.display());
    }
    Ok(folder.join(arch))
}

/// What an x86 profile says, in the words of Debian's `cpuid`, each as `LEAF:FIELD=VALUE`.
fn cpuid_fields(profile: &Profile) -> Vec<String> {
    let (x86, mut fields) = (&profile.x86, Vec::new());
    let mut expect = |leaf: &str, field: &str, value: &dyn ToString| {
        fields.push(format!("{leaf}:{field}={}", value.to_string()));
    };
    let caches = [
        (0, profile.cache.l1d),
        (2, profile.cache.l2),
        (3, profile.cache.l3),
    ];
    let mut expect_caches = |leaf: &str, ways: &str, size: &str| {
        for (number, level) in caches {
            expect(&format!("{leaf}/{number}"), ways, &level.ways);
            expect(&format!("{leaf}/{number}"), size, &(level.kib * 1024));
        }
    };
    match (&x86.amd_core, &x86.intel_core) {
        (Some(_), _) => expect_caches("0x8000001d", "number of ways", "(synth size)"),
        (_, Some(_)) => expect_caches("4", "ways of associativity", "(size synth)"),
        _ => {}
    }
    if let Some(cpu) = x86.cpu {
        expect("1/eax", "(family synth)", &cpu.family);
        expect("1/eax", "(model synth)", &cpu.model);
    }
    if let Some(core) = &x86.amd_core {
        expect(
            "0x80000001/ecx",
            "core performance counter extensions",
            &true,
        );
        expect(
            "0x80000022",
            "AMD performance monitoring V2",
            &core.perfmon_v2,
        );
        expect("0x80000022", "number of core perf ctrs", &core.counters);
        expect("0x80000005/ecx", "size (KB)", &profile.cache.l1d.kib);
        expect("0x80000006/ecx", "size (KB)", &profile.cache.l2.kib);
        expect(
            "0x80000006/edx",
            "size (in 512KB units)",
            &(profile.cache.l3.kib / 512),
        );
    }
    if let Some(uncore) = &x86.amd_uncore {
        expect(
            "0x80000001/ecx",
            "NB/DF performance counter extensions",
            &true,
        );
        expect(
            "0x80000001/ecx",
            "LLC performance counter extensions",
            &true,
        );
        expect("0x80000022", "number of avail Northbridge perf ctrs", &16);
        expect(
            "0x80000022",
            "number of available UMC PMCs",
            &(4 * uncore.channels),
        );
        expect(
            "0x80000022",
            "active UMCs bitmask",
            &format!("{:#x}", (1u64 << uncore.channels) - 1),
        );
    }
    if let Some(core) = &x86.intel_core {
        expect("0xa", "version ID", &4);
        expect(
            "0xa",
            "number of counters per logical processor",
            &core.counters,
        );
        expect("0xa", "number of contiguous fixed counters", &3);
        expect("0xa", "bit width of counter", &48);
        expect("0xa", "bit width of fixed counters", &48);
        expect("0xa", "instruction retired event", &"available");
        expect("0xa", "last-level cache miss event", &"available");
        expect("0xa", "branch mispred retired event", &"not available");
    }
    if let Some(rdt) = x86.rdt {
        expect("7", "RDT-CMT/PQoS cache monitoring", &true);
        expect("7", "RDT-CAT/PQE cache allocation", &(rdt.classes > 0));
        expect("0xf/0", "Maximum range of RMID", &(rdt.rmids - 1));
        expect("0xf/1", "Maximum range of RMID", &(rdt.rmids - 1));
        expect("0xf/1", "Counter width", &rdt.counter_bits);
        expect(
            "0xf/1",
            "Conversion factor from IA32_QM_CTR to bytes",
            &rdt.unit_bytes,
        );
        if rdt.classes > 0 {
            expect(
                "0x10/1",
                "length of capacity bit mask",
                &profile.cache.l3.ways,
            );
            expect("0x10/1", "highest COS number supported", &(rdt.classes - 1));
        }
    }
    fields
}

/// A guest with the witnesses of `arch`.
fn equipped(arch: &'static str, pmu: &'static str) -> Result<Boot, Failed> {
    let packages: &[&str] = match arch {
        "x86_64" => &["binutils", "cpuid"],
        "aarch64" => &["binutils"],
        // For a test that is a script, which the usual image leaves out of `linux-perf`.
        _ => &[
            "binutils",
            "bash",
            "coreutils",
            "findutils",
            "linux-perf/bookworm-backports",
        ],
    };
    let mut options: Vec<String> = packages
        .iter()
        .map(|name| format!("--package={name}"))
        .collect();
    if arch != "s390x" {
        options.push(format!("--copy={}:/selftests", selftests(arch)?.display()));
    } else if pmu != "none" {
        // Fewer samples for a frequency: one case starts objdump for each.
        options.push("--set=s390.sampling.cpu_speed=4000".to_owned());
    }
    Ok(Boot::new(arch, pmu).kernel("6.12").cpus(2).options(options))
}

fn testify(arch: &'static str, pmu: &'static str, script: &str) -> Result<(), Failed> {
    let fields = cpuid_fields(&Profile::load(pmu, &[])?);
    let fields: Vec<&str> = fields.iter().map(String::as_str).collect();
    equipped(arch, pmu)?.run(script, &fields).map(drop)
}

/// A check that passes without a PMU is no witness.
fn fail_without_a_pmu(arch: &'static str, script: &str) -> Result<(), Failed> {
    let run = equipped(arch, "none")?.attempt(script, &[])?;
    let passed = |line: &str| line.starts_with("ok ") && !line.starts_with("ok clean-log");
    let all_failed = run.stdout.ends_with("finished\n") && !run.stdout.lines().any(passed);
    ensure!(all_failed, "{}{}", run.stdout, run.stderr);
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    if !full() {
        return Vec::new();
    }
    let guests = [
        ("x86_64", "amd-zen4", "witnesses/amd.sh"),
        ("x86_64", "intel-arch", "witnesses/intel.sh"),
        ("aarch64", "arm-pmuv3", "witnesses/arm.sh"),
        ("s390x", "s390-z15", "witnesses/s390.sh"),
    ];
    let trials = guests.into_iter().flat_map(|(arch, pmu, script)| {
        let name = format!("witnesses::{pmu}");
        let control = Trial::test(format!("{name}::fail_without_a_pmu"), move || {
            fail_without_a_pmu(arch, script)
        });
        // The control tests the checks, not the product, so only a change to them calls for it.
        [
            Trial::test(name, move || testify(arch, pmu, script)),
            control.with_ignored_flag(true),
        ]
    });
    trials.collect()
}
