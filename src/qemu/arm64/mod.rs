//! The arm64 target.
//!
//! An `MRS` or `MSR` that the device carries out is skipped. One that must raise an exception is
//! left to run: with its PMU off, QEMU still raises the right one.

mod board;
mod decode;
mod registers;

use std::sync::{Arc, OnceLock};

use super::block::Instruction;
use super::cpu::Cpu;
use super::target::{Context, Discontinuity, Flow, PAGE_OFFSET, Target};
use super::{plugin, vcpu};
use crate::device::arm64::{Config, Direction, Level, Move, Pmu, SystemRegister};
use crate::device::{Demand, Event, Exception, Modes, Outcome, Site, Tally};
use board::{Board, Line};
use registers::{PSTATE_SS, Registers};

// A hook's token is the instruction, and these.
/// It may be the first after a reset.
const MAYBE_FRESH: u64 = 1 << 32;
/// It is alone in its block, as it is when the guest single-steps.
const ALONE: u64 = 1 << 33;

/// The classes of exception that come after the last block has finished: instruction aborts, PC
/// alignment faults and breakpoints.
const BEFORE_FETCH: [u64; 5] = [0x20, 0x21, 0x22, 0x30, 0x31];

static BOARD: OnceLock<Board> = OnceLock::new();

pub struct Arm64 {
    // Configuration.
    config: &'static Config,
    index: usize,
    registers: Registers,
    tally: Arc<Tally>,
    /// Found when the vCPU first starts.
    line: Option<Line>,

    // The guest's state.
    pmu: Pmu,
    asserted: bool,

    /// The level of the block that is being translated.
    translating: Level,
}

impl Arm64 {
    pub fn new(
        config: &'static Config,
        tally: &Arc<Tally>,
        index: usize,
        cpu: &Cpu,
    ) -> Result<Self, String> {
        Ok(Self {
            config,
            index,
            registers: Registers::find(cpu)?,
            tally: Arc::clone(tally),
            line: None,
            pmu: Pmu::new(config, Arc::clone(tally)),
            asserted: false,
            translating: Level::El1,
        })
    }

    /// Follows a reset of the vCPU, which is about to run its first instruction at `pc`.
    fn reset(&mut self, cpu: &mut Cpu, pc: u64) {
        self.pmu = Pmu::new(self.config, Arc::clone(&self.tally))
            .perturbed(plugin().faults.perturbation(self.index));
        self.pmu.seams.observer = Some(plugin().monitor.arm64(self.index, self.config));
        let Some(compatible) = self.config.compatible() else {
            return;
        };
        let board: &Board = BOARD.get_or_init(|| {
            Board::new(cpu, pc, compatible).unwrap_or_else(|reason| vcpu::refuse(&reason))
        });
        if self.index == 0 && pc == board.entry {
            board.install_tree(cpu);
        }
        self.line = self.line.or_else(|| board.line(cpu, self.index));
    }

    /// Carries out an access, unless it is QEMU's to run, and returns what it read.
    fn access(&mut self, context: &mut Context, access: Move, level: Level) -> Option<u64> {
        let (cpu, source, registers) = (&mut *context.cpu, &mut context.books, &self.registers);
        let register: SystemRegister = access.register;
        if registers.traps_to_el2(cpu, register, level) {
            return None;
        }
        if register == SystemRegister::ID_AA64DFR0_EL1 {
            return Some(self.config.id_aa64dfr0(cpu.get(registers.id_aa64dfr0)));
        }
        let outcome: Outcome<u64> = match access.direction {
            Direction::Read => self.pmu.mrs(register, level, source),
            Direction::Write => {
                let value: u64 = access
                    .xt
                    .map_or(0, |xt| cpu.get(registers.x[usize::from(xt)]));
                self.pmu.msr(register, value, level, source).map(|()| value)
            }
        };
        match outcome {
            Outcome::Done(value) => Some(value),
            // The architecture also allows a missing counter to read as zero and ignore writes.
            Outcome::Raise(Exception::Undefined)
                if registers.is_leftover_counter(cpu, register) =>
            {
                Some(0)
            }
            Outcome::Raise(_) | Outcome::NotOurs => None,
        }
    }

    fn update_line(&mut self, cpu: &mut Cpu) {
        let asserted: bool = self.pmu.interrupt_level();
        if std::mem::replace(&mut self.asserted, asserted) == asserted {
            return;
        }
        match self.line {
            Some(line) if asserted => {
                line.set_pending(cpu);
                self.tally.interrupt_delivered();
            }
            Some(line) => line.clear_pending(cpu),
            None => {}
        }
    }

    fn is_hooked(&self, access: Move) -> bool {
        let reads_id = access.register == SystemRegister::ID_AA64DFR0_EL1
            && access.direction == Direction::Read;
        reads_id && self.translating != Level::El0 || self.config.owns(access.register)
    }
}

impl Target for Arm64 {
    fn decode(&mut self, cpu: &mut Cpu, instructions: &mut [Instruction]) {
        let Some(start) = instructions.first().map(|first| first.address) else {
            return;
        };
        // In AArch32, QEMU still shows the registers of the A64 code that entered it.
        if cpu.get(self.registers.pc) != start {
            self.translating = Level::El0;
            return;
        }
        self.translating = self.registers.level(cpu);
        let alone: u64 = if instructions.len() == 1 { ALONE } else { 0 };
        for instruction in &mut *instructions {
            let word: u32 = instruction.bytes().try_into().map_or(0, u32::from_le_bytes);
            decode::events(word)
                .iter()
                .for_each(|event| instruction.events.insert(*event));
            instruction.remaps = decode::remaps(word);
            if Move::decode(word).is_some_and(|access| self.is_hooked(access)) {
                instruction.hook = Some(u64::from(word) | alone);
            } else if decode::is_eret(word) {
                (instruction.hook, instruction.hook_while_waiting) = (Some(word.into()), true);
            }
        }
        if self.registers.is_fresh(cpu, self.translating) {
            *instructions[0].hook.get_or_insert(0) |= MAYBE_FRESH;
        }
    }

    fn mode(&mut self, _: &mut Cpu) -> Modes {
        self.translating.mode()
    }

    fn hook(&mut self, context: &mut Context, offset: u64, token: u64) -> Flow {
        let word = (token & 0xffff_ffff) as u32;
        if let Some(line) = self.line.filter(|_| decode::is_eret(word)) {
            // A handler that leaves the line asserted returns into another interrupt.
            line.set_pending(context.cpu);
        }
        // Inside a block the PC lags, but stays in the page.
        let pc: u64 = context.cpu.get(self.registers.pc) & !PAGE_OFFSET | offset;
        let pstate: u64 = context.cpu.get(self.registers.pstate);
        let level = Level::from_pstate(pstate);
        if token & MAYBE_FRESH != 0 && self.registers.is_fresh(context.cpu, level) {
            self.reset(context.cpu, pc);
        }
        let runs = token & ALONE == 0 || !self.registers.step_is_pending(context.cpu, pstate);
        let access: Option<Move> = Move::decode(word).filter(|_| runs);
        let done = access.and_then(|access| Some((access, self.access(context, access, level)?)));
        self.pmu.seams.locate(|| Site {
            user: level == Level::El0,
            ..Site::at(pc)
        });
        self.update_line(context.cpu);
        let Some((access, value)) = done else {
            return Flow::Continue;
        };
        if let (Direction::Read, Some(xt)) = (access.direction, access.xt) {
            context.cpu.set(self.registers.x[usize::from(xt)], value);
        }
        if pstate & PSTATE_SS != 0 {
            context.cpu.set(self.registers.pstate, pstate & !PSTATE_SS);
        }
        Flow::Jump(pc.wrapping_add(4))
    }

    fn deadline(&mut self, context: &mut Context, _: u64) -> Flow {
        self.poll(context);
        Flow::Continue
    }

    /// This turns on the hook of `ERET`.
    fn awaits_landing(&self) -> bool {
        self.asserted
    }

    fn landing(&mut self, _: &mut Context, _: u64) -> Flow {
        Flow::Continue
    }

    fn discontinuity(&mut self, context: &mut Context, kind: Discontinuity, from: u64) {
        let in_block = context
            .block
            .is_some_and(|block| !block.from(from).is_empty());
        let faulted = kind == Discontinuity::Exception && in_block && {
            let esr = self.registers.saved(context.cpu).esr;
            !BEFORE_FETCH.contains(&(context.cpu.get(esr) >> 26 & 0x3f))
        };
        context.interrupted(from, faulted);
        if self
            .pmu
            .demands()
            .any(|demand| demand.selection.event == Event::ExceptionsTaken)
        {
            let spsr = self.registers.saved(context.cpu).spsr;
            for mode in Level::from_pstate(context.cpu.get(spsr)).mode().indices() {
                context.books.add(Event::ExceptionsTaken, mode, 1);
            }
            self.poll(context);
        }
    }

    fn poll(&mut self, context: &mut Context) {
        self.pmu.poll(&mut context.books);
        self.update_line(context.cpu);
    }

    fn demands(&self, demands: &mut Vec<Demand>) {
        demands.extend(self.pmu.demands());
    }
}
