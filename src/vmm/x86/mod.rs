//! The x86-64 machine: KVM's interrupt controllers, four COM ports and ACPI's power registers.

mod acpi;
mod boot;
mod cpuid;
mod saved;

use kvm_bindings::kvm_cpuid_entry2;
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use libc::c_int;
use vm_memory::GuestAddress;

pub use saved::{Platform, restore};

pub use super::format::x86::{MAGIC, SavedVcpu};
use super::run::Board;
use super::{Built, Config, Context, End, Error, Memory};
use crate::kvm::{Claim, VcpuPmu, VmPmu};

/// The interrupts of COM1 to COM4. ACPI describes them, so none has to be shared.
pub const UART_IRQS: [u32; 4] = [4, 3, 5, 6];
const UART_PORTS: [u16; 4] = [0x3f8, 0x2f8, 0x3e8, 0x2e8];
const SLEEP_PORT: u16 = 0x600;
/// SLP_EN, in the sleep control register. Power-off is the only sleep state.
const SLEEP_ENABLE: u8 = 1 << 5;
const RESET_PORT: u16 = 0x601;
/// RAM beyond this goes above 4 GiB, clear of the APICs.
const LOW_RAM_LIMIT: u64 = 3 << 30;
/// Three pages that Intel's processors need to run real mode.
const TSS: usize = 0xfffb_d000;

/// Where `size` bytes of RAM go.
pub fn ram(size: u64) -> Vec<(GuestAddress, usize)> {
    let low = size.min(LOW_RAM_LIMIT);
    let ranges = [(0, low), (1 << 32, size - low)].into_iter();
    let range = |(start, size)| Some((GuestAddress(start), usize::try_from(size).ok()?));
    ranges
        .filter(|(_, size)| *size > 0)
        .filter_map(range)
        .collect()
}

/// Creates the vCPUs and their PMU, ready to enter the kernel.
pub(super) fn build(
    kvm: &Kvm,
    vm: &VmFd,
    memory: &Memory,
    config: &mut Config,
    kick_signal: c_int,
) -> Result<Built, Error> {
    let cpus = config.cpus.get();
    let entry = boot::load(memory, &mut config.boot, cpus, config.serial.len())?;
    let platform = create_platform(kvm, vm)?;

    let claim = Claim::new(kvm, vm)?;
    if config.profile.kvm.in_kernel {
        // With no flag, this turns KVM's own PMU on again.
        let cap = kvm_bindings::kvm_enable_cap {
            cap: kvm_bindings::KVM_CAP_PMU_CAPABILITY,
            ..Default::default()
        };
        vm.enable_cap(&cap).context("turning on KVM's own PMU")?;
    }
    let create = |index: u8| {
        let mut cpuid = cpuid::for_vcpu(kvm, index, cpus)?;
        if let Some(template) = config.cpuid_template {
            template(&mut cpuid);
        }
        create_vcpu(vm, index, &cpuid)
    };
    let vcpus = (0..cpus).map(create).collect::<Result<Vec<_>, Error>>()?;
    let (profile, first) = (&config.profile, &vcpus[0]);
    let pmu = VmPmu::new(claim, profile, first, memory.clone(), kick_signal)?;
    boot::enter(first, memory, entry)?;
    Ok(Built {
        platform,
        vcpus,
        pmu,
    })
}

fn create_platform(kvm: &Kvm, vm: &VmFd) -> Result<Platform, Error> {
    vm.set_tss_address(TSS).context("KVM_SET_TSS_ADDR")?;
    vm.create_irq_chip().context("KVM_CREATE_IRQCHIP")?;
    Platform::new(kvm)
}

fn create_vcpu(vm: &VmFd, index: u8, cpuid: &[kvm_cpuid_entry2]) -> Result<VcpuFd, Error> {
    let vcpu = vm.create_vcpu(index.into()).context("KVM_CREATE_VCPU")?;
    cpuid::set(&vcpu, cpuid)?;
    Ok(vcpu)
}

/// Tells the guest's watchdogs that `vcpu` has been paused.
pub fn resume(vcpu: &VcpuFd) {
    // It fails if the guest does not use KVM's clock, and so would not be listening.
    let _ = vcpu.kvmclock_ctrl();
}

/// Gives a vCPU its PMU.
pub fn attach(pmu: &VmPmu, vcpu: &VcpuFd, _index: u32) -> Result<VcpuPmu, Error> {
    Ok(pmu.attach(vcpu)?)
}

/// Handles an exit that is not the PMU's, and tells whether it stops the machine.
pub(super) fn handle_exit(board: &Board, exit: VcpuExit) -> Result<Option<End>, Error> {
    /// What is read where nothing answers.
    const FLOATING: u8 = 0xff;

    let uart = |port: u16| {
        let index = UART_PORTS.iter().position(|base| *base == port & !7)?;
        Some((index, (port & 7) as u8))
    };
    match exit {
        VcpuExit::IoOut(SLEEP_PORT, [value]) if value & SLEEP_ENABLE != 0 => {
            return Ok(Some(End::PowerOff));
        }
        VcpuExit::IoOut(RESET_PORT, _) | VcpuExit::Shutdown => return Ok(Some(End::Reset)),
        VcpuExit::IoOut(port, values) => {
            if let Some((index, register)) = uart(port) {
                for value in values {
                    board.write_uart(index, register, *value);
                }
            }
        }
        VcpuExit::IoIn(port, values) => values.fill_with(|| {
            let value = uart(port).and_then(|(index, register)| board.read_uart(index, register));
            value.unwrap_or(FLOATING)
        }),
        VcpuExit::MmioRead(_, values) => values.fill(FLOATING),
        VcpuExit::MmioWrite(..) => {}
        exit => return Err(Error::Exit(format!("{exit:?}"))),
    }
    Ok(None)
}
