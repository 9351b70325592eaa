//! Picks out the x86 instructions that count as branches or concern the PMU.

use strum::FromRepr;

use super::flush::Operand;
use crate::device::Event;
use crate::device::x86::RDPMC;
use crate::qemu::block::{Ending, Instruction};

pub const RESET_VECTOR: u64 = 0xffff_fff0;

/// Why an instruction is hooked.
#[derive(Clone, Copy, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum Kind {
    Cpuid,
    Rdmsr,
    Wrmsr,
    Rdpmc,
    Vmrun,
    /// The first instruction after a system reset.
    Reset,
    /// It follows an instruction whose result the plugin may replace.
    Follower,
}

/// What a hook's token holds.
#[derive(Clone, Copy)]
pub struct Hook {
    pub kind: Kind,
    pub length: u8,
    /// No follower comes after it in its block.
    pub ends_block: bool,
}

impl Hook {
    fn token(self) -> u64 {
        u32::from_le_bytes([self.kind as u8, self.length, self.ends_block.into(), 0]).into()
    }

    pub fn from_token(token: u64) -> Self {
        let [kind, length, ends_block, ..] = token.to_le_bytes();
        Self {
            kind: Kind::from_repr(kind).expect("the token is ours"),
            length,
            ends_block: ends_block != 0,
        }
    }
}

/// Describes a block. A nested guest's accesses are left to its hypervisor.
pub fn decode(instructions: &mut [Instruction], nested: bool) {
    bracket_stack_runs(instructions);
    let (count, mut follows) = (instructions.len(), false);
    for (index, instruction) in instructions.iter_mut().enumerate() {
        let ends_block = index + 1 == count;
        // Outside 64-bit mode the REX bytes are whole instructions, which leaves no opcode.
        let is_prefix = |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
        let encoding: [u8; 16] = instruction.encoding;
        let (prefixes, opcode) = encoding[..instruction.length]
            .split_at(instruction.bytes().iter().take_while(is_prefix).count());
        if ends_block {
            describe_last(instruction, prefixes, opcode);
        }
        instruction.remaps = match opcode {
            // MOV to a control register, INVPCID, VMRUN, and the STGI that follows #VMEXIT.
            [0x0f, 0x22, ..] | [0x0f, 0x38, 0x82, ..] | [0x0f, 0x01, 0xd8 | 0xdc] => true,
            // INVLPG.
            [0x0f, 0x01, modrm, ..] => modrm >> 3 & 7 == 7 && modrm >> 6 != 3,
            _ => false,
        };
        // A nested guest's page tables do not lead to the addresses that the cache model has.
        let flushes = Operand::of(instruction.address, prefixes, opcode).filter(|_| !nested);
        instruction.flushes = flushes.map(u64::from);
        let kind: Option<Kind> = match opcode {
            _ if nested => None,
            [0x0f, 0xa2] => Some(Kind::Cpuid),
            [0x0f, 0x32] => Some(Kind::Rdmsr),
            [0x0f, 0x30] => Some(Kind::Wrmsr),
            [0x0f, 0x01, 0xd8] => Some(Kind::Vmrun),
            _ if opcode == RDPMC => Some(Kind::Rdpmc),
            _ if instruction.address == RESET_VECTOR => Some(Kind::Reset),
            _ => follows.then_some(Kind::Follower),
        };
        // With LOCK these instructions are undefined.
        let kind = kind.map(|kind| {
            if prefixes.contains(&0xf0) {
                Kind::Follower
            } else {
                kind
            }
        });
        let length = u8::try_from(instruction.length).expect("an encoding has at most 16 bytes");
        instruction.hook = kind.map(|kind| {
            Hook {
                kind,
                length,
                ends_block,
            }
            .token()
        });
        instruction.lands_after = kind == Some(Kind::Vmrun);
        follows = matches!(kind, Some(Kind::Cpuid | Kind::Rdmsr));
    }
}

/// Marks the inner instructions of each run of pushes or of pops. The longest that a compiler
/// emits, six registers and a return address, is shorter than a line.
fn bracket_stack_runs(instructions: &mut [Instruction]) {
    const LONGEST: usize = 8;
    let pushes = |instruction: &Instruction| match instruction.bytes() {
        [0x50..=0x57] | [0x41, 0x50..=0x57] | [0xe8, ..] => Some(true),
        [0x58..=0x5f | 0xc3] | [0x41, 0x58..=0x5f] => Some(false),
        _ => None,
    };
    for run in instructions.chunk_by_mut(|a, b| pushes(a).is_some() && pushes(a) == pushes(b)) {
        if let [_, inner @ .., _] = run
            && inner.len() + 2 <= LONGEST
        {
            inner
                .iter_mut()
                .for_each(|instruction| instruction.bracketed = true);
        }
    }
}

/// Branches and repeated string instructions always end a block.
fn describe_last(instruction: &mut Instruction, prefixes: &[u8], opcode: &[u8]) {
    let repeats = prefixes.iter().any(|prefix| matches!(prefix, 0xf2 | 0xf3));
    let (branch, ending) = match opcode {
        // INT3, INT n and INT1.
        [0xcc | 0xcd | 0xf1, ..] => (true, Ending::Traps),
        // Jcc, LOOP, JCXZ, direct CALL and JMP, RET and IRET.
        [0x70..=0x7f | 0xe0..=0xe3 | 0x9a | 0xe8..=0xeb | 0xc2 | 0xc3 | 0xca | 0xcb | 0xcf, ..]
        // Near Jcc, SYSCALL, SYSRET, SYSENTER and SYSEXIT.
        | [0x0f, 0x80..=0x8f | 0x05 | 0x07 | 0x34 | 0x35, ..] => (true, Ending::Plain),
        // Indirect CALL and JMP.
        [0xff, modrm, ..] => (matches!(modrm >> 3 & 7, 2..=5), Ending::Plain),
        // INS, OUTS, MOVS, CMPS, STOS, LODS and SCAS.
        [0x6c..=0x6f | 0xa4..=0xa7 | 0xaa..=0xaf] if repeats => (false, Ending::Repeats),
        _ => (false, Ending::Plain),
    };
    instruction.ending = ending;
    if branch {
        instruction.events.insert(Event::Branches);
    }
}
