//! Kernels, guest userlands and QEMU, built from Debian's packages into the cache.

mod build;
mod build_folder;
mod catalog;
pub mod initramfs;
pub mod kconfig;
pub mod kernel;
mod linked;
mod modules;
pub mod qemu;
pub mod rig;
mod tree;

use std::collections::HashMap;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::cache::{Cache, sha256};
use super::debian::{Archive, Package};
use crate::profile::Arch;
use catalog::{CATALOG, Selection};
use tree::Tree;

/// Raise this when the same recipe gives a different folder, so that old ones are not used.
const LAYOUT: u32 = 1;
const MANIFEST: &str = "packages.json";

/// A package that went into an image.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Version {
    /// The package's name.
    pub name: String,
    /// Debian's version of it.
    pub version: String,
}

/// A folder in the cache, built from packages.
#[derive(Clone)]
pub struct Image {
    /// Where it is.
    pub folder: PathBuf,
}

impl Image {
    /// The packages that it was built from.
    pub fn packages(&self) -> Result<Vec<Version>> {
        let path = self.folder.join(MANIFEST);
        let read = || Ok::<_, anyhow::Error>(serde_json::from_slice(&fs::read(&path)?)?);
        read().with_context(|| format!("cannot read {}; delete its folder", path.display()))
    }
}

/// Finds images in the cache, and builds those that are missing.
pub struct Images<'a> {
    cache: &'a Cache,
    archives: HashMap<&'static str, Archive<'a>>,
}

impl<'a> Images<'a> {
    /// The images in `cache`.
    pub fn new(cache: &'a Cache) -> Self {
        Self {
            cache,
            archives: HashMap::new(),
        }
    }

    /// The root file system for `arch`, with the whole of each package in `extra`.
    pub fn userland(&mut self, arch: Arch, extra: &[String]) -> Result<Image> {
        let port = CATALOG.port(arch);
        let qualify = |name: &String| {
            if name.contains('/') {
                name.clone()
            } else {
                format!("{name}/{}", port.suite)
            }
        };
        let mut extra: Vec<_> = extra.iter().map(qualify).collect();
        extra.sort();
        extra.dedup();
        let recipe = (
            &port.packages,
            &extra,
            &CATALOG.userland,
            &CATALOG.never,
            &CATALOG.omit,
        );
        self.image("userland", arch, &recipe, |archive, folder| {
            let whole = archive.resolve(&extra, |name| !CATALOG.never.matches(name))?;
            let (mut tree, mut packages) =
                select(archive, "perf", &port.packages, &CATALOG.userland)?;
            archive.unpack("packages", &whole, |member| {
                tree.add_member(member, |path| CATALOG.omit.matches(path))
            })?;
            packages.retain(|package| whole.iter().all(|other| other.name != package.name));
            packages.extend(whole);
            initramfs::add_skeleton(&mut tree);
            tree.write_cpio(fs::File::create(folder.join(initramfs::USERLAND))?)?;
            Ok(packages)
        })
    }

    /// The image that `recipe` describes. `build` fills its folder and says from which packages.
    fn image(
        &mut self,
        kind: &str,
        arch: Arch,
        recipe: &dyn Debug,
        build: impl FnOnce(&mut Archive, &Path) -> Result<Vec<Package>>,
    ) -> Result<Image> {
        let name = format!(
            "images/{kind}-{arch}-{:.12}",
            sha256(format!("{LAYOUT} {recipe:?}"))
        );
        let folder = self.cache.get(&name, |folder| {
            let debian = CATALOG.port(arch).debian.as_str();
            let archive = self
                .archives
                .entry(debian)
                .or_insert_with(|| Archive::new(self.cache, debian));
            fs::create_dir(folder)?;
            let packages = build(archive, folder)?.into_iter();
            let versions: Vec<_> = packages
                .map(|Package { name, version, .. }| Version { name, version })
                .collect();
            Ok(fs::write(
                folder.join(MANIFEST),
                serde_json::to_vec_pretty(&versions)?,
            )?)
        })?;
        Ok(Image { folder })
    }
}

/// Where the program `name` is on `PATH`.
fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

/// The files that `selection` picks from `roots` and their dependencies, and those packages.
fn select(
    archive: &mut Archive,
    label: &str,
    roots: &[String],
    selection: &Selection,
) -> Result<(Tree, Vec<Package>)> {
    let packages = archive.resolve(roots, |name| {
        !CATALOG.never.matches(name) && !selection.skip.matches(name)
    })?;
    let mut tree = Tree::default();
    archive.unpack(label, &packages, |member| {
        tree.add_member(member, |path| CATALOG.omit.matches(path))
    })?;
    tree.prune(|path| selection.files.matches(path))?;
    Ok((tree, packages))
}
