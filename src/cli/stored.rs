//! The files that users keep: baselines, lock files and profiles of their programs.

use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::profile::input;

/// Far more than a baseline or a lock file needs.
const LIMIT_MIB: u64 = 16;

#[derive(Deserialize)]
struct Head {
    format: String,
}

/// Reads a JSON file whose key `format` is `format`, which is a kind and a version: `vpmu-lock/1`.
pub fn read<T: DeserializeOwned>(path: &Path, format: &str) -> Result<T> {
    let text = &input::text(path, LIMIT_MIB)?;
    ensure!(!text.trim().is_empty(), "it is empty");
    let found = serde_json::from_str::<Head>(text)
        .with_context(|| format!("it is not JSON in the format {format}"))?
        .format;
    ensure!(
        found == format,
        "its format is {found:?}, and this vpmu reads {format}"
    );
    Ok(serde_json::from_str(text)?)
}

/// The file that `path` leads to, if there is one.
fn target(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|_| std::path::absolute(path))
}

/// Finds out before a long run that the file for `option` has no folder to go in.
pub fn check_folder(option: &str, path: &Path) -> Result<()> {
    let has_folder = std::path::absolute(path)?
        .parent()
        .is_some_and(Path::is_dir);
    ensure!(
        has_folder,
        "the folder for {option} {} does not exist",
        path.display()
    );
    Ok(())
}

/// Finds out before a long run that the file for `option` cannot be replaced.
pub fn check(option: &str, path: &Path) -> Result<()> {
    check_folder(option, path)?;
    let check = || {
        let path = target(path)?;
        ensure!(!path.exists() || path.is_file(), "it is no regular file");
        Ok(tempfile::tempfile_in(path.parent().unwrap_or(&path))?)
    };
    check().with_context(|| format!("cannot write {option} {}", path.display()))?;
    Ok(())
}

/// Replaces the file at `path` with what `fill` writes, or else leaves it as it was.
pub fn replace(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let replace = || {
        let path = target(path)?;
        let mode = path.metadata().map(|found| found.permissions());
        let mut file = tempfile::Builder::new()
            .permissions(mode.unwrap_or(Permissions::from_mode(0o666)))
            .tempfile_in(path.parent().unwrap_or(&path))?;
        let mut out = BufWriter::new(&mut file);
        fill(&mut out)?;
        out.flush()?;
        drop(out);
        file.as_file().sync_data()?;
        file.persist(path)?;
        anyhow::Ok(())
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}
