//! Who a client is, and which threads are its own, as the kernel tells it.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use libc::pid_t;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::fs::{AtFlags, RawDir, statat};

use crate::lock::lock;

/// How many of a client's thread IDs are remembered: twice the vCPUs that KVM allows.
const KNOWN_THREADS: usize = 8192;

/// A process, told apart from any that later gets its ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Process {
    pub id: pid_t,
    /// When it started, in ticks since the host did.
    pub start: u64,
}

impl Process {
    /// The process of a folder in `/proc`, unless it has ended.
    fn at(folder: &Path, id: pid_t) -> io::Result<Self> {
        const STATE: usize = 0;
        const THREADS: usize = 17;
        const START: usize = 19;

        let text = read(&folder.join("stat"))?;
        // The process chose its own name, which comes before the last parenthesis.
        let (_, rest) = text.rsplit_once(')').unwrap_or_default();
        let fields: Vec<_> = rest.split_whitespace().collect();
        let start = fields.get(START).and_then(|start| start.parse().ok());
        let start = start.filter(|_| (fields[STATE], fields[THREADS]) != ("Z", "1"));
        let start = start.ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { id, start })
    }

    /// Whether it may still be running.
    pub fn lives(self) -> bool {
        match Self::at(format!("/proc/{}", self.id).as_ref(), self.id) {
            Ok(found) => found == self,
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }
}

/// The process that made a connection.
#[derive(Debug)]
pub struct Peer {
    pub process: Process,
    pub user: u32,
    pub groups: Vec<u32>,
    /// Its folder in `/proc`, which stays this process's whatever becomes of the ID.
    folder: File,
    /// Whether it has a PID namespace of its own.
    nested: bool,
    threads: Mutex<Threads>,
}

/// The threads of a process that has a PID namespace of its own.
#[derive(Debug, Default)]
struct Threads {
    /// Our ID for each of its own.
    ids: HashMap<pid_t, pid_t>,
    /// How far its list of them has been read.
    listed: u64,
}

impl Peer {
    pub fn of(stream: &UnixStream) -> io::Result<Self> {
        let credentials = getsockopt(stream, PeerCredentials)?;
        let (id, user) = (credentials.pid(), credentials.uid());
        if id == 0 {
            return Err(io::Error::other("it is outside the broker's PID namespace"));
        }
        let folder = File::open(format!("/proc/{id}"))?;
        let path = path_of(&folder);
        // The client may have ended since it connected, and left its ID to another user.
        if user != 0 && folder.metadata()?.uid() != user {
            return Err(io::Error::other("its user has changed"));
        }
        let status = read(&path.join("status"))?;
        Ok(Self {
            process: Process::at(&path, id)?,
            user,
            groups: (numbers(&status, "Groups:").chain([credentials.gid()])).collect(),
            nested: numbers::<pid_t>(&status, "NSpid:").count() > 1,
            threads: Mutex::default(),
            folder,
        })
    }

    /// Does `work` on the thread that the client calls `named`, if that is the client's own before
    /// and after. Between the two, a thread could end and another process get its ID.
    pub fn on_thread<T>(&self, named: pid_t, work: impl FnOnce(pid_t) -> T) -> Option<T> {
        let thread = self.resolve(named)?;
        Some(work(thread)).filter(|_| self.owns(thread))
    }

    fn resolve(&self, named: pid_t) -> Option<pid_t> {
        if !self.nested {
            return self.owns(named).then_some(named);
        }
        let mut threads = lock(&self.threads);
        let known =
            |threads: &Threads| threads.ids.get(&named).copied().filter(|&id| self.owns(id));
        // A new thread is at the end of the list, unless earlier ones have ended since.
        known(&threads)
            .or_else(|| self.learn(&mut threads).ok().and_then(|()| known(&threads)))
            .or_else(|| {
                *threads = Threads::default();
                self.learn(&mut threads).ok().and_then(|()| known(&threads))
            })
    }

    /// Reads on in the list of the process's threads.
    fn learn(&self, threads: &mut Threads) -> io::Result<()> {
        let path = path_of(&self.folder).join("task");
        let mut tasks = File::open(&path)?;
        tasks.seek(SeekFrom::Start(threads.listed))?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut tasks = RawDir::new(tasks, &mut buffer);
        while threads.ids.len() < KNOWN_THREADS
            && let Some(task) = tasks.next().transpose()?
        {
            threads.listed = task.next_entry_cookie();
            if let Ok(Ok(ours)) = task.file_name().to_str().map(str::parse::<pid_t>)
                && let Ok(status) = read(&path.join(format!("{ours}/status")))
                && let Some(theirs) = numbers(&status, "NSpid:").last()
            {
                threads.ids.insert(theirs, ours);
            }
        }
        Ok(())
    }

    fn owns(&self, thread: pid_t) -> bool {
        let task = statat(&self.folder, format!("task/{thread}"), AtFlags::empty());
        // A process that has run a set-user-ID program is no longer its old user's to watch.
        task.is_ok_and(|task| self.user == 0 || task.st_uid == self.user)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "process {} of user {}", self.process.id, self.user)
    }
}

fn path_of(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
}

/// A file of `/proc`, in which a process's name need not be UTF-8.
fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The numbers after `key` in a `status` file, where the kernel has escaped any line in a name.
fn numbers<'a, T: std::str::FromStr>(
    status: &'a str,
    key: &str,
) -> impl Iterator<Item = T> + use<'a, T> {
    let line = status.lines().find_map(|line| line.strip_prefix(key));
    let words = line.unwrap_or_default().split_whitespace();
    words.filter_map(|word| word.parse().ok())
}
