//! Resource monitoring and allocation, as resctrl and `pqos` see them.

use libtest_mimic::{Failed, Trial};

use crate::harness::{Boot, KERNELS, full, matrix};
use crate::kvm::nested;

/// The profile's numbers of RMIDs and classes.
fn sizes(boot: &Boot) -> [&'static str; 2] {
    match boot.pmu {
        "intel-arch" => ["64", "16"],
        _ => ["256", "0"],
    }
}

fn over_the_model(boot: Boot) -> Result<(), Failed> {
    let [rmids, classes] = sizes(&boot);
    // 175 sweeps of 96 MiB pass the 16 GiB at which Intel's 24 bits wrap.
    let passes = if boot.pmu == "intel-arch" { "175" } else { "4" };
    let run = boot.run("resctrl/model.sh", &[rmids, classes, passes])?;
    run.expect_provenance("l3-occupancy", "modelled")?;
    run.expect_provenance("memory-bandwidth", "modelled")
}

fn on_kvm(boot: Boot, source: &str, bandwidth: &str) -> Result<(), Failed> {
    let [rmids, _] = sizes(&boot);
    let run = boot.run("resctrl/kvm.sh", &[rmids, source])?;
    run.expect_provenance("l3-occupancy", "unavailable")?;
    run.expect_provenance("memory-bandwidth", bandwidth)
}

fn pqos(boot: Boot) -> Result<(), Failed> {
    let boot = boot.options(["--package", "intel-cmt-cat"]);
    boot.run("resctrl/pqos.sh", &[]).map(drop)
}

pub fn trials() -> Vec<Trial> {
    let boot = |pmu| Boot::new("x86_64", pmu);
    let mut trials = matrix(
        "resctrl::pqos",
        &boot("intel-arch"),
        &KERNELS,
        &[("6.12", 2)],
        pqos,
    );
    for (pmu, usual) in [("intel-arch", ("latest", 2)), ("amd-zen4", ("6.1", 1))] {
        let name = format!("resctrl::{pmu}");
        trials.extend(matrix(
            &name,
            &boot(pmu),
            &KERNELS,
            &[usual],
            over_the_model,
        ));
    }
    trials.extend(matrix(
        "resctrl::kvm::intel-arch",
        &nested("intel-arch", "perf", "patch"),
        &KERNELS,
        &[("6.1", 1)],
        |boot| on_kvm(boot, "perf", "modelled"),
    ));
    if full() {
        trials.push(Trial::test("resctrl::kvm::amd-zen2::runtime", || {
            on_kvm(
                nested("amd-zen2", "runtime", "patch"),
                "runtime",
                "unavailable",
            )
        }));
    }
    trials
}
