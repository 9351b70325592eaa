//! What the broker and its clients say in vhost-user's messages. `docs/broker.md` has the table.
//!
//! Every request is for control, and an event's counts flow through its descriptor. So there are no
//! rings, and the broker maps none of a client's memory.

use libc::pid_t;
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserSharedMsg};
use vhost::vhost_user::{
    Frontend, VhostUserFrontend, VhostUserProtocolFeatures, VhostUserVirtioFeatures,
};
use vm_memory::ByteValued;
use zerocopy::little_endian::{I32, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::device::{Modes, Selection};
use crate::source::host_events::EVENTS;
use crate::source::occupancy::Reading;

pub const FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
pub const PROTOCOL_FEATURES: VhostUserProtocolFeatures = VhostUserProtocolFeatures::REPLY_ACK
    .union(VhostUserProtocolFeatures::CONFIG)
    .union(VhostUserProtocolFeatures::RESET_DEVICE)
    .union(VhostUserProtocolFeatures::SHARED_OBJECT);
pub const WRITABLE: VhostUserConfigFlags = VhostUserConfigFlags::WRITABLE;

// Offsets in the configuration space.
pub const OFFER: u32 = 0;
pub const ASSIGNMENT: u32 = 0x40;
/// A word for each group: see [`encode_reading`].
pub const OCCUPANCY: u32 = 0x100;

/// It changes when an old peer would misunderstand a new one.
pub const MAGIC: [u8; 8] = *b"vpmu\0\0\0\x02";
pub const MAX_GROUPS: u8 = 64;

const UNAVAILABLE: u64 = u64::MAX;
const MISSING: u64 = u64::MAX - 1;

/// What a client may have.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Offer {
    pub magic: [u8; 8],
    /// A bit for each of [`EVENTS`].
    pub events: U32,
    /// How many resctrl groups.
    pub groups: u8,
}

/// Asks to have a thread moved into a group.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Assignment {
    /// As the client's own namespace numbers it.
    pub thread: I32,
    pub group: u8,
    /// Whether the group is to be made if it is missing.
    pub create: u8,
}

/// The "UUID" of the shared object that is a thread's perf event.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct EventName {
    pub thread: I32,
    event: u8,
    modes: u8,
    zero: [u8; 10],
}

impl EventName {
    pub fn new(selection: Selection, thread: pid_t) -> Option<Self> {
        let event = EVENTS.iter().position(|known| *known == selection.event)?;
        Some(Self {
            thread: thread.into(),
            event: event.try_into().ok()?,
            modes: (selection.modes & (Modes::USER | Modes::KERNEL)).bits(),
            zero: [0; 10],
        })
    }

    /// What it selects, unless it is malformed.
    pub fn selection(&self) -> Option<Selection> {
        let well_formed = matches!(self.modes, 1..=3) && self.zero == [0; 10];
        Some(Selection {
            event: *EVENTS
                .get(usize::from(self.event))
                .filter(|_| well_formed)?,
            modes: Modes::from_bits(self.modes)?,
        })
    }
}

impl From<EventName> for VhostUserSharedMsg {
    fn from(name: EventName) -> Self {
        let mut message = Self::default();
        message.as_mut_slice().copy_from_slice(name.as_bytes());
        message
    }
}

impl From<VhostUserSharedMsg> for EventName {
    fn from(message: VhostUserSharedMsg) -> Self {
        zerocopy::transmute!(message.uuid.into_bytes())
    }
}

pub fn encode_reading(reading: Reading) -> U64 {
    U64::new(match reading {
        Reading::Bytes(bytes) => bytes,
        Reading::Unavailable => UNAVAILABLE,
        Reading::Missing => MISSING,
    })
}

pub fn decode_reading(word: U64) -> Reading {
    match word.get() {
        UNAVAILABLE => Reading::Unavailable,
        MISSING => Reading::Missing,
        bytes => Reading::Bytes(bytes),
    }
}

/// Reads from the broker's configuration space.
pub fn read<T: FromBytes + IntoBytes + Immutable>(
    broker: &mut Frontend,
    offset: u32,
) -> vhost::Result<T> {
    let mut value = T::new_zeroed();
    let size = size_of::<T>().try_into().expect("a few bytes");
    let flags = VhostUserConfigFlags::empty();
    let (_, bytes) = broker.get_config(offset, size, flags, value.as_bytes())?;
    value.as_mut_bytes().copy_from_slice(&bytes);
    Ok(value)
}
