//! Gives `RDPMC` its result, although TCG answers it with #UD.
//!
//! Jumping over the instruction would lose the condition flags, which TCG keeps lazily inside a
//! block. So the #UD is delivered, and undone before its handler's first instruction.

use std::mem::offset_of;

use super::registers::Registers;
use crate::device::x86::ExceptionFrame;
use crate::qemu::cpu::{Cpu, Space};
use crate::qemu::target::Flow;

/// TCG holds the arithmetic flags and DF apart from EFLAGS, and an exception leaves them alone.
const FLAGS_HELD_APART: u64 = 0xcd5;
/// Fetching from here raises #GP(0) at any privilege level.
const NON_CANONICAL: u64 = 1 << 63;
/// An NMI may come before the handler starts and execute `RDPMC` itself.
const MAX_NESTING: usize = 4;

/// An `RDPMC` that the device has answered.
#[derive(Clone, Copy)]
pub struct Answer {
    /// `None` stands for #GP.
    pub value: Option<u64>,
    pub length: u8,
}

#[derive(Default)]
pub struct Unwinder {
    /// Each delivered #UD, with the RIP and RSP at which its handler starts.
    delivered: [Option<(Answer, [u64; 2])>; MAX_NESTING],
    /// The `RDPMC` for which a #GP is on its way.
    refused: Option<u64>,
}

impl Unwinder {
    pub fn is_waiting(&self) -> bool {
        self.delivered[0].is_some()
    }

    /// Notes that the #UD for `answer` has just been delivered.
    pub fn expect(&mut self, cpu: &mut Cpu, registers: &Registers, answer: Answer) {
        self.delivered.rotate_right(1);
        self.delivered[0] = Some((answer, [cpu.get(registers.rip), cpu.get(registers.rsp)]));
    }

    /// Undoes the #UD, if the block that is starting is its handler.
    pub fn unwind(&mut self, cpu: &mut Cpu, registers: &Registers) -> Flow {
        let Some((answer, [rip, rsp])) = self.delivered[0] else {
            return Flow::Continue;
        };
        if cpu.get(registers.rip) != rip || cpu.get(registers.rsp) != rsp {
            return Flow::Continue;
        }
        self.delivered[0] = None;
        self.delivered.rotate_left(1);
        let Some(mut frame) = cpu.read::<ExceptionFrame>(Space::Virtual, rsp) else {
            return Flow::Continue;
        };
        if let Some(value) = answer.value {
            registers.set_edx_eax(cpu, value);
            frame = frame.skip(answer.length.into());
        } else {
            self.refused = Some(std::mem::replace(&mut frame.rip, NON_CANONICAL));
        }
        // CS goes last: outside a 64-bit segment QEMU writes only half of a register.
        cpu.set(registers.rsp, frame.rsp);
        cpu.set(registers.eflags, frame.rflags & !FLAGS_HELD_APART);
        cpu.set(registers.ss, frame.ss);
        cpu.set(registers.cs, frame.cs);
        Flow::Jump(frame.rip)
    }

    /// Makes the frame of an event taken on the way to a #GP name the `RDPMC`. If that event was
    /// an interrupt, the instruction runs again afterwards.
    pub fn redirect(&mut self, cpu: &mut Cpu, registers: &Registers, has_error_code: bool) {
        if let Some(rip) = self.refused.take() {
            let frame = cpu
                .get(registers.rsp)
                .wrapping_add(if has_error_code { 8 } else { 0 });
            cpu.write(
                Space::Virtual,
                frame.wrapping_add(offset_of!(ExceptionFrame, rip) as u64),
                &rip,
            );
        }
    }
}
