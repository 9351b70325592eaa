//! The embedded `guest-tests/`, laid out in the cache with the workload compiled.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, DirEntry, include_dir};

use crate::cli::cache::{Cache, sha256};
use crate::cli::host;
use crate::profile::Arch;

static GUEST_TESTS: Dir = include_dir!("$CARGO_MANIFEST_DIR/guest-tests");

/// A tree to copy over a guest's root.
pub fn tree(cache: &Cache, arch: Arch) -> Result<PathBuf> {
    let name = format!("tests/{arch}-{:.12}", sha256(contents(&GUEST_TESTS)));
    cache.get(&name, |root| build(root, arch))
}

fn build(root: &Path, arch: Arch) -> Result<()> {
    let (scripts, programs) = (root.join("guest-tests"), root.join("usr/bin"));
    fs::create_dir_all(&scripts)?;
    fs::create_dir_all(&programs)?;
    GUEST_TESTS.extract(&scripts)?;

    let (compiler, package) = host::compiler(arch);
    host::require([(compiler.clone(), package)]).context("the tests need a C compiler")?;
    let sources = GUEST_TESTS
        .get_dir("workload")
        .into_iter()
        .flat_map(Dir::files)
        .map(|file| file.path());
    let output = Command::new(&compiler)
        .current_dir(&scripts)
        .args(["@workload/options", "-o"])
        .arg(programs.join("workload"))
        .args(sources.filter(|path| path.extension().is_some_and(|extension| extension == "c")))
        .output()
        .with_context(|| format!("cannot run {compiler}"))?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{compiler} cannot build the tests' static workload:\n{message}"
    );
    Ok(())
}

/// Every name and file in `folder`, to tell one version of it from another.
fn contents(folder: &Dir) -> Vec<u8> {
    let each = folder.entries().iter().map(|entry| match entry {
        DirEntry::Dir(folder) => contents(folder),
        DirEntry::File(file) => {
            [file.path().as_os_str().as_encoded_bytes(), file.contents()].concat()
        }
    });
    each.collect::<Vec<_>>().concat()
}
