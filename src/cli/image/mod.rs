//! Kernels, guest userlands and QEMU, built from Debian's packages into the cache.

pub mod build;
mod build_folder;
mod catalog;
mod config;
mod copy;
pub mod initramfs;
pub mod kconfig;
pub mod kernel;
mod linked;
mod modules;
pub mod new_root;
pub mod qemu;
pub mod rig;
mod settings;
mod tree;
pub mod userland;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::cache::{Cache, sha256};
use super::debian::lock::Lock;
use super::debian::{Archive, Package};
use super::options::RunOptions;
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

/// Some packages, each as `NAME/SUITE`, and which of their dependencies to follow.
type Wanted<'a> = (&'a [String], &'a dyn Fn(&str) -> bool);

/// Finds images in the cache, and builds those that are missing.
pub struct Images<'a> {
    cache: &'a Cache,
    archives: HashMap<&'static str, Archive<'a>>,
    offline: bool,
    /// Whether the images are for a guest with `--root`.
    for_root: bool,
    /// The packages to use in place of the mirror's newest.
    pub lock: Option<Lock>,
}

impl<'a> Images<'a> {
    /// The images in `cache` for a run with `options`.
    pub fn new(cache: &'a Cache, options: &RunOptions) -> Result<Self> {
        let lock = options.lock.as_deref().map(Lock::read).transpose()?;
        Ok(Self::with_lock(cache, options, lock))
    }

    /// The same, with `lock` in place of the one that `options` name.
    pub fn with_lock(cache: &'a Cache, options: &RunOptions, lock: Option<Lock>) -> Self {
        Self {
            cache,
            archives: HashMap::new(),
            offline: options.offline,
            for_root: options.root.is_some(),
            lock,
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
        let wanted: [Wanted; 2] = [
            (&port.packages, &|name| CATALOG.userland.follows(name)),
            (&extra, &|name| !CATALOG.never.matches(name)),
        ];
        let image = self.image(
            "userland",
            arch,
            &recipe,
            wanted,
            |archive, [base, whole], folder| {
                let mut tree = select(archive, "perf", base, &CATALOG.userland)?;
                archive.unpack("packages", whole, |member| {
                    tree.add_member(member, |path| CATALOG.omit.matches(path))
                })?;
                userland::add_skeleton(&mut tree);
                tree.write_cpio(fs::File::create(folder.join(userland::ARCHIVE))?)
            },
        )?;
        if self.for_root {
            new_root::unpack(self.cache, &image)?;
        }
        Ok(image)
    }

    /// The image that `recipe` describes. `build` fills its folder from the packages of each of
    /// `wanted`, where a later one replaces an earlier one of its name.
    fn image<const N: usize>(
        &mut self,
        kind: &str,
        arch: Arch,
        recipe: &dyn Debug,
        wanted: [Wanted; N],
        build: impl FnOnce(&Archive, &[Vec<Package>; N], &Path) -> Result<()>,
    ) -> Result<Image> {
        let debian = CATALOG.port(arch).debian.as_str();
        let archive = (self.archives.entry(debian))
            .or_insert_with(|| Archive::new(self.cache, debian, self.offline));
        let mut identity = format!("{LAYOUT} {recipe:?}");
        let mut sets = [const { Vec::new() }; N];
        if let Some(lock) = &mut self.lock {
            for (set, (roots, follow)) in sets.iter_mut().zip(wanted) {
                *set = lock.pinned(debian, roots, || archive.resolve(roots, follow))?;
                identity.extend(set.iter().map(|package| package.file.sha256.as_str()));
            }
        }
        let name = format!("images/{kind}-{arch}-{:.12}", sha256(identity));
        let folder = self.cache.get(&name, |folder| {
            if self.lock.is_none() {
                for (set, (roots, follow)) in sets.iter_mut().zip(wanted) {
                    *set = archive.resolve(roots, follow)?;
                }
            }
            fs::create_dir(folder)?;
            build(archive, &sets, folder)?;
            let packages = sets.into_iter().flatten();
            let by_name: BTreeMap<_, _> = packages.map(|it| (it.name, it.version)).collect();
            let versions: Vec<_> = (by_name.into_iter())
                .map(|(name, version)| Version { name, version })
                .collect();
            Ok(fs::write(
                folder.join(MANIFEST),
                serde_json::to_vec_pretty(&versions)?,
            )?)
        });
        let folder = match folder {
            Err(error) if self.offline => Err(error.context(format!(
                "the cache {} lacks {kind} for {arch}, which `vpmu fetch` gets with the same options",
                self.cache.root().display()
            ))),
            folder => folder,
        }?;
        Ok(Image { folder })
    }
}

/// The files that `selection` picks from `packages`.
fn select(
    archive: &Archive,
    label: &str,
    packages: &[Package],
    selection: &Selection,
) -> Result<Tree> {
    let mut tree = Tree::default();
    archive.unpack(label, packages, |member| {
        tree.add_member(member, |path| CATALOG.omit.matches(path))
    })?;
    tree.prune(|path| selection.files.matches(path))?;
    Ok(tree)
}
