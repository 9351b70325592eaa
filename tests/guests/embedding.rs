//! What another VMM relies on, under stock kernels in the nested rig: snapshots, and a PMU that
//! follows the VMM's CPUID. All are slow, so by default `tests/kvm` stands in for them.

use std::collections::BTreeSet;

use libtest_mimic::{Failed, Trial};

use crate::harness::{Boot, KERNELS, ensure, full, matrix};
use crate::kvm::nested;

/// A guest on two vCPUs that samples cycles, and is moved as `vpmu.migrate` says.
fn migrates(boot: Boot, moves: &str, cycles: &str) -> Result<(), Failed> {
    let boot = (boot.cpus(2)).options([format!("--append=vpmu.migrate={moves}")]);
    let steady = if cycles == "measured" { "steady" } else { "" };
    let run = boot.run("kvm/migrate.sh", &["8000009", "1200000000", steady])?;

    // Nothing but the recording interrupts, so each move fell within it.
    run.expect_interrupt_per_sample()?;
    run.expect_provenance("cycles", cycles)?;
    let processes = |deed: &str| -> BTreeSet<&str> {
        let lines = run.stderr.lines();
        lines.filter_map(|line| line.strip_suffix(deed)).collect()
    };
    let (saved, restored) = (
        processes(" saved the machine"),
        processes(" restored the machine"),
    );
    let (count, all) = (moves.split(',').count(), saved.union(&restored).count());
    ensure!(
        [saved.len(), restored.len(), all] == [count, count, count + 1],
        "not {count} moves:\n{}",
        run.stderr
    );
    Ok(())
}

fn follows_the_template(boot: Boot, model: &str, events: &str) -> Result<(), Failed> {
    let run = boot.run("intel_core/template.sh", &[model, events])?;
    run.expect_interrupt_per_sample()?;
    run.expect_provenance("instructions", "measured")
}

pub fn trials() -> Vec<Trial> {
    let arm64 = |pmu| Boot::new("aarch64", pmu).options(["--accel=nested-kvm"]);
    let gicv2 = ["--qemu-arg=-machine", "--qemu-arg=gic-version=2"];
    let (once, twice, away) = ("300:perf", "150:perf,400:perf", "150:runtime,250:perf");
    let migrations = [
        ("host", nested("host", "perf", "patch"), once, "measured"),
        ("arm64-host", arm64("host"), twice, "measured"),
        (
            "amd-zen2-breakpoint",
            nested("amd-zen2", "perf", "breakpoint").kernel("6.1"),
            twice,
            "measured",
        ),
        (
            "intel-arch",
            nested("intel-arch", "perf", "patch").kernel("latest"),
            twice,
            "measured",
        ),
        (
            "other-source",
            nested("host", "perf", "patch"),
            away,
            "modelled",
        ),
        (
            "arm64-other-source-gicv2",
            arm64("arm-pmuv3").options(gicv2),
            away,
            "modelled",
        ),
        ("apple-m1", arm64("apple-m1"), once, "measured"),
    ];
    let migration = |(name, boot, moves, cycles): (&str, Boot, &'static str, &'static str)| {
        Trial::test(format!("migrate::{name}"), move || {
            migrates(boot, moves, cycles)
        })
    };
    let mut trials: Vec<Trial> = migrations
        .into_iter()
        .filter(|_| full())
        .map(migration)
        .collect();

    for (name, model, events) in [("haswell", "63", "Haswell"), ("skylake", "85", "Skylake")] {
        let boot = nested("host", "perf", "patch").options([format!("--append=vpmu.cpuid={name}")]);
        let test = move |boot| follows_the_template(boot, model, events);
        trials.extend(matrix(
            &format!("template::{name}"),
            &boot.cpus(2),
            &KERNELS,
            &[],
            test,
        ));
    }
    trials
}
