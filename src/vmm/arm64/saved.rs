//! Getting and setting what KVM holds of an arm64 machine.

use kvm_bindings::{RegList, kvm_mp_state, kvm_vcpu_events};
use kvm_ioctls::{Kvm, VcpuFd, VmFd, reg_size};

use super::create_vcpu;
use super::gic::Gic;
use crate::vmm::format::arm64::{SavedPlatform, SavedRegister, SavedVcpu};
use crate::vmm::{Context, Error};

/// The most registers that `kvm-bindings` can list.
const MAX_REGISTERS: usize = 500;

/// What it takes to save the machine.
pub struct Platform(pub Gic);

impl Platform {
    pub fn save(&self, _: &VmFd) -> Result<SavedPlatform, Error> {
        self.0.save().map(|gic| SavedPlatform { gic })
    }

    pub fn save_vcpu(&self, vcpu: &VcpuFd) -> Result<SavedVcpu, Error> {
        let mut list = RegList::new(MAX_REGISTERS).expect("its own limit");
        vcpu.get_reg_list(&mut list).context("KVM_GET_REG_LIST")?;
        let register = |&id: &u64| get(vcpu, id).map(|value| SavedRegister { id, value });
        let registers = list.as_slice().iter().map(register);
        let registers = registers.collect::<Result<_, _>>()?;
        let events = vcpu.get_vcpu_events().context("KVM_GET_VCPU_EVENTS")?;
        let serror = events.exception;
        Ok(SavedVcpu {
            registers,
            mp_state: vcpu.get_mp_state().context("KVM_GET_MP_STATE")?.mp_state,
            serror_pending: serror.serror_pending != 0,
            serror_esr: (serror.serror_pending & serror.serror_has_esr != 0)
                .then_some(serror.serror_esr),
        })
    }
}

/// Creates the vCPUs and the interrupt controller, as they were saved. KVM checks the values.
pub fn restore(
    _: &Kvm,
    vm: &VmFd,
    saved: &SavedPlatform,
    saved_vcpus: &[SavedVcpu],
) -> Result<(Platform, Vec<VcpuFd>), Error> {
    let cpus = saved_vcpus.len().try_into().expect("the caller's check");
    let vcpus = (0..cpus).map(|index| create_vcpu(vm, index));
    let vcpus = vcpus.collect::<Result<Vec<_>, _>>()?;
    let gic = Gic::create(vm, cpus)?;
    for (vcpu, saved) in vcpus.iter().zip(saved_vcpus) {
        restore_vcpu(vcpu, saved)?;
    }
    gic.restore(&saved.gic)?;
    Ok((Platform(gic), vcpus))
}

fn restore_vcpu(vcpu: &VcpuFd, saved: &SavedVcpu) -> Result<(), Error> {
    for SavedRegister { id, value } in &saved.registers {
        // This is where a host with another processor refuses its ID registers.
        if value.len() != reg_size(*id) || vcpu.set_one_reg(*id, value).is_err() {
            return Err(Error::Register(*id));
        }
    }
    let mp_state = saved.mp_state;
    (vcpu.set_mp_state(kvm_mp_state { mp_state })).context("KVM_SET_MP_STATE")?;
    let mut events = kvm_vcpu_events::default();
    events.exception.serror_pending = saved.serror_pending.into();
    events.exception.serror_has_esr = saved.serror_esr.is_some().into();
    events.exception.serror_esr = saved.serror_esr.unwrap_or(0);
    vcpu.set_vcpu_events(&events).context("KVM_SET_VCPU_EVENTS")
}

fn get(vcpu: &VcpuFd, id: u64) -> Result<Vec<u8>, Error> {
    let mut value = vec![0; reg_size(id)];
    let done = vcpu.get_one_reg(id, &mut value);
    done.context("KVM_GET_ONE_REG")?;
    Ok(value)
}
