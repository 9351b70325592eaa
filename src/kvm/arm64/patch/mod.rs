//! The trap strategy `patch`: each PMU access in a kernel's image becomes a branch to a stub of
//! its own, in the padding of the kernel's text, and the stub makes a hypercall.
//!
//! KVM routes a hypercall by W0 alone, so the stub must change X0. It cannot save it: there may be
//! no stack, and an interrupt's handler may run other stubs. So it sets just one bit, which is
//! enough to have the call forwarded, and lets the PC remember what that bit was:
//!
//! ```text
//!     tbnz w0, #29, 1f
//!     orr  x0, x0, #(1 << 29)
//!     hvc  #0
//! 1:  hvc  #0
//! ```
//!
//! The adapter then restores the bit, performs the access and resumes after the branch.

mod image;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use super::GuestRam;
use crate::device::arm64::{Move, SystemRegister};
use crate::snapshot::{self, PatchSite};
use image::{Image, Verdict};

/// The bit of a function ID that has a hypercall forwarded. KVM implements no call that has it.
pub const FORWARDED: u32 = 1 << 29;

const STUB: [u32; 4] = [0x37e8_0060, 0xb263_0000, HVC, HVC];
const STUB_SIZE: u64 = size_of_val(&STUB) as u64;
const HVC: u32 = 0xd400_0002;
const WFI: u32 = 0xd503_207f;
const B: u32 = 0x1400_0000;
/// Wherever a kernel maps itself, KASLR or not, its addresses stay the same modulo this.
const ALIGNMENT: u64 = 2 << 20;

/// Why a kernel cannot be patched. An offset is from the start of its image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// It is not as `Documentation/arch/arm64/booting.rst` describes.
    #[error("it is not an uncompressed, little-endian Linux Image")]
    NotAnImage,
    /// Its header's size reaches past the guest's memory.
    #[error("it does not lie in the guest's memory")]
    OutsideMemory,
    /// A branch could not cross it.
    #[error("it is larger than the 128 MiB that a branch can cross")]
    TooLarge,
    /// It would never learn of the PMU.
    #[error("it never reads ID_AA64DFR0_EL1, so it is not Linux or is patched already")]
    NoIdRead,
    /// It has a word that may be an access or may be data.
    #[error("the PMU access at offset {0:#x} is neither clearly code nor clearly data")]
    Unclear(u64),
    /// It has an access that it copies elsewhere before running it.
    #[error("the PMU access at offset {0:#x} is in an alternative, which the kernel moves")]
    InAlternative(u64),
    /// Its text has too little padding.
    #[error("its text has padding for {room} stubs, but {needed} are needed")]
    NoRoom {
        /// How many accesses it has.
        needed: usize,
        /// How many stubs fit.
        room: usize,
    },
}

/// An access that became a branch. Both addresses are physical.
#[derive(Debug)]
struct Site {
    access: Move,
    address: u64,
    stub: u64,
}

/// What a stub's hypercall stands for.
#[derive(Debug, PartialEq, Eq)]
pub struct Trap {
    /// The instruction that the branch replaced.
    pub access: Move,
    /// Whether the stub set [`FORWARDED`] in X0.
    pub marked: bool,
    /// The address of the next instruction.
    pub resume: u64,
}

/// All the changes to one kernel.
#[derive(Debug, Default)]
pub struct Patch {
    /// By the stub's address modulo [`ALIGNMENT`].
    sites: BTreeMap<u64, Site>,
    /// The address after each `WFI`, modulo [`ALIGNMENT`].
    idle: BTreeSet<u64>,
}

impl Patch {
    /// Works out how to trap the `wanted` accesses of the image at `base`, and changes nothing.
    pub fn plan(
        memory: &dyn GuestRam,
        base: u64,
        mut wanted: impl FnMut(Move) -> bool,
    ) -> Result<Self, Refusal> {
        let image = Image::read(memory, base)?;
        let mut patch = Self::default();
        let mut accesses = Vec::new();
        for (offset, word) in image.system_instructions() {
            if word == WFI {
                patch.idle.insert((base + offset + 4) % ALIGNMENT);
            } else if let Some(access) = Move::decode(word).filter(|access| wanted(*access)) {
                match image.judge(offset) {
                    Verdict::Code => accesses.push((offset, access)),
                    Verdict::Data => {}
                    Verdict::Unclear => return Err(Refusal::Unclear(offset)),
                }
            }
        }
        let id = SystemRegister::ID_AA64DFR0_EL1;
        if !accesses.iter().any(|(_, access)| access.register == id) {
            return Err(Refusal::NoIdRead);
        }
        for alternative in image.alternatives() {
            let next = accesses.partition_point(|(offset, _)| *offset < alternative.start);
            if let Some(&(offset, _)) = accesses.get(next).filter(|a| a.0 < alternative.end) {
                return Err(Refusal::InAlternative(offset));
            }
        }

        let mut stubs = image.padding().flat_map(|gap| {
            let first = (base + gap.start).div_ceil(STUB_SIZE);
            (first..(base + gap.end) / STUB_SIZE).map(|slot| slot * STUB_SIZE)
        });
        let needed = accesses.len();
        for (room, (offset, access)) in accesses.into_iter().enumerate() {
            let stub = stubs.find(|stub| !patch.sites.contains_key(&(stub % ALIGNMENT)));
            let site = Site {
                access,
                address: base + offset,
                stub: stub.ok_or(Refusal::NoRoom { needed, room })?,
            };
            patch.sites.insert(site.stub % ALIGNMENT, site);
        }
        Ok(patch)
    }

    /// Makes the changes, in the memory that they were planned from.
    pub fn apply(&self, memory: &dyn GuestRam) -> Result<(), Refusal> {
        let stub = STUB.map(u32::to_le_bytes);
        let written = self.sites.values().all(|site| {
            let words = site.stub.wrapping_sub(site.address) >> 2 & 0x03ff_ffff;
            let branch = B | u32::try_from(words).expect("26 bits");
            memory.write(site.stub, stub.as_flattened())
                && memory.write(site.address, &branch.to_le_bytes())
        });
        written.then_some(()).ok_or(Refusal::OutsideMemory)
    }

    /// Adds to `saved` what must be known of a kernel that has been patched.
    pub fn save(&self, saved: &mut snapshot::Arm64) {
        saved
            .sites
            .extend(self.sites.values().map(|site| PatchSite {
                instruction: site.access.encode(),
                address: site.address,
                stub: site.stub,
            }));
        saved.idle.extend(&self.idle);
    }

    /// The patch in `saved`, if it is one that [`Patch::plan`] could have made for the `wanted`
    /// accesses.
    pub fn restore(
        saved: &snapshot::Arm64,
        mut wanted: impl FnMut(Move) -> bool,
    ) -> Result<Self, snapshot::Error> {
        let mut sites = BTreeMap::new();
        for site in &saved.sites {
            let (address, stub) = (site.address, site.stub);
            let placed = address.is_multiple_of(4)
                && stub.is_multiple_of(STUB_SIZE)
                && address.abs_diff(stub) < image::LARGEST
                && !sites.contains_key(&(stub % ALIGNMENT));
            let access = Move::decode(site.instruction).filter(|access| placed && wanted(*access));
            let access = access.ok_or_else(|| {
                snapshot::Error::invalid(format!(
                    "the kernel can have no such patch at {address:#x}"
                ))
            })?;
            let site = Site {
                access,
                address,
                stub,
            };
            sites.insert(stub % ALIGNMENT, site);
        }
        let idle = saved.idle.iter().copied().collect();
        Ok(Self { sites, idle })
    }

    /// What the hypercall that would return to `pc` stands for, if a stub made it.
    pub fn trap(&self, pc: u64) -> Option<Trap> {
        let call = pc.wrapping_sub(4);
        let marked = match call % STUB_SIZE {
            8 => true,
            12 => false,
            _ => return None,
        };
        let stub = call - call % STUB_SIZE;
        let site = self.sites.get(&(stub % ALIGNMENT))?;
        Some(Trap {
            access: site.access,
            marked,
            resume: (stub.wrapping_sub(site.stub)).wrapping_add(site.address.wrapping_add(4)),
        })
    }

    /// Whether a kernel that is at `pc` is waiting for an interrupt.
    pub fn is_idle(&self, pc: u64) -> bool {
        self.idle.contains(&(pc % ALIGNMENT))
    }
}
