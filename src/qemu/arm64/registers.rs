//! The processor's state that decides what an access to the PMU does.

use crate::device::arm64::{Level, SystemRegister};
use crate::qemu::cpu::{Cpu, Register};

/// Software step: the instruction that is next has yet to be stepped.
pub const PSTATE_SS: u64 = 1 << 21;
const PSTATE_D: u64 = 1 << 9;
const MDSCR_SS: u64 = 1 << 0;
const MDSCR_KDE: u64 = 1 << 13;
const MDCR_TPMCR: u64 = 1 << 5;
const MDCR_TPM: u64 = 1 << 6;
const HCR_TID3: u64 = 1 << 18;
const HCR_TIDCP: u64 = 1 << 20;

/// What an exception leaves at the level that takes it.
#[derive(Clone, Copy)]
pub struct Saved {
    pub esr: Register,
    pub spsr: Register,
}

struct El2 {
    saved: Saved,
    hcr: Register,
    mdcr: Register,
}

pub struct Registers {
    pub x: Vec<Register>,
    pub pc: Register,
    pub pstate: Register,
    pub id_aa64dfr0: Register,
    sp: Register,
    pmcr: Register,
    mdscr: Register,
    el1: Saved,
    el2: Option<El2>,
}

impl Registers {
    pub fn find(cpu: &Cpu) -> Result<Self, String> {
        let saved = |level: u8| -> Result<Saved, String> {
            Ok(Saved {
                esr: cpu.register(&format!("ESR_EL{level}"))?,
                spsr: cpu.register(&format!("SPSR_EL{level}"))?,
            })
        };
        let el2 = || -> Result<El2, String> {
            Ok(El2 {
                saved: saved(2)?,
                hcr: cpu.register("HCR_EL2")?,
                mdcr: cpu.register("MDCR_EL2")?,
            })
        };
        if cpu.register("SCR_EL3").is_ok() {
            return Err("the PMU needs a machine without EL3; use secure=off".to_owned());
        }
        Ok(Self {
            x: (0..31)
                .map(|number| cpu.register(&format!("x{number}")))
                .collect::<Result<_, _>>()?,
            pc: cpu.register("pc")?,
            pstate: cpu.register("cpsr")?,
            id_aa64dfr0: cpu.register("ID_AA64DFR0_EL1")?,
            sp: cpu.register("sp")?,
            pmcr: cpu.register("PMCR_EL0")?,
            mdscr: cpu.register("MDSCR_EL1")?,
            el1: saved(1)?,
            el2: el2().ok(),
        })
    }

    pub fn level(&self, cpu: &mut Cpu) -> Level {
        Level::from_pstate(cpu.get(self.pstate))
    }

    /// The registers of the exception that has just been taken.
    pub fn saved(&self, cpu: &mut Cpu) -> Saved {
        match &self.el2 {
            Some(el2) if self.level(cpu) == Level::El2 => el2.saved,
            _ => self.el1,
        }
    }

    /// Whether the processor is as a reset or PSCI's CPU_ON leaves it, which QEMU does not report.
    pub fn is_fresh(&self, cpu: &mut Cpu, level: Level) -> bool {
        let highest = if self.el2.is_some() {
            Level::El2
        } else {
            Level::El1
        };
        // CPU_ON passes an argument in x0.
        let mut zeroed = [&self.sp].into_iter().chain(&self.x[1..]);
        level == highest && zeroed.all(|register| cpu.get(*register) == 0)
    }

    /// Whether a Software Step exception comes before the next instruction.
    pub fn step_is_pending(&self, cpu: &mut Cpu, pstate: u64) -> bool {
        let mdscr: u64 = cpu.get(self.mdscr);
        let enabled = Level::from_pstate(pstate) == Level::El0
            || mdscr & MDSCR_KDE != 0 && pstate & PSTATE_D == 0;
        enabled && mdscr & MDSCR_SS != 0 && pstate & PSTATE_SS == 0
    }

    /// Whether a hypervisor in the guest has asked to handle `register` for `level`.
    pub fn traps_to_el2(&self, cpu: &mut Cpu, register: SystemRegister, level: Level) -> bool {
        let Some(el2) = self.el2.as_ref().filter(|_| level < Level::El2) else {
            return false;
        };
        let (control, traps) = match register {
            SystemRegister::ID_AA64DFR0_EL1 => (el2.hcr, HCR_TID3),
            SystemRegister::PMCR_EL0 => (el2.mdcr, MDCR_TPM | MDCR_TPMCR),
            _ if register.is_implementation_defined() => (el2.hcr, HCR_TIDCP),
            _ => (el2.mdcr, MDCR_TPM),
        };
        cpu.get(control) & traps != 0
    }

    /// Whether `register` belongs to an event counter that QEMU has, even with its PMU off.
    pub fn is_leftover_counter(&self, cpu: &mut Cpu, register: SystemRegister) -> bool {
        let count: u64 = cpu.get(self.pmcr) >> 11 & 31;
        matches!(register.fields(), [3, 3, 14, crm, op2] if u64::from(crm % 4 * 8 + op2) < count)
    }
}
