//! Getting and setting what KVM holds of an x86-64 machine.

use std::ops::RangeInclusive;

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, Msrs, kvm_clock_data,
    kvm_cpuid_entry2, kvm_irqchip, kvm_mp_state, kvm_msr_entry, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use zerocopy::IntoBytes;

use super::{cpuid, create_platform, create_vcpu};
use crate::snapshot::Register;
use crate::vmm::format::structure;
use crate::vmm::format::x86::{SavedPlatform, SavedVcpu};
use crate::vmm::{Context, Error};

/// KVM keeps the memory type range registers, but leaves them out of its list.
const MTRRS: [RangeInclusive<u32>; 5] = [
    0x200..=0x20f,
    0x250..=0x250,
    0x258..=0x259,
    0x268..=0x26f,
    0x2ff..=0x2ff,
];

/// What it takes to save the machine.
pub struct Platform {
    /// The MSRs that KVM keeps.
    msrs: Vec<u32>,
}

impl Platform {
    pub fn new(kvm: &Kvm) -> Result<Self, Error> {
        let list = kvm.get_msr_index_list().context("KVM_GET_MSR_INDEX_LIST")?;
        let mut msrs = list.as_slice().to_vec();
        msrs.extend(MTRRS.into_iter().flatten());
        Ok(Self { msrs })
    }

    pub fn save(&self, vm: &VmFd) -> Result<SavedPlatform, Error> {
        let irqchip = |chip_id| {
            let mut chip = kvm_irqchip {
                chip_id,
                ..Default::default()
            };
            let done = vm.get_irqchip(&mut chip).context("KVM_GET_IRQCHIP");
            done.map(|()| bytes(chip))
        };
        let ids = [
            KVM_IRQCHIP_PIC_MASTER,
            KVM_IRQCHIP_PIC_SLAVE,
            KVM_IRQCHIP_IOAPIC,
        ];
        Ok(SavedPlatform {
            irqchips: ids.into_iter().map(irqchip).collect::<Result<_, _>>()?,
            clock: vm.get_clock().context("KVM_GET_CLOCK")?.clock,
        })
    }

    pub fn save_vcpu(&self, vcpu: &VcpuFd) -> Result<SavedVcpu, Error> {
        // This takes a pending INIT or SIPI, which changes the rest.
        let mp_state = vcpu.get_mp_state().context("KVM_GET_MP_STATE")?.mp_state;
        let mut msrs = Vec::new();
        for &number in &self.msrs {
            msrs.extend(get_msr(vcpu, number)?.map(|value| Register { number, value }));
        }
        Ok(SavedVcpu {
            cpuid: cpuid::get(vcpu)?.into_iter().map(bytes).collect(),
            tsc_khz: vcpu.get_tsc_khz().context("KVM_GET_TSC_KHZ")?,
            mp_state,
            regs: bytes(vcpu.get_regs().context("KVM_GET_REGS")?),
            sregs: bytes(vcpu.get_sregs().context("KVM_GET_SREGS")?),
            xsave: bytes(vcpu.get_xsave().context("KVM_GET_XSAVE")?),
            xcrs: bytes(vcpu.get_xcrs().context("KVM_GET_XCRS")?),
            debug_regs: bytes(vcpu.get_debug_regs().context("KVM_GET_DEBUGREGS")?),
            lapic: bytes(vcpu.get_lapic().context("KVM_GET_LAPIC")?),
            msrs,
            events: bytes(vcpu.get_vcpu_events().context("KVM_GET_VCPU_EVENTS")?),
        })
    }
}

/// Creates the interrupt controllers and the vCPUs, as they were saved. KVM checks all values but
/// CPUID's.
pub fn restore(
    kvm: &Kvm,
    vm: &VmFd,
    saved: &SavedPlatform,
    vcpus: &[SavedVcpu],
) -> Result<(Platform, Vec<VcpuFd>), Error> {
    let platform = create_platform(kvm, vm)?;
    let host = cpuid::for_vcpu(kvm, 0, 1)?;
    let vcpus = (0..=u8::MAX).zip(vcpus);
    let vcpus = vcpus.map(|(index, saved)| restore_vcpu(vm, index, saved, &host));
    let vcpus = vcpus.collect::<Result<_, _>>()?;
    for chip in &saved.irqchips {
        let done = vm.set_irqchip(&structure(chip)?);
        done.context("KVM_SET_IRQCHIP")?;
    }
    let clock = kvm_clock_data {
        clock: saved.clock,
        ..Default::default()
    };
    vm.set_clock(&clock).context("KVM_SET_CLOCK")?;
    Ok((platform, vcpus))
}

/// The order matters. The APIC's mode is among the special registers, its timer's deadline is an
/// MSR, and setting the general registers drops a pending exception.
fn restore_vcpu(
    vm: &VmFd,
    index: u8,
    saved: &SavedVcpu,
    host: &[kvm_cpuid_entry2],
) -> Result<VcpuFd, Error> {
    let cpuid = saved.cpuid.iter().map(|entry| structure(entry));
    let cpuid = cpuid.collect::<Result<Vec<_>, _>>()?;
    // A paravirtual KVM gives a vCPU more than it says that it supports.
    let vcpu = create_vcpu(vm, index, host)?;
    cpuid::check_features(&cpuid, &cpuid::get(&vcpu)?)?;
    cpuid::set(&vcpu, &cpuid)?;
    if vcpu.get_tsc_khz().context("KVM_GET_TSC_KHZ")? != saved.tsc_khz {
        vcpu.set_tsc_khz(saved.tsc_khz).context("KVM_SET_TSC_KHZ")?;
    }
    (vcpu.set_regs(&structure(&saved.regs)?)).context("KVM_SET_REGS")?;
    (vcpu.set_sregs(&structure(&saved.sregs)?)).context("KVM_SET_SREGS")?;
    let mp_state = saved.mp_state;
    (vcpu.set_mp_state(kvm_mp_state { mp_state })).context("KVM_SET_MP_STATE")?;
    let xsave = structure(&saved.xsave)?;
    // The program around this VMM may have asked for larger state, with `arch_prctl`.
    let needed = usize::try_from(vm.check_extension_int(Cap::Xsave2)).unwrap_or(0);
    if needed > size_of::<kvm_xsave>() {
        return Err(std::io::ErrorKind::Unsupported).context("KVM_SET_XSAVE");
    }
    // SAFETY: KVM reads no more than it has just said, which the structure holds.
    unsafe { vcpu.set_xsave(&xsave) }.context("KVM_SET_XSAVE")?;
    (vcpu.set_xcrs(&structure(&saved.xcrs)?)).context("KVM_SET_XCRS")?;
    (vcpu.set_debug_regs(&structure(&saved.debug_regs)?)).context("KVM_SET_DEBUGREGS")?;
    (vcpu.set_lapic(&structure(&saved.lapic)?)).context("KVM_SET_LAPIC")?;
    for &Register { number, value } in &saved.msrs {
        // KVM lists some that cannot be written, and some that the next host may lack.
        if get_msr(&vcpu, number)?.unwrap_or(0) != value
            && vcpu.set_msrs(&msr(number, value)).context("KVM_SET_MSRS")? != 1
        {
            return Err(Error::Register(number.into()));
        }
    }
    (vcpu.set_vcpu_events(&structure(&saved.events)?)).context("KVM_SET_VCPU_EVENTS")?;
    Ok(vcpu)
}

fn bytes(mut structure: impl IntoBytes + zerocopy::FromBytes) -> Vec<u8> {
    structure.as_mut_bytes().to_vec()
}

/// The MSR's value, if this vCPU has it.
fn get_msr(vcpu: &VcpuFd, index: u32) -> Result<Option<u64>, Error> {
    let mut list = msr(index, 0);
    let read = vcpu.get_msrs(&mut list).context("KVM_GET_MSRS")?;
    Ok((read == 1).then(|| list.as_slice()[0].data))
}

fn msr(index: u32, data: u64) -> Msrs {
    let entry = kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    Msrs::from_entries(&[entry]).expect("one entry fits")
}
