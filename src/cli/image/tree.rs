//! A root file system in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use object::read::elf::{Dyn, ElfFile64, ProgramHeader};
use object::{Endianness, elf};
use rustix::fs::FileType;

/// The top-level folders that Debian makes links into `/usr`.
const MERGED: [&str; 4] = ["bin", "lib", "lib64", "sbin"];
/// Linux's limit on the links in one lookup.
const MAX_LINKS: usize = 40;
/// The guests' page size.
const PAGE: u64 = 4096;

/// What a path holds.
#[derive(Clone)]
pub enum Node {
    /// A folder with these permissions.
    Folder(u32),
    /// A file with these permissions and contents.
    File(u32, Vec<u8>),
    /// A symbolic link to this target.
    Link(String),
}

/// Nodes by their [`canonical`] paths. Folders that hold something need not be listed.
#[derive(Default)]
pub struct Tree(pub BTreeMap<String, Node>);

/// `path` from the root, without `.`, `..` or a leading slash, and through the links into `/usr`.
pub fn canonical(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ if parts.is_empty() && MERGED.contains(&part) => parts.extend(["usr", part]),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// The last part of `path`.
pub fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// `name` as a tree has it.
pub fn utf8(name: &Path) -> Result<&str> {
    name.to_str()
        .with_context(|| format!("the name {name:?} is not UTF-8"))
}

/// About how much of a guest's memory a node of `size` bytes takes. Even an empty one uses up an
/// inode, of which the root file system allows one for each of its pages.
pub fn footprint(size: u64) -> u64 {
    size.max(1).next_multiple_of(PAGE)
}

impl Tree {
    /// About how much of a guest's memory it takes.
    pub fn footprint(&self) -> u64 {
        let sizes = self.0.values().map(|node| match node {
            Node::File(_, data) => data.len() as u64,
            _ => 0,
        });
        sizes.map(footprint).sum()
    }

    /// Puts `node` at `path`.
    pub fn insert(&mut self, path: &str, node: Node) {
        self.0.insert(canonical(path), node);
    }

    /// Adds the links from the top-level folders into `/usr`.
    pub fn merge_usr(&mut self) {
        let links = MERGED.map(|name| (name.to_owned(), Node::Link(format!("usr/{name}"))));
        self.0.extend(links);
    }

    /// Adds a member of a package, unless `omit` accepts its path.
    pub fn add_member(
        &mut self,
        member: &mut tar::Entry<impl Read>,
        omit: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let path = canonical(&String::from_utf8_lossy(&member.path_bytes()));
        if path.is_empty() || omit(&path) {
            return Ok(());
        }
        let mode = member.header().mode()?;
        let target =
            String::from_utf8_lossy(&member.link_name_bytes().unwrap_or_default()).into_owned();
        let node = match member.header().entry_type() {
            tar::EntryType::Directory => Node::Folder(mode),
            tar::EntryType::Symlink => Node::Link(target),
            tar::EntryType::Link => Node::Link(format!("/{}", canonical(&target))),
            _ => {
                let mut data = Vec::new();
                member.read_to_end(&mut data)?;
                Node::File(mode, data)
            }
        };
        self.0.insert(path, node);
        Ok(())
    }

    /// Keeps the paths that `wanted` accepts, with the links and libraries that they need.
    pub fn prune(&mut self, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let mut pending: Vec<String> = self.0.keys().filter(|path| wanted(path)).cloned().collect();
        let mut kept = BTreeSet::new();
        while let Some(path) = pending.pop() {
            if !kept.insert(path.clone()) {
                continue;
            }
            match self.0.get(&path) {
                Some(Node::Link(target)) => pending.push(link_target(&path, target)),
                Some(Node::File(_, data)) => {
                    let linkage =
                        Linkage::of(data).with_context(|| format!("cannot read {path}"))?;
                    pending.extend(linkage.loader);
                    pending.extend(
                        linkage
                            .libraries
                            .iter()
                            .filter_map(|name| self.library(name)),
                    );
                }
                _ => {}
            }
        }
        self.0.retain(|path, _| kept.contains(path));
        Ok(())
    }

    /// The real path of the dynamic loader that `program` asks for.
    pub fn loader(&self, program: &str) -> Result<String> {
        let Some(Node::File(_, data)) = self.0.get(program) else {
            bail!("the packages lack /{program}")
        };
        let mut path = Linkage::of(data)?
            .loader
            .with_context(|| format!("/{program} is not a dynamic program"))?;
        for _ in 0..MAX_LINKS {
            let Some(Node::Link(target)) = self.0.get(&path) else {
                break;
            };
            path = link_target(&path, target);
        }
        Ok(path)
    }

    fn library(&self, name: &str) -> Option<String> {
        let libraries = self
            .0
            .range("usr/lib/".to_owned().."usr/lib0".to_owned())
            .map(|(path, _)| path);
        libraries
            .filter(|path| path.ends_with(name) && file_name(path) == name)
            .min_by_key(|path| path.len())
            .cloned()
    }

    /// Writes the tree to disk at `root`.
    pub fn write_folder(&self, root: &Path) -> Result<()> {
        for (name, node) in &self.0 {
            let path = root.join(name);
            fs::create_dir_all(path.parent().unwrap_or(root))?;
            match node {
                Node::Folder(_) => fs::create_dir_all(&path)?,
                Node::Link(target) => symlink(target, &path)?,
                Node::File(mode, data) => {
                    fs::write(&path, data)?;
                    fs::set_permissions(&path, Permissions::from_mode(mode & 0o777))?;
                }
            }
        }
        Ok(())
    }

    /// The tree that [`Tree::write_cpio`] wrote.
    pub fn read_cpio(mut archive: impl Read) -> Result<Self> {
        let mut tree = Self::default();
        loop {
            let mut member = cpio::NewcReader::new(archive)?;
            if member.entry().is_trailer() {
                return Ok(tree);
            }
            let (mode, mut data) = (member.entry().mode(), Vec::new());
            member.read_to_end(&mut data)?;
            let node = match FileType::from_raw_mode(mode) {
                FileType::Directory => Node::Folder(mode),
                FileType::Symlink => Node::Link(String::from_utf8(data)?),
                _ => Node::File(mode, data),
            };
            tree.0.insert(member.entry().name().to_owned(), node);
            archive = member.finish()?;
        }
    }

    /// Writes the tree as an initramfs archive.
    pub fn write_cpio(&self, out: impl Write) -> Result<()> {
        // The kernel does not create the folders above a file.
        let folder = Node::Folder(0o755);
        let parents = self.0.keys().flat_map(|path| {
            path.match_indices('/')
                .map(|(end, _)| (&path[..end], &folder))
        });
        let nodes: BTreeMap<_, _> = parents
            .chain(self.0.iter().map(|(path, node)| (path.as_str(), node)))
            .collect();

        let mut out = io::BufWriter::new(out);
        for (path, node) in nodes {
            let (kind, mode, data) = match node {
                Node::Folder(mode) => (FileType::Directory, *mode, &[][..]),
                Node::File(mode, data) => (FileType::RegularFile, *mode, &data[..]),
                Node::Link(target) => (FileType::Symlink, 0o777, target.as_bytes()),
            };
            ensure!(
                !path.is_empty(),
                "nothing can replace the guest's root folder"
            );
            let size = data
                .len()
                .try_into()
                .with_context(|| format!("/{path} is too large for an initramfs"))?;
            let header = cpio::NewcBuilder::new(path).mode(kind.as_raw_mode() | mode & 0o7777);
            let mut member = header.write(&mut out, size);
            member.write_all(data)?;
            member.finish()?;
        }
        Ok(cpio::newc::trailer(out)?.flush()?)
    }
}

fn link_target(link: &str, target: &str) -> String {
    if target.starts_with('/') {
        canonical(target)
    } else {
        canonical(&format!("{link}/../{target}"))
    }
}

/// What a file needs in order to run: nothing, unless it is a dynamic ELF file.
#[derive(Default)]
struct Linkage {
    loader: Option<String>,
    libraries: Vec<String>,
}

impl Linkage {
    fn of(data: &[u8]) -> object::Result<Self> {
        let mut linkage = Self::default();
        let Ok(file) = ElfFile64::<Endianness>::parse(data) else {
            return Ok(linkage);
        };
        let (endian, sections) = (file.endian(), file.elf_section_table());
        for segment in file.elf_program_headers() {
            if let Some(loader) = segment.interpreter(endian, data)? {
                linkage.loader = Some(canonical(&String::from_utf8_lossy(loader)));
            }
        }
        if let Some((entries, strings)) = sections.dynamic(endian, data)? {
            let strings = sections.strings(endian, data, strings)?;
            for entry in entries
                .iter()
                .filter(|entry| entry.tag32(endian) == Some(elf::DT_NEEDED))
            {
                linkage
                    .libraries
                    .push(String::from_utf8_lossy(entry.string(endian, strings)?).into_owned());
            }
        }
        Ok(linkage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_stay_under_the_root_and_go_through_usr() {
        assert_eq!(canonical("./lib/x/../libc.so"), "usr/lib/libc.so");
        assert_eq!(canonical("/../../etc//lib"), "etc/lib");
    }

    #[test]
    fn pruning_keeps_what_a_link_points_at() {
        let mut tree = Tree::default();
        tree.insert("bin/a", Node::Link("b".into()));
        tree.insert("bin/b", Node::File(0o755, Vec::new()));
        tree.insert("bin/c", Node::File(0o755, Vec::new()));
        tree.prune(|path| path == "usr/bin/a").unwrap();
        assert_eq!(
            tree.0.keys().collect::<Vec<_>>(),
            ["usr/bin/a", "usr/bin/b"]
        );
    }
}
