//! `--root`: a tree of the host's as the guest's root.
//!
//! This process serves the tree over virtiofs, with the user's own rights, and `images/root` lays a
//! writable overlay on it in the guest's memory. The server has no code that writes.

mod device;
mod files;
mod fuse;

use std::env;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::iter;
use std::os::unix::net::UnixStream;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::elf::{EM_AARCH64, EM_S390, EM_X86_64, FileHeader64};
use object::read::elf::FileHeader;
use object::{Endianness, pod};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use super::options::RunOptions;
use super::scratch;
use crate::profile::Arch;
pub use device::{QUEUE_SIZE, TAG};
use files::Files;
pub use files::USERLAND;

/// TCG cannot see another process write to the guest's memory, so it would go on running code that
/// it had translated from a page before a file was read into it. A guest that clears the page first
/// has that code dropped.
pub const KERNEL_ARGUMENTS: &str = "init_on_alloc=1";

/// The variables that decide which programs and libraries a command gets. The rest of the host's
/// stay out: they hold secrets, and differ from one run to the next.
const INHERITED: [&str; 12] = [
    "CARGO_HOME",
    "HOME",
    "JAVA_HOME",
    "LANG",
    "LD_LIBRARY_PATH",
    "PATH",
    "PYENV_ROOT",
    "PYENV_VERSION",
    "PYTHONPATH",
    "RUSTUP_HOME",
    "RUSTUP_TOOLCHAIN",
    "VIRTUAL_ENV",
];
/// Programs that tell a tree's architecture.
const WITNESSES: [&str; 3] = ["/bin/sh", "/usr/bin/env", "/bin/busybox"];
/// How often a path is tried before the host counts as too busy.
const ATTEMPTS: usize = 1000;

/// The tree that `--root` names.
pub struct Root {
    folder: File,
    path: PathBuf,
    /// The command's working folder, as the guest names it.
    pub work: PathBuf,
}

impl Root {
    /// The tree of `options`, if they name one.
    pub fn of(options: &RunOptions) -> Result<Option<Self>> {
        let open = |given: &PathBuf| {
            let is_host = given.as_os_str() == "host";
            Self::open(if is_host { Path::new("/") } else { given })
                .with_context(|| format!("cannot use --root {}", given.display()))
        };
        options.root.as_ref().map(open).transpose()
    }

    fn open(path: &Path) -> Result<Self> {
        let path = fs::canonicalize(path)?;
        ensure!(path.is_dir(), "it is not a folder");
        let here = env::current_dir().context("cannot find the working folder")?;
        let root = Self {
            folder: File::open(&path)?,
            work: Path::new("/").join(here.strip_prefix(&path).unwrap_or(&here)),
            path,
        };
        root.find(Path::new("/"))
            .context("this host does not allow openat2, which came with Linux 5.6")?;
        ensure!(
            !files::is_kernels(&root.folder)?,
            "it is one of the kernel's own file systems"
        );
        Ok(root)
    }

    /// The architecture of the tree's programs, if it has the usual ones.
    pub fn arch(&self) -> Option<Arch> {
        WITNESSES.iter().find_map(|name| {
            let file = self.find(name.as_ref()).ok()?;
            file.metadata().ok().filter(Metadata::is_file)?;
            let mut start = [0; size_of::<FileHeader64<Endianness>>()];
            let mut file = File::open(scratch::path_of(&file)).ok()?;
            file.read_exact(&mut start).ok()?;
            let (header, _) = pod::from_bytes::<FileHeader64<Endianness>>(&start).ok()?;
            match header.e_machine(header.endian().ok()?) {
                EM_X86_64 => Some(Arch::X86_64),
                EM_AARCH64 => Some(Arch::Aarch64),
                EM_S390 => Some(Arch::S390x),
                _ => None,
            }
        })
    }

    /// The host's variables that the command gets, as assignments.
    pub fn environment(&self) -> Vec<OsString> {
        let names = INHERITED.iter().filter(|_| self.path == Path::new("/"));
        let assignment = |name: &&str| {
            Some(OsString::from_iter([
                name.into(),
                "=".into(),
                env::var_os(name)?,
            ]))
        };
        names.filter_map(assignment).collect()
    }

    /// What the guest finds at `path`, through any links.
    pub fn metadata(&self, path: &Path) -> Option<Metadata> {
        self.find(path).ok()?.metadata().ok()
    }

    /// The guest's `path` from the root, without links or `..`. Its last parts need not exist.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let path = self.work.join(path);
        let (start, found) = (path.ancestors())
            .find_map(|start| Some((start, self.find(start).ok()?)))
            .context("the root is gone")?;
        let real = fs::read_link(scratch::path_of(&found))?;
        let mut resolved = Path::new("/").join(real.strip_prefix(&self.path)?);
        for part in path.strip_prefix(start)?.components() {
            match part {
                Component::ParentDir => drop(resolved.pop()),
                _ => resolved.push(part),
            }
        }
        Ok(resolved)
    }

    /// Starts serving the tree, and the folder `userland` beside it. The result is QEMU's end of a
    /// vhost-user connection.
    pub fn serve(self, userland: &Path) -> Result<UnixStream> {
        device::start(Files::new(self.folder, File::open(userland)?)?)
            .context("cannot serve --root")
    }

    fn find(&self, path: &Path) -> io::Result<File> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let within = ResolveFlags::IN_ROOT;
        let open = || openat2(&self.folder, path, flags, Mode::empty(), within);
        // The kernel gives up at a `..` if anything on the host was renamed or mounted meanwhile.
        let mut attempts = iter::repeat_with(open).take(ATTEMPTS);
        let settled = attempts.find(|outcome| !matches!(outcome, Err(Errno::AGAIN)));
        Ok(settled.ok_or(Errno::AGAIN)??.into())
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_path_that_leads_up_is_found_while_the_host_renames_files() {
        let folder = tempfile::tempdir().unwrap();
        let [kept, one, other] = ["kept", "one", "other"].map(|name| folder.path().join(name));
        fs::create_dir(kept).unwrap();
        fs::create_dir(&one).unwrap();
        let root = Root::open(folder.path()).unwrap();
        let renames = thread::spawn(move || {
            for _ in 0..2000 {
                fs::rename(&one, &other).unwrap();
                fs::rename(&other, &one).unwrap();
            }
        });
        while !renames.is_finished() {
            root.find(Path::new("kept/../kept")).unwrap();
        }
        renames.join().unwrap();
    }
}
