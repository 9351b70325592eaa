//! What the plugin knows of a translated block.

use super::target::PAGE_OFFSET;
use crate::device::Event;
use crate::source::tcg::ledger::{Books, Events};

/// An instruction being translated. A target's decoder fills in all after `length`.
#[derive(Clone, Default)]
pub struct Instruction {
    pub address: u64,
    pub encoding: [u8; 16],
    /// It is not the instruction in memory at that address, like the target of s390's EXECUTE.
    pub synthetic: bool,
    pub length: usize,
    /// What it counts as when it retires, besides an instruction.
    pub events: Events,
    pub ending: Ending,
    /// Asks for [`Target::hook`](super::target::Target::hook) with this token, of up to 52 bits.
    pub hook: Option<u64>,
    /// Has the hook called only while the target awaits a landing, which is nearly free otherwise.
    pub hook_while_waiting: bool,
    /// Makes the instruction after it a landing.
    pub lands_after: bool,
    /// It may change what virtual addresses mean.
    pub remaps: bool,
    /// It takes a line out of the caches, which
    /// [`Target::flushed`](super::target::Target::flushed) finds by this token.
    pub flushes: Option<u64>,
    /// Its accesses lie between those of its neighbours, within a line's length, so the cache
    /// model need not see them.
    pub bracketed: bool,
}

impl Instruction {
    pub fn bytes(&self) -> &[u8] {
        &self.encoding[..self.length]
    }
}

/// What it means when the vCPU is found at an instruction that it has already started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// If it faulted, it did not retire.
    #[default]
    Plain,
    /// It raises an exception by retiring, as a system call may.
    Traps,
    /// It works in rounds, each of which starts a block, and retires only once.
    Repeats,
}

/// An instruction of a counted block.
#[derive(Clone, Copy)]
pub struct Step {
    /// Where it is in its page.
    pub offset: u16,
    /// The cells that it was added to.
    events: Events,
    ending: Ending,
}

/// A block whose events are all counted as it starts.
pub struct Block {
    /// The index of the mode that it runs in.
    pub mode: usize,
    /// Where it was first translated.
    pub address: u64,
    pub steps: Box<[Step]>,
}

impl Block {
    pub fn new(mode: usize, instructions: &[Instruction], counted: Events) -> Self {
        let steps = instructions.iter().map(|instruction| Step {
            offset: (instruction.address & PAGE_OFFSET) as u16,
            events: Events((instruction.events.0 | Events::of(Event::Instructions).0) & counted.0),
            ending: instruction.ending,
        });
        Self {
            mode,
            address: instructions[0].address,
            steps: steps.collect(),
        }
    }

    /// How often `event` occurs in the block.
    pub fn count(&self, event: Event) -> u64 {
        self.steps
            .iter()
            .filter(|step| step.events.contains(event))
            .count() as u64
    }

    /// The steps from the one at `pc` on; none if no step is there.
    pub fn from(&self, pc: u64) -> &[Step] {
        let found = self
            .steps
            .iter()
            .position(|step| u64::from(step.offset) == pc & PAGE_OFFSET);
        &self.steps[found.unwrap_or(self.steps.len())..]
    }

    /// The steps after the one at `pc`.
    pub fn after(&self, pc: u64) -> &[Step] {
        self.from(pc).get(1..).unwrap_or_default()
    }

    /// The steps that have not retired, if the vCPU left the block and is now at `pc`.
    pub fn unretired(&self, pc: u64, faulted: bool) -> &[Step] {
        let rest = self.from(pc);
        match rest.first().map(|step| step.ending) {
            Some(Ending::Repeats) => rest,
            Some(Ending::Plain) if faulted => rest,
            _ => &[],
        }
    }

    pub fn take_back(&self, steps: &[Step], books: &mut Books) {
        self.add(steps, -1, books);
    }

    pub fn put_back(&self, steps: &[Step], books: &mut Books) {
        self.add(steps, 1, books);
    }

    fn add(&self, steps: &[Step], each: i64, books: &mut Books) {
        for event in steps.iter().flat_map(|step| step.events.iter()) {
            books.add(event, self.mode, each);
        }
    }
}

/// A block's place in memory and its length, as one number that translated code can pass on.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Ticket(pub u64);

impl Ticket {
    pub const NONE: Self = Self(0);
    /// QEMU puts at most 512 instructions in a block, and Linux keeps the heap below 2^48.
    const LENGTH_BITS: u32 = 16;

    pub fn new(block: &Block) -> Self {
        let address = std::ptr::from_ref(block).expose_provenance() as u64;
        assert!(address.leading_zeros() >= Self::LENGTH_BITS);
        Self(address << Self::LENGTH_BITS | block.steps.len() as u64)
    }

    #[inline]
    pub fn length(self) -> u64 {
        self.0 % (1 << Self::LENGTH_BITS)
    }

    /// # Safety
    ///
    /// The block has not been dropped, and is not while the result lives.
    pub unsafe fn block<'a>(self) -> Option<&'a Block> {
        let address = usize::try_from(self.0 >> Self::LENGTH_BITS).ok()?;
        // SAFETY: the caller's promise.
        unsafe { std::ptr::with_exposed_provenance::<Block>(address).as_ref() }
    }
}
