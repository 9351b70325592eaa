//! A small VMM that boots SMP Linux with serial ports and a PMU, and nothing else.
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
mod jail;
mod run;
mod uart;

use std::num::NonZeroU8;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};
use vmm_sys_util::signal::SIGRTMIN;

pub use boot::Boot;
pub use error::Error;
pub use run::{End, Stopper, Vmm};

use crate::check::Monitor;
use crate::profile::Profile;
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
    /// What checks and traces the guest's driver.
    pub monitor: Option<Arc<Monitor>>,
}

impl Vmm {
    /// Builds a machine and starts it. This takes over the first two real-time signals.
    pub fn start(mut config: Config) -> Result<Self, Error> {
        if config.serial.len() > arch::UART_IRQS.len() {
            return Err(Error::TooManyPorts(arch::UART_IRQS.len()));
        }
        let kvm = Kvm::new().map_err(|error| Error::NoKvm(error.into()))?;
        let vm = kvm.create_vm().context("KVM_CREATE_VM")?;
        let memory = add_memory(&vm, config.memory)?;
        let (vcpus, pmu) = arch::build(&kvm, &vm, &memory, &mut config, SIGRTMIN() + 1)?;
        if let Some(monitor) = config.monitor {
            pmu.observe(monitor);
        }
        let uarts = add_uarts(&vm, config.serial)?;
        let board = run::Board::new(vm, memory, uarts, pmu)?;
        Self::run(board, vcpus, SIGRTMIN())
    }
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
