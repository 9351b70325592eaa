//! A whole machine's snapshot: an envelope like the PMU's with all but the RAM, then the RAM.
//!
//! Fields keep their numbers and meanings, as in [`crate::snapshot`]. It is plain data work, so every
//! host tests every architecture's.

#[cfg(any(target_arch = "aarch64", test))]
pub mod arm64;
#[cfg(test)]
mod tests;
#[cfg(any(target_arch = "x86_64", test))]
pub mod x86;

use std::io::{self, ErrorKind, Read, Write};

use crc32fast::Hasher;
use prost::Message;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Context, Error, Memory};
use crate::snapshot::{self, envelope};

/// RAM is saved in blocks of up to this size, less those that are all zeros.
const BLOCK: usize = 64 << 10;

/// All but the RAM.
#[derive(Message)]
pub struct SavedMachine {
    /// The size of its RAM.
    #[prost(uint64, tag = "1")]
    pub memory: u64,
    #[prost(bytes, tag = "2")]
    pub pmu: Vec<u8>,
    #[prost(message, repeated, tag = "3")]
    pub uarts: Vec<SavedUart>,
    /// Each is a `SavedVcpu` of the architecture's.
    #[prost(bytes, repeated, tag = "4")]
    pub vcpus: Vec<Vec<u8>>,
    /// Its `SavedPlatform`.
    #[prost(bytes, tag = "5")]
    pub platform: Vec<u8>,
}

/// A port in a snapshot. What the guest has sent is no part of it, and goes to the old peer.
#[derive(Message)]
pub struct SavedUart {
    /// The divisor's low and high bytes, IER, IIR, LCR, LSR, MCR, MSR and the scratch register.
    #[prost(bytes, tag = "1")]
    pub registers: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub fifo: Vec<u8>,
    /// What has been taken from the peer, and is not in the FIFO yet.
    #[prost(bytes, tag = "3")]
    pub input: Vec<u8>,
}

/// What comes before a block's bytes. One of length zero is followed by a CRC-32 of all before it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Block {
    address: U64,
    length: U64,
}

/// A message of an architecture's, from its encoding.
pub fn message<M: Message + Default>(bytes: &[u8]) -> Result<M, Error> {
    Ok(M::decode(bytes).map_err(snapshot::Error::invalid)?)
}

/// A structure of KVM's, from the bytes that were saved of it.
pub fn structure<T: FromBytes>(bytes: &[u8]) -> Result<T, Error> {
    let wrong = |_| snapshot::Error::invalid("a structure of KVM's has the wrong size").into();
    T::read_from_bytes(bytes).map_err(wrong)
}

/// Writes the envelope `head`, and after it the RAM.
pub fn write(head: &[u8], memory: &Memory, sink: &mut dyn Write) -> io::Result<()> {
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

/// Reads the envelope, and nothing beyond it.
pub fn read_head(magic: [u8; 8], source: &mut dyn Read) -> Result<Vec<u8>, Error> {
    let mut head = Vec::new();
    let mut read_up_to = |length: usize, head: &mut Vec<u8>| {
        let mut part = source.take((length - head.len()) as u64);
        part.read_to_end(head).context("reading the snapshot")
    };
    read_up_to(envelope::HEADER, &mut head)?;
    read_up_to(envelope::length(magic, &head)?, &mut head)?;
    Ok(head)
}

/// Reads all that follows `head` into `memory`, which is all zeros so far.
pub fn read_memory(source: &mut dyn Read, head: &[u8], memory: &Memory) -> Result<(), Error> {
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
