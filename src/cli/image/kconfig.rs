//! The configuration that a kernel needs, from `images/kconfig.toml`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use serde::Deserialize;
use toml::Value;

use crate::cli::options::Target;
use crate::profile::Arch;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Needs {
    common: Vec<String>,
    machines: BTreeMap<Arch, Vec<String>>,
    drivers: BTreeMap<String, Vec<String>>,
}

static NEEDS: LazyLock<Needs> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../images/kconfig.toml")).expect("the tests load it")
});

/// The lines of a config fragment for `target`.
pub fn fragment(target: &Target) -> Vec<String> {
    let profile = Value::try_from(&target.profile).expect("a profile holds only what TOML can");
    let has = |table: &str| {
        table
            .split('.')
            .try_fold(&profile, |value, key| value.get(key))
            .is_some()
    };
    let drivers = NEEDS
        .drivers
        .iter()
        .filter(|(table, _)| has(table))
        .flat_map(|(_, options)| options);
    let options: BTreeSet<&String> = NEEDS
        .common
        .iter()
        .chain(&NEEDS.machines[&target.arch])
        .chain(drivers)
        .collect();
    let line = |option: &String| {
        format!(
            "CONFIG_{option}{}",
            if option.contains('=') { "" } else { "=y" }
        )
    };
    options.into_iter().map(line).collect()
}

/// An option that the driver of the device in that table of a profile needs, and `config` turns off.
pub fn lacking(config: &str, table: &str) -> Option<String> {
    let mut options = NEEDS.drivers[table]
        .iter()
        .map(|option| format!("CONFIG_{option}"));
    options.find(|option| {
        config
            .lines()
            .any(|line| line == format!("# {option} is not set"))
    })
}
