//! The x86 core PMUs under TCG.

use libtest_mimic::{Failed, Trial};

use crate::harness::{Boot, KERNELS, Run, ensure, matrix, sampling_fails_without_a_pmu};

fn amd_core(boot: Boot) -> Result<(), Failed> {
    let version = if boot.pmu == "amd-zen4" { "2" } else { "0" };
    let run = boot.run("amd_core/exact.sh", &[version])?;
    expect_exact_core(&run)?;
    run.expect_provenance("branch-misses", "unavailable")
}

/// The report agrees with a guest that ran `check_exact_core`.
pub fn expect_exact_core(run: &Run) -> Result<(), Failed> {
    run.expect_interrupt_per_sample()?;
    let (taken, delivered) = (
        run.fact("interrupts"),
        run.reported("/interrupts/delivered")?,
    );
    ensure!(
        taken == delivered,
        "the guest took {taken} of {delivered} interrupts"
    );
    run.expect_provenance("instructions", "exact")?;
    run.expect_provenance("branches", "exact")?;
    run.expect_provenance("cycles", "modelled")
}

pub fn trials() -> Vec<Trial> {
    let boot = |pmu| Boot::new("x86_64", pmu);
    let mut trials = vec![sampling_fails_without_a_pmu("x86_64", "cycles:u")];
    trials.extend(matrix(
        "amd-zen2",
        &boot("amd-zen2"),
        &KERNELS,
        &[("6.1", 1)],
        amd_core,
    ));
    trials.extend(matrix(
        "amd-zen4",
        &boot("amd-zen4"),
        &KERNELS,
        &[("latest", 2)],
        amd_core,
    ));
    trials
}
