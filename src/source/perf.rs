//! Counts from the host's own PMU, through perf events that run only in guest mode.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{c_int, pid_t};
use perf_event_open_sys::bindings::{self as sys, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use strum::{EnumCount, VariantArray};

use super::host_events;
use crate::device::{Demand, Event, Modes, Provenance, Selection, Source};

/// The modes that the host can tell apart. A guest's own guests count with their level.
const MODES: Modes = Modes::USER.union(Modes::KERNEL);
/// The period of a host event with no deadline near: minutes of any event.
const FAR: u64 = 1 << 40;
const THIS_THREAD: pid_t = 0;

/// Why the host's counters cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host has no PMU, as is usual in a virtual machine.
    #[error("the host has no hardware counters")]
    Absent,
    /// This process may not use them.
    #[error(
        "the host denies its hardware counters to this process; allow them with \
         `sysctl kernel.perf_event_paranoid=1`, or give the process CAP_PERFMON"
    )]
    Denied,
    /// Something else went wrong.
    #[error("cannot open the host's hardware counters: {0}")]
    Open(io::Error),
}

/// What the host's PMU offers a machine.
#[derive(Debug)]
pub struct HostPmu {
    supported: [bool; Event::COUNT],
    starved: [AtomicBool; Event::COUNT],
}

impl HostPmu {
    /// Finds out which events the host has.
    pub fn probe() -> Result<Self, Error> {
        let try_open = |event, modes| open(Selection { event, modes }, THIS_THREAD).map(drop);
        let absent = |error: &io::Error| {
            let codes = [libc::ENOENT, libc::ENODEV, libc::EOPNOTSUPP, libc::ENOSYS];
            error
                .raw_os_error()
                .is_some_and(|code| codes.contains(&code))
        };
        // The kernel checks permission first. User mode needs less, so it may show that there is
        // nothing to be allowed.
        for modes in [Modes::USER, MODES] {
            try_open(Event::Cycles, modes).map_err(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => Error::Denied,
                _ if absent(&error) => Error::Absent,
                _ => Error::Open(error),
            })?;
        }
        let mut supported = [false; Event::COUNT];
        for &event in Event::VARIANTS {
            supported[event as usize] = try_open(event, MODES).is_ok();
        }
        Ok(Self {
            supported,
            starved: [const { AtomicBool::new(false) }; Event::COUNT],
        })
    }

    /// How many general counters are free now, up to `limit`. The host's watchdog takes one.
    pub fn free_counters(&self, limit: u8) -> u8 {
        let selection = Selection {
            event: Event::Branches,
            modes: MODES,
        };
        let mut held = Vec::new();
        let fits = |_: &u8| {
            let event = open(selection, THIS_THREAD).ok();
            let event = event.filter(|event| enable(event, true) && count(event).is_some());
            event.map(|event| held.push(event)).is_some()
        };
        (1..=limit).take_while(fits).last().unwrap_or(0)
    }

    /// How `event` is obtained.
    pub fn provenance(&self, event: Event) -> Provenance {
        if self.supported[event as usize] {
            Provenance::Measured
        } else {
            Provenance::Unavailable
        }
    }

    /// The events that stood still at some time, because the host had no counter for them.
    pub fn starved(&self) -> impl Iterator<Item = Event> {
        let events = Event::VARIANTS.iter().copied();
        events.filter(|event| self.starved[*event as usize].load(Relaxed))
    }

    pub(super) fn starve(&self, event: Event) {
        self.starved[event as usize].store(true, Relaxed);
    }
}

/// One vCPU's host events. It belongs to that vCPU's thread.
///
/// An event is opened when first demanded, and is enabled only while it is. It is pinned, so the
/// host either counts all of it or tells us that it could not: nothing is ever scaled.
#[derive(Debug)]
pub struct PerfEvents {
    host: Arc<HostPmu>,
    signal: c_int,
    /// At most one for each event and set of [`MODES`].
    events: Vec<HostEvent>,
}

#[derive(Debug)]
struct HostEvent {
    selection: Selection,
    /// `None` if the host refused it.
    file: Option<File>,
    enabled: bool,
    total: u64,
    /// Whether the guest may have run since `total` was read.
    stale: bool,
    /// The total at which the host next sends the signal.
    signal_at: u64,
}

impl PerfEvents {
    /// A source for the calling thread, which gets `signal` when a deadline passes.
    pub fn new(host: Arc<HostPmu>, signal: c_int) -> Self {
        Self {
            host,
            signal,
            events: Vec::new(),
        }
    }

    /// Has the host count what `demands` name, and nothing else.
    pub fn meet(&mut self, demands: impl Iterator<Item = Demand> + Clone) {
        let demands = demands.filter_map(|demand| Some((on_host(demand.selection)?, demand.due)));
        // First make room: the host has few counters.
        for event in self.events.iter_mut().filter(|event| event.enabled) {
            if !demands.clone().any(|(wanted, _)| wanted == event.selection) {
                event.refresh(&self.host);
                event.enable(false, &self.host);
            }
        }
        for (selection, due) in demands {
            let known = self.events.iter().position(|e| e.selection == selection);
            let index = known.unwrap_or_else(|| {
                self.events.push(HostEvent::new(selection, self.signal));
                self.events.len() - 1
            });
            let event = &mut self.events[index];
            event.signal_by(due.unwrap_or(u64::MAX), &self.host);
            if !event.enabled {
                event.enable(true, &self.host);
            }
        }
    }

    /// The vCPU has run.
    pub fn leave(&mut self) {
        for event in &mut self.events {
            event.stale = event.enabled;
        }
    }
}

impl Source for PerfEvents {
    fn provenance(&self, event: Event) -> Provenance {
        self.host.provenance(event)
    }

    fn total(&mut self, selection: Selection) -> u64 {
        let selection = on_host(selection);
        let mut events = self.events.iter_mut();
        let event = events.find(|event| Some(event.selection) == selection);
        event.map_or(0, |event| event.refresh(&self.host))
    }
}

impl HostEvent {
    fn new(selection: Selection, signal: c_int) -> Self {
        let file = open(selection, THIS_THREAD).ok();
        Self {
            selection,
            file: file.filter(|file| signal_this_thread(file, signal)),
            enabled: false,
            total: 0,
            stale: false,
            signal_at: FAR,
        }
    }

    fn refresh(&mut self, host: &HostPmu) -> u64 {
        if std::mem::take(&mut self.stale) {
            match self.file.as_ref().and_then(count) {
                Some(total) => self.total = total,
                None => host.starve(self.selection.event),
            }
        }
        self.total
    }

    fn enable(&mut self, on: bool, host: &HostPmu) {
        self.enabled = on;
        if !self.file.as_ref().is_some_and(|file| enable(file, on)) {
            host.starve(self.selection.event);
        }
    }

    /// Makes sure of a signal by the time the total is `due`. An earlier one does no harm, so a
    /// guest that only counts never has the event reprogrammed.
    fn signal_by(&mut self, due: u64, host: &HostPmu) {
        if self.total < self.signal_at && self.signal_at <= due {
            return;
        }
        let total = self.refresh(host);
        let period = due.saturating_sub(total).clamp(1, FAR);
        self.signal_at = total.saturating_add(period);
        if !self.file.as_ref().is_some_and(|f| set_period(f, period)) {
            host.starve(self.selection.event);
        }
    }
}

fn on_host(selection: Selection) -> Option<Selection> {
    let modes = selection.modes & MODES;
    (!modes.is_empty()).then_some(Selection { modes, ..selection })
}

/// Opens a disabled event on `thread`.
pub(super) fn open(Selection { event, modes }: Selection, thread: pid_t) -> io::Result<File> {
    let (type_, config) = host_events::lookup(event).ok_or(io::ErrorKind::Unsupported)?;
    let mut attr = perf_event_attr {
        type_,
        size: sys::PERF_ATTR_SIZE_VER0,
        config,
        ..Default::default()
    };
    attr.__bindgen_anon_1.sample_period = FAR;
    attr.set_disabled(1);
    attr.set_pinned(1);
    attr.set_exclude_host(1);
    attr.set_exclude_hv(1);
    attr.set_exclude_user((!modes.contains(Modes::USER)).into());
    attr.set_exclude_kernel((!modes.contains(Modes::KERNEL)).into());
    // SAFETY: `attr` is valid, and longer than the size that it states.
    let fd =
        unsafe { perf_event_open(&mut attr, thread, -1, -1, sys::PERF_FLAG_FD_CLOEXEC.into()) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}

/// The count, unless the host had no counter for the event: it then reads as an empty file.
pub(super) fn count(mut event: &File) -> Option<u64> {
    let mut bytes = [0; 8];
    event.read_exact(&mut bytes).ok()?;
    Some(u64::from_ne_bytes(bytes))
}

pub(super) fn enable(event: &File, on: bool) -> bool {
    let ioctl = if on { ioctls::ENABLE } else { ioctls::DISABLE };
    // SAFETY: both take a perf descriptor and a plain integer.
    unsafe { ioctl(event.as_raw_fd(), 0) == 0 }
}

fn set_period(event: &File, period: u64) -> bool {
    // SAFETY: PERF_EVENT_IOC_PERIOD reads one `u64` at the address, which is that of `period`.
    unsafe { ioctls::PERIOD(event.as_raw_fd(), &raw const period as u64) == 0 }
}

/// Has each overflow of `event` send `signal` to the calling thread.
fn signal_this_thread(event: &File, signal: c_int) -> bool {
    // From <asm-generic/fcntl.h>; the libc crate lacks them.
    const F_SETSIG: c_int = 10;
    const F_SETOWN_EX: c_int = 15;
    const F_OWNER_TID: c_int = 0;
    #[repr(C)]
    struct Owner(c_int, pid_t);

    let fd = event.as_raw_fd();
    // SAFETY: F_SETOWN_EX reads a `struct f_owner_ex`, which `Owner` is. The rest take integers.
    unsafe {
        libc::fcntl(fd, F_SETOWN_EX, &Owner(F_OWNER_TID, libc::gettid())) == 0
            && libc::fcntl(fd, F_SETSIG, signal) == 0
            && libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC) == 0
    }
}
