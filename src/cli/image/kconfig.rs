//! The configuration that a kernel needs, from `images/kconfig.toml`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use serde::Deserialize;
use toml::Value;

use super::config::Config;
use crate::cli::target::Target;
use crate::profile::Arch;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Needs {
    common: Vec<String>,
    root: Vec<String>,
    machines: BTreeMap<Arch, Vec<String>>,
    drivers: BTreeMap<String, Vec<String>>,
}

static NEEDS: LazyLock<Needs> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../images/kconfig.toml")).expect("the tests load it")
});

/// The options that `--root` needs on `arch`.
fn for_root(arch: Arch) -> impl Iterator<Item = &'static String> {
    (NEEDS.root.iter()).filter(move |option| arch != Arch::S390x || *option != "VIRTIO_PCI")
}

/// Refuses a kernel whose `config` cannot mount `--root`.
pub fn check_root(config: &Config, arch: Arch) -> Result<()> {
    let options = for_root(arch).map(|option| format!("CONFIG_{option}"));
    let lacking: Vec<_> = options.filter(|option| !config.is_on(option)).collect();
    ensure!(
        lacking.is_empty(),
        "--root needs a kernel with {}; `vpmu kconfig --root` prints a whole fragment",
        lacking.join(", ")
    );
    Ok(())
}

/// The lines of a config fragment for `target`, with or without what `--root` needs.
pub fn fragment(target: &Target, root: bool) -> Vec<String> {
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
        .chain(for_root(target.arch).filter(|_| root))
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
pub fn lacking(config: &Config, table: &str) -> Option<String> {
    let mut options = NEEDS.drivers[table]
        .iter()
        .map(|option| format!("CONFIG_{option}"));
    options.find(|option| config.is_off(option))
}
