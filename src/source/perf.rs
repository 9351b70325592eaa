//! Counts from the host's own PMU, through perf events that run only in guest mode.

use std::fmt::Debug;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use libc::{c_int, pid_t};
use perf_event_open_sys::bindings::{self as sys, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use strum::{EnumCount, VariantArray};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::host_events;
use crate::device::{Demand, Event, Modes, Provenance, Selection, Source};

/// The modes that the host can tell apart. A guest's own guests count with their level.
const MODES: Modes = Modes::USER.union(Modes::KERNEL);
/// The period of a host event with no deadline near: minutes of any event.
const FAR: u64 = 1 << 40;
/// The longest that a host event runs on after the guest has stopped its counter.
pub const LINGER: Duration = Duration::from_millis(100);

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
         `sysctl kernel.perf_event_paranoid=1`, give the process CAP_PERFMON, or run `vpmu serve` \
         and set kvm.broker"
    )]
    Denied,
    /// The broker has no event to offer.
    #[error("the broker offers no hardware counters; its log says why")]
    NotOffered,
    /// Something else went wrong.
    #[error("cannot open the host's hardware counters: {0}")]
    Open(io::Error),
}

/// What opens host events: this process, or the broker on its behalf.
pub trait Opener: Debug + Send + Sync {
    /// Opens a disabled event on one of this process's threads. After an error of the kind
    /// [`NotConnected`](io::ErrorKind::NotConnected) it is worth asking again.
    fn open(&self, selection: Selection, thread: pid_t) -> io::Result<File>;
}

#[derive(Debug)]
struct ThisProcess;

impl Opener for ThisProcess {
    fn open(&self, selection: Selection, thread: pid_t) -> io::Result<File> {
        open(selection, thread)
    }
}

/// Why an event stood still for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    /// The host had no counter for it.
    Starved,
    /// The broker was not there to open it.
    Unserved,
    /// Its vCPU ran on a kind of core whose PMU is not the event's.
    Elsewhere,
}

/// What the host's PMU offers a machine.
#[derive(Debug)]
pub struct HostPmu {
    opener: Arc<dyn Opener>,
    supported: [bool; Event::COUNT],
    gaps: [OnceLock<Gap>; Event::COUNT],
}

impl HostPmu {
    /// Finds out which events this process can open for itself.
    pub fn probe() -> Result<Self, Error> {
        let try_open = |event, modes| open(Selection { event, modes }, this_thread()).map(drop);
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
        let supported = |event| try_open(event, MODES).is_ok();
        Ok(Self::new(Arc::new(ThisProcess), supported))
    }

    /// The events that `opener` is known to have `supported`.
    pub fn new(opener: Arc<dyn Opener>, supported: impl Fn(Event) -> bool) -> Self {
        let supported = |event| host_events::EVENTS.contains(&event) && supported(event);
        Self {
            opener,
            supported: std::array::from_fn(|index| supported(Event::VARIANTS[index])),
            gaps: Default::default(),
        }
    }

    /// Withholds every event but those that are `allowed`.
    #[must_use]
    pub fn limited(self, allowed: impl Fn(Event) -> bool) -> Self {
        let supported = |event| self.supported[event as usize] && allowed(event);
        Self::new(Arc::clone(&self.opener), supported)
    }

    /// How many general counters are free now, up to `limit`. The host's watchdog takes one.
    pub fn free_counters(&self, limit: u8) -> u8 {
        // These have fixed counters too, so they come last.
        let fixed = [Event::Cycles, Event::RefCycles, Event::Instructions];
        let events = host_events::EVENTS.into_iter();
        let supported = events.filter(|event| self.supported[*event as usize]);
        let Some(event) = supported.min_by_key(|event| fixed.contains(event)) else {
            return limit;
        };
        let selection = Selection {
            event,
            modes: MODES,
        };
        let mut held = Vec::new();
        let fits = |_: &u8| {
            let event = self.opener.open(selection, this_thread()).ok();
            let event = event.filter(|event| enable(event, true) && read(event).is_some());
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

    /// The events that stood still at some time, each with the first reason.
    pub fn gaps(&self) -> impl Iterator<Item = (Event, Gap)> {
        let events = Event::VARIANTS.iter().zip(&self.gaps);
        events.filter_map(|(event, gap)| Some((*event, *gap.get()?)))
    }

    pub(super) fn starve(&self, event: Event) {
        self.gaps[event as usize].get_or_init(|| Gap::Starved);
    }

    /// The count in `file`, unless the host has stopped it. It tries again only if it is enabled again.
    pub(super) fn count(&self, file: &Result<File, Gap>, event: Event) -> Option<u64> {
        let Some(reading) = file.as_ref().ok().and_then(read) else {
            self.starve(event);
            return None;
        };
        if reading.is_partial() {
            self.gaps[event as usize].get_or_init(|| Gap::Elsewhere);
        }
        Some(reading.count)
    }

    /// Opens an event, or notes the gap that there will be.
    pub(super) fn open(&self, selection: Selection, thread: pid_t) -> Result<File, Gap> {
        self.opener.open(selection, thread).map_err(|error| {
            let gap = match error.kind() {
                io::ErrorKind::NotConnected => Gap::Unserved,
                _ => Gap::Starved,
            };
            self.gaps[selection.event as usize].get_or_init(|| gap);
            gap
        })
    }
}

/// One vCPU's host events. It belongs to that vCPU's thread.
///
/// An event is opened when first demanded. It is pinned, so the host either counts all of it or
/// tells us that it could not: nothing is ever scaled.
///
/// A guest stops all its counters around each interrupt, task switch and rotation. So an event
/// lingers when the demand for it ends: until the next kick, for at most [`LINGER`], and only on a
/// counter that the guest was using anyway.
#[derive(Debug)]
pub struct PerfEvents {
    host: Arc<HostPmu>,
    signal: c_int,
    /// At most one for each event and set of [`MODES`].
    events: Vec<HostEvent>,
    /// The most events that were demanded at once since the last kick.
    room: usize,
    /// When the events that linger must stop, and those that are missing are asked for again.
    review: Option<Instant>,
}

#[derive(Debug)]
struct HostEvent {
    selection: Selection,
    file: Result<File, Gap>,
    /// The total by which a signal is needed, if the event is demanded.
    due: Option<u64>,
    enabled: bool,
    total: u64,
    /// Whether the guest may have run since `total` was read.
    stale: bool,
    /// The total at which the host sends the signal, and sends it again after each `period`.
    signal_at: u64,
    period: u64,
}

impl PerfEvents {
    /// A source for the calling thread, which gets `signal` when a deadline passes.
    pub fn new(host: Arc<HostPmu>, signal: c_int) -> Self {
        Self {
            host,
            signal,
            events: Vec::new(),
            room: 0,
            review: None,
        }
    }

    /// Has the host count what `demands` name. Returns the time by which it must be called again,
    /// having been `kicked`.
    pub fn meet(
        &mut self,
        demands: impl Iterator<Item = Demand>,
        kicked: bool,
        now: Instant,
    ) -> Option<Instant> {
        self.events.iter_mut().for_each(|event| event.due = None);
        for Demand { selection, due } in demands {
            if let Some(selection) = on_host(selection) {
                let earliest = &mut self.event(selection).due;
                *earliest = Some(earliest.unwrap_or(u64::MAX).min(due.unwrap_or(u64::MAX)));
            }
        }
        let reviewing = self.review.take_if(|review| *review <= now).is_some();
        let demanded = self.events.iter().filter(|e| e.due.is_some()).count();
        self.room = demanded.max(if kicked || reviewing { 0 } else { self.room });

        // First make room: the host has few counters.
        let lingering = self.events.iter_mut().filter(|event| event.lingers());
        for event in lingering.skip(self.room - demanded) {
            event.refresh(&self.host);
            event.enable(false, &self.host);
        }
        for event in &mut self.events {
            let Some(due) = event.due else { continue };
            if matches!(event.file, Err(Gap::Unserved)) {
                event.open(&self.host, self.signal);
            }
            if event.file.is_ok() {
                event.signal_by(due, &self.host);
                if !event.enabled {
                    event.enable(true, &self.host);
                }
            }
        }
        let missing = |e: &HostEvent| e.due.is_some() && matches!(e.file, Err(Gap::Unserved));
        if self.events.iter().any(|e| e.lingers() || missing(e)) {
            self.review.get_or_insert(now + LINGER);
        } else {
            self.review = None;
        }
        self.review
    }

    /// The vCPU has run.
    pub fn leave(&mut self) {
        for event in &mut self.events {
            event.stale = event.enabled;
        }
    }

    fn event(&mut self, selection: Selection) -> &mut HostEvent {
        let known = self.events.iter().position(|e| e.selection == selection);
        let index = known.unwrap_or_else(|| {
            self.events.push(HostEvent::new(selection));
            self.events.len() - 1
        });
        &mut self.events[index]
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
    /// An event that is yet to be opened.
    fn new(selection: Selection) -> Self {
        Self {
            selection,
            file: Err(Gap::Unserved),
            due: None,
            enabled: false,
            total: 0,
            stale: false,
            signal_at: FAR,
            period: FAR,
        }
    }

    fn open(&mut self, host: &HostPmu, signal: c_int) {
        self.file = host.open(self.selection, this_thread());
        if (self.file.as_ref()).is_ok_and(|file| !signal_this_thread(file, signal)) {
            host.starve(self.selection.event);
            self.file = Err(Gap::Starved);
        }
    }

    fn lingers(&self) -> bool {
        self.enabled && self.due.is_none()
    }

    fn refresh(&mut self, host: &HostPmu) -> u64 {
        if std::mem::take(&mut self.stale) {
            match host.count(&self.file, self.selection.event) {
                Some(total) => self.total = total,
                None => self.enabled = false,
            }
        }
        self.total
    }

    fn enable(&mut self, on: bool, host: &HostPmu) {
        self.enabled = on;
        if !self.file.as_ref().is_ok_and(|file| enable(file, on)) {
            host.starve(self.selection.event);
        }
    }

    /// Has the signal come when the total is `due`, if that is near. Otherwise one more signal does
    /// no harm: a guest that only counts never has the event reprogrammed, and one that samples
    /// sets its next period before the last has passed again.
    fn signal_by(&mut self, due: u64, host: &HostPmu) {
        let near = due.saturating_sub(self.total) < FAR;
        let harmless = self.total < self.signal_at.saturating_add(self.period);
        if (near && due == self.signal_at && self.total < due) || (!near && harmless) {
            return;
        }
        let total = self.refresh(host);
        self.period = due.saturating_sub(total).clamp(1, FAR);
        self.signal_at = total.saturating_add(self.period);
        if !(self.file.as_ref()).is_ok_and(|file| set_period(file, self.period)) {
            host.starve(self.selection.event);
        }
    }
}

/// The calling thread's ID.
pub(crate) fn this_thread() -> pid_t {
    // SAFETY: the call has no arguments, and cannot fail.
    unsafe { libc::gettid() }
}

fn on_host(selection: Selection) -> Option<Selection> {
    let modes = selection.modes & MODES;
    (!modes.is_empty()).then_some(Selection { modes, ..selection })
}

/// Opens a disabled event on `thread`.
pub(crate) fn open(Selection { event, modes }: Selection, thread: pid_t) -> io::Result<File> {
    let (type_, config) = host_events::lookup(event).ok_or(io::ErrorKind::Unsupported)?;
    let mut attr = perf_event_attr {
        type_,
        size: sys::PERF_ATTR_SIZE_VER0,
        config,
        read_format: (sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING)
            .into(),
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

/// What an event's descriptor reads as. The times are nanoseconds of its thread's.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Reading {
    count: u64,
    enabled: u64,
    running: u64,
}

impl Reading {
    /// Whether the thread has run for more than a moment without the event.
    fn is_partial(&self) -> bool {
        self.enabled.saturating_sub(self.running) > (self.enabled / 1000).max(1_000_000)
    }
}

/// A reading, unless the host had no counter for the event: it then reads as an empty file.
fn read(mut event: &File) -> Option<Reading> {
    let mut reading = Reading::new_zeroed();
    event.read_exact(reading.as_mut_bytes()).ok()?;
    Some(reading)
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
        libc::fcntl(fd, F_SETOWN_EX, &Owner(F_OWNER_TID, this_thread())) == 0
            && libc::fcntl(fd, F_SETSIG, signal) == 0
            && libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC) == 0
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::OwnedFd;

    use super::*;

    /// The count from a descriptor that holds `words`, and the gap that the host has then noted.
    fn count(words: &[u64]) -> (Option<u64>, Option<Gap>) {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(words.as_bytes()).unwrap();
        drop(writer);
        let host = HostPmu::new(Arc::new(ThisProcess), |_| true);
        let count = host.count(&Ok(OwnedFd::from(reader).into()), Event::Cycles);
        (count, host.gaps().next().map(|(_, gap)| gap))
    }

    #[test]
    fn a_count_that_misses_part_of_its_threads_time_is_noted_and_never_scaled() {
        const SECOND: u64 = 1_000_000_000;
        assert_eq!(count(&[7, SECOND, SECOND - 5000]), (Some(7), None));
        assert_eq!(
            count(&[7, SECOND, SECOND / 2]),
            (Some(7), Some(Gap::Elsewhere))
        );
        assert_eq!(count(&[]), (None, Some(Gap::Starved)));
    }
}
