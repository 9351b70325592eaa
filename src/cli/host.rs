//! What this host is, and which programs it has.

use anyhow::{Context, Result, ensure};

use crate::profile::Arch;

/// A program, and the Debian package that has it.
pub type Program = (String, String);

/// The host's architecture.
pub fn arch() -> Result<Arch> {
    let name = std::env::consts::ARCH;
    name.parse()
        .ok()
        .with_context(|| format!("{name} hosts are not supported"))
}

/// What the names of the GNU tools for `target` start with.
pub fn cross_prefix(target: Arch) -> String {
    match arch() {
        Ok(own) if own == target => String::new(),
        _ => format!("{target}-linux-gnu-"),
    }
}

/// The C compiler for `target`. Debian's recommends the C library.
pub fn compiler(target: Arch) -> Program {
    let prefix = cross_prefix(target);
    let package = format!("gcc-{prefix}").replace('_', "-");
    (prefix + "gcc", package.trim_end_matches('-').to_owned())
}

/// Says how to get those of `programs` that are not on `PATH`.
pub fn require(programs: impl IntoIterator<Item = Program>) -> Result<()> {
    let missing = (programs.into_iter()).filter(|(name, _)| which::which(name).is_err());
    let (names, packages): (Vec<String>, Vec<String>) = missing.unzip();
    ensure!(
        names.is_empty(),
        "PATH lacks {}; on Debian, run `apt-get install {}`",
        names.join(", "),
        packages.join(" ")
    );
    Ok(())
}
