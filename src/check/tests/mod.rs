//! Each rule against its device: a driver that breaks it, and drivers that nearly do.

mod arm64;
mod s390;
mod x86;

use strum::VariantArray;

use super::*;
use crate::profile::Profile;

/// Where the tests' drivers are.
const PC: u64 = 0x1000;

fn load(profile: &str, overrides: &[&str]) -> Profile {
    let overrides: Vec<String> = overrides.iter().map(ToString::to_string).collect();
    Profile::load(profile, &overrides).unwrap()
}

/// The rules that were broken, each with how often.
fn broken(monitor: &Monitor) -> Vec<(Rule, u64)> {
    let findings = monitor.findings().into_iter();
    findings.map(|it| (it.rule, it.count)).collect()
}

#[derive(Clone, Default)]
struct Tape(Arc<Mutex<Vec<Entry>>>);

impl Trace for Tape {
    fn record(&self, _: usize, entry: Entry) {
        lock(&self.0).push(entry);
    }

    fn flush(&self) {}
}

#[test]
fn every_rule_fits_a_builtin_profile_and_is_in_the_manual() {
    let names = crate::profile::builtin_names().filter(|name| *name != "host");
    let profiles: Vec<_> = names.map(|name| load(name, &[])).collect();
    for rule in Rule::VARIANTS {
        assert!(profiles.iter().any(|profile| rule.fits(profile)), "{rule}");
        assert!(!rule.fits(&load("none", &[])), "{rule}");
        assert!(
            include_str!("../../../docs/rules.md").contains(&format!("| `{rule}` |")),
            "{rule}"
        );
    }
}
