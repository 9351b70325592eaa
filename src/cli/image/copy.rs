//! `--copy`: the host's files, put into a guest's tree.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::new_root;
use super::tree::{Node, Tree, canonical, footprint, utf8};
use super::userland::{FOLDERS, WORK};
use crate::cli::options::Copy;
use crate::cli::root::Root;

/// The most that it may bring in. An initramfs has to fit below 4 GiB, with room to unpack.
const LIMIT: u64 = 1 << 30;

/// Adds each of `copies` to `tree`. No file is read until all are known to fit.
pub fn add_all(tree: &mut Tree, root: Option<&Root>, copies: &[Copy]) -> Result<()> {
    let mut walk = Walk {
        tree,
        files: BTreeMap::new(),
        size: 0,
    };
    for copy in copies {
        walk.add(copy, root)
            .with_context(|| format!("cannot copy {} into the guest", copy.host.display()))?;
    }
    for (guest, host) in walk.files {
        if let Some(Node::File(_, data)) = tree.0.get_mut(&guest) {
            *data = fs::read(&host)
                .with_context(|| format!("cannot copy {} into the guest", host.display()))?;
        }
    }
    Ok(())
}

struct Walk<'a> {
    tree: &'a mut Tree,
    /// Where the contents are of the files that are still empty in the tree.
    files: BTreeMap<String, PathBuf>,
    size: u64,
}

impl Walk<'_> {
    /// Copies as `cp -r HOST GUEST` would from the guest's working folder.
    fn add(&mut self, copy: &Copy, root: Option<&Root>) -> Result<()> {
        let (mut guest, is_folder) = match root {
            Some(root) => new_root::destination(self.tree, root, copy.guest.as_ref())?,
            None => {
                let guest = canonical(utf8(&Path::new(WORK).join(&copy.guest))?);
                let is_folder = guest.is_empty()
                    || FOLDERS.contains(&&*guest)
                    || matches!(self.tree.0.get(&guest), Some(Node::Folder(_)));
                (guest, is_folder)
            }
        };
        let real = fs::canonicalize(&copy.host)?;
        if copy.guest.ends_with('/') || is_folder && !real.is_dir() {
            let name = copy.host.file_name().unwrap_or_default();
            guest = format!("{guest}/{}", utf8(name.as_ref())?);
        }
        self.add_path(&real, &guest)
    }

    fn add_path(&mut self, host: &Path, guest: &str) -> Result<()> {
        let found = host.symlink_metadata()?;
        self.size += footprint(if found.is_file() { found.len() } else { 0 });
        ensure!(
            self.size <= LIMIT,
            "--copy takes at most {} GiB in all, in pages of 4 KiB; --root host has no limit",
            LIMIT >> 30
        );
        let mode = found.permissions().mode();
        let node = if found.is_dir() {
            for entry in fs::read_dir(host)? {
                let entry = entry?;
                let guest = format!("{guest}/{}", utf8(entry.file_name().as_ref())?);
                self.add_path(&entry.path(), &guest)?;
            }
            if canonical(guest).is_empty() {
                return Ok(());
            }
            Node::Folder(mode)
        } else if found.is_symlink() {
            Node::Link(utf8(&fs::read_link(host)?)?.to_owned())
        } else if found.is_file() {
            self.files.insert(canonical(guest), host.to_owned());
            Node::File(mode, Vec::new())
        } else {
            bail!("{} is not a file, a folder or a link", host.display());
        };
        self.tree.insert(guest, node);
        Ok(())
    }
}
