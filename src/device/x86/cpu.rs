//! The parts of an x86 processor that its PMU meets, for every back end.

use bitfield_struct::bitfield;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The encoding of `RDPMC`.
pub const RDPMC: [u8; 2] = [0x0f, 0x33];

/// Whether code at privilege level `cpl` may execute `RDPMC`, given the value of CR4.
pub fn rdpmc_allowed(cpl: u8, cr4: u64) -> bool {
    const PCE: u64 = 1 << 8;
    cpl == 0 || cr4 & PCE != 0
}

pub(super) const EXTENDED_LEAVES: u32 = 0x8000_0000;

/// The registers that CPUID returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(
    missing_docs,
    reason = "the fields are the registers of the same names"
)]
pub struct Cpuid {
    pub eax: u32,
    pub ebx: u32,
    pub ecx: u32,
    pub edx: u32,
}

/// A processor's maker, by its CPUID string.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
pub enum Vendor {
    /// AMD.
    #[serde(rename = "AuthenticAMD")]
    #[strum(serialize = "AuthenticAMD")]
    Amd,
    /// Intel.
    #[serde(rename = "GenuineIntel")]
    #[strum(serialize = "GenuineIntel")]
    Intel,
}

/// The vendor, family and model from which a guest picks its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    /// The maker.
    pub vendor: Vendor,
    /// The base family plus the extended family.
    pub family: u8,
    /// The extended model and the base model.
    pub model: u8,
    /// The revision, below 16.
    pub stepping: u8,
}

impl Identity {
    pub(super) fn cpuid(&self, leaf: u32, answer: &mut Cpuid) {
        // Only AMD repeats the vendor and the signature in the extended leaves.
        let leaf = match self.vendor {
            Vendor::Amd => leaf & !EXTENDED_LEAVES,
            Vendor::Intel => leaf,
        };
        match leaf {
            0 => {
                let (words, _) = <&str>::from(self.vendor).as_bytes().as_chunks();
                [answer.ebx, answer.edx, answer.ecx] =
                    [0, 1, 2].map(|i| u32::from_le_bytes(words[i]));
            }
            1 => {
                answer.eax = Signature::new()
                    .with_stepping(self.stepping & 0xf)
                    .with_base_model(self.model & 0xf)
                    .with_extended_model(self.model >> 4)
                    .with_base_family(self.family.min(0xf))
                    .with_extended_family(self.family.saturating_sub(0xf))
                    .into_bits();
            }
            _ => {}
        }
    }
}

/// EAX of CPUID leaf 1.
#[bitfield(u32)]
struct Signature {
    #[bits(4)]
    stepping: u8,
    #[bits(4)]
    base_model: u8,
    #[bits(4)]
    base_family: u8,
    #[bits(4)]
    __: u8,
    #[bits(4)]
    extended_model: u8,
    extended_family: u8,
    #[bits(4)]
    __: u8,
}

/// LVTPC: the local APIC's entry for the performance-monitoring interrupt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lvt(pub u32);

impl Lvt {
    /// Where the entry is in the APIC's register page.
    pub const OFFSET: usize = 0x340;
    /// The bit that masks the interrupt.
    pub const MASKED: u32 = 1 << 16;
    const FIXED: u32 = 0b000;
    const NMI: u32 = 0b100;

    /// The address and data of the message that has this entry's effect on the APIC with
    /// `apic_id`. There is none if the entry is masked, or is neither an NMI nor a fixed interrupt.
    pub fn message(self, apic_id: u8) -> Option<(u32, u32)> {
        let deliverable = matches!((self.0 >> 8) & 0b111, Self::FIXED | Self::NMI);
        (deliverable && self.0 & Self::MASKED == 0)
            .then_some((0xfee0_0000 | u32::from(apic_id) << 12, self.0 & 0x7ff))
    }
}

/// What an exception pushes in long mode, above any error code. Neither KVM nor TCG passes on
/// `RDPMC`, so back ends let it fault and then undo this frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[allow(
    missing_docs,
    reason = "the fields are the registers of the same names"
)]
pub struct ExceptionFrame {
    pub rip: u64,
    pub cs: u64,
    pub rflags: u64,
    pub rsp: u64,
    pub ss: u64,
}

impl ExceptionFrame {
    const RESUME_FLAG: u64 = 1 << 16;

    /// The privilege level of the faulting code.
    pub fn cpl(&self) -> u8 {
        (self.cs & 3) as u8
    }

    /// The state once the faulting instruction, of `length` bytes, has completed.
    #[must_use]
    pub fn skip(self, length: usize) -> Self {
        Self {
            rip: self.rip.wrapping_add(length as u64),
            rflags: self.rflags & !Self::RESUME_FLAG,
            ..self
        }
    }
}
