//! What surrounds a message, in every version of the format: a header, and a CRC-32 of all that
//! comes before it.

use prost::Message;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Error, MAX_BYTES, VERSION};

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    /// Of the whole envelope.
    length: U32,
}

/// How many bytes tell the length of the rest.
pub const HEADER: usize = size_of::<Header>();
const CHECKSUM: usize = size_of::<u32>();

/// Encodes `message` in an envelope of the kind that `magic` names.
pub fn seal(magic: [u8; 8], message: &impl Message) -> Result<Vec<u8>, Error> {
    wrap(magic, VERSION, &message.encode_to_vec())
}

/// Puts an encoded message in an envelope.
pub fn wrap(magic: [u8; 8], version: u32, body: &[u8]) -> Result<Vec<u8>, Error> {
    let length = HEADER + body.len() + CHECKSUM;
    let length = u32::try_from(length).ok().filter(|_| length <= MAX_BYTES);
    let header = Header {
        magic,
        version: version.into(),
        length: length.ok_or(Error::TooLarge)?.into(),
    };
    let mut bytes = [header.as_bytes(), body, &[0; CHECKSUM]].concat();
    let (covered, checksum) = bytes.split_at_mut(HEADER + body.len());
    checksum.copy_from_slice(&crc32fast::hash(covered).to_le_bytes());
    Ok(bytes)
}

/// The length of the envelope with which `bytes` begin.
#[cfg(any(feature = "vmm", test))]
pub fn length(magic: [u8; 8], bytes: &[u8]) -> Result<usize, Error> {
    header(magic, bytes).map(|header| header.length.get() as usize)
}

/// Decodes the message in the envelope that fills `bytes`.
pub fn open<M: Message + Default>(magic: [u8; 8], bytes: &[u8]) -> Result<M, Error> {
    let header = header(magic, bytes)?;
    let length = header.length.get() as usize;
    if bytes.len() < length {
        return Err(Error::Truncated);
    }
    let (covered, checksum) = bytes.split_at(length - CHECKSUM);
    if checksum != crc32fast::hash(covered).to_le_bytes() {
        return Err(Error::Corrupt);
    }
    match header.version.get() {
        0 => Err(Error::invalid("there is no format version 0")),
        1..=VERSION => M::decode(&covered[HEADER..]).map_err(Error::invalid),
        newer => Err(Error::Newer(newer)),
    }
}

fn header(magic: [u8; 8], bytes: &[u8]) -> Result<Header, Error> {
    if !bytes.iter().zip(magic).all(|(byte, ours)| *byte == ours) {
        return Err(Error::NotASnapshot);
    }
    let (header, _) = Header::read_from_prefix(bytes).map_err(|_| Error::Truncated)?;
    match header.length.get() as usize {
        length if length < HEADER + CHECKSUM => Err(Error::Corrupt),
        length if length > MAX_BYTES => Err(Error::TooLarge),
        _ => Ok(header),
    }
}
