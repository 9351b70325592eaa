//! The parts of the A64 architecture that a back end needs to reach the PMU.

use std::fmt;

use crate::device::Modes;

/// A system register, by its encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SystemRegister(pub(super) u16);

impl SystemRegister {
    /// The register whose PMUVer field announces the PMU.
    pub const ID_AA64DFR0_EL1: Self = Self::new(3, 0, 0, 5, 0);
    /// PMUv3's control register.
    pub const PMCR_EL0: Self = Self::new(3, 3, 9, 12, 0);

    /// The register that an assembler calls `S<op0>_<op1>_C<crn>_C<crm>_<op2>`.
    pub const fn new(op0: u16, op1: u16, crn: u16, crm: u16, op2: u16) -> Self {
        Self((op0 & 3) << 14 | (op1 & 7) << 11 | (crn & 15) << 7 | (crm & 15) << 3 | op2 & 7)
    }

    /// Whether the encoding is one of those that the architecture leaves to vendors.
    pub const fn is_implementation_defined(self) -> bool {
        matches!(self.fields(), [3, _, 11 | 15, _, _])
    }

    /// op0, op1, CRn, CRm and op2.
    pub const fn fields(self) -> [u16; 5] {
        let bits = self.0;
        [
            bits >> 14,
            bits >> 11 & 7,
            bits >> 7 & 15,
            bits >> 3 & 15,
            bits & 7,
        ]
    }
}

impl fmt::Display for SystemRegister {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [op0, op1, crn, crm, op2] = self.fields();
        write!(formatter, "S{op0}_{op1}_C{crn}_C{crm}_{op2}")
    }
}

/// Which way a [`Move`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// `MRS`.
    Read,
    /// `MSR`.
    Write,
}

/// An `MRS` or `MSR` instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    /// Which of the two it is.
    pub direction: Direction,
    /// The system register.
    pub register: SystemRegister,
    /// The number of Xt, or `None` for XZR.
    pub xt: Option<u8>,
}

impl Move {
    /// Decodes an A64 instruction, if it is one of the two.
    ///
    /// ```
    /// use vpmu::device::arm64::{Direction, Move, SystemRegister};
    ///
    /// let mrs = Move::decode(0xd538_0501).unwrap();
    /// assert_eq!((mrs.direction, mrs.xt), (Direction::Read, Some(1)));
    /// assert_eq!(mrs.register, SystemRegister::ID_AA64DFR0_EL1);
    /// ```
    pub fn decode(instruction: u32) -> Option<Self> {
        let direction = match instruction >> 20 {
            0xd53 => Direction::Read,
            0xd51 => Direction::Write,
            _ => return None,
        };
        Some(Self {
            direction,
            register: SystemRegister((instruction >> 5 & 0xffff) as u16),
            xt: Some((instruction & 31) as u8).filter(|xt| *xt != 31),
        })
    }

    /// The instruction that [`Move::decode`] takes for this.
    pub fn encode(self) -> u32 {
        let opcode: u32 = match self.direction {
            Direction::Read => 0xd52,
            Direction::Write => 0xd50,
        };
        opcode << 20 | u32::from(self.register.0) << 5 | u32::from(self.xt.unwrap_or(31))
    }
}

/// An exception level. The devices belong to a processor without EL3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Programs.
    El0,
    /// A kernel.
    El1,
    /// A hypervisor, or a kernel that is one.
    El2,
}

impl Level {
    /// The level that a value of PSTATE or an SPSR names. Only EL0 may run AArch32 code.
    pub fn from_pstate(pstate: u64) -> Self {
        match pstate >> 2 & 7 {
            1 => Self::El1,
            2 | 3 => Self::El2,
            _ => Self::El0,
        }
    }

    /// The mode under which a source counts this level. Arm's filters do not tell a nested guest's
    /// levels from its host's, so the nested modes are not used.
    pub fn mode(self) -> Modes {
        match self {
            Self::El0 => Modes::USER,
            Self::El1 => Modes::KERNEL,
            Self::El2 => Modes::HYPERVISOR,
        }
    }
}
