//! A vCPU's registers, through `KVM_GET_ONE_REG` and `KVM_SET_ONE_REG`.

use kvm_bindings::{KVM_REG_ARM_CORE, KVM_REG_ARM64, KVM_REG_ARM64_SYSREG, KVM_REG_SIZE_U64};
use kvm_ioctls::VcpuFd;

use crate::device::arm64::SystemRegister;
use crate::kvm::error::{During, Error};

/// A 64-bit register, as KVM names it.
#[derive(Clone, Copy, Debug)]
pub struct Register(u64);

impl Register {
    pub const X0: Self = Self::core(0);
    pub const PC: Self = Self::core(32);
    pub const PSTATE: Self = Self::core(33);

    /// The field of `struct user_pt_regs` with that number. X0 to X30 come first.
    pub const fn core(number: u8) -> Self {
        Self(KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM_CORE as u64 | (2 * number as u64))
    }

    pub fn system(register: SystemRegister) -> Self {
        let [op0, op1, crn, crm, op2] = register.fields().map(u64::from);
        let encoding = op0 << 14 | op1 << 11 | crn << 7 | crm << 3 | op2;
        Self(KVM_REG_ARM64 | KVM_REG_SIZE_U64 | u64::from(KVM_REG_ARM64_SYSREG) | encoding)
    }

    pub fn get(self, vcpu: &VcpuFd) -> Result<u64, Error> {
        let mut bytes = [0; 8];
        let done = vcpu.get_one_reg(self.0, &mut bytes);
        done.during("KVM_GET_ONE_REG")?;
        Ok(u64::from_ne_bytes(bytes))
    }

    pub fn set(self, vcpu: &VcpuFd, value: u64) -> Result<(), Error> {
        let done = vcpu.set_one_reg(self.0, &value.to_ne_bytes());
        done.map(drop).during("KVM_SET_ONE_REG")
    }
}
