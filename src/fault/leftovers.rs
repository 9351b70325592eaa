//! What firmware, or the kernel before a `kexec`, may leave in the registers.

use super::dice::Dice;
use crate::device::arm64::SystemRegister;
use crate::device::x86::{amd_core, intel_core};
use crate::device::{Perturbation, Register};
use crate::profile::Profile;

/// Stopped counters with arbitrary contents, all marked as overflowed.
pub struct Leftovers(Vec<(Register, u64)>);

impl Leftovers {
    /// The device ignores a write to a register that it lacks.
    pub fn boxed(mut dice: Dice, profile: &Profile) -> Box<dyn Perturbation> {
        dice.strike();
        let mut noise = || dice.rng.u64(..) | 1;
        let system =
            |op1, crn, crm, op2| Register::System(SystemRegister::new(3, op1, crn, crm, op2));
        let mut writes = Vec::new();
        if profile.x86.amd_core.is_some() {
            // The counters, among their event selects.
            let counters = (amd_core::LEGACY.skip(4)).chain(amd_core::EXTENDED.skip(1).step_by(2));
            writes.extend(counters.map(|msr| (Register::Msr(msr), noise())));
            writes.push((Register::Msr(amd_core::GLOBAL_STATUS_SET), u64::MAX));
        }
        if let Some(core) = &profile.x86.intel_core {
            writes.extend(intel_core::PMC.map(|msr| (Register::Msr(msr), noise())));
            let general_and_fixed: u64 = ((1 << core.counters) - 1) | 0b111 << 32;
            writes.push((
                Register::Msr(intel_core::GLOBAL_STATUS_SET),
                general_and_fixed,
            ));
        }
        if profile.arm64.pmuv3.is_some() {
            // The architecture leaves all of these UNKNOWN. First PMEVCNTR<n> and PMEVTYPER<n>.
            writes.extend((0..64).map(|n| (system(3, 14, 8 + n / 8, n % 8), noise())));
            // PMCCNTR and PMSELR.
            writes.extend([system(3, 9, 13, 0), system(3, 9, 12, 5)].map(|each| (each, noise())));
            // PMCNTENSET, PMINTENSET and PMOVSSET, which do nothing until PMCR.E is set.
            let sets = [(3, 12, 1), (0, 14, 1), (3, 14, 3)];
            writes.extend(sets.map(|(op1, crm, op2)| (system(op1, 9, crm, op2), u64::MAX)));
        }
        if profile.arm64.apple.is_some() {
            // A PMC's top bit, 47 or 63, is its bit in PMSR.
            writes.extend((0..=10).map(|crm| (system(2, 15, crm, 0), noise() | 1 << 47 | 1 << 63)));
            // PMESR0 and PMESR1.
            writes.extend([5, 6].map(|crm| (system(1, 15, crm, 0), noise())));
        }
        Box::new(Self(writes))
    }
}

impl Perturbation for Leftovers {
    fn leftovers(&mut self) -> Vec<(Register, u64)> {
        std::mem::take(&mut self.0)
    }
}
