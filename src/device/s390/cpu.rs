//! What the facilities need of the CPU that they measure, and how its instructions reach them.

use bitfield_struct::bitfield;

/// The first doubleword of a z/Architecture program-status word.
#[bitfield(u64, order = Msb)]
#[derive(PartialEq, Eq)]
pub struct PswMask {
    #[bits(5)]
    __: u8,
    /// Whether dynamic address translation is on.
    pub dat: bool,
    __: bool,
    /// Whether external interruptions are enabled.
    pub external: bool,
    #[bits(6)]
    __: u8,
    /// Whether the CPU is waiting for an interruption.
    pub wait: bool,
    /// Whether the CPU is in the problem state.
    pub problem_state: bool,
    /// Primary, access-register, secondary or home.
    #[bits(2)]
    pub address_space: u8,
    /// The condition code.
    #[bits(2)]
    pub condition_code: u8,
    #[bits(11)]
    __: u16,
    /// The extended and basic addressing-mode bits.
    #[bits(2)]
    pub addressing_mode: u8,
    #[bits(31)]
    __: u32,
}

/// A program-status word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psw {
    /// The state bits.
    pub mask: PswMask,
    /// The instruction address.
    pub address: u64,
}

/// Which kind of address a storage access names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// An instruction's operand, translated as the current PSW says.
    Logical,
    /// Main storage, with neither translation nor prefixing.
    Absolute,
}

/// The CPU and its storage, which a back end supplies.
pub trait Processor {
    /// Fills `bytes` from storage, and says whether it was there.
    fn read(&mut self, space: Space, address: u64, bytes: &mut [u8]) -> bool;

    /// Stores `bytes`, and says whether the storage was there.
    fn write(&mut self, space: Space, address: u64, bytes: &[u8]) -> bool;

    /// The PSW as it was `cycles_ago`, or the nearest that is known.
    fn psw(&mut self, cycles_ago: u64) -> Psw;

    /// Control register 0.
    fn cr0(&mut self) -> u64;

    /// The primary address-space number, from control register 4.
    fn primary_asn(&mut self) -> u16;

    /// What LOAD PROGRAM PARAMETER last loaded.
    fn program_parameter(&mut self) -> u64;

    /// The time-of-day clock, as STORE CLOCK gives it.
    fn tod(&mut self) -> u64;
}

/// An instruction of the facilities, with its operands' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// QUERY SAMPLING INFORMATION, into this address.
    Qsi(u64),
    /// LOAD SAMPLING CONTROLS, from this address.
    Lsctl(u64),
    /// QUERY COUNTER INFORMATION, into this address.
    Qctri(u64),
    /// LOAD CPU-COUNTER-SET CONTROLS, from this address.
    Lcctl(u64),
    /// EXTRACT CPU COUNTER, of this number.
    Ecctr(u16),
    /// SET CPU COUNTER.
    Scctr {
        /// The counter's number.
        counter: u16,
        /// Its new content.
        value: u64,
    },
    /// STORE CPU COUNTER MULTIPLE.
    Stcctm {
        /// The M3 field, which names a counter set.
        set: u8,
        /// How many counters the operand has room for.
        count: u64,
        /// Where they go.
        address: u64,
    },
}

/// What a completed [`Instruction`] leaves in the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    /// The new condition code, unless it stays.
    pub condition_code: Option<u8>,
    /// The new content of general register R1, unless it stays.
    pub result: Option<u64>,
}

/// What passes through the seams. An instruction's operands come before the instruction itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Item {
    /// An instruction's end: a read of its condition code (0 if it sets none), or its exception.
    Instruction(Instruction),
    /// A read of this doubleword of QSI's block.
    SamplingInformation(usize),
    /// A write of this doubleword of LSCTL's block: the controls, the interval, TEAR or DEAR.
    SamplingControls(usize),
    /// A read of this doubleword of QCTRI's block.
    CounterInformation(usize),
    /// A write of LCCTL's operand.
    CounterControls,
    /// A read or write of the counter with this number.
    Counter(u16),
    /// The sampler's read of the table entry at this address.
    TableEntry(u64),
    /// The sampler's read of the flags in the trailer of the block at this address.
    Trailer(u64),
    /// A compare-and-swap, by the alert's handler, on the trailer of the block at this address: a
    /// read of the flags that it finds. The back end reports it, and it cannot be perturbed.
    TrailerSwap(u64),
    /// A read of the interruption parameter, as a measurement alert is delivered.
    Alert,
}

bitflags::bitflags! {
    /// The events in a measurement alert's interruption parameter.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Alerts: u32 {
        /// TEAR or DEAR names storage that the sampler cannot use.
        const INVALID_ENTRY_ADDRESS = 1 << 31;
        /// A sample-data-block table is malformed.
        const INCORRECT_TABLE_ENTRY = 1 << 30;
        /// A block with the alert-request bit became full.
        const PROGRAM_REQUEST = 1 << 29;
        /// The sampling functions' authorization changed.
        const SAMPLING_AUTHORIZATION_CHANGE = 1 << 23;
        /// The machine was too busy to take samples.
        const LOSS_OF_SAMPLE_DATA = 1 << 22;
        /// The counter sets' authorization changed.
        const COUNTER_AUTHORIZATION_CHANGE = 1 << 7;
    }
}

impl Alerts {
    /// The external-interruption code of a measurement alert.
    pub const CODE: u16 = 0x1407;

    /// Whether a CPU with this PSW and control register 0 takes a measurement alert.
    pub fn enabled(mask: PswMask, cr0: u64) -> bool {
        const SUBCLASS_MASK: u64 = 1 << (63 - 58);
        mask.external() && cr0 & SUBCLASS_MASK != 0
    }
}
