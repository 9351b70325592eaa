//! The virtiofs device, as a vhost-user back end in this process. Each request is a FUSE message.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Result, anyhow};
use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost_user_backend::{VhostUserBackendMut, VhostUserDaemon, VringMutex, VringT};
use virtio_queue::{DescriptorChain, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;

use super::files::Files;
use super::fuse;
use crate::cli::scratch;

/// The name by which the guest mounts the device.
pub const TAG: &str = "root";
/// A read takes a descriptor for each of its pages.
pub const QUEUE_SIZE: usize = 1024;
/// One for requests, and one for those that have no reply.
const QUEUES: usize = 2;
const VIRTIO_RING_F_INDIRECT_DESC: u64 = 1 << 28;
const VIRTIO_F_VERSION_1: u64 = 1 << 32;

type Memory = GuestMemoryAtomic<GuestMemoryMmap>;

struct Device {
    files: Files,
    memory: Memory,
}

/// Serves `files` to whoever has the returned socket, until that closes.
pub fn start(files: Files) -> Result<UnixStream> {
    let memory = Memory::new(GuestMemoryMmap::new());
    let device = Arc::new(Mutex::new(Device {
        files,
        memory: memory.clone(),
    }));
    let failed = |error| anyhow!("{error}");
    let mut daemon = VhostUserDaemon::new("virtiofs".into(), device, memory).map_err(failed)?;

    // The daemon takes only a listener. This one is private, and gone before QEMU starts.
    let private = Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().permissions(private).tempdir()?;
    let handle = File::open(&folder)?;
    let address = scratch::path_of(&handle).join("socket");
    let listener = UnixListener::bind(&address)?;
    let socket = UnixStream::connect(&address)?;
    daemon.start(&mut listener.into()).map_err(failed)?;
    thread::spawn(move || drop(daemon.wait()));
    Ok(socket)
}

impl Device {
    /// Answers a request, and returns how many bytes of the guest's it has written.
    fn serve(&mut self, chain: DescriptorChain<&GuestMemoryMmap>) -> Option<u32> {
        let memory = self.memory.memory();
        let mut request = Vec::new();
        let reader = chain.clone().reader(&memory).ok()?;
        (reader.take(fuse::REQUEST_LIMIT).read_to_end(&mut request)).ok()?;
        let reply = fuse::answer(&mut self.files, &request);
        chain.writer(&memory).ok()?.write_all(&reply).ok()?;
        reply.len().try_into().ok()
    }
}

impl VhostUserBackendMut for Device {
    type Bitmap = ();
    type Vring = VringMutex;

    fn num_queues(&self) -> usize {
        QUEUES
    }

    fn max_queue_size(&self) -> usize {
        QUEUE_SIZE
    }

    fn features(&self) -> u64 {
        let protocol = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
        VIRTIO_F_VERSION_1 | VIRTIO_RING_F_INDIRECT_DESC | protocol
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        VhostUserProtocolFeatures::MQ | VhostUserProtocolFeatures::REPLY_ACK
    }

    fn set_event_idx(&mut self, _: bool) {}

    fn update_memory(&mut self, memory: Memory) -> io::Result<()> {
        self.memory = memory;
        Ok(())
    }

    fn handle_event(
        &mut self,
        queue: u16,
        _: EventSet,
        vrings: &[VringMutex],
        _: usize,
    ) -> io::Result<()> {
        let memory = self.memory.memory();
        let vring = vrings.get(usize::from(queue));
        let mut vring = vring.ok_or(io::ErrorKind::InvalidInput)?.get_mut();
        // What a guest adds meanwhile comes with a kick of its own, so the locks are let go in between.
        for _ in 0..QUEUE_SIZE {
            let Some(chain) = vring.get_queue_mut().pop_descriptor_chain(&*memory) else {
                break;
            };
            let head = chain.head_index();
            let written = self.serve(chain).unwrap_or(0);
            vring.add_used(head, written).map_err(io::Error::other)?;
        }
        vring.signal_used_queue()
    }
}
