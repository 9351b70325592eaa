//! Temporary files that cannot be left behind.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, memfd_create};

/// A file in memory that this process and its children can open by path while the value lives.
pub struct Scratch(File);

impl Scratch {
    /// A file that starts with `contents`.
    pub fn with(contents: &[u8]) -> io::Result<Self> {
        let mut file = File::from(memfd_create("vpmu", MemfdFlags::CLOEXEC)?);
        file.write_all(contents)?;
        Ok(Self(file))
    }

    /// The open file.
    pub fn file(&self) -> &File {
        &self.0
    }

    /// A path to the file.
    pub fn path(&self) -> PathBuf {
        path_of(&self.0)
    }
}

/// A path by which this process and its children can open `file` while it stays open here.
pub fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}
