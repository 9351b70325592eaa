//! What an architecture supplies to the plugin's shared core, and what it gets.

use super::block::{Block, Instruction};
use super::cpu::Cpu;
use crate::device::{Demand, Event, Modes, Selection};
use crate::source::tcg::ledger::Books;

/// Blocks are shared between virtual addresses, so only this much of an address is fixed when one
/// is translated.
pub const PAGE_OFFSET: u64 = 0xfff;

/// The demand that has [`Target::deadline`] called at the start of the next block.
pub const NEXT_BLOCK: Demand = Demand {
    selection: Selection {
        event: Event::Instructions,
        modes: Modes::all(),
    },
    due: Some(0),
};

/// Where the guest carries on after a callback.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Flow {
    /// With the instruction that was next.
    Continue,
    /// At this address. Lazily kept condition flags are lost unless a block is just starting.
    Jump(u64),
}

/// The kinds of change in control flow that QEMU reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Discontinuity {
    Interrupt,
    Exception,
}

/// A vCPU, during one callback.
pub struct Context<'a> {
    pub cpu: &'a mut Cpu,
    /// The device's source.
    pub books: Books<'a>,
    /// The block that started last, if it was counted and has not been left.
    pub block: Option<&'a Block>,
}

impl Context<'_> {
    /// Notes that an exception or interrupt took the vCPU away at `pc`, and takes back what was
    /// counted but did not retire. `faulted` says that executing the instruction there caused it.
    pub fn interrupted(&mut self, pc: u64, faulted: bool) {
        if let Some(block) = self.block.take() {
            block.take_back(block.unretired(pc, faulted), &mut self.books);
        }
    }
}

/// One vCPU's device, and the glue between it and QEMU's translator for that architecture.
pub trait Target {
    /// Describes the instructions of a block that the vCPU is about to run. Blocks serve all
    /// vCPUs, so the result must follow from the code and the processor's mode alone.
    fn decode(&mut self, cpu: &mut Cpu, instructions: &mut [Instruction]);

    /// The one mode in which that block runs. QEMU translates a block again for each.
    fn mode(&mut self, cpu: &mut Cpu) -> Modes;

    /// An instruction that was given a [`Instruction::hook`] is about to run, at `offset` in its
    /// page. The counts stand just before it. With [`Flow::Jump`], it counts as retired.
    fn hook(&mut self, context: &mut Context, offset: u64, token: u64) -> Flow;

    /// The virtual address that an instruction with [`Instruction::flushes`] is about to flush.
    fn flushed(&mut self, _cpu: &mut Cpu, _token: u64) -> Option<u64> {
        None
    }

    /// A deadline may fall in the block that is starting, first translated at `address`. The
    /// counts include the block; [`Flow::Jump`] takes it back.
    fn deadline(&mut self, context: &mut Context, address: u64) -> Flow;

    /// Whether [`Target::landing`] is wanted.
    fn awaits_landing(&self) -> bool;

    /// A block that may be a landing, first translated at `address`, is starting and is not yet
    /// counted. Landings are where discontinuities lead, and what follows an
    /// [`Instruction::lands_after`]. Unlike a deadline, one is seen while nothing is counted.
    fn landing(&mut self, context: &mut Context, address: u64) -> Flow;

    /// Control has passed `from` one address to a handler. The target calls
    /// [`Context::interrupted`] once QEMU knows the true address.
    fn discontinuity(&mut self, context: &mut Context, kind: Discontinuity, from: u64);

    /// Lets the device notice a deadline that was too far off to be checked in each block.
    fn poll(&mut self, context: &mut Context);

    /// Appends what must be counted from now on.
    fn demands(&self, demands: &mut Vec<Demand>);
}
