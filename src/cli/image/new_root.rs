//! What an initramfs holds for `--root`. `images/root` puts it together.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;

use super::catalog::CATALOG;
use super::initramfs::utf8;
use super::tree::{Node, Tree};
use crate::cli::root::Root;
use crate::profile::Arch;

/// The folder of our programs that goes first on `PATH`.
pub const PROGRAMS: &str = "/.vpmu/bin";
/// The overlay's upper folder. What is put there shows in the new root.
const UPPER: &str = ".root/upper";
/// What the new root keeps of the initramfs, and where.
const KEPT: [(&str, &str); 6] = [
    ("dev", "dev"),
    ("proc", "proc"),
    ("sys", "sys"),
    (".vpmu", ".vpmu"),
    ("usr", ".vpmu/usr"),
    ("out", "out"),
];

/// The words that run Debian's `perf` on its own libraries, whatever the new root has.
pub fn perf(arch: Arch) -> String {
    let loader = &CATALOG.port(arch).loader;
    let libraries = loader.rsplit_once('/').map_or("", |(folder, _)| folder);
    format!("/.vpmu/{loader} --inhibit-cache --library-path /.vpmu/{libraries} /.vpmu/usr/bin/perf")
}

/// Adds the mount points and scripts. `perf` is the script of that name. Without `out`, the tree's
/// own `/out` stays in sight.
pub fn prepare(tree: &mut Tree, root: &Root, perf: &str, out: bool) {
    let mut fstab = String::new();
    for (old, new) in KEPT.iter().filter(|(old, _)| out || *old != "out") {
        tree.insert(&format!("{UPPER}/{new}"), Node::Folder(0o755));
        fstab += &format!("/{old} /.root/new/{new} none bind\n");
    }
    for folder in [".root/lower", ".root/work", ".root/new", ".vpmu/usr"] {
        tree.insert(folder, Node::Folder(0o755));
    }
    if root.metadata("/tmp".as_ref()).is_none() {
        tree.insert(&format!("{UPPER}/tmp"), Node::Folder(0o1777));
    }
    let perf = perf.replacen("/bin/sh", "/.vpmu/usr/bin/busybox sh", 1);
    for (path, text) in [
        (".root/fstab", fstab.as_str()),
        (".root/enter", include_str!("../../../images/root")),
        (&format!("{PROGRAMS}/perf"), &perf),
    ] {
        tree.insert(path, Node::File(0o755, text.into()));
    }
}

/// Where in the initramfs a file goes to show at `guest`, and whether the root has a folder there.
pub fn destination(tree: &mut Tree, root: &Root, guest: &Path) -> Result<(String, bool)> {
    // A folder above would hide a link below, and gives its mode to a folder below.
    let guest = root.resolve(guest)?;
    let folder = |path| root.metadata(path).filter(|found| found.is_dir());
    for path in guest.ancestors() {
        if let Some(found) = folder(path) {
            let node = Node::Folder(found.permissions().mode());
            tree.insert(&format!("{UPPER}{}", utf8(path)?), node);
        }
    }
    let is_folder = folder(&guest).is_some();
    Ok((format!("{UPPER}{}", utf8(&guest)?), is_folder))
}
