//! The arm64 machine: KVM's GIC, timer and PSCI, and four 16550s, all in a device tree.

mod gic;
mod saved;
mod tree;

use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use kvm_bindings::{
    KVM_ARM_VCPU_POWER_OFF, KVM_ARM_VCPU_PSCI_0_2, KVM_REG_ARM_CORE, KVM_REG_ARM64,
    KVM_REG_SIZE_U64, KVM_SYSTEM_EVENT_SHUTDOWN, kvm_vcpu_init, user_pt_regs,
};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use libc::c_int;
use linux_loader::loader::KernelLoader;
use linux_loader::loader::pe::{PE, arm64_image_header};
use vm_memory::{ByteValued, Bytes, GuestAddress};

pub use saved::{Platform, restore};

pub use super::format::arm64::{MAGIC, SavedVcpu};
use super::run::Board;
use super::{Boot, Built, Config, Context, End, Error, Memory};
use crate::kvm::{Claim, VcpuPmu, VmPmu};
use gic::Gic;
use tree::Tree;

/// The serial ports' shared peripheral interrupts.
pub const UART_IRQS: [u32; 4] = [0, 1, 2, 3];
const UARTS: u64 = 0x1000_0000;
const UART_STRIDE: u64 = 0x1000;
/// RAM starts with the device tree, which may fill 2 MiB.
const RAM: u64 = 0x4000_0000;
const KERNEL: u64 = RAM + (2 << 20);
/// The initramfs must share a window of this size with the kernel.
const INITRD_WINDOW: u64 = 32 << 30;
/// COMMAND_LINE_SIZE, less the terminator.
const COMMAND_LINE_LIMIT: usize = 2047;

/// Where `size` bytes of RAM go.
pub fn ram(size: u64) -> Vec<(GuestAddress, usize)> {
    let size = usize::try_from(size).expect("a 64-bit host");
    vec![(GuestAddress(RAM), size)]
}

/// Creates the vCPUs and their PMU, ready to enter the kernel
/// (`Documentation/arch/arm64/booting.rst`).
pub(super) fn build(
    kvm: &Kvm,
    vm: &VmFd,
    memory: &Memory,
    config: &mut Config,
    kick_signal: c_int,
) -> Result<Built, Error> {
    let boot = &mut config.boot;
    if boot.command_line.len() > COMMAND_LINE_LIMIT {
        return Err(Error::CommandLine(COMMAND_LINE_LIMIT));
    }
    let (kernel, kernel_end) = load_kernel(memory, boot)?;
    let initrd = boot.load_initrd(memory, kernel_end..RAM + config.memory.min(INITRD_WINDOW))?;

    let claim = Claim::new(kvm, vm)?;
    let pmu = VmPmu::new(claim, &config.profile, kernel, memory.clone(), kick_signal)?;

    let cpus = config.cpus.get();
    let vcpus = (0..cpus).map(|index| create_vcpu(vm, index));
    let vcpus = vcpus.collect::<Result<Vec<_>, _>>()?;
    let gic = Gic::create(vm, cpus)?;
    let tree = Tree {
        config,
        initrd,
        gic: &gic,
        pmu: pmu.device_tree_node(),
    };
    memory.write_slice(&tree.build()?, GuestAddress(RAM))?;

    // KVM has reset the rest as the kernel wants it: EL1, interrupts masked, MMU off.
    let (pc, x0) = (offset_of!(user_pt_regs, pc), offset_of!(user_pt_regs, regs));
    for (offset, value) in [(pc, kernel), (x0, RAM)] {
        let core = KVM_REG_ARM64 | KVM_REG_SIZE_U64 | u64::from(KVM_REG_ARM_CORE);
        let set = vcpus[0].set_one_reg(core | (offset as u64 / 4), &value.to_ne_bytes());
        set.context("KVM_SET_ONE_REG")?;
    }
    Ok(Built {
        platform: Platform(gic),
        vcpus,
        pmu,
    })
}

/// Returns the kernel's address, and the end of the memory that it needs.
fn load_kernel(memory: &Memory, boot: &mut Boot) -> Result<(u64, u64), Error> {
    let mut header = arm64_image_header::default();
    let read = boot.kernel.read_exact_at(header.as_mut_slice(), 0);
    if read.is_err() || header.magic.to_le_bytes() != *b"ARM\x64" {
        return Err(Error::NotAnImage);
    }
    let loaded = PE::load(memory, Some(GuestAddress(KERNEL)), &mut boot.kernel, None)?;
    let start = loaded.kernel_load.0;
    let end = start.saturating_add(header.image_size);
    Ok((start, end.max(loaded.kernel_end)))
}

fn create_vcpu(vm: &VmFd, index: u8) -> Result<VcpuFd, Error> {
    let vcpu = vm.create_vcpu(index.into()).context("KVM_CREATE_VCPU")?;
    let mut init = kvm_vcpu_init::default();
    vm.get_preferred_target(&mut init)
        .context("KVM_ARM_PREFERRED_TARGET")?;
    init.features[0] |= 1 << KVM_ARM_VCPU_PSCI_0_2 | u32::from(index > 0) << KVM_ARM_VCPU_POWER_OFF;
    vcpu.vcpu_init(&init).context("KVM_ARM_VCPU_INIT")?;
    Ok(vcpu)
}

/// There is no way to tell an arm64 guest that a vCPU has been paused.
pub fn resume(_: &VcpuFd) {}

/// KVM puts sixteen vCPUs in each cluster.
fn mpidr(index: u8) -> u32 {
    u32::from(index / 16) << 8 | u32::from(index % 16)
}

/// Gives a vCPU its PMU.
pub fn attach(pmu: &VmPmu, vcpu: &VcpuFd, index: u32) -> Result<VcpuPmu, Error> {
    Ok(pmu.attach(vcpu, index)?)
}

/// Handles an exit that is not the PMU's, and tells whether it stops the machine.
pub(super) fn handle_exit(board: &Board, exit: VcpuExit) -> Result<Option<End>, Error> {
    let uart = |address: u64| {
        let offset = address.checked_sub(UARTS)?;
        let index = usize::try_from(offset / UART_STRIDE).ok()?;
        Some((index, u8::try_from(offset % UART_STRIDE).ok()?))
    };
    match exit {
        VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_SHUTDOWN, _) => return Ok(Some(End::PowerOff)),
        VcpuExit::SystemEvent(..) => return Ok(Some(End::Reset)),
        VcpuExit::MmioWrite(address, values) => {
            if let (Some((index, register)), [value, ..]) = (uart(address), values) {
                board.write_uart(index, register, *value);
            }
        }
        VcpuExit::MmioRead(address, values) => {
            let value =
                uart(address).and_then(|(index, register)| board.read_uart(index, register));
            values.fill(value.unwrap_or(0));
        }
        exit => return Err(Error::Exit(format!("{exit:?}"))),
    }
    Ok(None)
}
