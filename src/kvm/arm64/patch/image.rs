//! Finding code and padding in a Linux `Image`, which has neither sections nor symbols.

use std::ops::Range;

use zerocopy::{FromZeros, IntoBytes};

use super::Refusal;
use crate::kvm::GuestRam;

// The header (Documentation/arch/arm64/booting.rst), in 64-bit fields.
const IMAGE_SIZE: usize = 2;
const FLAGS: usize = 3;
const MAGIC: usize = 7;
const BIG_ENDIAN: u64 = 1;

/// How far `B` reaches.
pub const LARGEST: u64 = 128 << 20;
/// The header has one segment to itself, and the text fills whole ones. In words.
const SEGMENT: usize = (64 << 10) / 4;
/// Padding ends at a multiple of this, as before a vector table or a page. In words.
const PADDING_ALIGNMENT: usize = (2 << 10) / 4;
/// Zeros this close to the code before them may be literals that await relocation. In words.
const MARGIN: usize = 16;
/// How many words on each side tell whether a word is code.
const WINDOW: usize = 32;
/// The length of a cpio header, all of which is hexadecimal digits.
const CPIO_HEADER: usize = 110;

/// By its top byte, whether a word is one of the integer instructions that make up a kernel (Arm
/// Architecture Reference Manual for A-profile, "A64 instruction set encoding"). Two fifths of
/// random words are.
const USUAL: [bool; 256] = {
    let mut usual = [false; 256];
    let mut byte = 0;
    while byte < usual.len() {
        usual[byte] = byte & 0x1c == 0x10 // Data processing, immediate
            || byte & 0x0e == 0x0a // Data processing, register
            || byte & 0x5c == 0x14 // B, BL, CBZ, TBZ
            || byte == 0x54 // B.cond
            || byte & 0xfc == 0xd4 // Exceptions, system instructions, BR
            || byte & 0x2e == 0x28 // Loads and stores, of one register or a pair
            || byte & 0x3f == 0x08; // Exclusive and ordered ones
        byte += 1;
    }
    usual
};

fn is_usual(word: u32) -> bool {
    USUAL[(word >> 24) as usize]
}

/// GNU ld fills with zeros, and LLD with the other.
fn is_fill(word: u32) -> bool {
    matches!(word, 0 | 0xd4d4_d4d4)
}

/// What a word that decodes as an instruction really is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Data,
    Unclear,
    Code,
}

impl Verdict {
    fn of(words: &[u32]) -> Self {
        let content = words.iter().filter(|word| !is_fill(**word));
        let (all, usual) = content.fold((0, 0), |(all, usual), word| {
            (all + 1, usual + usize::from(is_usual(*word)))
        });
        if all >= 8 && 8 * usual >= 7 * all {
            Self::Code
        } else if 3 * usual <= 2 * all {
            Self::Data
        } else {
            Self::Unclear
        }
    }
}

/// A copy of a loaded kernel, up to its built-in initramfs: the programs in that are code, but
/// not the kernel's.
pub struct Image(Vec<u32>);

impl Image {
    pub fn read(memory: &dyn GuestRam, base: u64) -> Result<Self, Refusal> {
        let read = |bytes: &mut [u8]| {
            let inside = memory.read(base, bytes);
            inside.then_some(()).ok_or(Refusal::OutsideMemory)
        };
        let mut header = <[u64; 8]>::new_zeroed();
        read(header.as_mut_bytes())?;
        let has_magic = header[MAGIC].as_bytes().starts_with(b"ARM\x64");
        if !has_magic || header[FLAGS] & BIG_ENDIAN != 0 || !base.is_multiple_of(4) {
            return Err(Refusal::NotAnImage);
        }
        let size = Some(header[IMAGE_SIZE]).filter(|size| *size <= LARGEST);
        let size = size.and_then(|size| usize::try_from(size).ok());
        let mut words = vec![0_u32; size.ok_or(Refusal::TooLarge)? / 4];
        read(words.as_mut_bytes())?;

        let is_cpio = |words: &[u32]| {
            words[0] == u32::from_le_bytes(*b"0707")
                && (words.as_bytes()[..CPIO_HEADER].iter()).all(u8::is_ascii_hexdigit)
        };
        let initramfs = words.windows(CPIO_HEADER.div_ceil(4)).position(is_cpio);
        words.truncate(initramfs.unwrap_or(usize::MAX));
        Ok(Self(words))
    }

    /// The offset and value of each word that decodes as a system instruction.
    pub fn system_instructions(&self) -> impl Iterator<Item = (u64, u32)> {
        let words = self.0.iter().enumerate();
        let found = words.filter(|(_, word)| *word >> 24 == 0xd5);
        found.map(|(index, word)| (offset(index), *word))
    }

    /// Judges the word at `offset` by its neighbours. Code may have data on one side.
    pub fn judge(&self, offset: u64) -> Verdict {
        let index = usize::try_from(offset / 4).expect("inside the image");
        let (before, after) = (&self.0[..index], &self.0[index + 1..]);
        // Execution would go on into an encoding group that is reserved or unallocated.
        if (after.first()).is_none_or(|next| matches!(next >> 25 & 0xf, 0 | 1 | 3)) {
            return Verdict::Data;
        }
        let before = Verdict::of(&before[index.saturating_sub(WINDOW)..]);
        before.max(Verdict::of(&after[..after.len().min(WINDOW)]))
    }

    /// The offsets of each replacement that a `struct alt_instr` names: two relative addresses,
    /// a capability, and two equal lengths.
    pub fn alternatives(&self) -> impl Iterator<Item = Range<u64>> {
        let records = self.0.array_windows().enumerate();
        records.filter_map(|(index, &[original, replacement, rest])| {
            let [_, capability_high, length, replacement_length] = rest.to_le_bytes();
            if length == 0 || length != replacement_length || length % 4 != 0 {
                return None;
            }
            // The table follows all code.
            let target = |field: usize, distance: u32| {
                let distance = Some(distance.cast_signed()).filter(|d| *d < 0 && d % 4 == 0)?;
                offset(field).checked_add_signed(distance.into())
            };
            target(index, original).filter(|_| capability_high < 4)?;
            let start = target(index + 1, replacement)?;
            Some(start..start + u64::from(length))
        })
    }

    /// The linker's padding in the text that stays mapped for good, in order. That text is the
    /// segments of code that follow the header's; the first of read-only data ends it.
    pub fn padding(&self) -> impl Iterator<Item = Range<u64>> {
        let segments = self.0.as_chunks::<SEGMENT>().0.iter().enumerate().skip(1);
        let text = segments.take_while(|(_, words)| Verdict::of(*words) != Verdict::Data);
        text.flat_map(|(number, words)| {
            let ends = (PADDING_ALIGNMENT..=SEGMENT).step_by(PADDING_ALIGNMENT);
            ends.filter_map(move |end| {
                let last = words[..end].iter().rposition(|word| !is_fill(*word))?;
                let start = (end - PADDING_ALIGNMENT).max(last + 1 + MARGIN);
                let at = |index| offset(number * SEGMENT + index);
                (start < end && is_usual(words[last])).then(|| at(start)..at(end))
            })
        })
    }
}

fn offset(index: usize) -> u64 {
    4 * index as u64
}
