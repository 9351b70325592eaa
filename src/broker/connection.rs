//! What other threads see of a client's connection, and what it shares with its process's others.

use std::net::Shutdown;
use std::num::NonZeroU32;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::bucket::Bucket;
use super::peer::Peer;
use super::seats::Seat;
use crate::lock::lock;

/// How long a client may take over its greeting, or over one message and its reply.
const PATIENCE: Duration = Duration::from_secs(5);
/// How often a connection looks whether the one before it has let go of the groups.
const RETRY: Duration = Duration::from_millis(5);

/// What the connections of one process share, so that another one renews no ration.
pub struct Tenant {
    /// Its vCPUs' changes of RMID.
    pub switches: Mutex<Bucket>,
    /// Its new groups. The host sets a removed group's RMID aside for a while, so a process that
    /// made and removed groups quickly would use up all of them.
    pub creations: Mutex<Bucket>,
    /// The last connection that got its groups.
    holder: Mutex<Weak<Connection>>,
}

impl Tenant {
    /// One that may have so many switches and new groups a second.
    pub fn new(switches: NonZeroU32, creations: NonZeroU32) -> Self {
        let ration = |rate| Mutex::new(Bucket::new(rate, Instant::now()));
        Self {
            switches: ration(switches),
            creations: ration(creations),
            holder: Mutex::default(),
        }
    }
}

/// A connection that has been admitted.
pub struct Connection {
    pub peer: Peer,
    pub stream: UnixStream,
    /// Why the broker is ending it.
    pub offence: OnceLock<String>,
    seat: Seat<Tenant>,
    /// When the client will have stalled, unless it is between messages.
    deadline: Mutex<Option<Instant>>,
    has_groups: AtomicBool,
}

impl Connection {
    pub fn new(peer: Peer, stream: UnixStream, seat: Seat<Tenant>) -> Self {
        Self {
            peer,
            stream,
            offence: OnceLock::new(),
            seat,
            deadline: Mutex::new(Some(Instant::now() + PATIENCE)),
            has_groups: AtomicBool::new(false),
        }
    }

    pub fn tenant(&self) -> &Tenant {
        &self.seat.shared
    }

    /// Waits for the start of a message, and from then on times the client.
    pub fn await_message(&self) -> rustix::io::Result<()> {
        let mut readable = [PollFd::new(&self.stream, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut readable, None))?;
        lock(&self.deadline).get_or_insert(Instant::now() + PATIENCE);
        Ok(())
    }

    /// Lets the client be silent for as long as it likes.
    pub fn idle(&self) {
        *lock(&self.deadline) = None;
    }

    /// Whether it is the one of its process's connections that has the process's groups.
    pub fn has_groups(&self) -> bool {
        self.has_groups.load(SeqCst)
    }

    /// Takes the process's groups, unless another connection has them. One that the client has
    /// closed is waited for, because its last requests may still be under way.
    pub fn claim_groups(self: &Arc<Self>) {
        while !self.has_groups() && self.offence.get().is_none() {
            let mut holder = lock(&self.tenant().holder);
            match holder.upgrade().filter(|holder| holder.has_groups()) {
                Some(other) if other.is_closed() => drop(holder),
                Some(_) => return,
                None => {
                    *holder = Arc::downgrade(self);
                    return self.has_groups.store(true, SeqCst);
                }
            }
            thread::sleep(RETRY);
        }
    }

    pub fn end_if_stalled(&self) {
        if lock(&self.deadline).is_some_and(|deadline| deadline < Instant::now()) {
            self.offence.get_or_init(|| "it stalled".into());
            self.end();
        }
    }

    pub fn end(&self) {
        self.has_groups.store(false, SeqCst);
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    fn is_closed(&self) -> bool {
        let mut closed = [PollFd::new(&self.stream, PollFlags::RDHUP)];
        poll(&mut closed, Some(&Timespec::default())) == Ok(1)
    }
}
