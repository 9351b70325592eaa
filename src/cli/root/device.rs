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
use vmm_sys_util::event::{
    EventConsumer, EventFlag, EventNotifier, new_event_consumer_and_notifier,
};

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
        let mut writer = chain.writer(&memory).ok()?;
        let reply = fuse::answer(&mut self.files, &request, writer.available_bytes());
        writer.write_all(&reply).ok()?;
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

    /// Without this the queues' thread would never end, and would keep the guest's memory.
    fn exit_event(&self, _: usize) -> Option<(EventConsumer, EventNotifier)> {
        new_event_consumer_and_notifier(EventFlag::NONBLOCK | EventFlag::CLOEXEC).ok()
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
            // It fails on a ring that the guest has spoilt. An error here would end the device for good.
            let _ = vring.add_used(head, written);
        }
        vring.signal_used_queue()
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsRawFd, OwnedFd};
    use std::os::unix::fs::FileExt;
    use std::time::Duration;

    use vhost::vhost_user::Frontend;
    use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
    use vmm_sys_util::eventfd::EventFd;

    use super::super::files::tests::serving;
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    #[test]
    fn all_that_the_server_holds_is_freed_when_qemu_ends() {
        let (mut watch, held) = UnixStream::pair().unwrap();
        let files = Files::new(File::open("/").unwrap(), OwnedFd::from(held).into());
        drop(start(files.unwrap()).unwrap());
        watch.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(watch.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn a_request_after_a_spoilt_one_is_answered() {
        const AVAILABLE: u64 = 0x100;
        const USED: u64 = 0x200;
        const REQUEST: u64 = 0x400;
        const REPLY: u64 = 0x800;
        const NEXT: u64 = 1 << 32;
        const WRITE: u64 = 2 << 32;

        let (folder, ram) = (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap());
        ram.set_len(0x1_0000).unwrap();
        let put = |address, words: &[u64]| {
            let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
            ram.write_all_at(&bytes, address).unwrap();
        };
        // GETATTR of the top folder, then a buffer outside the memory, then a chain without an end.
        put(0, &[REQUEST, 56 | NEXT | 1 << 48, REPLY, 120 | WRITE]);
        put(32, &[u64::MAX, 56, REQUEST, 56 | NEXT | 3 << 48]);
        put(REQUEST, &[3 << 32 | 56, 7, 1]);
        // Four are available: those at 2 and 3, one that is not in the table, and the sound one.
        put(AVAILABLE, &[3 << 48 | 2 << 32 | 4 << 16, 0xffff]);

        let qemu = Frontend::from_stream(start(serving(&folder)).unwrap(), 2);
        let [kick, call] = [0, 0].map(|flags| EventFd::new(flags).unwrap());
        let region = VhostUserMemoryRegionInfo {
            memory_size: 0x1_0000,
            mmap_handle: ram.as_raw_fd(),
            ..Default::default()
        };
        let ring = VringConfigData {
            queue_max_size: 8,
            queue_size: 8,
            avail_ring_addr: AVAILABLE,
            used_ring_addr: USED,
            ..Default::default()
        };
        qemu.set_features(VIRTIO_F_VERSION_1).unwrap();
        qemu.set_mem_table(&[region]).unwrap();
        qemu.set_vring_num(1, ring.queue_size).unwrap();
        qemu.set_vring_addr(1, &ring).unwrap();
        qemu.set_vring_call(1, &call).unwrap();
        qemu.set_vring_kick(1, &kick).unwrap();
        kick.write(1).unwrap();

        let (called, interrupt) = std::sync::mpsc::channel();
        thread::spawn(move || called.send(call.read()));
        interrupt.recv_timeout(PATIENCE).unwrap().unwrap();
        let mut header = [0; 16];
        ram.read_exact_at(&mut header, REPLY).unwrap();
        assert_eq!(u128::from_le_bytes(header), 7 << 64 | 120);
    }
}
