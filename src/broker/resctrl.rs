//! The host's monitoring groups.
//!
//! A group is named `vpmu-PID-START-INDEX` after its process, and lasts until that gives it up or
//! ends. A cache line cannot be moved to another group, so groups must outlive a broker.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use libc::pid_t;

use super::peer::Process;
use crate::source::occupancy::Reading;

const PREFIX: &str = "vpmu-";

/// A control group in the resctrl file system.
#[derive(Debug)]
pub struct Resctrl {
    root: PathBuf,
}

impl Resctrl {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into() }
    }

    /// Why it cannot be used now, if so. It may be mounted later.
    pub fn check(&self) -> Result<(), String> {
        let root = self.root.display();
        let first = occupancy_files(&self.root)
            .ok()
            .and_then(|mut files| files.next());
        if !first.is_some_and(|file| file.exists()) {
            return Err(format!("{root} is not a resctrl group with llc_occupancy"));
        }
        let write = rustix::fs::access(self.root.join("mon_groups"), rustix::fs::Access::WRITE_OK);
        write.map_err(|_| format!("the broker may not write to {root}"))
    }

    /// Makes a group, and tells whether it is new.
    pub fn create(&self, process: Process, index: u8) -> io::Result<bool> {
        match fs::create_dir(self.group(process, index)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            made => made.map(|()| true),
        }
    }

    /// Moves `thread` into a group. The kernel refuses a thread of another control group, so this
    /// never changes what the host has allocated to it.
    pub fn assign(&self, process: Process, index: u8, thread: pid_t) -> io::Result<()> {
        let tasks = self.group(process, index).join("tasks");
        let mut tasks = File::options().write(true).open(tasks)?;
        tasks.write_all(thread.to_string().as_bytes())
    }

    /// The bytes that a group holds, in all L3 caches.
    pub fn occupancy(&self, process: Process, index: u8) -> Reading {
        match occupancy_files(&self.group(process, index)) {
            Ok(files) => {
                let read = |file| fs::read_to_string(file).ok()?.trim().parse::<u64>().ok();
                let bytes: Option<u64> = files.map(read).sum();
                bytes.map_or(Reading::Unavailable, Reading::Bytes)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Reading::Missing,
            Err(_) => Reading::Unavailable,
        }
    }

    /// Removes the groups of the processes that `doomed` picks.
    pub fn remove(&self, doomed: impl Fn(Process) -> bool) {
        let groups = fs::read_dir(self.root.join("mon_groups"));
        let mut verdicts = HashMap::new();
        for group in groups.into_iter().flatten().flatten() {
            let owner = group.file_name().to_str().and_then(owner);
            if owner.is_some_and(|it| *verdicts.entry(it).or_insert_with(|| doomed(it))) {
                // One that stays is tried again at the next tick after its process has ended.
                let _ = fs::remove_dir(group.path());
            }
        }
    }

    fn group(&self, Process { id, start }: Process, index: u8) -> PathBuf {
        (self.root).join(format!("mon_groups/{PREFIX}{id}-{start}-{index}"))
    }
}

fn owner(group: &str) -> Option<Process> {
    let parts: Vec<_> = group.strip_prefix(PREFIX)?.split('-').collect();
    let [id, start, index] = parts[..] else {
        return None;
    };
    index.parse::<u8>().ok()?;
    Some(Process {
        id: id.parse().ok()?,
        start: start.parse().ok()?,
    })
}

/// A group's file for each L3.
fn occupancy_files(group: &Path) -> io::Result<impl Iterator<Item = PathBuf> + use<>> {
    let domains: Vec<_> = fs::read_dir(group.join("mon_data"))?.collect::<io::Result<_>>()?;
    let is_l3 = |name: std::ffi::OsString| name.as_encoded_bytes().starts_with(b"mon_L3_");
    let caches = domains
        .into_iter()
        .filter(move |domain| is_l3(domain.file_name()));
    Ok(caches.map(|cache| cache.path().join("llc_occupancy")))
}
