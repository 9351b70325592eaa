//! The layout of a guest's root file system.

use super::tree::{Node, Tree};

/// The archive in a userland's image.
pub const ARCHIVE: &str = "userland.cpio";
/// The working folder, without `--root`.
pub const WORK: &str = "/work";
/// The folders that every guest has.
pub const FOLDERS: [&str; 16] = [
    "dev",
    "etc",
    "mnt",
    "out",
    "proc",
    "root",
    "run",
    "sys",
    "usr",
    "usr/bin",
    "usr/lib",
    "usr/lib64",
    "usr/local/bin",
    "usr/sbin",
    "var",
    "work",
];

/// Adds what packages leave to the installer.
pub fn add_skeleton(tree: &mut Tree) {
    for folder in FOLDERS {
        tree.insert(folder, Node::Folder(0o755));
    }
    tree.merge_usr();
    tree.insert("usr/bin/sh", Node::Link("dash".to_owned()));
}
