//! What firmware, or the kernel before a `kexec`, may leave in the registers.

use super::dice::Dice;
use crate::device::arm64::SystemRegister;
use crate::device::{Perturbation, Register};
use crate::profile::Profile;

const AMD_LEGACY_PERF_CTR: u32 = 0xc001_0004;
const AMD_PERF_CTR: u32 = 0xc001_0201;
const AMD_GLOBAL_STATUS_SET: u32 = 0xc000_0303;
const INTEL_PMC: u32 = 0xc1;
const INTEL_GLOBAL_STATUS_SET: u32 = 0x391;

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
        if let Some(core) = &profile.x86.amd_core {
            let counters = (0..core.counters.into()).map(|index: u32| AMD_PERF_CTR + 2 * index);
            writes.extend(counters.map(|msr| (Register::Msr(msr), noise())));
            let legacy = (0..4).map(|index| AMD_LEGACY_PERF_CTR + index);
            writes.extend(legacy.map(|msr| (Register::Msr(msr), noise())));
            writes.push((Register::Msr(AMD_GLOBAL_STATUS_SET), u64::MAX));
        }
        if let Some(core) = &profile.x86.intel_core {
            let counters = (0..core.counters.into()).map(|index: u32| INTEL_PMC + index);
            writes.extend(counters.map(|msr| (Register::Msr(msr), noise())));
            let general_and_fixed: u64 = ((1 << core.counters) - 1) | 0b111 << 32;
            writes.push((Register::Msr(INTEL_GLOBAL_STATUS_SET), general_and_fixed));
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
