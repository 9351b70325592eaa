//! Intel's architectural PMU.

use libtest_mimic::{Failed, Trial};

use crate::harness::{Boot, KERNELS, ensure, matrix};
use crate::kvm::nested;
use crate::x86::expect_exact_core;

fn exact(boot: Boot) -> Result<(), Failed> {
    // With page-table isolation, the plugin's traps and NMIs take other ways into the kernel.
    let isolated = (boot.kernel == "6.1").then_some("--append=pti=on");
    let boot = boot.options(isolated);
    expect_exact_core(&boot.run("intel_core/exact.sh", &[])?)
}

/// Of the two overflows, the second finds LVTPC masked.
fn pmi_masks_and_freezes(x2apic: bool) -> Result<(), Failed> {
    let boot = Boot::new("x86_64", "intel-arch").options(["--set=x86.cpu.model=0xfe"]);
    let boot = boot.options(if x2apic {
        // Outside KVM, Linux wants interrupt remapping for it.
        &[
            "--qemu-arg=-machine",
            "--qemu-arg=q35",
            "--qemu-arg=-device",
            "--qemu-arg=intel-iommu,eim=on",
        ][..]
    } else {
        &["--append=iomem=relaxed"]
    });
    let run = boot.run("intel_core/interrupt.sh", &[])?;
    ensure!(
        run.fact("x2apic") == u64::from(x2apic),
        "the APIC is in the other mode"
    );
    let interrupts = [
        run.reported("/interrupts/raised")?,
        run.reported("/interrupts/delivered")?,
    ];
    ensure!(interrupts == [2, 1], "{}", run.report);
    Ok(())
}

fn on_kvm(boot: Boot, source: &str) -> Result<(), Failed> {
    let run = boot.run("intel_core/kvm.sh", &[source])?;
    run.expect_interrupt_per_sample()?;
    match source {
        "perf" => run.expect_provenance("instructions", "measured"),
        _ => run.expect_provenance("cycles", "modelled"),
    }
}

pub fn trials() -> Vec<Trial> {
    let boot = Boot::new("x86_64", "intel-arch");
    let mut trials = matrix("intel-arch", &boot, &KERNELS, &[("6.12", 2)], exact);
    for (name, x2apic) in [("intel-arch::xapic", false), ("intel-arch::x2apic", true)] {
        trials.push(Trial::test(name, move || pmi_masks_and_freezes(x2apic)));
    }
    for (source, kernels) in [("perf", &KERNELS[..]), ("runtime", &KERNELS[1..2])] {
        let (name, boot) = (
            format!("intel-arch::kvm::{source}"),
            nested("intel-arch", source, "patch"),
        );
        trials.extend(matrix(&name, &boot, kernels, &[], |boot| {
            on_kvm(boot, source)
        }));
    }
    trials
}
