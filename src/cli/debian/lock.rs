//! Lock files, which pin packages by their hashes. They stand in for the mirror's signed indexes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Package, Remote};
use crate::cli::stored;

const FORMAT: &str = "vpmu-lock/1";
/// More than any package needs. A download is held in memory.
const SIZE_LIMIT: u64 = 4 << 30;

#[derive(Deserialize, Serialize)]
struct Contents {
    format: String,
    pins: Vec<Pin>,
}

/// What some packages came to, with their dependencies.
#[derive(Deserialize, Serialize)]
struct Pin {
    /// Debian's name for the architecture.
    arch: String,
    /// The packages that were asked for, each as `NAME/SUITE`.
    wanted: Vec<String>,
    packages: Vec<Package>,
}

/// The file of `--lock`.
pub struct Lock {
    path: PathBuf,
    contents: Contents,
    may_grow: bool,
    is_saved: bool,
}

impl Lock {
    /// The lock at `path`, which has to pin all that a run needs.
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        ensure!(
            path.exists(),
            "--lock {name} does not exist; `vpmu fetch` writes it with the same options"
        );
        let read = || {
            let contents: Contents = stored::read(path, FORMAT)?;
            for package in contents.pins.iter().flat_map(|pin| &pin.packages) {
                check(&package.file).with_context(|| format!("package {:?}", package.name))?;
            }
            anyhow::Ok(contents)
        };
        Ok(Self {
            path: path.to_owned(),
            contents: read().with_context(|| format!("cannot use --lock {name}"))?,
            may_grow: false,
            is_saved: true,
        })
    }

    /// The lock at `path`, or a new one, to which what it lacks will be added.
    pub fn extend(path: &Path) -> Result<Self> {
        if path.exists() {
            return Ok(Self {
                may_grow: true,
                ..Self::read(path)?
            });
        }
        stored::check("--lock", path)?;
        Ok(Self {
            path: path.to_owned(),
            contents: Contents {
                format: FORMAT.to_owned(),
                pins: Vec::new(),
            },
            may_grow: true,
            is_saved: false,
        })
    }

    /// The packages for `wanted`. If they are not pinned yet and may be, `resolve` finds them.
    pub fn pinned(
        &mut self,
        arch: &str,
        wanted: &[String],
        resolve: impl FnOnce() -> Result<Vec<Package>>,
    ) -> Result<Vec<Package>> {
        let pins = &mut self.contents.pins;
        if wanted.is_empty() {
            return Ok(Vec::new());
        } else if let Some(pin) = pins
            .iter()
            .find(|it| it.arch == arch && it.wanted == wanted)
        {
            return Ok(pin.packages.clone());
        }
        ensure!(
            self.may_grow,
            "--lock {} does not pin {} for {arch}; `vpmu fetch` adds that with the same options",
            self.path.display(),
            wanted.join(", ")
        );
        let packages = resolve()?;
        pins.push(Pin {
            arch: arch.to_owned(),
            wanted: wanted.to_vec(),
            packages: packages.clone(),
        });
        self.is_saved = false;
        Ok(packages)
    }

    /// Writes the file, unless it has everything already.
    pub fn save(&self) -> Result<()> {
        if self.is_saved {
            return Ok(());
        }
        let text = serde_json::to_string_pretty(&self.contents)?;
        stored::replace(&self.path, |out| Ok(writeln!(out, "{text}")?))
    }
}

/// The hash names a file in the cache, and the path goes into an address.
fn check(file: &Remote) -> Result<()> {
    let is_hex = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    ensure!(
        file.sha256.len() == 64 && file.sha256.bytes().all(is_hex),
        "its sha256 is not 64 lower-case hexadecimal digits"
    );
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "+-._~".contains(c);
    let is_name = |part: &str| !part.starts_with('.') && part.chars().all(is_plain);
    ensure!(
        file.path.starts_with("pool/") && file.path.split('/').all(is_name),
        "its path is not one in a mirror's pool"
    );
    ensure!(file.size <= SIZE_LIMIT, "its size is over 4 GiB");
    Ok(())
}
