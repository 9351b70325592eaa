//! A small VMM that boots, saves and restores SMP Linux with serial ports and a PMU, and nothing
//! else.
//!
//! It is a plain user of [`crate::kvm`]'s public API, and so shows where each call goes.

#[cfg(target_arch = "x86_64")]
#[path = "x86/mod.rs"]
mod arch;
#[cfg(target_arch = "aarch64")]
#[path = "arm64/mod.rs"]
mod arch;
mod boot;
mod error;
mod format;
mod jail;
mod pause;
mod run;
mod saved;
mod uart;

use std::num::NonZeroU8;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use libc::c_int;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};
use vmm_sys_util::signal::SIGRTMIN;

pub use boot::Boot;
pub use error::Error;
pub use pause::Paused;
pub use run::{End, Stopper, Vmm};
pub use saved::Restore;

use crate::check::Monitor;
use crate::kvm::VmPmu;
use crate::profile::{KvmSettings, Profile, RdpmcStrategy, SysregStrategy};
use error::Context;
use uart::Uart;

type Memory = vm_memory::GuestMemoryMmap;

/// A machine to boot.
#[derive(Debug)]
pub struct Config {
    /// What it runs.
    pub boot: Boot,
    /// How many vCPUs it has.
    pub cpus: NonZeroU8,
    /// Its RAM, in bytes: a multiple of the page size.
    pub memory: u64,
    /// What `ttyS0` and up to three more ports are tied to. Each becomes non-blocking, and is
    /// closed when the machine has stopped and the guest's last byte is written.
    pub serial: Vec<OwnedFd>,
    /// Its PMU. If the profile names no trap strategy, this VMM patches the guest.
    pub profile: Profile,
    /// What changes each vCPU's CPUID, as a CPU template does, before the PMU sees it.
    #[cfg(target_arch = "x86_64")]
    pub cpuid_template: Option<fn(&mut Vec<kvm_bindings::kvm_cpuid_entry2>)>,
    /// What checks and traces the guest's driver.
    pub monitor: Option<Arc<Monitor>>,
}

/// What an architecture makes of a machine, ready to run.
struct Built {
    platform: arch::Platform,
    vcpus: Vec<VcpuFd>,
    pmu: VmPmu,
}

impl Vmm {
    /// Builds a machine and starts it. This takes over the first two real-time signals.
    pub fn start(mut config: Config) -> Result<Self, Error> {
        let (kvm, vm, memory) = create_vm(config.memory, config.serial.len())?;
        patch_by_default(&mut config.profile.kvm);
        let built = arch::build(&kvm, &vm, &memory, &mut config, kick_signal())?;
        let uarts = add_uarts(&vm, config.serial)?;
        Self::run(vm, memory, uarts, built, config.monitor)
    }
}

/// The signal by which the VMM gets a vCPU out of the guest.
fn stop_signal() -> c_int {
    SIGRTMIN()
}

/// The one by which the PMU does.
fn kick_signal() -> c_int {
    SIGRTMIN() + 1
}

fn patch_by_default(settings: &mut KvmSettings) {
    settings.rdpmc.get_or_insert(RdpmcStrategy::Patch);
    settings.sysreg.get_or_insert(SysregStrategy::Patch);
}

/// A machine that has only its RAM so far, and room for that many serial `ports`.
fn create_vm(size: u64, ports: usize) -> Result<(Kvm, VmFd, Memory), Error> {
    if ports > arch::UART_IRQS.len() {
        return Err(Error::TooManyPorts(arch::UART_IRQS.len()));
    }
    let kvm = Kvm::new().map_err(|error| Error::NoKvm(error.into()))?;
    let vm = kvm.create_vm().context("KVM_CREATE_VM")?;
    let memory = add_memory(&vm, size)?;
    Ok((kvm, vm, memory))
}

fn add_memory(vm: &VmFd, size: u64) -> Result<Memory, Error> {
    let ranges = arch::ram(size);
    let memory = Memory::from_ranges(&ranges).map_err(|error| Error::Allocate(error.into()))?;
    for (slot, region) in (0..).zip(memory.iter()) {
        let mapping = kvm_userspace_memory_region {
            slot,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
            flags: 0,
        };
        // SAFETY: the regions are distinct mappings, which live until the last vCPU has stopped.
        // The advice changes nothing in them.
        unsafe {
            // Huge pages save a fault for each small one. A host without them still works.
            libc::madvise(region.as_ptr().cast(), region.size(), libc::MADV_HUGEPAGE);
            vm.set_user_memory_region(mapping)
        }
        .context("KVM_SET_USER_MEMORY_REGION")?;
    }
    Ok(memory)
}

fn add_uarts(vm: &VmFd, peers: Vec<OwnedFd>) -> Result<Vec<Arc<Mutex<Uart>>>, Error> {
    let add = |(peer, irq)| {
        let interrupt = EventFd::new(EFD_CLOEXEC).context("eventfd")?;
        vm.register_irqfd(&interrupt, irq).context("KVM_IRQFD")?;
        let uart = Uart::new(peer, interrupt).context("setting up a serial port")?;
        Ok(Arc::new(Mutex::new(uart)))
    };
    peers.into_iter().zip(arch::UART_IRQS).map(add).collect()
}
