//! The arm64 KVM adapter and the reference VMM under stock kernels, in the nested rig.

use std::fs;
use std::process::Command;

use libtest_mimic::{Failed, Trial};

use crate::harness::{Boot, KERNELS, Run, VPMU, ensure, matrix};

fn nested(pmu: &'static str) -> Boot {
    Boot::new("aarch64", pmu).options(["--accel=nested-kvm"])
}

/// RCU answers this value with a WARN, and then ignores it.
fn warning(boot: Boot) -> Boot {
    boot.options(["--append=rcutree.rcu_fanout_leaf=1"])
}

fn apple(boot: Boot) -> Result<(), Failed> {
    let run = boot.run("arm64_kvm/apple.sh", &[])?;
    run.expect_interrupt_per_sample()?;
    run.expect_provenance("instructions", "measured")
}

fn measured(boot: Boot) -> Result<(), Failed> {
    let run = warning(boot).run("arm64_kvm/measured.sh", &[])?;
    run.expect_interrupt_per_sample()?;
    let expect = |event| run.expect_provenance(event, "measured");
    ["cycles", "instructions", "branches"]
        .into_iter()
        .try_for_each(expect)
}

fn modelled(boot: Boot) -> Result<(), Failed> {
    let run = warning(boot).run("arm64_kvm/modelled.sh", &[])?;
    run.expect_interrupt_per_sample()?;
    run.expect_provenance("cycles", "modelled")
}

/// By itself, the rig would leave the plugin out for a guest without a PMU.
fn none_on_a_host_with_a_pmu(boot: Boot) -> Result<(), Failed> {
    let arguments = Command::new("sh")
        .args([
            "-c",
            r#"eval "set -- $("$0" qemu-args --pmu arm-pmuv3)"; printf '%s\n' "$@""#,
            VPMU,
        ])
        .output()?;
    let arguments = String::from_utf8(arguments.stdout)?;
    ensure!(arguments.contains("-plugin\n"), "{arguments}");
    let boot = boot.options(arguments.lines().map(|word| format!("--qemu-arg={word}")));
    warning(boot).run("arm64_kvm/none.sh", &[]).map(drop)
}

fn an_unknown_kernel_is_refused_with_the_reason() -> Result<(), Failed> {
    let mut image = [0; 4096];
    image[0x10..0x18].copy_from_slice(&4096_u64.to_le_bytes());
    image[0x38..0x3c].copy_from_slice(b"ARM\x64");
    let kernel = tempfile::NamedTempFile::new()?;
    fs::write(&kernel, image)?;
    let boot = nested("host").kernel(&kernel.path().to_string_lossy());
    let Run { status, stderr, .. } = boot.attempt("none", &[])?;
    ensure!(
        status == Some(125) && stderr.contains("never reads ID_AA64DFR0_EL1"),
        "{status:?}\n{stderr}"
    );
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let refusal = an_unknown_kernel_is_refused_with_the_reason;
    let runtime_on_gicv2 = nested("arm-pmuv3").options([
        "--set=kvm.source=runtime",
        "--qemu-arg=-machine",
        "--qemu-arg=gic-version=2",
    ]);
    [
        vec![Trial::test("arm64-kvm::refusal", refusal)],
        matrix(
            "arm64-kvm::host",
            &nested("host"),
            &KERNELS,
            &[("6.12", 2)],
            measured,
        ),
        matrix(
            "arm64-kvm::runtime-gicv2",
            &runtime_on_gicv2,
            &["6.1"],
            &[],
            modelled,
        ),
        matrix(
            "arm64-kvm::none",
            &nested("none"),
            &["6.12"],
            &[],
            none_on_a_host_with_a_pmu,
        ),
        matrix(
            "arm64-kvm::apple-m1",
            &nested("apple-m1"),
            &["6.12"],
            &[],
            apple,
        ),
        matrix(
            "arm64-kvm::apple-m2",
            &nested("apple-m2"),
            &["6.12"],
            &[],
            apple,
        ),
    ]
    .into_iter()
    .flatten()
    .collect()
}
