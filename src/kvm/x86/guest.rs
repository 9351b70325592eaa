//! The guest's memory and descriptor tables, as its vCPU sees them in long mode.
//!
//! `KVM_TRANSLATE` checks access rights as a supervisor would, and so fails on user addresses.
//! Hence the page walk here.

use bitfield_struct::bitfield;
use kvm_bindings::{kvm_segment, kvm_sregs};
use zerocopy::{FromBytes, IntoBytes};

use crate::kvm::GuestRam;

const PAGE: u64 = 4096;
const EFER_LMA: u64 = 1 << 10;
const CR4_LA57: u64 = 1 << 12;
const PRESENT: u64 = 1 << 0;
const HUGE: u64 = 1 << 7;
const FRAME: u64 = 0x000f_ffff_ffff_f000;

/// A code or data segment's descriptor (AMD64 Architecture Programmer's Manual, volume 2, 4.7).
#[bitfield(u64)]
struct Descriptor {
    limit_low: u16,
    #[bits(24)]
    base_low: u32,
    #[bits(4)]
    kind: u8,
    #[bits(1)]
    s: u8,
    #[bits(2)]
    dpl: u8,
    #[bits(1)]
    present: u8,
    #[bits(4)]
    limit_high: u32,
    #[bits(1)]
    avl: u8,
    #[bits(1)]
    l: u8,
    #[bits(1)]
    db: u8,
    #[bits(1)]
    g: u8,
    base_high: u8,
}

/// A 64-bit gate (ibid., 4.8.4).
#[bitfield(u128)]
struct Gate {
    offset_low: u16,
    #[bits(31)]
    __: u32,
    present: bool,
    #[bits(48)]
    offset_high: u64,
    __: u32,
}

/// A vCPU's address space. Whatever the guest has got wrong reads as `None`.
pub struct Guest<'a> {
    pub memory: &'a dyn GuestRam,
    pub sregs: kvm_sregs,
}

impl Guest<'_> {
    /// The value at a virtual address.
    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        let mut value = T::new_zeroed();
        let bytes = value.as_mut_bytes();
        let (first, second) = bytes.split_at_mut(bytes_in_page(address, bytes.len()));
        let next_page = (address | (PAGE - 1)).wrapping_add(1);
        let read = |address, part: &mut [u8]| {
            part.is_empty()
                || self
                    .translate(address)
                    .is_some_and(|at| self.memory.read(at, part))
        };
        (read(address, first) && read(next_page, second)).then_some(value)
    }

    /// Stores `bytes` at a virtual address, whatever its protection, unless they cross a page.
    pub fn write(&self, address: u64, bytes: &[u8]) -> bool {
        bytes_in_page(address, bytes.len()) == bytes.len()
            && self
                .translate(address)
                .is_some_and(|at| self.memory.write(at, bytes))
    }

    /// The address of the handler for `vector`.
    pub fn handler(&self, vector: u16) -> Option<u64> {
        let idt = self.sregs.idt;
        let gate = Gate::from_bits(self.entry(idt.base, idt.limit.into(), vector * 16)?);
        gate.present()
            .then_some(gate.offset_high() << 16 | u64::from(gate.offset_low()))
    }

    /// What loading `selector` would put in a segment register.
    pub fn segment(&self, selector: u16) -> Option<kvm_segment> {
        const IN_LDT: u16 = 1 << 2;
        const ACCESSED: u8 = 1;

        let kvm_sregs { gdt, ldt, .. } = self.sregs;
        let (base, limit) = match selector & IN_LDT {
            0 => (gdt.base, gdt.limit.into()),
            _ => (ldt.base, ldt.limit),
        };
        let descriptor = Descriptor::from_bits(self.entry(base, limit, selector & !7)?);
        let limit = descriptor.limit_high() << 16 | u32::from(descriptor.limit_low());
        (descriptor.present() & descriptor.s() == 1).then(|| kvm_segment {
            base: u64::from(descriptor.base_high()) << 24 | u64::from(descriptor.base_low()),
            limit: if descriptor.g() == 1 {
                limit << 12 | 0xfff
            } else {
                limit
            },
            selector,
            type_: descriptor.kind() | ACCESSED,
            present: 1,
            dpl: descriptor.dpl(),
            db: descriptor.db(),
            s: 1,
            l: descriptor.l(),
            g: descriptor.g(),
            avl: descriptor.avl(),
            ..Default::default()
        })
    }

    fn entry<T: FromBytes + IntoBytes>(&self, table: u64, limit: u32, offset: u16) -> Option<T> {
        let within = usize::from(offset) + size_of::<T>() - 1 <= limit as usize;
        within.then(|| self.read(table.wrapping_add(offset.into())))?
    }

    fn translate(&self, address: u64) -> Option<u64> {
        let levels = if self.sregs.cr4 & CR4_LA57 == 0 { 4 } else { 5 };
        let canonical = matches!(address.cast_signed() >> (11 + 9 * levels), 0 | -1);
        if self.sregs.efer & EFER_LMA == 0 || !canonical {
            return None;
        }
        let mut entry = self.sregs.cr3;
        for level in (0..levels).rev() {
            let shift = 12 + 9 * level;
            let slot = (entry & FRAME) + 8 * (address >> shift & 0x1ff);
            if !self.memory.read(slot, entry.as_mut_bytes()) || entry & PRESENT == 0 {
                break;
            }
            if level == 0 || entry & HUGE != 0 {
                let offset = (1 << shift) - 1;
                return Some(entry & FRAME & !offset | address & offset);
            }
        }
        None
    }
}

/// How many of `length` bytes at `address` lie in its page.
fn bytes_in_page(address: u64, length: usize) -> usize {
    usize::try_from(PAGE - address % PAGE).map_or(length, |room| room.min(length))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::device::testing;

    /// RAM that repeats these words without end, and cannot be written.
    struct Pattern(Vec<u64>);

    impl GuestRam for Pattern {
        fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
            let pattern = self.0.as_bytes();
            let start = usize::try_from(address).unwrap() % pattern.len();
            let source = pattern.iter().cycle().skip(start);
            bytes
                .iter_mut()
                .zip(source)
                .for_each(|(to, from)| *to = *from);
            true
        }

        fn write(&self, _: u64, _: &[u8]) -> bool {
            false
        }
    }

    fn guest(memory: &Pattern, cr4: u64) -> Guest<'_> {
        let sregs = kvm_sregs {
            efer: EFER_LMA,
            cr4,
            ..Default::default()
        };
        Guest { memory, sregs }
    }

    #[test]
    fn an_address_is_canonical_by_the_number_of_levels() {
        let memory = Pattern(vec![0x5000 | PRESENT]);
        assert_eq!(
            guest(&memory, 0).translate(u64::MAX << 47 | 7),
            Some(0x5007)
        );
        assert_eq!(guest(&memory, 0).translate(1 << 47), None);
        assert_eq!(guest(&memory, CR4_LA57).translate(1 << 47), Some(0x5000));
    }

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn arbitrary_tables_never_panic_and_keep_the_page_offset(
            words in prop::collection::vec(any::<u64>(), 1..16),
            address: i64, base: i64, shift in 0..64u32, cr3: u64, cr4: u64, selector: u16,
        ) {
            let memory = Pattern(words);
            let mut guest = guest(&memory, cr4);
            let [address, base] = [address, base].map(|value| (value >> shift).cast_unsigned());
            guest.sregs.cr3 = cr3;
            (guest.sregs.idt.base, guest.sregs.idt.limit) = (base, selector);
            guest.sregs.gdt = guest.sregs.idt;
            let _ = (guest.handler(13), guest.segment(selector), guest.read::<[u64; 6]>(address));
            prop_assert!(guest.translate(address).is_none_or(|at| at % PAGE == address % PAGE));
        }
    }
}
