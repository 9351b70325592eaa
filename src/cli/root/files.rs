//! The files that a guest may read: those of the tree and of our userland, reached without following a link.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Seek, SeekFrom};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use rustix::fs::{FileType, Mode, OFlags, RawDir, ResolveFlags, fstatfs, openat2, readlinkat};
use rustix::io::Errno;

/// The number of the top folder.
pub const TOP: u64 = 1;
/// The unlisted name in the top folder under which the userland is.
pub const USERLAND: &str = ".vpmu";
/// The most memory for the names that a guest holds on to, which is enough for about a million.
const BUDGET: usize = 256 << 20;
/// About what a name takes besides its path.
const OVERHEAD: usize = 224;

/// Whether `file` is in one of the kernel's own file systems, wherever that is mounted. They show the
/// host's processes and this one's memory, and reading some of their files changes the host.
pub fn is_kernels(file: &File) -> io::Result<bool> {
    let kernels = [
        libc::BPF_FS_MAGIC,
        libc::CGROUP_SUPER_MAGIC,
        libc::CGROUP2_SUPER_MAGIC,
        libc::DEBUGFS_MAGIC,
        libc::PROC_SUPER_MAGIC,
        libc::RDTGROUP_SUPER_MAGIC,
        libc::SECURITYFS_MAGIC,
        libc::SYSFS_MAGIC,
        libc::TRACEFS_MAGIC,
    ];
    Ok(kernels.contains(&fstatfs(file)?.f_type))
}

/// A name that the guest has looked up and not yet forgotten.
struct Node {
    path: Arc<Path>,
    /// The file that it named then.
    identity: Identity,
    /// Whether its contents are withheld.
    sealed: bool,
    lookups: u64,
}

#[derive(Clone, Copy, PartialEq)]
struct Identity {
    device: u64,
    inode: u64,
    is_file: bool,
    /// Of a regular file. One that is removed and written anew often gets the same inode.
    birth: Option<SystemTime>,
}

impl From<&Metadata> for Identity {
    fn from(found: &Metadata) -> Self {
        Self {
            device: found.dev(),
            inode: found.ino(),
            is_file: found.is_file(),
            birth: found.created().ok().filter(|_| found.is_file()),
        }
    }
}

/// One name in a folder.
pub struct Entry<'a> {
    pub name: &'a [u8],
    pub inode: u64,
    pub kind: FileType,
    /// Where to go on listing after it.
    pub next: u64,
}

/// The tree, and what the guest knows of it. No file stays open, so there can be any number.
pub struct Files {
    top: File,
    userland: File,
    device: u64,
    nodes: HashMap<u64, Node>,
    numbers: HashMap<Arc<Path>, u64>,
    last: u64,
    spent: usize,
}

impl Files {
    /// Serves the folder `top`, with the folder `userland` in it as [`USERLAND`].
    pub fn new(top: File, userland: File) -> io::Result<Self> {
        let found = top.metadata()?;
        let node = Node {
            path: Path::new(".").into(),
            identity: Identity::from(&found),
            sealed: false,
            lookups: 1,
        };
        Ok(Self {
            top,
            userland,
            device: found.dev(),
            nodes: [(TOP, node)].into(),
            numbers: HashMap::new(),
            last: TOP,
            spent: 0,
        })
    }

    /// The node for `name` in the folder `parent`, which stays valid until it is forgotten.
    pub fn look_up(&mut self, parent: u64, name: &[u8]) -> io::Result<(u64, Metadata)> {
        let parent = self.node(parent)?;
        if parent.sealed || matches!(name, b"" | b"." | b"..") || name.contains(&b'/') {
            return Err(Errno::NOENT.into());
        }
        let path: Arc<Path> = parent.path.join(OsStr::from_bytes(name)).into();
        let file = self.open(&path, OFlags::PATH)?;
        let found = file.metadata()?;
        let identity = Identity::from(&found);
        let sealed = identity.device != parent.identity.device && is_kernels(&file)?;

        let known = self.numbers.get(&path).copied();
        if let Some((number, node)) = known.and_then(|it| Some((it, self.nodes.get_mut(&it)?)))
            && node.identity == identity
        {
            node.lookups += 1;
            return Ok((number, found));
        }
        if self.spent + cost(&path) > BUDGET {
            return Err(Errno::NFILE.into());
        }
        self.spent += cost(&path);
        self.last += 1;
        self.numbers.insert(path.clone(), self.last);
        let node = Node {
            path,
            identity,
            sealed,
            lookups: 1,
        };
        self.nodes.insert(self.last, node);
        Ok((self.last, found))
    }

    /// Takes back that many of a node's look-ups.
    pub fn forget(&mut self, number: u64, lookups: u64) {
        let Some(node) = self.nodes.get_mut(&number).filter(|_| number != TOP) else {
            return;
        };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            self.spent -= cost(&node.path);
            if self.numbers.get(&node.path) == Some(&number) {
                self.numbers.remove(&node.path);
            }
            self.nodes.remove(&number);
        }
    }

    /// A node's attributes as they are now.
    pub fn metadata(&self, number: u64) -> io::Result<Metadata> {
        self.reopen(self.node(number)?, OFlags::PATH)?.metadata()
    }

    /// Where a link points. The guest follows it, in its own tree.
    pub fn link_target(&self, number: u64) -> io::Result<Vec<u8>> {
        let link = self.reopen(self.node(number)?, OFlags::PATH)?;
        Ok(readlinkat(link, "", Vec::new())?.into_bytes())
    }

    /// A regular file. Devices, pipes and sockets are the guest's own affair.
    pub fn regular(&self, number: u64) -> io::Result<File> {
        let node = self.node(number)?;
        if node.sealed || !node.identity.is_file {
            return Err(Errno::ACCESS.into());
        }
        self.reopen(node, OFlags::NONBLOCK | OFlags::NOCTTY)
    }

    /// Adds up to `size` bytes of a file, from `offset`, to `data`.
    pub fn read(&self, number: u64, offset: u64, size: u64, data: &mut Vec<u8>) -> io::Result<()> {
        let mut file = self.regular(number)?;
        file.seek(SeekFrom::Start(offset))?;
        file.take(size).read_to_end(data).map(drop)
    }

    /// Shows `visit` a folder's entries from `offset` on, for as long as it returns true.
    pub fn list(
        &self,
        number: u64,
        offset: u64,
        mut visit: impl FnMut(Entry) -> bool,
    ) -> io::Result<()> {
        let node = self.node(number)?;
        if node.sealed {
            return Ok(());
        }
        let mut folder = self.open(&node.path, OFlags::DIRECTORY)?;
        folder.seek(SeekFrom::Start(offset))?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(folder, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let goes_on = visit(Entry {
                name: entry.file_name().to_bytes(),
                inode: self.inode(node.identity.device, entry.ino()),
                kind: entry.file_type(),
                next: entry.next_entry_cookie(),
            });
            if !goes_on {
                break;
            }
        }
        Ok(())
    }

    /// The guest's inode number for a file. It sees one file system where the host has several.
    pub fn inode(&self, device: u64, inode: u64) -> u64 {
        if device == self.device {
            return inode;
        }
        BuildHasherDefault::<DefaultHasher>::default().hash_one((device, inode)) >> 8
    }

    fn node(&self, number: u64) -> io::Result<&Node> {
        Ok(self.nodes.get(&number).ok_or(Errno::STALE)?)
    }

    /// What `node` names, unless it was a regular file and has been replaced. Otherwise a program
    /// that is rebuilt during a run would be read in parts of both.
    fn reopen(&self, node: &Node, flags: OFlags) -> io::Result<File> {
        let file = self.open(&node.path, flags)?;
        if node.identity.is_file && Identity::from(&file.metadata()?) != node.identity {
            return Err(Errno::STALE.into());
        }
        Ok(file)
    }

    /// The only place that opens anything, and never for writing.
    fn open(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let (start, path) = match path.strip_prefix(Path::new(".").join(USERLAND)) {
            Ok(rest) => (&self.userland, &*Path::new(".").join(rest)),
            Err(_) => (&self.top, path),
        };
        Ok(openat2(start, path, flags, Mode::empty(), within)?.into())
    }
}

fn cost(path: &Path) -> usize {
    OVERHEAD + path.as_os_str().len()
}

#[cfg(test)]
pub mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    /// `top` as both the tree and the userland.
    pub fn serving(top: impl AsRef<Path>) -> Files {
        let [top, userland] = [(); 2].map(|()| File::open(&top).unwrap());
        Files::new(top, userland).unwrap()
    }

    /// A tree with a file, and a link to the folder above it, which has a secret.
    fn tree() -> (tempfile::TempDir, Files) {
        let outer = tempfile::tempdir().unwrap();
        let top = outer.path().join("top");
        fs::create_dir(&top).unwrap();
        fs::write(outer.path().join("secret"), "secret").unwrap();
        fs::write(top.join("file"), "old").unwrap();
        symlink(outer.path(), top.join("link")).unwrap();
        (outer, serving(top))
    }

    #[test]
    fn no_name_or_link_leads_out_of_the_tree() {
        let (_outer, mut files) = tree();
        for name in ["..", "../secret", "link/secret", "/etc", "", "a\0b"] {
            assert!(files.look_up(TOP, name.as_bytes()).is_err(), "{name}");
        }
        let (userland, _) = files.look_up(TOP, USERLAND.as_bytes()).unwrap();
        assert!(files.look_up(userland, b"file").is_ok());
        assert!(files.look_up(userland, b"..").is_err());
        let (link, found) = files.look_up(TOP, b"link").unwrap();
        assert!(found.is_symlink());
        assert!(files.look_up(link, b"secret").is_err());
        assert!(files.list(link, 0, |_| true).is_err());
        assert!(files.regular(link).is_err());
    }

    #[test]
    fn the_hosts_processes_and_devices_cannot_be_read() {
        let mut files = serving("/");
        let (proc, _) = files.look_up(TOP, b"proc").unwrap();
        assert!(files.look_up(proc, b"version").is_err());
        files.list(proc, 0, |_| panic!("it is listed")).unwrap();
        let (dev, _) = files.look_up(TOP, b"dev").unwrap();
        let (null, _) = files.look_up(dev, b"null").unwrap();
        assert!(files.regular(null).is_err());
    }

    #[test]
    fn a_file_that_is_replaced_is_stale_until_it_is_looked_up_again() {
        let (outer, mut files) = tree();
        let (old, _) = files.look_up(TOP, b"file").unwrap();
        fs::rename(outer.path().join("secret"), outer.path().join("top/file")).unwrap();
        assert!(files.regular(old).is_err() && files.metadata(old).is_err());
        let (new, _) = files.look_up(TOP, b"file").unwrap();
        assert!(files.regular(new).is_ok());
    }

    #[test]
    fn a_file_that_is_written_anew_is_stale_even_if_it_has_the_same_inode() {
        let (outer, mut files) = tree();
        let path = outer.path().join("top/file");
        let (old, _) = files.look_up(TOP, b"file").unwrap();
        // The times of files advance by the kernel's tick.
        std::thread::sleep(std::time::Duration::from_millis(20));
        fs::remove_file(&path).unwrap();
        fs::write(&path, "new").unwrap();
        assert!(files.regular(old).is_err());
    }

    #[test]
    fn the_kernels_file_systems_are_known_wherever_they_are() {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        // The last one on a folder hides the others.
        let kinds: HashMap<_, _> = (mounts.lines())
            .filter_map(|line| line.split(' ').nth(1).zip(line.split(' ').nth(2)))
            .collect();
        for (folder, kind) in kinds {
            let kernels = ["cgroup", "cgroup2", "debugfs", "proc", "sysfs", "tracefs"];
            if let Some(Ok(file)) = kernels.contains(&kind).then(|| File::open(folder)) {
                assert!(is_kernels(&file).unwrap(), "{kind} on {folder}");
            }
        }
    }

    #[test]
    fn look_ups_take_memory_once_and_only_until_they_are_forgotten() {
        let (_outer, mut files) = tree();
        let numbers = [(); 3].map(|()| files.look_up(TOP, b"file").unwrap().0);
        assert_eq!(files.spent, cost(Path::new("./file")));
        files.forget(numbers[0], 2);
        assert!(files.regular(numbers[2]).is_ok());
        files.forget(numbers[1], u64::MAX);
        assert_eq!((files.spent, files.nodes.len()), (0, 1));
        files.spent = BUDGET;
        assert!(files.look_up(TOP, b"file").is_err());
    }
}
