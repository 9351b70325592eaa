//! Instructions that TCG lacks.
//!
//! One cannot be emulated where it stands, because the condition code is unknown in the middle of
//! a block. So TCG raises its operation exception, and that is undone as the handler starts.

use zerocopy::big_endian::U16;

use super::decode::{Hook, Mnemonic};
use super::machine::{self, Registers, lowcore};
use crate::device::Exception;
use crate::device::s390::{Completion, Instruction, Psw};
use crate::qemu::cpu::Cpu;
use crate::qemu::target::Flow;

const OPERATION: u16 = 1;
const PRIVILEGED_OPERATION: u16 = 2;
const ADDRESSING: u16 = 5;
const SPECIFICATION: u16 = 6;

/// An instruction on its way to the program-interruption handler.
pub struct Trap {
    pub instruction: Instruction,
    /// Where the exception led, once it has been raised.
    pub handler: Option<u64>,
    r1: u8,
    // What the interruption overwrites.
    identification: [u8; 4],
    breaking_event: [u8; 8],
    old_psw: [u8; 16],
}

impl Trap {
    /// Notes an instruction that is about to run.
    pub fn new(cpu: &mut Cpu, registers: &Registers, mnemonic: Mnemonic, hook: Hook) -> Self {
        let (address, r1) = (registers.operand(cpu, hook), hook.nibble(24));
        let counter = (registers.get(cpu, hook.nibble(28)) & 0xffff) as u16;
        let instruction = match mnemonic {
            Mnemonic::Qsi => Instruction::Qsi(address),
            Mnemonic::Lsctl => Instruction::Lsctl(address),
            Mnemonic::Qctri => Instruction::Qctri(address),
            Mnemonic::Lcctl => Instruction::Lcctl(address),
            Mnemonic::Ecctr => Instruction::Ecctr(counter),
            Mnemonic::Scctr => Instruction::Scctr {
                counter,
                value: registers.get(cpu, r1),
            },
            Mnemonic::Stcctm => Instruction::Stcctm {
                set: hook.nibble(12),
                count: registers.get(cpu, hook.nibble(8)),
                address,
            },
        };
        Self {
            instruction,
            handler: None,
            r1,
            identification: registers.read_low(cpu, lowcore::PROGRAM_IDENTIFICATION),
            breaking_event: registers.read_low(cpu, lowcore::BREAKING_EVENT_ADDRESS),
            old_psw: registers.read_low(cpu, lowcore::PROGRAM_OLD_PSW),
        }
    }

    /// The PSW after the instruction, if the operation exception is what the handler is in for.
    pub fn next(&self, cpu: &mut Cpu, registers: &Registers) -> Option<Psw> {
        let code: U16 = registers.read_low(cpu, lowcore::PROGRAM_CODE);
        (code == OPERATION).then(|| machine::psw(registers.read_low(cpu, lowcore::PROGRAM_OLD_PSW)))
    }

    /// Undoes the interruption, and carries on at `next`.
    pub fn complete(
        self,
        cpu: &mut Cpu,
        registers: &Registers,
        mut next: Psw,
        completion: Completion,
    ) -> Flow {
        registers.write_low(cpu, lowcore::PROGRAM_IDENTIFICATION, &self.identification);
        registers.write_low(cpu, lowcore::BREAKING_EVENT_ADDRESS, &self.breaking_event);
        registers.write_low(cpu, lowcore::PROGRAM_OLD_PSW, &self.old_psw);
        if let Some(result) = completion.result {
            cpu.set(registers.general[usize::from(self.r1)], result);
        }
        if let Some(code) = completion.condition_code {
            next.mask.set_condition_code(code);
        }
        registers.load(cpu, next)
    }

    /// Turns the interruption into one for `exception`. All of them suppress, as it did.
    pub fn fail(self, cpu: &mut Cpu, registers: &Registers, exception: Exception) {
        let code: u16 = match exception {
            Exception::PrivilegedOperation => PRIVILEGED_OPERATION,
            Exception::Addressing => ADDRESSING,
            _ => SPECIFICATION,
        };
        registers.write_low(cpu, lowcore::PROGRAM_CODE, &code.to_be_bytes());
    }
}
