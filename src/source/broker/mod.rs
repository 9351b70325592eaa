//! The adapter's side of [the broker](crate::broker): host events and resctrl groups for a process
//! that may have neither by itself.

mod link;
pub(crate) mod wire;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use libc::pid_t;
use rustix::io::{FdFlags, fcntl_setfd};
use vhost::vhost_user::VhostUserFrontend;
use zerocopy::IntoBytes;

use super::occupancy::{Groups, Reading};
use super::perf::Opener;
use super::{Failure, host_events};
use crate::device::{Event, Selection};
use link::Link;
use wire::{Assignment, EventName, Offer};

/// A machine's connection to the broker, which comes back by itself when the broker does.
#[derive(Debug)]
pub struct Client {
    link: Link,
    offer: Offer,
}

impl Client {
    /// Connects to the broker at `socket`, from a thread that lasts as long as the client.
    pub fn connect(socket: &Path) -> io::Result<Self> {
        let (link, offer) = Link::start(socket)?;
        Ok(Self { link, offer })
    }

    /// Whether the broker's host has `event`, and the broker allows it.
    pub fn offers(&self, event: Event) -> bool {
        let code = host_events::EVENTS.iter().position(|known| *known == event);
        code.is_some_and(|code| self.offer.events.get() >> code & 1 != 0)
    }
}

impl Opener for Client {
    fn open(&self, selection: Selection, thread: pid_t) -> io::Result<File> {
        let name = EventName::new(selection, thread).ok_or(ErrorKind::Unsupported)?;
        let opened = self.link.call(move |broker| {
            let event = broker.get_shared_object(&name.into())?;
            // It arrives without the flag, and a program that the VMM starts must not get it.
            let _ = fcntl_setfd(&event, FdFlags::CLOEXEC);
            Ok(event)
        });
        opened.map_err(|failure| match failure {
            Failure::Refused => ErrorKind::Unsupported.into(),
            Failure::Away | Failure::Unanswered => ErrorKind::NotConnected.into(),
        })
    }
}

impl Groups for Client {
    fn count(&self) -> u8 {
        self.offer.groups.min(wire::MAX_GROUPS)
    }

    fn assign(&self, thread: pid_t, group: u8, create: bool) -> Result<(), Failure> {
        let request = Assignment {
            thread: thread.into(),
            group,
            create: create.into(),
        };
        self.link.call(move |broker| {
            broker.set_config(wire::ASSIGNMENT, wire::WRITABLE, request.as_bytes())
        })
    }

    fn occupancy(&self, group: u8) -> Reading {
        let offset = wire::OCCUPANCY + 8 * u32::from(group);
        let word = self.link.call(move |broker| wire::read(broker, offset));
        word.map_or(Reading::Unavailable, wire::decode_reading)
    }
}
