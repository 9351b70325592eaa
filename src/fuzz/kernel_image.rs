//! Forged arm64 kernels, for the scanner that patches their PMU accesses.

use std::collections::BTreeMap;
use std::sync::Mutex;

use zerocopy::IntoBytes;

use super::Input;
use crate::device::arm64::{Move, SystemRegister};
use crate::kvm::GuestRam;
use crate::kvm::patch::{Patch, Refusal};
use crate::snapshot;

pub const BASE: u64 = 0x4020_0000;
pub const ADD: u32 = 0x8b02_0020;
pub const RET: u32 = 0xd65f_03c0;
pub const MRS_X1_ID: u32 = 0xd538_0501;
pub const MSR_PMCR_X0: u32 = 0xd51b_9c00;
pub const MRS_X0_TPIDR: u32 = 0xd538_d080;
const WFI: u32 = 0xd503_207f;
/// What linkers pad with.
const FILL: [u32; 2] = [0, 0xd4d4_d4d4];

// The parts of the kernel, a segment each, after the header's.
pub const TEXT: usize = 0x1_0000;
pub const RODATA: usize = 0x2_0000;
pub const INIT: usize = 0x3_0000;
const END: usize = 0x4_0000;
pub const PADDING: usize = RODATA - 0x1000;

/// A kernel that is all the memory there is.
pub struct Kernel {
    base: u64,
    ram: Mutex<Vec<u8>>,
    /// The offset of each word that was written as guest memory, and what it held.
    overwritten: Mutex<BTreeMap<u64, u32>>,
}

impl GuestRam for Kernel {
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        self.with(address, bytes.len(), |ram| bytes.copy_from_slice(ram))
    }

    fn write(&self, address: u64, bytes: &[u8]) -> bool {
        self.with(address, bytes.len(), |ram| {
            let mut overwritten = self.overwritten.lock().unwrap();
            for (offset, word) in (address - self.base..).step_by(4).zip(ram.as_chunks().0) {
                let earlier = overwritten.insert(offset, u32::from_le_bytes(*word));
                assert!(earlier.is_none(), "{offset:#x} was written twice");
            }
            ram.copy_from_slice(bytes);
        })
    }
}

impl Kernel {
    /// The least that can be patched, at `base`.
    pub fn at(base: u64) -> Self {
        let kernel = Self {
            base,
            ram: Mutex::new(vec![0; END]),
            overwritten: Mutex::default(),
        };
        kernel.put(0x10, &[u32::try_from(END).unwrap()]);
        kernel.put(0x38, &[u32::from_le_bytes(*b"ARM\x64")]);
        kernel.put(TEXT, &vec![ADD; (PADDING - TEXT) / 4]);
        kernel.put(PADDING - 4, &[RET]);
        kernel.put(RODATA, &[7; 0x400]);
        kernel.put(INIT, &[ADD; 0x400]);
        kernel.put(TEXT + 0x100, &[MRS_X1_ID]);
        kernel
    }

    fn with(&self, address: u64, length: usize, work: impl FnOnce(&mut [u8])) -> bool {
        let start = usize::try_from(address.wrapping_sub(self.base)).unwrap();
        let mut ram = self.ram.lock().unwrap();
        let rest = ram.get_mut(start..);
        rest.and_then(|rest| rest.get_mut(..length))
            .map(work)
            .is_some()
    }

    pub fn put(&self, offset: usize, words: &[u32]) {
        self.ram.lock().unwrap()[offset..][..size_of_val(words)].copy_from_slice(words.as_bytes());
    }

    pub fn get<const N: usize>(&self, offset: u64) -> [u32; N] {
        let mut words = [0; N];
        assert!(self.read(self.base + offset, words.as_mut_bytes()));
        words
    }

    #[cfg(test)]
    pub fn bytes(&self) -> Vec<u8> {
        self.ram.lock().unwrap().clone()
    }

    /// Patches it. A refusal must leave every byte as it was.
    pub fn patch(&self) -> Result<Patch, Refusal> {
        self.overwritten.lock().unwrap().clear();
        let patch = Patch::plan(self, self.base, is_wanted);
        assert!(self.overwritten.lock().unwrap().is_empty());
        patch.inspect(|patch| patch.apply(self).unwrap())
    }

    /// The offset to which the word at `offset` branches.
    pub fn target(&self, offset: usize) -> Option<u64> {
        const B: u32 = 0b101;

        let [word] = self.get(offset as u64);
        let distance = (word << 6).cast_signed() >> 4;
        (word >> 26 == B).then(|| (offset as u64).wrapping_add_signed(distance.into()))
    }
}

fn is_wanted(access: Move) -> bool {
    [SystemRegister::ID_AA64DFR0_EL1, SystemRegister::PMCR_EL0].contains(&access.register)
}

/// A kernel is refused untouched, or else changed only at accesses and in padding, so that each
/// access traps and resumes. Returns the accesses that were patched.
pub fn kernel_image(bytes: &[u8]) -> u64 {
    let input = &mut Input::new(bytes);
    // The third straddles a multiple of 2 MiB, by which stubs are known.
    let kernel = Kernel::at(*input.pick(&[BASE, BASE + 4, BASE - 0x1_f800, BASE, BASE + 2]));
    for _ in 0..input.magnitude(6) {
        forge(&kernel, input);
    }
    let Ok(patch) = kernel.patch() else { return 0 };

    let mut saved = snapshot::Arm64::default();
    patch.save(&mut saved);
    let restored = Patch::restore(&saved, is_wanted).unwrap();
    let overwritten = std::mem::take(&mut *kernel.overwritten.lock().unwrap());
    let mut sites = 0;
    for (&offset, &word) in overwritten.iter().filter(|(_, word)| !FILL.contains(word)) {
        let access = Move::decode(word).filter(|access| is_wanted(*access));
        let stub = kernel.target(offset.try_into().unwrap()).unwrap();
        assert!(stub >= TEXT as u64 && FILL.contains(&overwritten[&stub]));
        // A kernel may map itself anywhere.
        let base = kernel.base.wrapping_add(input.any::<u64>() << 21);
        for patch in [&patch, &restored] {
            let trap = patch.trap(base.wrapping_add(stub + 16)).unwrap();
            assert_eq!(Some(trap.access), access, "{word:#x} at {offset:#x}");
            assert_eq!(trap.resume, base.wrapping_add(offset + 4));
        }
        sites += 1;
    }
    // A branch and a stub of four words for each, and nothing else.
    assert_eq!(overwritten.len() as u64, 5 * sites);
    sites
}

/// Restores the patch in a forged snapshot, and has each of its stubs trap.
pub fn restore(saved: &snapshot::Arm64) -> Result<(), snapshot::Error> {
    let patch = Patch::restore(saved, is_wanted)?;
    for site in &saved.sites {
        let trap = patch.trap(site.stub.wrapping_add(12)).unwrap();
        assert_eq!(trap.resume, site.address.wrapping_add(4));
        patch.is_idle(trap.resume);
    }
    Ok(())
}

fn forge(kernel: &Kernel, input: &mut Input) {
    const LONGEST: usize = 600;

    let offset = |input: &mut Input| {
        let landmark = *input.pick(&[TEXT, TEXT + 0x100, PADDING, RODATA, INIT, END]);
        match input.one_in(4) {
            true => 4 * input.up_to(END / 4),
            false => landmark - 256 + 4 * input.up_to(127),
        }
    };
    let word = |offset: usize| u32::try_from(offset).unwrap();
    let at = offset(input).min(END);
    let words: Vec<u32> = match input.up_to(15_u8) {
        ..5 => vec![
            input.pick(&[MSR_PMCR_X0, MRS_X1_ID, MRS_X0_TPIDR, WFI])
                ^ input.up_to(1) << input.up_to(7),
        ],
        5..9 => {
            let word = *input.pick(&[ADD, RET, FILL[0], FILL[1], 7, MSR_PMCR_X0]);
            vec![word; input.up_to(LONGEST)]
        }
        9..12 => (0..input.up_to(32_u8)).map(|_| input.any()).collect(),
        12 => vec![u32::from_le_bytes(*b"0707"); input.up_to(30)],
        // A `struct alt_instr`.
        13 | 14 => {
            let mut distance = |from: usize| word(offset(input)).wrapping_sub(word(from));
            let (original, replacement) = (distance(at), distance(at + 4));
            vec![
                original,
                replacement,
                0x0404_0000 * input.up_to(63) + input.up_to(0x4ff),
            ]
        }
        _ => {
            // The header's size, flags and magic number.
            let value = if input.any() {
                word(offset(input))
            } else {
                input.any::<u32>() >> input.up_to(31)
            };
            return kernel.put(*input.pick(&[0x10, 0x10, 0x14, 0x18, 0x38]), &[value]);
        }
    };
    kernel.put(at, &words[..words.len().min((END - at) / 4)]);
}
