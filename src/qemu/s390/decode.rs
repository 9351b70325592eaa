//! The s390x instructions that the plugin takes an interest in.

use bitfield_struct::bitfield;

use crate::device::Event;
use crate::device::s390::PswMask;
use crate::qemu::block::Instruction;

const PRIMARY_SPACE: u8 = 0;
const HOME_SPACE: u8 = 3;

/// An instruction of the CPU-measurement facilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mnemonic {
    Qsi,
    Lsctl,
    Qctri,
    Lcctl,
    Ecctr,
    Scctr,
    Stcctm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// TCG raises an operation exception for it.
    Measurement(Mnemonic),
    Stfle,
    Lpp,
    /// STCK and STCKF.
    StoreClock,
    Lpsw,
    Lpswe,
    /// It ends its block, and may enable the CPU for an alert.
    Unmask,
    /// COMPARE DOUBLE AND SWAP, of 16 bytes.
    Cdsg,
    Sigp,
    /// DIAGNOSE 0x308, which loads a new program.
    DiagnoseIpl,
    Other,
}

/// A hooked instruction, as the token of its hook.
#[bitfield(u64)]
pub struct Hook {
    /// The instruction, from the left.
    #[bits(48)]
    text: u64,
    /// From the PSW, which cannot be read in the middle of a block.
    #[bits(2)]
    pub addressing_mode: u8,
    pub ends_block: bool,
    /// It is the target of an EXECUTE, which nothing may come between.
    pub executed: bool,
    #[bits(12)]
    __: u16,
}

impl Hook {
    fn of(bytes: &[u8]) -> Self {
        let mut text = [0; 8];
        text[2..][..bytes.len()].copy_from_slice(bytes);
        Self::new().with_text(u64::from_be_bytes(text))
    }

    /// The `width` bits from bit `first` on, numbered from the left as the manual does.
    fn field(self, first: u32, width: u32) -> u16 {
        (self.text() >> (48 - first - width) & ((1 << width) - 1) & 0xffff) as u16
    }

    /// The register number or mask at bit `first`.
    pub fn nibble(self, first: u32) -> u8 {
        (self.field(first, 4) & 0xf) as u8
    }

    /// The operation code: its first byte, then its extension if it has one.
    fn opcode(self) -> u16 {
        let first: u16 = self.field(0, 8);
        first << 8
            | match first {
                0xb2 | 0xb9 => self.field(8, 8),
                0xa7 | 0xc0 | 0xcc => self.field(12, 4),
                0xe3 | 0xeb | 0xec => self.field(40, 8),
                _ => 0,
            }
    }

    /// The storage operand's base register and displacement.
    pub fn operand(self) -> (u8, i64) {
        let high: i8 = match self.field(0, 8) {
            0xeb => (self.field(32, 8) & 0xff).to_be_bytes()[1].cast_signed(),
            _ => 0,
        };
        let displacement = i64::from(high) << 12 | i64::from(self.field(20, 12));
        (self.nibble(16), displacement)
    }

    pub fn kind(self) -> Kind {
        match self.opcode() {
            0xb286 => Kind::Measurement(Mnemonic::Qsi),
            0xb287 => Kind::Measurement(Mnemonic::Lsctl),
            0xb28e => Kind::Measurement(Mnemonic::Qctri),
            0xb284 => Kind::Measurement(Mnemonic::Lcctl),
            0xb2e4 => Kind::Measurement(Mnemonic::Ecctr),
            0xb2e0 => Kind::Measurement(Mnemonic::Scctr),
            0xeb17 => Kind::Measurement(Mnemonic::Stcctm),
            0xb2b0 => Kind::Stfle,
            0xb280 => Kind::Lpp,
            0xb205 | 0xb27c => Kind::StoreClock,
            0x8200 => Kind::Lpsw,
            0xb2b2 => Kind::Lpswe,
            // SSM, STOSM, LCTL and LCTLG.
            0x8000 | 0xad00 | 0xb700 | 0xeb2f => Kind::Unmask,
            0xeb3e => Kind::Cdsg,
            0xae00 => Kind::Sigp,
            0x8300 if self.field(16, 16) == 0x308 => Kind::DiagnoseIpl,
            _ => Kind::Other,
        }
    }

    /// Whether it loads a PSW or system mask, or turns on the external mask.
    pub fn may_enable_external(self) -> bool {
        match self.opcode() {
            0x8000 | 0x8200 | 0xb2b2 => true,
            0xad00 => self.field(15, 1) != 0,
            _ => false,
        }
    }

    fn is_branch(self) -> bool {
        matches!(
            self.opcode(),
            0x0500..=0x0700 | 0x0b00..=0x0d00 | 0x4500..=0x4700 | 0x4d00 | 0x8400..=0x8700
                | 0xa704..=0xa707 | 0xb946 | 0xc004 | 0xc005 | 0xcc06 | 0xe346 | 0xe347
                | 0xeb44 | 0xeb45 | 0xec44 | 0xec45 | 0xec64 | 0xec65 | 0xec76 | 0xec77
                | 0xec7c..=0xec7f | 0xece4 | 0xece5 | 0xecf6 | 0xecf7 | 0xecfc..=0xecff
        )
    }
}

/// Describes a block that runs under `mask`. Only instructions that are rare get a hook that costs
/// an idle guest anything.
pub fn decode(instructions: &mut [Instruction], mask: PswMask) {
    let supervisor: bool = !mask.problem_state();
    // QEMU gives a plugin access to these spaces only.
    let reachable = !mask.dat() || [PRIMARY_SPACE, HOME_SPACE].contains(&mask.address_space());
    let (count, mut follows_store) = (instructions.len(), false);
    for (index, instruction) in instructions.iter_mut().enumerate() {
        let hook = Hook::of(instruction.bytes())
            .with_addressing_mode(mask.addressing_mode())
            .with_ends_block(index + 1 == count)
            .with_executed(instruction.synthetic);
        let kind: Kind = hook.kind();
        let (always, while_waiting) = match kind {
            Kind::Measurement(_) => (true, false),
            Kind::Stfle => (reachable, false),
            Kind::Lpp | Kind::Sigp | Kind::DiagnoseIpl => (supervisor, false),
            Kind::StoreClock | Kind::Cdsg => (false, supervisor && reachable),
            Kind::Lpsw | Kind::Lpswe | Kind::Unmask => (false, supervisor),
            Kind::Other => (false, false),
        };
        if always || while_waiting {
            instruction.hook = Some(hook.into_bits());
        } else if follows_store {
            instruction.hook = Some(Hook::new().into_bits());
        }
        instruction.hook_while_waiting = !always;
        follows_store = (always || while_waiting) && matches!(kind, Kind::Stfle | Kind::StoreClock);
        if hook.is_branch() {
            instruction.events.insert(Event::Branches);
        }
    }
}
