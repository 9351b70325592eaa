//! One run's initramfs: the cached userland, the user's `--initrd`, then this run's own files.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::catalog::CATALOG;
use super::kernel::Kernel;
use super::tree::{Node, Tree, file_name};
use super::{Image, copy, kconfig, linked, new_root, settings, userland};
use crate::cli::options::RunOptions;
use crate::cli::root::Root;
use crate::cli::scratch::Scratch;
use crate::cli::tool::Tool;
use crate::cli::transport::{Protocol, Transport};
use crate::profile::{Arch, input};

/// The guest's first process.
pub const INIT: &str = "/.vpmu/init";
/// Runs Debian's `perf` or the user's, without `--root`.
const PERF: &str = "/usr/bin/perf";
/// The most that `--initrd` or `--perf` may have.
const FILE_LIMIT_MIB: u64 = 1024;

const FSTAB: &str = "\
dev /dev devtmpfs defaults
proc /proc proc defaults
sys /sys sysfs defaults
";

/// The files that every run adds.
fn common_files() -> Tree {
    let mut tree = Tree::default();
    tree.insert(
        INIT,
        Node::File(0o755, include_bytes!("../../../images/init").into()),
    );
    for folder in ["tmp", "run/lock", "var/lock", "var/tmp", ".vpmu/dev/shm"] {
        tree.insert(folder, Node::Folder(0o1777));
    }
    for (name, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        tree.insert(
            &format!(".vpmu/dev/{name}"),
            Node::Link(format!("/proc/self/fd{target}")),
        );
    }
    let passwd = "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n";
    for (name, text) in [
        ("fstab", FSTAB),
        ("passwd", passwd),
        ("group", "root:x:0:\nnogroup:x:65534:\n"),
    ] {
        tree.insert(&format!("etc/{name}"), Node::File(0o644, text.into()));
    }
    tree
}

/// A run's whole initramfs.
pub struct Initramfs {
    /// Its archives.
    pub file: Scratch,
    /// About how much of the guest's memory its files take.
    pub footprint: u64,
}

/// What one run adds to the userland.
pub struct Overlay {
    tree: Tree,
    root: Option<Root>,
    /// The words that run the user's `perf`.
    own_perf: Option<String>,
    initrd: Vec<u8>,
}

impl Overlay {
    /// Reads the user's files.
    pub fn new(options: &RunOptions) -> Result<Self> {
        let read = |path: &Path| {
            input::bytes(path, FILE_LIMIT_MIB)
                .with_context(|| format!("cannot read --initrd {}", path.display()))
        };
        let initrd = options.initrd.as_deref().map(read).transpose()?;
        let mut overlay = Self {
            tree: common_files(),
            root: Root::of(options)?,
            own_perf: None,
            initrd: initrd.unwrap_or_default(),
        };
        copy::add_all(&mut overlay.tree, overlay.root.as_ref(), &options.copy)?;
        if let Some(perf) = &options.perf {
            overlay
                .add_perf(perf)
                .with_context(|| format!("cannot use --perf {}", perf.display()))?;
        }
        Ok(overlay)
    }

    /// Has the command read `input`, if there is any, in place of asking the host for it.
    #[must_use]
    pub fn with_input(mut self, input: Option<Vec<u8>>) -> Self {
        if let Some(input) = input {
            self.tree.insert(".vpmu/stdin", Node::File(0o644, input));
        }
        self
    }

    /// Puts the user's `perf` in place of Debian's. One that runs on this host brings its libraries.
    fn add_perf(&mut self, perf: &Path) -> Result<()> {
        const HOME: &str = "/.vpmu/perf";
        let perf = fs::canonicalize(perf)?;
        let data = input::bytes(&perf, FILE_LIMIT_MIB)?;
        ensure!(
            data.starts_with(&object::elf::ELFMAG),
            "it is not a compiled program"
        );
        self.tree
            .insert(&format!("{HOME}/perf"), Node::File(0o755, data));
        let mut loader = String::new();
        for (name, path) in linked::files(&perf).unwrap_or_default() {
            let place = format!("{HOME}/{}", file_name(&name));
            self.tree.insert(&place, Node::File(0o755, fs::read(path)?));
            if name.starts_with('/') {
                loader = format!("{place} --library-path {HOME}");
            }
        }
        let command = self.own_perf.insert(format!("{loader} {HOME}/perf"));
        let script = format!("#!/bin/sh\nexec {command} \"$@\"\n");
        self.tree.insert(PERF, Node::File(0o755, script.into()));
        Ok(())
    }

    /// Joins everything into one file.
    pub fn finish(
        mut self,
        options: &RunOptions,
        arch: Arch,
        kernel: &Kernel,
        userland: &Image,
        protocol: &Protocol,
        tool: Option<&Tool>,
    ) -> Result<Initramfs> {
        let modules = self.add_modules(&options.module, arch, kernel, protocol.transport)?;
        let debians = match self.root {
            Some(_) => new_root::perf(arch),
            None => PERF.to_owned(),
        };
        let perf = self.own_perf.take().unwrap_or(debians);
        let wrapper = include_str!("../../../images/perf").replace(PERF, &perf);
        if let Some(root) = &self.root {
            if let Some(config) = kernel.config()? {
                kconfig::check_root(&config, arch)?;
            }
            new_root::prepare(
                &mut self.tree,
                root,
                userland,
                &wrapper,
                options.out.is_some(),
            )?;
        } else {
            let wrapper = Node::File(0o755, wrapper.into());
            self.tree.insert("usr/local/bin/perf", wrapper);
        }
        let mut settings = settings::of(options, self.root.as_ref(), protocol, &modules, tool);
        if tool.is_some() {
            self.tree.insert(".vpmu/results", Node::Folder(0o755));
            settings.extend(settings::for_tool(&perf, arch, self.root.as_ref()));
        }
        self.tree
            .insert(".vpmu/settings", Node::File(0o644, settings));

        let scratch = Scratch::with(&[])?;
        let mut out = scratch.file();
        if self.root.is_none() {
            io::copy(
                &mut File::open(userland.folder.join(userland::ARCHIVE))?,
                &mut out,
            )?;
        }
        // The kernel looks for the next archive at a multiple of four bytes.
        self.initrd.resize(self.initrd.len().next_multiple_of(4), 0);
        out.write_all(&self.initrd)?;
        let others = out.stream_position()?;
        self.tree.write_cpio(out)?;
        Ok(Initramfs {
            file: scratch,
            footprint: others + self.tree.footprint(),
        })
    }

    /// Adds the guest's modules, and returns those to load at boot.
    fn add_modules(
        &mut self,
        asked: &[String],
        arch: Arch,
        kernel: &Kernel,
        transport: Transport,
    ) -> Result<Vec<String>> {
        let Some(mut modules) = kernel.modules() else {
            ensure!(
                asked.is_empty(),
                "--module needs a Debian series or a build folder as --kernel, not a file"
            );
            return Ok(Vec::new());
        };
        let port = CATALOG.port(arch);
        for name in &port.spare_modules {
            modules.pick_if_present(name)?;
        }
        let for_root = CATALOG.root_modules.iter().filter(|_| self.root.is_some());
        let for_ports = if transport == Transport::Virtio || self.root.is_some() {
            &port.virtio_modules[..]
        } else {
            &[]
        };
        let mut load = Vec::new();
        for name in for_ports.iter().chain(for_root).chain(asked) {
            let picked = if asked.contains(name) {
                modules.pick(name)?
            } else {
                modules.pick_if_present(name)?
            };
            if picked {
                load.push(name.clone());
            }
        }
        modules.install(&mut self.tree);
        Ok(load)
    }
}
