//! The thread that talks to the broker.
//!
//! vCPU threads hand it their requests and wait a limited time. So a broker that stalls cannot hang
//! them, and their own sandbox needs no socket.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use vhost::VhostBackend;
use vhost::vhost_user::message::VhostUserHeaderFlag;
use vhost::vhost_user::{Error as Protocol, Frontend, VhostUserFrontend};

use super::wire::{self, Offer};
use crate::sandbox::{self, Part};
use crate::source::Failure;

/// How long a vCPU waits for an answer. Until that one comes, no other request waits at all.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long a new machine waits for the broker.
const FIRST_PATIENCE: Duration = Duration::from_secs(10);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);

type Job = Box<dyn FnOnce(&mut Worker) + Send>;

/// A handle on the thread, which ends when this is dropped.
#[derive(Debug)]
pub struct Link {
    jobs: Sender<Job>,
    up: Arc<AtomicBool>,
}

impl Link {
    /// Starts the thread, and waits for the broker's offer.
    pub fn start(socket: &Path) -> io::Result<(Self, Offer)> {
        let (jobs, queue) = mpsc::channel();
        let (reply, first) = mpsc::channel();
        let up = Arc::new(AtomicBool::new(false));
        let mut worker = Worker {
            socket: std::path::absolute(socket)?,
            broker: None,
            owns_groups: false,
            up: Arc::clone(&up),
        };
        let work = move || {
            let confined = sandbox::confine(&[Part::Runtime, Part::BrokerLink]);
            let offer = confined.and_then(|()| worker.connect());
            // The groups of an earlier machine in this process hold that machine's lines.
            worker.release_groups();
            let connected = offer.is_ok();
            if reply.send(offer).is_ok() && connected {
                worker.run(&queue);
            }
        };
        thread::Builder::new()
            .name("vpmu-broker".into())
            .spawn(work)?;
        let stalled = |_| io::Error::new(ErrorKind::TimedOut, "it does not answer");
        let offer = first.recv_timeout(FIRST_PATIENCE).map_err(stalled)??;
        Ok((Self { jobs, up }, offer))
    }

    /// Makes a request, which may be made twice.
    pub fn call<T: Send + 'static>(
        &self,
        request: impl Fn(&mut Frontend) -> vhost::Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        self.wait_for(move |worker| worker.perform(request))?
    }

    fn wait_for<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        if !self.up.load(SeqCst) {
            return Err(Failure::Away);
        }
        let (reply, answer) = mpsc::sync_channel(1);
        self.submit(move |worker| drop(reply.send(job(worker))));
        answer.recv_timeout(PATIENCE).map_err(|_| {
            self.up.store(false, SeqCst);
            self.submit(|worker| worker.up.store(worker.broker.is_some(), SeqCst));
            Failure::Unanswered
        })
    }

    fn submit(&self, job: impl FnOnce(&mut Worker) + Send + 'static) {
        // Without the thread, the job is dropped and so goes unanswered.
        let _ = self.jobs.send(Box::new(job));
    }
}

/// The next machine in this process can have the groups only once this one has hung up.
impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.wait_for(|worker| {
            worker.release_groups();
            worker.broker = None;
        });
    }
}

struct Worker {
    socket: PathBuf,
    broker: Option<Frontend>,
    owns_groups: bool,
    up: Arc<AtomicBool>,
}

impl Worker {
    fn run(&mut self, queue: &Receiver<Job>) {
        loop {
            let job = match self.broker {
                Some(_) => queue.recv().map_err(Into::into),
                None => queue.recv_timeout(RECONNECT_INTERVAL),
            };
            match job {
                Ok(job) => job(self),
                Err(RecvTimeoutError::Timeout) => drop(self.connect()),
                Err(RecvTimeoutError::Disconnected) => return self.release_groups(),
            }
        }
    }

    fn release_groups(&mut self) {
        if let Some(broker) = self.broker.as_mut().filter(|_| self.owns_groups) {
            // If this fails, they go when the process does.
            let _ = broker.reset_device();
        }
    }

    fn connect(&mut self) -> io::Result<Offer> {
        self.broker = None;
        let connected = UnixStream::connect(&self.socket).and_then(greet);
        self.up.store(connected.is_ok(), SeqCst);
        let (broker, offer) = connected?;
        (self.broker, self.owns_groups) = (Some(broker), offer.groups > 0);
        Ok(offer)
    }

    /// A broker's end shows only at the next request, by when another may be there to take it.
    fn perform<T>(
        &mut self,
        request: impl Fn(&mut Frontend) -> vhost::Result<T>,
    ) -> Result<T, Failure> {
        let mut failure = Failure::Away;
        for _ in 0..2 {
            let Some(broker) = &mut self.broker else {
                break;
            };
            match request(broker) {
                Ok(answer) => return Ok(answer),
                Err(error) if is_refusal(&error) && failure == Failure::Away => {
                    return Err(Failure::Refused);
                }
                Err(error) if is_refusal(&error) => break,
                Err(vhost::Error::VhostUserProtocol(Protocol::SocketBroken(cause)))
                    if cause.kind() == ErrorKind::BrokenPipe => {}
                Err(_) => failure = Failure::Unanswered,
            }
            let _ = self.connect();
        }
        Err(failure)
    }
}

/// Whether the broker said no: by a negative acknowledgement, or a reply without its descriptor.
fn is_refusal(error: &vhost::Error) -> bool {
    matches!(
        error,
        vhost::Error::VhostUserProtocol(Protocol::BackendInternalError | Protocol::InvalidMessage)
    )
}

fn greet(stream: UnixStream) -> io::Result<(Frontend, Offer)> {
    let mut broker = Frontend::from_stream(stream, 0);
    let turned_away = "it turned this process away; its log says why";
    (broker.get_features())
        .map_err(|_| io::Error::new(ErrorKind::PermissionDenied, turned_away))?;
    let offer = negotiate(&mut broker).ok().flatten();
    let foreign = || io::Error::other("what listens there is no broker that this version knows");
    Ok((broker, offer.ok_or_else(foreign)?))
}

fn negotiate(broker: &mut Frontend) -> vhost::Result<Option<Offer>> {
    if !(broker.get_protocol_features()?).contains(wire::PROTOCOL_FEATURES) {
        return Ok(None);
    }
    broker.set_protocol_features(wire::PROTOCOL_FEATURES)?;
    broker.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    broker.set_features(wire::FEATURES)?;
    broker.set_owner()?;
    let offer: Offer = wire::read(broker, wire::OFFER)?;
    Ok((offer.magic == wire::MAGIC).then_some(offer))
}
