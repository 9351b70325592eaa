//! The broker: one privileged service for each host, from which jailed VMMs get perf events and
//! resctrl groups for their own vCPU threads. `docs/broker.md` is its manual.
//!
//! It is a vhost-user back end with a thread for each connection, so one client waits for no other.
//! It keeps nothing that a restart would lose: an event belongs to the VMM that holds it, and a
//! group's name says which process it is for.

mod access;
mod bucket;
mod connection;
mod peer;
mod resctrl;
mod seats;
mod session;
#[cfg(any(test, fuzzing))]
pub(crate) mod testing;

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::num::NonZeroU32;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

pub use access::Access;

use crate::device::{Event, Provenance};
use crate::lock::lock;
use crate::source::broker::wire::MAX_GROUPS;
use crate::source::host_events::EVENTS;
use crate::source::perf::HostPmu;
use bucket::Bucket;
use connection::{Connection, Tenant};
use peer::Peer;
use resctrl::Resctrl;
use seats::Seats;

/// The most RMIDs that one machine can be allowed.
pub const MAX_RMIDS: u8 = MAX_GROUPS - 1;

/// A connection counts for this long after it has ended, so reconnecting renews no ration.
const COOLING: Duration = Duration::from_secs(1);
/// How often stalled connections, and the groups of processes that have ended, are looked for.
const TICK: Duration = Duration::from_millis(500);
/// The most lines a second that clients can add to the log.
const LOG_RATE: NonZeroU32 = NonZeroU32::new(20).unwrap();

/// Whom the broker serves, and with how much.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Policy {
    /// Who may connect.
    pub access: Access,
    /// The events that a machine may count. Without [`Event::L3Misses`] it gets no RMIDs either.
    pub events: BTreeSet<Event>,
    /// How many RMIDs one machine may use at once, up to [`MAX_RMIDS`]. It takes one more of the
    /// host's when it runs out of these, or of switches.
    pub rmids: u8,
    /// How often a second the vCPUs of one machine may change their RMID.
    pub switch_rate: NonZeroU32,
    /// The resctrl control group in which VMMs run.
    pub resctrl: PathBuf,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            access: Access::default(),
            events: EVENTS.into(),
            rmids: 8,
            switch_rate: const { NonZeroU32::new(1000).unwrap() },
            resctrl: "/sys/fs/resctrl".into(),
        }
    }
}

impl Policy {
    /// How many resctrl groups a process may have, with the spare one.
    fn groups(&self) -> u8 {
        match self.rmids {
            1.. if self.events.contains(&Event::L3Misses) => self.rmids.min(MAX_RMIDS) + 1,
            _ => 0,
        }
    }
}

type Log = Box<dyn Fn(&str) + Send + Sync>;

/// What all connections share.
struct Host {
    policy: Policy,
    /// The events that the host has and the policy allows.
    events: BTreeSet<Event>,
    resctrl: Resctrl,
    seats: Seats<Tenant>,
    /// Those that have ended go at the next tick.
    connections: Mutex<Vec<Weak<Connection>>>,
    log: Log,
    log_ration: Mutex<Bucket>,
}

/// A broker that is listening.
pub struct Broker {
    listener: UnixListener,
    host: Arc<Host>,
}

impl Broker {
    /// Listens on `socket`, in place of a broker that has ended there. Each line of its `log` is
    /// about the host, or about a client that was turned away.
    pub fn bind(
        socket: &Path,
        policy: Policy,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let mut events = policy.events.clone();
        match HostPmu::probe() {
            Ok(pmu) => events.retain(|event| pmu.provenance(*event) == Provenance::Measured),
            Err(error) => {
                log(&format!("no events are offered: {error}"));
                events.clear();
            }
        }
        let host = Arc::new(Host::new(policy, events, Box::new(log)));
        let listener = listen(socket)?;
        if let Err(reason) = host.resctrl.check() {
            host.log(&format!("no RMIDs are offered while {reason}"));
        }
        let janitor = Arc::downgrade(&host);
        thread::Builder::new().spawn(move || {
            while let Some(host) = janitor.upgrade() {
                host.tidy();
                thread::sleep(TICK);
            }
        })?;
        Ok(Self { listener, host })
    }

    /// Serves clients for as long as the process lives.
    pub fn run(self) -> ! {
        loop {
            match self.listener.accept() {
                Ok((stream, _)) => self.host.receive(stream),
                Err(error) => {
                    self.host.log(&format!("cannot accept a client: {error}"));
                    thread::sleep(TICK);
                }
            }
        }
    }
}

impl Host {
    fn new(policy: Policy, events: BTreeSet<Event>, log: Log) -> Self {
        Self {
            resctrl: Resctrl::new(&policy.resctrl),
            policy,
            events,
            seats: Seats::new(),
            connections: Mutex::default(),
            log,
            log_ration: Mutex::new(Bucket::new(LOG_RATE, Instant::now())),
        }
    }

    fn log(&self, line: &str) {
        if lock(&self.log_ration).take(Instant::now()) {
            (self.log)(line);
        }
    }

    fn receive(self: &Arc<Self>, stream: UnixStream) {
        let peer = match Peer::of(&stream) {
            Ok(peer) => peer,
            Err(error) => return self.log(&format!("cannot identify a client: {error}")),
        };
        let name = peer.to_string();
        let host = Arc::clone(self);
        let started = self.admit(peer, stream).and_then(|connection| {
            let thread = thread::Builder::new().spawn(move || {
                session::serve(&host, &connection);
                thread::sleep(COOLING);
            });
            thread.or(Err("the broker cannot start another thread"))
        });
        if let Err(reason) = started {
            self.log(&format!("turned away {name}: {reason}"));
        }
    }

    fn admit(&self, peer: Peer, stream: UnixStream) -> Result<Arc<Connection>, &'static str> {
        self.policy.access.check(&peer)?;
        let (switches, groups) = (self.policy.switch_rate, self.policy.groups());
        let creations = NonZeroU32::new(groups.into()).unwrap_or(NonZeroU32::MIN);
        let first = || Tenant::new(switches, creations);
        let seat = self.seats.take(peer.user, peer.process, first)?;
        let connection = Arc::new(Connection::new(peer, stream, seat));
        lock(&self.connections).push(Arc::downgrade(&connection));
        Ok(connection)
    }

    fn tidy(&self) {
        lock(&self.connections).retain(|connection| {
            let connection = connection.upgrade();
            connection.inspect(|it| it.end_if_stalled()).is_some()
        });
        self.resctrl.remove(|process| !process.lives());
    }
}

/// Anyone may connect: it is the peer's credentials that decide.
fn listen(socket: &Path) -> io::Result<UnixListener> {
    if let Ok(found) = socket.symlink_metadata() {
        if !found.file_type().is_socket() {
            return Err(io::Error::other("it exists, and is not a socket"));
        }
        match UnixStream::connect(socket) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(socket)?,
            Err(error) => return Err(error),
            Ok(_) => return Err(io::Error::other("something listens there already")),
        }
    }
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    Ok(listener)
}
