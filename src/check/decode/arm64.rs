//! The system registers of PMUv3 and of Apple's core PMU.

use super::{Decoded, Layout};
use crate::device::Register;
use crate::device::arm64::pmuv3::{Bits, CYCLE};
use crate::device::arm64::{apple, pmuv3};

#[rustfmt::skip]
mod layout {
    use super::Layout;

    pub const PMCR: Layout = &[
        ("E", 0, 1), ("P", 1, 1), ("C", 2, 1), ("D", 3, 1), ("DP", 5, 1), ("LC", 6, 1),
        ("LP", 7, 1), ("N", 11, 5),
    ];
    pub const PER_COUNTER: Layout = &[("P", 0, 31), ("C", 31, 1)];
    pub const TYPE: Layout = &[("evtCount", 0, 16), ("NSH", 27, 1), ("U", 30, 1), ("P", 31, 1)];
    pub const PMUSERENR: Layout = &[("EN", 0, 1), ("SW", 1, 1), ("CR", 2, 1), ("ER", 3, 1)];

    pub const PMCR0: Layout = &[
        ("CNT_ENABLE", 0, 8), ("CNT_ENABLE", 32, 2), ("IMODE", 8, 3), ("IACT", 11, 1),
        ("PMI_ENABLE", 12, 8), ("PMI_ENABLE", 44, 2), ("STOP_CNT_ON_PMI", 20, 1),
        ("USEREN", 30, 1),
    ];
    pub const PMCR1: Layout = &[
        ("COUNT_A64_EL0", 8, 8), ("COUNT_A64_EL0", 40, 2), ("COUNT_A64_EL1", 16, 8),
        ("COUNT_A64_EL1", 48, 2),
    ];
    pub const PMESR: [Layout; 2] = [
        &[("PMC2", 0, 8), ("PMC3", 8, 8), ("PMC4", 16, 8), ("PMC5", 24, 8)],
        &[("PMC6", 0, 8), ("PMC7", 8, 8), ("PMC8", 16, 8), ("PMC9", 24, 8)],
    ];
}

/// Names a system register, while PMSELR has `selected`.
pub fn arm64(register: Register, selected: usize) -> Decoded {
    let Register::System(encoding) = register else {
        return Decoded::default();
    };
    let of_pmuv3 = pmuv3::Register::decode(encoding).map(|it| of_pmuv3(it, selected));
    of_pmuv3
        .or_else(|| apple::Register::decode(encoding).map(of_apple))
        .unwrap_or_else(|| Decoded::new(encoding.to_string(), &[]))
}

fn of_pmuv3(register: pmuv3::Register, selected: usize) -> Decoded {
    use pmuv3::Register::*;

    let per_counter = |bits, action: &str| {
        let name = match bits {
            Bits::Pmcnten => format!("PMCNTEN{action}_EL0"),
            Bits::Pminten => format!("PMINTEN{action}_EL1"),
            Bits::Pmovs => format!("PMOVS{action}_EL0"),
        };
        Decoded::new(name, layout::PER_COUNTER)
    };
    match register {
        Pmcr => Decoded::new("PMCR_EL0", layout::PMCR),
        Set(bits) => per_counter(bits, "SET"),
        Clear(bits) => per_counter(bits, "CLR"),
        Pmswinc => Decoded::new("PMSWINC_EL0", layout::PER_COUNTER),
        Pmselr => Decoded::new("PMSELR_EL0", &[("SEL", 0, 5)]),
        Pmceid(n) => Decoded::new(format!("PMCEID{n}_EL0"), &[]),
        Pmuserenr => Decoded::new("PMUSERENR_EL0", layout::PMUSERENR),
        Pmmir => Decoded::new("PMMIR_EL1", &[]),
        Count(CYCLE) => Decoded::count("PMCCNTR_EL0", "cycle"),
        Count(n) => Decoded::count(format!("PMEVCNTR{n}_EL0"), format!("event {n}")),
        Type(CYCLE) => Decoded::new("PMCCFILTR_EL0", layout::TYPE),
        Type(n) => Decoded::new(format!("PMEVTYPER{n}_EL0"), layout::TYPE),
        Pmxevcntr => Decoded::count("PMXEVCNTR_EL0", format!("event {selected}")),
        Pmxevtyper => Decoded::new("PMXEVTYPER_EL0", layout::TYPE),
    }
}

fn of_apple(register: apple::Register) -> Decoded {
    use apple::Register::*;

    match register {
        Pmcr0 => Decoded::new("PMCR0", layout::PMCR0),
        Pmcr1 => Decoded::new("PMCR1", layout::PMCR1),
        Inert(n @ ..3) => Decoded::new(format!("PMCR{}", n + 2), &[]),
        Inert(_) => Decoded::new("PMCR1_EL12", layout::PMCR1),
        Pmesr(n) => Decoded::new(format!("PMESR{n}"), layout::PMESR[n]),
        Pmsr => Decoded::new("PMSR", &[("OVERFLOW", 0, 10)]),
        Pmc(n) => Decoded::count(format!("PMC{n}"), format!("core {n}")),
    }
}
