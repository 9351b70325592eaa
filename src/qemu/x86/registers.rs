//! Handles to the x86 registers that the plugin uses.

use crate::qemu::cpu::{Cpu, Register};

#[derive(Clone, Copy)]
pub struct Registers {
    pub rax: Register,
    pub rbx: Register,
    pub rcx: Register,
    pub rdx: Register,
    pub rsp: Register,
    pub rip: Register,
    pub eflags: Register,
    pub cs: Register,
    pub ss: Register,
    pub cr0: Register,
    pub cr2: Register,
    pub cr3: Register,
    pub cr4: Register,
    pub efer: Register,
}

impl Registers {
    pub fn find(cpu: &Cpu) -> Result<Self, String> {
        Ok(Self {
            rax: cpu.register("rax")?,
            rbx: cpu.register("rbx")?,
            rcx: cpu.register("rcx")?,
            rdx: cpu.register("rdx")?,
            rsp: cpu.register("rsp")?,
            rip: cpu.register("rip")?,
            eflags: cpu.register("eflags")?,
            cs: cpu.register("cs")?,
            ss: cpu.register("ss")?,
            cr0: cpu.register("cr0")?,
            cr2: cpu.register("cr2")?,
            cr3: cpu.register("cr3")?,
            cr4: cpu.register("cr4")?,
            efer: cpu.register("efer")?,
        })
    }

    pub fn cpl(&self, cpu: &mut Cpu) -> u8 {
        const PROTECTION_ENABLED: u64 = 1;
        let rpl = (cpu.get(self.cs) & 3) as u8;
        if rpl != 0 && cpu.get(self.cr0) & PROTECTION_ENABLED != 0 {
            rpl
        } else {
            0
        }
    }

    pub fn in_long_mode(&self, cpu: &mut Cpu) -> bool {
        const LMA: u64 = 1 << 10;
        cpu.get(self.efer) & LMA != 0
    }

    pub fn edx_eax(&self, cpu: &mut Cpu) -> u64 {
        cpu.get(self.rdx) << 32 | u64::from(low(cpu, self.rax))
    }

    pub fn set_edx_eax(&self, cpu: &mut Cpu, value: u64) {
        cpu.set(self.rax, value & 0xffff_ffff);
        cpu.set(self.rdx, value >> 32);
    }
}

/// The low half of a register.
pub fn low(cpu: &mut Cpu, register: Register) -> u32 {
    (cpu.get(register) & 0xffff_ffff) as u32
}
