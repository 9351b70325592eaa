//! The address that CLFLUSH or CLFLUSHOPT names in 64-bit code. TCG makes no access for them, so
//! the operand is worked out here.

use bitfield_struct::bitfield;

use crate::qemu::cpu::{Cpu, Register};
use crate::qemu::target::PAGE_OFFSET;

/// The registers of an address: the general ones by their encoding, and then the others.
const NAMES: [&str; 19] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15", "rip", "fs_base", "gs_base",
];
const RIP: usize = 16;
const FS_BASE: usize = 17;
const GS_BASE: usize = 18;
const NONE: usize = NAMES.len();

/// A memory operand. Its registers are places in [`NAMES`].
#[bitfield(u64)]
pub struct Operand {
    displacement: i32,
    #[bits(5)]
    base: usize,
    #[bits(5)]
    index: usize,
    #[bits(2)]
    scale: u8,
    #[bits(5)]
    segment: usize,
    /// The address has 32 bits.
    narrow: bool,
    /// How far the next instruction is from the start of this one's page.
    #[bits(14)]
    next: u64,
}

impl Operand {
    /// The operand of the instruction at `address`, if it flushes a line.
    pub fn of(address: u64, prefixes: &[u8], opcode: &[u8]) -> Option<Self> {
        /// In place of a base, this calls for an SIB byte. As an index it means none.
        const RSP: u8 = 4;
        /// As a base with no displacement, this means a displacement and no base.
        const RBP: u8 = 5;

        let [0x0f, 0xae, modrm, rest @ ..] = opcode else {
            return None;
        };
        let (mode, rm) = (modrm >> 6, modrm & 7);
        if modrm >> 3 & 7 != 7 || mode == 3 {
            return None;
        }
        let rex: u8 = prefixes
            .last()
            .filter(|last| *last >> 4 == 4)
            .map_or(0, |rex| *rex);
        let (sib, displacement) = match rest {
            [sib, displacement @ ..] if rm == RSP => (*sib, displacement),
            _ => (RSP << 3 | rm, rest),
        };
        let base: usize = match (mode, sib & 7) {
            (0, RBP) if rm == RSP => NONE,
            (0, RBP) => RIP,
            (_, base) => (rex << 3 & 8 | base).into(),
        };
        let index: usize = match rex << 2 & 8 | sib >> 3 & 7 {
            index if index == RSP || rm != RSP => NONE,
            index => index.into(),
        };
        let segment = prefixes.iter().rev().find_map(|prefix| match prefix {
            0x64 => Some(FS_BASE),
            0x65 => Some(GS_BASE),
            _ => None,
        });
        let displacement: i32 = match *displacement {
            [] => 0,
            [byte] => byte.cast_signed().into(),
            _ => i32::from_le_bytes(displacement.try_into().ok()?),
        };
        let operand = Self::new()
            .with_displacement(displacement)
            .with_base(base)
            .with_index(index)
            .with_scale(sib >> 6)
            .with_segment(segment.unwrap_or(NONE))
            .with_narrow(prefixes.contains(&0x67))
            .with_next((address & PAGE_OFFSET) + (prefixes.len() + opcode.len()) as u64);
        Some(operand)
    }

    fn address(self, mut read: impl FnMut(usize) -> u64) -> u64 {
        let mut value = |register: usize| match register {
            NONE => 0,
            // Inside a block RIP lags, but stays in the page.
            RIP => (read(RIP) & !PAGE_OFFSET).wrapping_add(self.next()),
            _ => read(register),
        };
        let offset = (value(self.base()).wrapping_add(value(self.index()) << self.scale()))
            .wrapping_add_signed(self.displacement().into());
        let width: u64 = if self.narrow() { 0xffff_ffff } else { u64::MAX };
        value(self.segment()).wrapping_add(offset & width)
    }
}

/// Handles to the registers of an address.
pub struct Addressing(Vec<Register>);

impl Addressing {
    pub fn find(cpu: &Cpu) -> Result<Self, String> {
        let registers = NAMES.iter().map(|name| cpu.register(name));
        registers.collect::<Result<_, _>>().map(Self)
    }

    /// The virtual address that `operand` names now.
    pub fn address(&self, cpu: &mut Cpu, operand: Operand) -> u64 {
        operand.address(|register| cpu.get(self.0[register]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For an instruction at 0x7123, when register `n` holds `n + 1` times 0x1_0000_1000.
    fn address(prefixes: &[u8], operand: &[u8]) -> Option<u64> {
        let opcode = [&[0x0f, 0xae], operand].concat();
        let read = |register| match register {
            RIP => 0x7100,
            _ => (register as u64 + 1) * 0x1_0000_1000,
        };
        Operand::of(0x7123, prefixes, &opcode).map(|operand| operand.address(read))
    }

    #[test]
    fn a_flush_names_its_line_in_every_form_of_address() {
        let forms: [(&str, &[u8], &[u8], u64); 9] = [
            ("[rax]", &[], &[0x38], 0x1_0000_1000),
            ("[r13-8]", &[0x66, 0x41], &[0x7d, 0xf8], 0xe_0000_dff8),
            ("[rsp]", &[], &[0x3c, 0x24], 0x5_0000_5000),
            ("[rcx+r12*2]", &[0x42], &[0x3c, 0x61], 0x1c_0001_c000),
            ("[rdx*4+1]", &[], &[0x3c, 0x95, 1, 0, 0, 0], 0xc_0000_c001),
            ("[rbx+256]", &[], &[0xbb, 0, 1, 0, 0], 0x4_0000_4100),
            ("[rip+16]", &[], &[0x3d, 16, 0, 0, 0], 0x713a),
            ("gs:[rax]", &[0x65], &[0x38], 0x14_0001_4000),
            ("[eax]", &[0x67], &[0x38], 0x1000),
        ];
        for (form, prefixes, operand, expected) in forms {
            assert_eq!(address(prefixes, operand), Some(expected), "{form}");
        }
    }

    #[test]
    fn sfence_and_clwb_flush_nothing() {
        assert_eq!(address(&[], &[0xf8]), None);
        assert_eq!(address(&[0x66], &[0x30]), None);
    }
}
