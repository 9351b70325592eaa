//! The initramfs of the machine in which `--accel nested-kvm` runs KVM.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::catalog::CATALOG;
use super::initramfs::INIT;
use super::kernel::Kernel;
use super::linked;
use super::tree::{Node, Tree};
use crate::cli::scratch::Scratch;
use crate::profile::Arch;
use crate::rig::{INITRAMFS, KERNEL, MODULES, PLAN};

const THIS_PROGRAM: &str = "/proc/self/exe";

/// What a rig holds.
pub struct RigFiles<'a> {
    /// A static program to run in this one's place, for another architecture.
    pub program: Option<&'a Path>,
    /// The modules that give it KVM.
    pub modules: &'a [&'a str],
    /// What it is to do.
    pub plan: Vec<u8>,
    /// The inner machine's kernel.
    pub kernel: &'a Path,
    /// The inner machine's initramfs.
    pub initramfs: &'a Path,
}

impl RigFiles<'_> {
    /// The initramfs for a rig that boots Debian's `kernel`.
    pub fn pack(self, arch: Arch, kernel: &Kernel) -> Result<Scratch> {
        let mut tree = Tree::default();
        tree.insert("dev", Node::Folder(0o755));
        tree.insert(PLAN, Node::File(0o644, self.plan));
        tree.insert(KERNEL, file(self.kernel)?);
        tree.insert(INITRAMFS, file(self.initramfs)?);
        match self.program {
            Some(program) => tree.insert(INIT, file(program)?),
            None => add_this_program(&mut tree)?,
        }

        let mut modules = kernel.modules().context("a rig needs modules")?;
        let for_ports = CATALOG.port(arch).virtio_modules.iter().map(String::as_str);
        for name in for_ports.chain(self.modules.iter().copied()) {
            modules.pick(name)?;
        }
        for (index, data) in modules.in_loading_order().enumerate() {
            tree.insert(&format!("{MODULES}/{index}"), Node::File(0o644, data));
        }

        let scratch = Scratch::with(&[])?;
        tree.write_cpio(scratch.file())?;
        Ok(scratch)
    }
}

fn file(path: impl AsRef<Path>) -> Result<Node> {
    let path = path.as_ref();
    let data = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Node::File(0o755, data))
}

/// Adds this program as the first process, with the host's own loader and libraries.
fn add_this_program(tree: &mut Tree) -> Result<()> {
    tree.insert(INIT, file(THIS_PROGRAM)?);
    tree.merge_usr();
    for (name, path) in linked::files(THIS_PROGRAM.as_ref())? {
        let place = if name.starts_with('/') {
            name
        } else {
            format!("usr/lib/{name}")
        };
        tree.insert(&place, file(path)?);
    }
    Ok(())
}
