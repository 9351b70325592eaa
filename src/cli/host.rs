//! What this host is, and which programs it has.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::profile::Arch;

/// The host's architecture.
pub fn arch() -> Result<Arch> {
    let name = env::consts::ARCH;
    name.parse()
        .ok()
        .with_context(|| format!("{name} hosts are not supported"))
}

/// Where the program `name` is on `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}
