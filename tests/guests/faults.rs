//! Each fault against a stock driver, judged by the fault's own declaration.

use libtest_mimic::{Failed, Trial};
use vpmu::fault::{Case, FAULTS};
use vpmu::profile::Profile;

use crate::harness::{Boot, ensure, full};

const PROFILES: [(&str, &str); 6] = [
    ("x86_64", "amd-zen2"),
    ("x86_64", "amd-zen4"),
    ("x86_64", "intel-arch"),
    ("aarch64", "arm-pmuv3"),
    ("aarch64", "apple-m1"),
    ("s390x", "s390-z15"),
];

/// The trials that run by default: one for each architecture.
const USUAL: [(&str, &str); 3] = [
    ("amd-zen4", "reserved-status"),
    ("arm-pmuv3", "spurious-pmi"),
    ("s390-z15", "sample-loss"),
];

fn declared(boot: Boot, case: &Case) -> Boot {
    let variables = case.environment().into_iter();
    boot.options(variables.map(|variable| format!("--env={variable}")))
}

fn driver_copes(boot: Boot, fault: &str, case: &Case) -> Result<(), Failed> {
    let run = declared(boot.options(["--fault", fault]), case).run(case.script, &[])?;
    let strikes = run.reported(&format!("/faults/{fault}"))?;
    ensure!(strikes > 0, "the fault never struck");
    let findings = run.report["findings"].as_array().into_iter().flatten();
    for finding in findings.filter(|finding| finding["severity"] == "error") {
        let expected = case.findings.iter().any(|rule| finding["rule"] == *rule);
        ensure!(expected, "undeclared finding {finding}");
    }
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (arch, pmu) in PROFILES {
        let profile = Profile::load(pmu, &[]).expect("it is built in");
        for fault in FAULTS {
            if !full() && !USUAL.contains(&(pmu, fault.name)) {
                continue;
            }
            for case in fault.cases_for(&profile) {
                let name = format!("faults::{pmu}::{}::{}", fault.name, case.script);
                trials.push(Trial::test(name, move || {
                    driver_copes(Boot::new(arch, pmu), fault.name, case)
                }));
            }
        }
    }
    trials
}
