//! Faults of AMD's own registers.

use super::dice::Dice;
use crate::device::x86::amd_core::GLOBAL_STATUS;
use crate::device::x86::amd_uncore::{UMC, UMC_OVERFLOW};
use crate::device::{Perturbation, Register};

/// Sets a reserved bit beside any overflow, as some microcode does.
pub struct ReservedStatus(pub Dice);

impl Perturbation for ReservedStatus {
    fn read(&mut self, register: Register, value: u64) -> u64 {
        if register != Register::Msr(GLOBAL_STATUS) || value == 0 {
            return value;
        }
        self.0.strike();
        value | 1 << self.0.value
    }
}

/// What a memory-controller counter receives, if it is to be near saturation after its first write.
pub fn near_saturation(dice: &Dice, register: Register, value: u64) -> u64 {
    // Each control register is followed by its counter.
    match register {
        Register::Msr(msr)
            if UMC.contains(&msr)
                && msr % 2 == 1
                && dice.notes().insert(msr.into(), 0).is_none() =>
        {
            dice.strike();
            UMC_OVERFLOW - dice.value
        }
        _ => value,
    }
}
