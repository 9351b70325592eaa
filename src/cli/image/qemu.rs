//! Finding a QEMU that can load the plugin.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::catalog::CATALOG;
use super::tree::Node;
use super::{Image, Images, Wanted, select};
use crate::cli::host;
use crate::profile::Arch;

/// The first QEMU with version 7 of the plugin API.
const OLDEST: Release = Release(11, 1);

#[derive(PartialEq, PartialOrd)]
struct Release(u32, u32);

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A system emulator.
pub struct Qemu {
    /// The program to run.
    pub program: PathBuf,
    /// Where it came from, unless it is the host's own.
    pub image: Option<Image>,
}

impl Qemu {
    /// The user's `program`, if it is recent enough.
    pub fn at(program: &Path) -> Result<Self> {
        let name = program.display();
        let output = Command::new(program)
            .arg("--version")
            .stdin(Stdio::null())
            .output();
        let output = output.with_context(|| format!("cannot run the QEMU {name}"))?;
        let release = release(&String::from_utf8_lossy(&output.stdout));
        let release = release.with_context(|| format!("{name} is not a QEMU system emulator"))?;
        ensure!(
            release >= OLDEST,
            "{name} is QEMU {release}, which is too old: vpmu needs QEMU {OLDEST} or later"
        );
        Ok(Self {
            program: program.to_owned(),
            image: None,
        })
    }

    /// The emulator for `arch` on `PATH`, if it is recent enough.
    pub fn on_host(arch: Arch) -> Result<Self> {
        let name = program_name(arch);
        Self::at(
            &which::which(&name)
                .ok()
                .with_context(|| format!("{name} is not on PATH"))?,
        )
    }
}

impl Images<'_> {
    /// The host's emulator for `arch` if that will do and no lock pins one, or else Debian's.
    pub fn qemu(&mut self, arch: Arch) -> Result<Qemu> {
        if self.lock.is_none()
            && let Ok(qemu) = Qemu::on_host(arch)
        {
            return Ok(qemu);
        }
        let recipe = (&CATALOG.qemu, &CATALOG.never, &CATALOG.omit);
        let wanted: Wanted = (&CATALOG.qemu.packages, &|name| CATALOG.qemu.follows(name));
        let image = self.image(
            "qemu",
            host::arch()?,
            &recipe,
            [wanted],
            |archive, [packages], folder| {
                let mut tree = select(archive, "QEMU", packages, &CATALOG.qemu)?;
                for name in [Arch::X86_64, Arch::Aarch64, Arch::S390x].map(program_name) {
                    let script = launcher(&name, &tree.loader(&format!("usr/bin/{name}"))?);
                    tree.insert(&name, Node::File(0o755, script.into()));
                }
                tree.write_folder(folder)
            },
        )?;
        Ok(Qemu {
            program: image.folder.join(program_name(arch)),
            image: Some(image),
        })
    }
}

fn program_name(arch: Arch) -> String {
    format!("qemu-system-{arch}")
}

/// A script that runs QEMU on its own C library, so that it works on any distribution.
fn launcher(name: &str, loader: &str) -> String {
    let libraries = loader.rsplit_once('/').map_or("", |(folder, _)| folder);
    format!(
        r#"#!/bin/sh
root=${{0%/*}}
export QEMU_MODULE_DIR="$root/{libraries}/qemu"
exec "$root/{loader}" --library-path '$ORIGIN/../../{libraries}' "$root/usr/bin/{name}" \
    -L "$root/usr/share/qemu" -L "$root/usr/share/seabios" "$@"
"#
    )
}

/// The release in text such as `QEMU emulator version 11.1.4 (Debian ...)`.
fn release(text: &str) -> Option<Release> {
    let mut numbers = text
        .strip_prefix("QEMU emulator version ")?
        .split(|c: char| !c.is_ascii_digit());
    Some(Release(
        numbers.next()?.parse().ok()?,
        numbers.next()?.parse().ok()?,
    ))
}
