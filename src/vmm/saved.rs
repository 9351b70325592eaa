//! A whole machine's snapshot: an envelope like the PMU's with all but the RAM, then the RAM.

use std::io::{self, ErrorKind, Read, Write};
use std::num::NonZeroU8;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crc32fast::Hasher;
use prost::Message;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::run::lock;
use super::uart::SavedUart;
use super::{Context, Error, Memory, Paused, Vmm, arch};
use crate::check::Monitor;
use crate::profile::KvmSettings;
use crate::snapshot::{self, envelope};

/// RAM is saved in blocks of up to this size, less those that are all zeros.
const BLOCK: usize = 64 << 10;

/// Its fields keep their numbers and meanings, as in [`crate::snapshot`].
#[derive(Message)]
struct SavedMachine {
    /// The size of its RAM.
    #[prost(uint64, tag = "1")]
    memory: u64,
    #[prost(bytes, tag = "2")]
    pmu: Vec<u8>,
    #[prost(message, repeated, tag = "3")]
    uarts: Vec<SavedUart>,
    #[prost(message, repeated, tag = "4")]
    vcpus: Vec<arch::SavedVcpu>,
    #[prost(message, required, tag = "5")]
    platform: arch::SavedPlatform,
}

/// What comes before a block's bytes. One of length zero is followed by a CRC-32 of all before it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Block {
    address: U64,
    length: U64,
}

/// What a restored machine gets from its new host.
#[derive(Debug)]
pub struct Restore {
    /// As in [`Config`](super::Config), and as many as the machine had.
    pub serial: Vec<OwnedFd>,
    /// The source and limits of its PMU. If they name no trap strategy, it is `patch`.
    pub settings: KvmSettings,
    /// What checks and traces the guest's driver from now on.
    pub monitor: Option<Arc<Monitor>>,
}

impl Paused<'_> {
    /// Writes the whole machine to `sink`. If that fails, the machine can still carry on.
    pub fn save(&self, mut sink: impl Write) -> Result<(), Error> {
        let board = &self.board;
        // A vCPU's thread pauses its PMU, and KVM lets no vCPU be in use while the GIC is read.
        let vcpus = self.save_vcpus()?;
        let machine = SavedMachine {
            memory: board.memory.iter().map(GuestMemoryRegion::len).sum(),
            pmu: board.pmu.save()?,
            uarts: board.uarts.iter().map(|uart| lock(uart).save()).collect(),
            vcpus,
            platform: board.platform.save(&board.vm)?,
        };
        let head = envelope::seal(arch::MAGIC, &machine)?;
        write_all(&head, &board.memory, &mut sink).context("writing the snapshot")
    }
}

impl Vmm {
    /// Builds the machine that [`Paused::save`] wrote to `source`, and starts it. Nothing runs, and
    /// no port is read or written, unless all of it is sound. The guest's clocks go on from their
    /// saved values. This takes over the first two real-time signals.
    pub fn restore(mut source: impl Read, mut restore: Restore) -> Result<Self, Error> {
        let head = read_head(&mut source)?;
        let saved: SavedMachine = envelope::open(arch::MAGIC, &head)?;
        let cpus = u8::try_from(saved.vcpus.len()).ok();
        if cpus.and_then(NonZeroU8::new).is_none() {
            return Err(snapshot::Error::invalid("it has no vCPU, or too many").into());
        }
        if saved.uarts.len() != restore.serial.len() {
            return Err(Error::OtherPorts(saved.uarts.len()));
        }
        let (kvm, vm, memory) = super::create_vm(saved.memory, restore.serial.len())?;
        read_memory(&mut source, &head, &memory)?;

        super::patch_by_default(&mut restore.settings);
        let claim = crate::kvm::Claim::new(&kvm, &vm)?;
        let (settings, signal) = (&restore.settings, super::kick_signal());
        let pmu = crate::kvm::VmPmu::restore(claim, &saved.pmu, settings, memory.clone(), signal)?;
        let (platform, vcpus) = arch::restore(&kvm, &vm, &saved.platform, &saved.vcpus)?;

        // A port raises its interrupt again, so it comes after the interrupt controller.
        let uarts = super::add_uarts(&vm, restore.serial)?;
        for (uart, saved) in uarts.iter().zip(&saved.uarts) {
            lock(uart).restore(saved)?;
        }
        let built = super::Built {
            platform,
            vcpus,
            pmu,
        };
        Self::run(vm, memory, uarts, built, restore.monitor)
    }
}

/// A structure of KVM's, from the bytes that were saved of it.
pub(super) fn structure<T: FromBytes>(bytes: &[u8]) -> Result<T, Error> {
    let wrong = |_| snapshot::Error::invalid("a structure of KVM's has the wrong size").into();
    T::read_from_bytes(bytes).map_err(wrong)
}

fn write_all(head: &[u8], memory: &Memory, sink: &mut dyn Write) -> io::Result<()> {
    let mut checksum = Hasher::new();
    let mut put = |bytes: &[u8]| {
        checksum.update(bytes);
        sink.write_all(bytes)
    };
    put(head)?;
    let (mut buffer, zeros) = (vec![0; BLOCK], vec![0; BLOCK]);
    for region in memory.iter() {
        for offset in (0..region.size()).step_by(BLOCK) {
            let address = region.start_addr().0 + offset as u64;
            let bytes = &mut buffer[..BLOCK.min(region.size() - offset)];
            let read = memory.read_slice(bytes, GuestAddress(address));
            read.map_err(io::Error::other)?;
            if *bytes != zeros[..bytes.len()] {
                let (address, length) = (address.into(), (bytes.len() as u64).into());
                put(Block { address, length }.as_bytes())?;
                put(bytes)?;
            }
        }
    }
    put(Block::new_zeroed().as_bytes())?;
    sink.write_all(&checksum.finalize().to_le_bytes())?;
    sink.flush()
}

fn read_head(source: &mut dyn Read) -> Result<Vec<u8>, Error> {
    let mut head = Vec::new();
    let mut read_up_to = |length: usize, head: &mut Vec<u8>| {
        let mut part = source.take((length - head.len()) as u64);
        part.read_to_end(head).context("reading the snapshot")
    };
    read_up_to(envelope::HEADER, &mut head)?;
    read_up_to(envelope::length(arch::MAGIC, &head)?, &mut head)?;
    Ok(head)
}

fn read_memory(source: &mut dyn Read, head: &[u8], memory: &Memory) -> Result<(), Error> {
    let mut fill = |bytes: &mut [u8]| match source.read_exact(bytes) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            Err(snapshot::Error::Truncated.into())
        }
        result => result.context("reading the snapshot"),
    };
    let (mut checksum, mut buffer, mut next) = (Hasher::new(), vec![0; BLOCK], 0);
    checksum.update(head);
    loop {
        let mut block = Block::new_zeroed();
        fill(block.as_mut_bytes())?;
        checksum.update(block.as_bytes());
        let (address, length) = (block.address.get(), block.length.get());
        if length == 0 {
            break;
        }
        // Blocks are in order, so there cannot be more of them than there is RAM.
        let bytes = usize::try_from(length).ok().filter(|_| address >= next);
        let bytes = bytes.and_then(|length| buffer.get_mut(..length));
        let bytes = bytes.ok_or(snapshot::Error::Corrupt)?;
        fill(bytes)?;
        checksum.update(bytes);
        let written = memory.write_slice(bytes, GuestAddress(address));
        written.or(Err(snapshot::Error::Corrupt))?;
        next = address + length;
    }
    let mut expected = [0; 4];
    fill(&mut expected)?;
    match checksum.finalize().to_le_bytes() == expected {
        true => Ok(()),
        false => Err(snapshot::Error::Corrupt.into()),
    }
}
