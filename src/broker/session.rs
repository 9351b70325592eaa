//! The conversation with one client.

use std::fs::File;
use std::io;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use libc::pid_t;
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserShMemConfig, VhostUserSharedMsg,
    VhostUserSingleMemoryRegion, VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{
    BackendReqHandler, Error, GpuBackend, Result, VhostUserBackendReqHandlerMut,
    VhostUserProtocolFeatures,
};
use zerocopy::{FromBytes, IntoBytes};

use super::Host;
use super::bucket::Bucket;
use super::connection::Connection;
use crate::device::Event;
use crate::lock::lock;
use crate::source::broker::wire::{self, Assignment, EventName, MAX_GROUPS, Offer};
use crate::source::host_events::EVENTS;
use crate::source::occupancy::{Reading, SPILL};
use crate::source::perf;

/// The requests a second that are served without delay, beside the RMID switches.
const REQUEST_RATE: NonZeroU32 = NonZeroU32::new(2000).unwrap();

/// Serves a client until it leaves or offends.
pub fn serve(host: &Host, connection: &Arc<Connection>) {
    let ended = converse(host, connection);
    connection.end();
    let offence = connection.offence.get().cloned().or(match ended {
        Ok(()) | Err(Error::Disconnected | Error::SocketBroken(_)) => None,
        Err(error) => Some(error.to_string()),
    });
    if let Some(offence) = offence {
        host.log(&format!("dropped {}: {offence}", connection.peer));
    }
}

fn converse(host: &Host, connection: &Arc<Connection>) -> Result<()> {
    let session = Arc::new(Mutex::new(Session {
        host,
        connection,
        greeted: false,
        requests: Bucket::new(REQUEST_RATE, Instant::now()),
        switched: false,
        residue: [0; MAX_GROUPS as usize],
    }));
    let stream = connection.stream.try_clone().map_err(Error::SocketError)?;
    let mut handler = BackendReqHandler::from_stream(stream, Arc::clone(&session));
    while connection.offence.get().is_none() {
        (connection.await_message()).map_err(|error| Error::SocketError(error.into()))?;
        match handler.handle_request() {
            Ok(()) | Err(Error::ReqHandlerError(_)) => lock(&session).rest(),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

struct Session<'a> {
    host: &'a Host,
    connection: &'a Arc<Connection>,
    greeted: bool,
    requests: Bucket,
    /// Whether the last request was paid for from the process's switches.
    switched: bool,
    /// What may be left in each group from its RMID's last user, who may be another tenant.
    residue: [u64; MAX_GROUPS as usize],
}

/// Says no to a fair request. The connection stays.
fn refuse<T>() -> Result<T> {
    Err(Error::ReqHandlerError(io::ErrorKind::ResourceBusy.into()))
}

impl Session<'_> {
    /// Says no, and ends the connection.
    fn offend<T>(&self, offence: impl Into<String>) -> Result<T> {
        self.connection.offence.get_or_init(|| offence.into());
        refuse()
    }

    /// Follows each request, and holds back a client that makes too many.
    fn rest(&mut self) {
        if self.greeted {
            self.connection.idle();
        }
        if !std::mem::take(&mut self.switched) {
            self.requests.await_token();
        }
    }

    fn on_thread<T>(&self, named: pid_t, work: impl FnOnce(pid_t) -> Result<T>) -> Result<T> {
        let done = self.connection.peer.on_thread(named, work);
        done.unwrap_or_else(|| self.offend(format!("thread {named} is not its own")))
    }

    fn groups(&self) -> u8 {
        match self.connection.has_groups() {
            true => self.host.policy.groups(),
            false => 0,
        }
    }

    fn offer(&self) -> Offer {
        let offered = |(_, event): &(usize, &Event)| self.host.events.contains(event);
        let codes = EVENTS.iter().enumerate().filter(offered);
        Offer {
            magic: wire::MAGIC,
            events: codes.map(|(code, _)| 1 << code).sum::<u32>().into(),
            groups: self.groups(),
        }
    }

    fn assign(&mut self, request: Assignment) -> Result<()> {
        let (resctrl, process) = (&self.host.resctrl, self.connection.peer.process);
        let (group, named) = (request.group, request.thread.get());
        let tenant = self.connection.tenant();
        self.switched = group != SPILL && lock(&tenant.switches).take(Instant::now());
        let allowed = group < self.groups() && (group == SPILL || self.switched);
        let (mut residue, mut moved) = (None, false);
        let assigned = self.on_thread(named, |thread| {
            if !allowed {
                return refuse();
            }
            let create = || resctrl.create(process, group);
            if request.create != 0 && create().map_err(Error::ReqHandlerError)? {
                lock(&tenant.creations).await_token();
                residue = Some(resctrl.occupancy(process, group));
            }
            (resctrl.assign(process, group, thread)).map_err(Error::ReqHandlerError)?;
            moved = true;
            Ok(())
        });
        if let Some(Reading::Bytes(bytes)) = residue {
            self.residue[usize::from(group)] = bytes;
        }
        if moved && assigned.is_err() {
            // A stranger may have got the thread's ID just in time to be moved.
            resctrl.remove(|owner| owner == process);
        }
        assigned
    }

    fn occupancy(&mut self, group: u8) -> Reading {
        if group >= self.groups() {
            return Reading::Unavailable;
        }
        match (self.host.resctrl).occupancy(self.connection.peer.process, group) {
            Reading::Bytes(bytes) => {
                let residue = &mut self.residue[usize::from(group)];
                *residue = bytes.min(*residue);
                Reading::Bytes(bytes - *residue)
            }
            reading => reading,
        }
    }
}

/// Defines the handlers of requests that are for a device with rings or memory.
macro_rules! offences {
    ($($name:ident($($argument:ty),*) -> $answer:ty;)*) => {$(
        fn $name(&mut self, $(_: $argument),*) -> Result<$answer> {
            self.offend(concat!("it sent ", stringify!($name), ", which no VMM needs"))
        }
    )*};
}

impl VhostUserBackendReqHandlerMut for Session<'_> {
    fn get_features(&mut self) -> Result<u64> {
        Ok(wire::FEATURES)
    }

    fn set_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(wire::PROTOCOL_FEATURES)
    }

    fn set_protocol_features(&mut self, features: u64) -> Result<()> {
        if features & !wire::PROTOCOL_FEATURES.bits() != 0 {
            return self.offend("it asked for features that were not offered");
        }
        Ok(())
    }

    /// Ends the greeting, and gives the connection its process's groups unless another has them.
    fn set_owner(&mut self) -> Result<()> {
        self.greeted = true;
        let Host {
            policy, resctrl, ..
        } = self.host;
        if policy.groups() > 0 && resctrl.check().is_ok() {
            self.connection.claim_groups();
        }
        Ok(())
    }

    fn reset_device(&mut self) -> Result<()> {
        if self.groups() > 0 {
            let process = self.connection.peer.process;
            self.host.resctrl.remove(|owner| owner == process);
            self.residue.fill(0);
        }
        Ok(())
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let word = offset.checked_sub(wire::OCCUPANCY).filter(|at| at % 8 == 0);
        let group = word.and_then(|at| u8::try_from(at / 8).ok());
        let bytes = match group.filter(|group| *group < MAX_GROUPS) {
            Some(group) => (wire::encode_reading(self.occupancy(group)).as_bytes()).to_vec(),
            None if offset == wire::OFFER => self.offer().as_bytes().to_vec(),
            None => Vec::new(),
        };
        if bytes.len() != size as usize {
            return self.offend(format!("there are no {size} bytes to read at {offset:#x}"));
        }
        Ok(bytes)
    }

    fn set_config(&mut self, offset: u32, bytes: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        match Assignment::read_from_bytes(bytes) {
            Ok(request) if offset == wire::ASSIGNMENT => self.assign(request),
            _ => self.offend(format!("it wrote nonsense at {offset:#x}")),
        }
    }

    fn get_shared_object(&mut self, uuid: VhostUserSharedMsg) -> Result<File> {
        let name = EventName::from(uuid);
        let Some(selection) = name.selection() else {
            return self.offend("it asked for an event that does not exist");
        };
        self.on_thread(name.thread.get(), |thread| {
            if !self.host.events.contains(&selection.event) {
                return refuse();
            }
            perf::open(selection, thread).map_err(Error::ReqHandlerError)
        })
    }

    offences! {
        reset_owner() -> ();
        set_mem_table(&[VhostUserMemoryRegion], Vec<File>, Option<bool>)
            -> Option<Vec<VhostUserMemoryRegionBase>>;
        set_vring_num(u32, u32) -> ();
        set_vring_addr(u32, VhostUserVringAddrFlags, u64, u64, u64, u64) -> ();
        set_vring_base(u32, u32) -> ();
        get_vring_base(u32) -> VhostUserVringState;
        set_vring_kick(u8, Option<File>) -> ();
        set_vring_call(u8, Option<File>) -> ();
        set_vring_err(u8, Option<File>) -> ();
        get_queue_num() -> u64;
        set_vring_enable(u32, bool) -> ();
        set_gpu_socket(GpuBackend) -> ();
        get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        set_inflight_fd(&VhostUserInflight, File) -> ();
        get_max_mem_slots() -> u64;
        add_mem_region(&VhostUserSingleMemoryRegion, File, Option<bool>)
            -> Option<VhostUserMemoryRegionBase>;
        remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        set_device_state_fd(VhostTransferStateDirection, VhostTransferStatePhase, File)
            -> Option<File>;
        check_device_state() -> ();
        get_shmem_config() -> VhostUserShMemConfig;
        set_log_base(&VhostUserLog, File) -> ();
    }
}
