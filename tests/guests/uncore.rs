//! AMD's L3, data-fabric and memory-controller counters.

use libtest_mimic::{Failed, Trial};

use crate::harness::{Boot, KERNELS, full, matrix};
use crate::kvm::nested;

fn counters(boot: Boot, smt: bool) -> Result<(), Failed> {
    let family = if boot.pmu == "amd-zen2" { "17h" } else { "19h" };
    let boot = boot.options([format!("--set=x86.smt={smt}")]);
    let run = boot.run(
        "amd_uncore/counters.sh",
        &[family, if smt { "2" } else { "1" }],
    )?;
    for event in ["uncore-l3-misses", "memory-reads", "memory-bandwidth"] {
        run.expect_provenance(event, "modelled")?;
    }
    run.expect_provenance("amd_l3/r3fac/", "unavailable")
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (pmu, smt, usual) in [
        ("amd-zen2", false, &[("6.1", 2)][..]),
        ("amd-zen2", true, &[]),
        ("amd-zen4", false, &[]),
        ("amd-zen4", true, &[("latest", 2)]),
    ] {
        let name = format!("uncore::{pmu}::{}", if smt { "smt" } else { "no-smt" });
        // A lone vCPU has no sibling.
        let boot = Boot::new("x86_64", pmu).cpus(if smt { 2 } else { 1 });
        trials.extend(matrix(&name, &boot, &KERNELS, usual, move |boot| {
            counters(boot, smt)
        }));
    }
    if full() {
        for (pmu, smt, kernel, cpus) in [
            ("amd-zen2", true, "6.1", 2),
            ("amd-zen4", false, "6.1", 1),
            ("amd-zen4", true, "6.12", 2),
            ("amd-zen2", false, "6.12", 1),
            ("amd-zen4", false, "latest", 2),
            ("amd-zen2", false, "latest", 1),
        ] {
            let boot = nested(pmu, "perf", "patch").kernel(kernel).cpus(cpus);
            let name = format!("uncore::kvm::{pmu}::linux-{kernel}::{cpus}-vcpu");
            trials.push(Trial::test(name, move || counters(boot, smt)));
        }
    }
    trials
}
