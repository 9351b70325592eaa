//! `vpmu serve`.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use rustix::process::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;

use super::output::note;
use crate::broker::{Access, Broker, MAX_RMIDS, Policy};
use crate::device::Event;
use crate::source::host_events::EVENTS;

/// The options of `vpmu serve`.
#[derive(Args)]
pub struct Serve {
    /// The Unix socket to listen on.
    #[arg(long, value_name = "FILE")]
    socket: PathBuf,
    /// Serve this user ID or range of them (repeatable) [default: whoever may use /dev/kvm].
    #[arg(long, value_name = "UID[-UID]", value_parser = users)]
    allow_user: Vec<RangeInclusive<u32>>,
    /// Serve the members of this group ID (repeatable).
    #[arg(long, value_name = "GID")]
    allow_group: Vec<u32>,
    /// The only events that a machine may have, with commas between them [default: all].
    #[arg(long, value_name = "EVENTS", value_delimiter = ',', value_parser = event)]
    events: Option<Vec<Event>>,
    /// How many RMIDs a machine may use at once.
    #[arg(
        long,
        value_name = "N",
        default_value_t = Policy::default().rmids,
        value_parser = clap::value_parser!(u8).range(..=i64::from(MAX_RMIDS)),
    )]
    rmids: u8,
    /// How often a second a machine's vCPUs may change their RMID.
    #[arg(long, value_name = "N", default_value_t = Policy::default().switch_rate)]
    switch_rate: NonZeroU32,
    /// The resctrl control group in which the VMMs run.
    #[arg(long, value_name = "DIR", default_value_os_t = Policy::default().resctrl)]
    resctrl: PathBuf,
}

impl Serve {
    /// Runs the broker until the process is ended.
    pub fn run(self) -> Result<u8> {
        let policy = Policy {
            access: Access {
                users: self.allow_user,
                groups: self.allow_group,
            },
            events: self.events.unwrap_or(EVENTS.into()).into_iter().collect(),
            rmids: self.rmids,
            switch_rate: self.switch_rate,
            resctrl: self.resctrl,
        };
        // A client takes three descriptors, and the soft limit is usually 1,024.
        let mut descriptors = getrlimit(Resource::Nofile);
        descriptors.current = descriptors.maximum;
        if let Err(error) = setrlimit(Resource::Nofile, descriptors) {
            note(format_args!(
                "cannot raise the limit on descriptors: {error}"
            ));
        }
        let socket = self.socket.display();
        let broker = Broker::bind(&self.socket, policy, |line| note(line))
            .with_context(|| format!("cannot listen on --socket {socket}"))?;
        note(format_args!("listening on {socket}"));
        sd_notify::notify(&[NotifyState::Ready]).context("cannot notify systemd")?;
        broker.run()
    }
}

fn users(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.parse().and_then(|first| Ok(first..=last.parse()?));
    let range = range.ok().filter(|range| !range.is_empty());
    range.ok_or("expected a user ID such as 1000, or a range such as 1000-1999")
}

fn event(name: &str) -> Result<Event, String> {
    let found = EVENTS
        .into_iter()
        .find(|event| event.to_string().eq_ignore_ascii_case(name.trim()));
    found.ok_or_else(|| {
        format!(
            "expected some of {}",
            EVENTS.map(|event| event.to_string()).join(", ")
        )
    })
}
