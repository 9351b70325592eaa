//! What an initramfs holds for `--root`. `images/root` puts it together.
//!
//! Unpacking the userland takes a good part of a boot. So only busybox is in the initramfs, and the
//! guest reads the rest from the host as it needs it.

use std::fs::{self, File};
use std::io::BufReader;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;

use super::Image;
use super::catalog::CATALOG;
use super::tree::{Node, Tree, utf8};
use super::userland::{ARCHIVE, add_skeleton};
use crate::cli::cache::Cache;
use crate::cli::root::{self, Root};
use crate::profile::Arch;

/// The folder of our programs that goes first on `PATH`.
pub const PROGRAMS: &str = "/.vpmu/bin";
/// Where in a userland's image its `/usr` is, once [`unpack`] has run.
pub const UNPACKED: &str = "unpacked/usr";
/// It is at the same path in the new root.
const BUSYBOX: &str = "/.vpmu/busybox";
/// The overlay's upper folder. What is put there shows in the new root.
const UPPER: &str = ".root/upper";
/// What the new root keeps of the initramfs.
const KEPT: [&str; 4] = ["dev", "proc", "sys", ".vpmu"];

/// Unpacks `userland`'s archive beside itself, unless that has been done.
pub fn unpack(cache: &Cache, userland: &Image) -> Result<()> {
    let name = userland.folder.strip_prefix(cache.root())?.join("unpacked");
    cache.get(utf8(&name)?, |folder| {
        let archive = File::open(userland.folder.join(ARCHIVE))?;
        Tree::read_cpio(BufReader::new(archive))?.write_folder(folder)
    })?;
    Ok(())
}

/// The words that run Debian's `perf` on its own libraries, whatever the new root has.
pub fn perf(arch: Arch) -> String {
    let loader = &CATALOG.port(arch).loader;
    let libraries = loader.rsplit_once('/').map_or("", |(folder, _)| folder);
    // perf would put the folder in its own name first on its command's PATH.
    let options = format!("--argv0 perf --inhibit-cache --library-path /.vpmu/{libraries}");
    format!("/.vpmu/{loader} {options} /.vpmu/usr/bin/perf")
}

/// Adds busybox, the mount points and the scripts. `perf` is the script of that name. Without `out`,
/// the tree's own `/out` stays in sight.
pub fn prepare(
    tree: &mut Tree,
    root: &Root,
    userland: &Image,
    perf: &str,
    out: bool,
) -> Result<()> {
    add_skeleton(tree);
    let busybox = fs::read(userland.folder.join(UNPACKED).join("bin/busybox"))?;
    tree.insert(BUSYBOX, Node::File(0o755, busybox));
    tree.insert("usr/bin/busybox", Node::Link(BUSYBOX.to_owned()));

    let mut fstab = String::new();
    for name in KEPT.into_iter().chain(out.then_some("out")) {
        tree.insert(&format!("{UPPER}/{name}"), Node::Folder(0o755));
        fstab += &format!("/{name} /.root/new/{name} none bind\n");
    }
    fstab += &format!(
        "/.root/lower/{} /.root/new/.vpmu/usr none bind\n",
        root::USERLAND
    );
    for folder in [".root/lower", ".root/work", ".root/new", ".vpmu/usr"] {
        tree.insert(folder, Node::Folder(0o755));
    }
    if root.metadata("/tmp".as_ref()).is_none() {
        tree.insert(&format!("{UPPER}/tmp"), Node::Folder(0o1777));
    }
    let perf = perf.replacen("/bin/sh", &format!("{BUSYBOX} sh"), 1);
    for (path, text) in [
        (".root/fstab", fstab.as_str()),
        (".root/enter", include_str!("../../../images/root")),
        (&format!("{PROGRAMS}/perf"), &perf),
    ] {
        tree.insert(path, Node::File(0o755, text.into()));
    }
    Ok(())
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
