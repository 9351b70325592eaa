//! What the vCPUs of one machine share, on any architecture.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, RawFd};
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
use crate::source::perf::{self, HostPmu};
use crate::source::runtime;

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
    denied: bool,
}

impl Machine {
    /// Picks the source that `settings` ask for, and takes over `kick_signal`.
    pub fn new(
        vm: VmFd,
        memory: Box<dyn GuestRam>,
        settings: KvmSettings,
        kick_signal: c_int,
    ) -> Result<Self, Error> {
        let (host, denied) = match settings.source {
            SourceChoice::Runtime => (None, false),
            SourceChoice::Perf => (Some(HostPmu::probe()?), false),
            SourceChoice::Auto => match HostPmu::probe() {
                Err(perf::Error::Absent) => (None, false),
                Err(perf::Error::Denied) => (None, true),
                host => (Some(host?), false),
            },
        };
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
            denied,
        })
    }

    /// The adapter's own handle on one of the VMM's vCPUs, with its own view of the run page.
    pub fn own_vcpu(&self, vcpu: &impl AsRawFd) -> Result<VcpuFd, Error> {
        // SAFETY: the descriptor is new, so nothing else owns it.
        unsafe { self.vm.create_vcpu_from_rawfd(duplicate(vcpu)?) }.during("mmap")
    }

    /// How the vCPUs' sources obtain `event`.
    #[cfg_attr(
        target_arch = "aarch64",
        expect(dead_code, reason = "PMCEID asks each vCPU's source")
    )]
    pub fn provenance(&self, event: Event) -> Provenance {
        let host = self.host.as_ref();
        host.map_or(runtime::provenance(event), |host| host.provenance(event))
    }

    /// The devices' account, in which an event that the host failed to count is not `measured`.
    pub fn report(&self) -> Report {
        let mut report = self.tally.report();
        let mut starved: Vec<String> = self.starved().map(|event| event.to_string()).collect();
        let derived = |shared: &&SharedEvent| self.starved().any(|e| shared.basis().contains(&e));
        starved.extend((SharedEvent::VARIANTS.iter().filter(derived)).map(SharedEvent::to_string));
        for used in &mut report.events {
            if starved.contains(&used.name) {
                used.provenance = Provenance::Unavailable;
            }
        }
        report
    }

    /// What the user should be told, so far.
    pub fn notices(&self) -> Vec<Notice> {
        let denied = self.denied.then_some(Notice::CountersDenied);
        let starved = self.starved().map(Notice::Starved);
        denied.into_iter().chain(starved).collect()
    }

    fn starved(&self) -> impl Iterator<Item = Event> {
        self.host.iter().flat_map(|host| host.starved())
    }
}
