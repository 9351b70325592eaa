//! The broker and the sandbox, with tenants in the nested rig.

use std::fs;

use libtest_mimic::{Failed, Trial};

use crate::cloud;
use crate::harness::{Run, ensure, full};

/// Runs a host's script, after which the second tenant's report must give those provenances.
fn host(script: &str, arguments: &[&str], events: &[(&str, &str)]) -> Result<(), Failed> {
    let out = tempfile::tempdir()?;
    let boot = cloud::host()?.options([format!("--out={}", out.path().display())]);
    let run = boot.run(script, arguments)?;
    ensure!(!run.stdout.contains("FAIL"), "{}", run.stdout);
    let report = serde_json::from_slice(&fs::read(out.path().join("second.json"))?)?;
    let tenant = Run { report, ..run };
    (events.iter()).try_for_each(|(event, provenance)| tenant.expect_provenance(event, provenance))
}

fn counters() -> Result<(), Failed> {
    let events = [
        ("instructions", "measured"),
        ("branch-misses", "unavailable"),
        ("branches", "unavailable"),
    ];
    host(
        "broker/counters.sh",
        if full() { &["sample"] } else { &[] },
        &events,
    )
}

fn neighbours() -> Result<(), Failed> {
    let events = [
        ("instructions", "measured"),
        ("uncore-l3-misses", "modelled"),
        ("l3-occupancy", "measured"),
    ];
    host("broker/neighbours.sh", &[], &events)
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![Trial::test("broker::counters", counters)];
    trials.extend(full().then(|| Trial::test("broker::neighbours", neighbours)));
    trials
}
