//! A kernel's `.config`.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};

use crate::profile::input;

const LIMIT_MIB: u64 = 16;

/// Its lines.
pub struct Config(HashSet<String>);

impl Config {
    /// Reads the file at `path`.
    pub fn read(path: &Path) -> Result<Self> {
        let text = input::text(path, LIMIT_MIB)
            .with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self(text.lines().map(|it| it.trim().to_owned()).collect()))
    }

    /// Whether it has `setting`, such as `CONFIG_SMP=y`.
    pub fn has(&self, setting: &str) -> bool {
        self.0.contains(setting)
    }

    /// Whether `option` is built in or a module.
    pub fn is_on(&self, option: &str) -> bool {
        self.has(&format!("{option}=y")) || self.has(&format!("{option}=m"))
    }

    /// Whether it says that `option` is off. It is silent about one that the kernel does not offer.
    pub fn is_off(&self, option: &str) -> bool {
        self.has(&format!("# {option} is not set")) || self.has(&format!("{option}=n"))
    }
}
