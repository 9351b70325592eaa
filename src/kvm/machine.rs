//! What the vCPUs of one machine share, on any architecture.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, RawFd};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use libc::c_int;
use strum::VariantArray;

use super::error::{During, Error};
use super::gate::Gate;
use super::{GuestRam, kick};
use crate::check::Monitor;
use crate::device::{Event, Provenance, Report, SharedEvent, Tally};
use crate::profile::{KvmSettings, SourceChoice};
use crate::source::occupancy::Occupancy;
use crate::source::perf::{self, Gap, HostPmu};
use crate::source::{host_events, runtime};

/// Something about the host that the user should be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Notice {
    /// The host has counters, but run time had to stand in for them.
    #[error(
        "only cycles are counted, modelled from run time: {}",
        perf::Error::Denied
    )]
    CountersDenied,
    /// The host could not always count this event, so the guest's counts of it are too low.
    #[error(
        "the host had no free counter for {0}, so the guest's counts of it are too low; use fewer \
         events at once, or free a counter with `sysctl kernel.nmi_watchdog=0` on the host"
    )]
    Starved(Event),
    /// The broker was away when the guest first needed this event, so its counts are too low.
    #[error("the broker was away for a time, so the guest's counts of {0} are too low")]
    Unserved(Event),
    /// The broker has no counters, so run time had to stand in for them.
    #[error(
        "only cycles are counted, modelled from run time: {}",
        perf::Error::NotOffered
    )]
    CountersNotOffered,
    /// The guest asked for this event, which the settings do not allow.
    #[error("the guest may not count {0}; add it to kvm.events to allow that")]
    Withheld(Event),
    /// A vCPU ran on a core that could not count this event, so the guest's counts of it are too low.
    #[error(
        "the host counts {0} on one kind of core only, so the guest's counts of it are too low; \
         pin the vCPUs to that kind"
    )]
    Elsewhere(Event),
}

/// The adapter's own handle on the VMM's virtual machine.
pub fn own_vm(kvm: &impl AsRawFd, vm: &impl AsRawFd) -> Result<VmFd, Error> {
    // SAFETY: both descriptors are new, so nothing else owns them. On one of the wrong kind, the
    // ioctls fail.
    unsafe { Kvm::from_raw_fd(duplicate(kvm)?).create_vmfd_from_rawfd(duplicate(vm)?) }
        .during("KVM_GET_VCPU_MMAP_SIZE")
}

fn duplicate(file: &impl AsRawFd) -> Result<RawFd, Error> {
    // SAFETY: `file` keeps its descriptor open while it is borrowed.
    let borrowed = unsafe { BorrowedFd::borrow_raw(file.as_raw_fd()) };
    Ok(borrowed.try_clone_to_owned().during("dup")?.into_raw_fd())
}

/// The architecture-neutral part of a machine's PMU.
pub struct Machine {
    pub vm: VmFd,
    pub memory: Box<dyn GuestRam>,
    pub settings: KvmSettings,
    pub kick_signal: c_int,
    pub gate: Gate,
    pub tally: Arc<Tally>,
    /// Holds the guest's driver to the rules, if the VMM asked for that.
    pub monitor: OnceLock<Arc<Monitor>>,
    /// The host's counters, unless run time stands in for them.
    pub host: Option<Arc<HostPmu>>,
    /// The guest's L3 occupancy, if a broker supplies it.
    pub occupancy: Option<Arc<Occupancy>>,
    /// Why run time stands in for counters that the user may have expected.
    fallback: Option<Notice>,
}

impl Machine {
    /// Picks the source that `settings` ask for, and takes over `kick_signal`.
    pub fn new(
        vm: VmFd,
        memory: Box<dyn GuestRam>,
        settings: KvmSettings,
        kick_signal: c_int,
    ) -> Result<Self, Error> {
        let (host, occupancy) = match (settings.source, &settings.broker) {
            (SourceChoice::Runtime, _) => (Err(perf::Error::Absent), None),
            (_, None) => (HostPmu::probe(), None),
            (_, Some(socket)) => ask_broker(socket).map_err(|cause| Error::Broker {
                socket: socket.clone(),
                cause,
            })?,
        };
        let (host, fallback) = match host {
            Ok(host) => (Some(host.limited(|event| settings.allows(event))), None),
            Err(error) if settings.source == SourceChoice::Perf => return Err(error.into()),
            Err(perf::Error::Absent) => (None, None),
            Err(perf::Error::Denied) => (None, Some(Notice::CountersDenied)),
            Err(perf::Error::NotOffered) => (None, Some(Notice::CountersNotOffered)),
            Err(error) => return Err(error.into()),
        };
        let occupancy = occupancy.filter(|_| settings.allows(Event::L3Misses));
        kick::install(kick_signal)?;
        Ok(Self {
            vm,
            memory,
            settings,
            kick_signal,
            gate: Gate::default(),
            tally: Arc::default(),
            monitor: OnceLock::new(),
            host: host.map(Arc::new),
            occupancy: occupancy.map(Arc::new),
            fallback,
        })
    }

    /// The adapter's own handle on one of the VMM's vCPUs, with its own view of the run page.
    pub fn own_vcpu(&self, vcpu: &impl AsRawFd) -> Result<VcpuFd, Error> {
        // SAFETY: the descriptor is new, so nothing else owns it.
        unsafe { self.vm.create_vcpu_from_rawfd(duplicate(vcpu)?) }.during("mmap")
    }

    /// How the vCPUs' sources obtain `event`.
    pub fn provenance(&self, event: Event) -> Provenance {
        match &self.host {
            Some(host) => host.provenance(event),
            None if self.settings.allows(event) => runtime::provenance(event),
            None => Provenance::Unavailable,
        }
    }

    /// The devices' account, in which an event that the host failed to count is not `measured`.
    pub fn report(&self) -> Report {
        let mut report = self.tally.report();
        let mut short: Vec<String> = self.gaps().map(|(event, _)| event.to_string()).collect();
        let derived = |shared: &&SharedEvent| self.gaps().any(|(e, _)| shared.basis().contains(&e));
        short.extend((SharedEvent::VARIANTS.iter().filter(derived)).map(SharedEvent::to_string));
        // Where occupancy is in doubt, the guest itself is told.
        let measured = self.occupancy.as_ref().is_some_and(|all| all.measured());
        for used in &mut report.events {
            if measured && used.name == SharedEvent::L3Occupancy.to_string() {
                used.provenance = Provenance::Measured;
            } else if short.contains(&used.name) {
                used.provenance = Provenance::Unavailable;
            }
        }
        report
    }

    /// What the user should be told, so far.
    pub fn notices(&self) -> Vec<Notice> {
        let gaps = self.gaps().map(|(event, gap)| match gap {
            Gap::Starved => Notice::Starved(event),
            Gap::Unserved => Notice::Unserved(event),
            Gap::Elsewhere => Notice::Elsewhere(event),
        });
        let used = self.tally.report().events;
        let is_used = |name: String| used.iter().any(|used| used.name == name);
        let withheld = host_events::EVENTS.into_iter().filter(|event| {
            let derived =
                (SharedEvent::VARIANTS.iter()).filter(|each| each.basis().contains(event));
            let mut names = derived
                .map(SharedEvent::to_string)
                .chain([event.to_string()]);
            !self.settings.allows(*event) && names.any(is_used)
        });
        let withheld = withheld.map(Notice::Withheld);
        self.fallback
            .into_iter()
            .chain(gaps)
            .chain(withheld)
            .collect()
    }

    fn gaps(&self) -> impl Iterator<Item = (Event, Gap)> {
        self.host.iter().flat_map(|host| host.gaps())
    }
}

type Supplies = (Result<HostPmu, perf::Error>, Option<Occupancy>);

#[cfg(feature = "broker")]
fn ask_broker(socket: &Path) -> io::Result<Supplies> {
    let client = Arc::new(crate::source::broker::Client::connect(socket)?);
    let offers = |event| client.offers(event);
    let host = match host_events::EVENTS.into_iter().any(offers) {
        true => Ok(HostPmu::new(client.clone(), offers)),
        false => Err(perf::Error::NotOffered),
    };
    Ok((host, Occupancy::new(client)))
}

#[cfg(not(feature = "broker"))]
fn ask_broker(_: &Path) -> io::Result<Supplies> {
    Err(io::Error::other(
        "vpmu was built without its feature `broker`",
    ))
}
