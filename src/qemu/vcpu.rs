//! Each vCPU's state, and the callbacks that QEMU runs on it.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_uint};
use std::mem::offset_of;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::block::{Block, Instruction, Ticket};
use super::cpu::Cpu;
use super::target::{Context, Discontinuity, Flow, PAGE_OFFSET, Target};
use super::{memory, plugin, sys};
use crate::device::{Demand, Event, Modes};
use crate::profile::Arch;
use crate::source::tcg::ledger::{Books, Cells, Ledger};

/// Far deadlines and the instrumentation are looked at once in this many discontinuities.
const HOUSEKEEPING_INTERVAL: u32 = 64;

/// What translated code reads and writes: a vCPU's entry in the scoreboard.
#[repr(C)]
pub struct Entry {
    /// The block that started last, if any.
    pub block: Ticket,
    pub awaits_landing: u64,
    cells: Cells,
}

impl Entry {
    /// Sharing a cache line between vCPUs doubles the run time, and the entries are not aligned.
    const STRIDE: usize = (size_of::<Self>() + 128).next_power_of_two();

    /// Where an event's cell is.
    pub fn cell(event: Event, mode: usize) -> usize {
        offset_of!(Self, cells) + (event as usize * Modes::COUNT + mode) * size_of::<u64>()
    }
}

#[repr(align(128))]
struct Vcpu {
    index: usize,
    target: Box<dyn Target>,
    cpu: Cpu,
    ledger: Ledger,
    discontinuities: u32,
    // Kept for their capacity.
    demands: Vec<Demand>,
    instructions: Vec<Instruction>,
}

pub struct Vcpus {
    scoreboard: sys::Handle,
    states: Box<[UnsafeCell<Option<Vcpu>>]>,
}

// SAFETY: a vCPU's state and entry are used only in its own callbacks, which QEMU runs one at a
// time, or while all vCPUs are stopped.
unsafe impl Sync for Vcpus {}
// SAFETY: neither QEMU's handles nor GLib's arrays belong to a thread.
unsafe impl Send for Vcpus {}

/// The scoreboard's first entry. QEMU moves it when it adds vCPUs, and then flushes.
static ENTRIES: AtomicPtr<Entry> = AtomicPtr::new(std::ptr::null_mut());

thread_local! {
    /// The vCPU that this thread runs. The translation callback is not told.
    static RUNNING: Cell<Option<c_uint>> = const { Cell::new(None) };
}

impl Vcpus {
    pub fn new(count: usize) -> Self {
        Self {
            scoreboard: sys::qemu_plugin_scoreboard_new(Entry::STRIDE),
            states: (0..count).map(|_| UnsafeCell::new(None)).collect(),
        }
    }

    /// How many vCPUs the machine may come to have.
    pub fn count(&self) -> usize {
        self.states.len()
    }

    /// The member at `offset` in an [`Entry`].
    pub fn member(&self, offset: usize) -> sys::Member {
        sys::Member {
            scoreboard: self.scoreboard,
            offset,
        }
    }

    /// # Safety
    ///
    /// All vCPUs are stopped.
    pub unsafe fn forget_blocks(&self) {
        if ENTRIES.load(Relaxed).is_null() {
            return;
        }
        self.locate_entries();
        for (index, state) in (0..).zip(&self.states) {
            // SAFETY: nothing else runs, and a vCPU with a state has started.
            unsafe {
                if (*state.get()).is_some() {
                    (*self.entry(index)).block = Ticket::NONE;
                }
            }
        }
    }

    fn entry(&self, index: c_uint) -> *mut Entry {
        ENTRIES
            .load(Relaxed)
            .wrapping_byte_add(index as usize * Entry::STRIDE)
    }

    fn locate_entries(&self) {
        // SAFETY: the scoreboard is never freed, and a vCPU has started.
        ENTRIES.store(
            unsafe { sys::qemu_plugin_scoreboard_find(self.scoreboard, 0) }.cast(),
            Relaxed,
        );
    }
}

/// Gives `work` the vCPU whose callback is running.
fn with_vcpu<T>(index: c_uint, work: impl FnOnce(&mut Vcpu, &mut Entry) -> T) -> T {
    let vcpus: &Vcpus = &plugin().vcpus;
    // SAFETY: every caller is a callback of this vCPU, and none is nested in another.
    let (state, entry) = unsafe {
        (
            &mut *vcpus.states[index as usize].get(),
            &mut *vcpus.entry(index),
        )
    };
    work(
        state
            .as_mut()
            .expect("QEMU announces a vCPU before it runs"),
        entry,
    )
}

/// Gives `work` what it takes to decode a block on this thread's vCPU.
pub fn with_translating(work: impl FnOnce(&mut dyn Target, &mut Cpu, &mut Vec<Instruction>)) {
    with_vcpu(
        RUNNING.get().expect("a vCPU's thread translates"),
        |vcpu, _| work(&mut *vcpu.target, &mut vcpu.cpu, &mut vcpu.instructions),
    );
}

/// The physical address of what a flush names, from that instruction's callback.
pub fn flushed(index: c_uint, token: u64) -> Option<u64> {
    with_vcpu(index, |vcpu, _| {
        let address: u64 = vcpu.target.flushed(&mut vcpu.cpu, token)?;
        Some(vcpu.cpu.page_of(address)? | address & PAGE_OFFSET)
    })
}

/// Counts `events`, from a callback of that vCPU.
pub fn count(index: c_uint, event: Event, mode: usize, events: u64) {
    // SAFETY: as in `with_vcpu`.
    let cell: &mut u64 = unsafe { &mut (*plugin().vcpus.entry(index)).cells[event as usize][mode] };
    *cell = cell.wrapping_add(events);
}

impl Vcpu {
    /// Runs `work`, which may change the counts but not what the device demands.
    fn enter<T>(
        &mut self,
        entry: &mut Entry,
        work: impl FnOnce(&mut dyn Target, &mut Context) -> T,
    ) -> T {
        let books = Books {
            ledger: &mut self.ledger,
            cells: &mut entry.cells,
        };
        // SAFETY: a block lives until the next flush, which clears this pointer.
        let block: Option<&Block> = unsafe { entry.block.block() };
        let mut context = Context {
            cpu: &mut self.cpu,
            books,
            block,
        };
        let result = work(&mut *self.target, &mut context);
        if context.block.is_none() {
            entry.block = Ticket::NONE;
        }
        result
    }

    /// Makes translated code meet the target's demands.
    fn arm(&mut self, entry: &mut Entry) {
        self.demands.clear();
        self.target.demands(&mut self.demands);
        // SAFETY: as in `enter`.
        let running: usize = unsafe { entry.block.block() }.map_or(0, |block| block.mode);
        let needs = Books {
            ledger: &mut self.ledger,
            cells: &mut entry.cells,
        }
        .arm(&self.demands, running);
        plugin().switch.claim(self.index, needs);
        entry.awaits_landing = self.target.awaits_landing().into();
    }
}

/// Runs a callback of the target's, and then lets the guest carry on as it says.
///
/// A jump leaves by `longjmp`, so the caller must hold nothing that needs dropping.
fn serve(index: c_uint, work: impl FnOnce(&mut dyn Target, &mut Context) -> Flow) {
    memory::on_settle(index, plugin().caches.data());
    let flow: Flow = with_vcpu(index, |vcpu, entry| {
        let flow = vcpu.enter(entry, work);
        vcpu.arm(entry);
        flow
    });
    if let Flow::Jump(address) = flow {
        // SAFETY: callbacks that may jump are registered as such, and no frame has a destructor.
        unsafe { sys::qemu_plugin_set_pc(address) }
    }
}

/// Ends QEMU, because the plugin cannot serve this machine.
pub fn refuse(reason: &str) -> ! {
    eprintln!("vpmu: {reason}");
    std::process::exit(1)
}

pub extern "C" fn on_init(index: c_uint, _: sys::Data) {
    let vcpus: &Vcpus = &plugin().vcpus;
    if ENTRIES.load(Relaxed).is_null() {
        vcpus.locate_entries();
    }
    if RUNNING
        .replace(Some(index))
        .is_some_and(|other| other != index)
    {
        // QEMU then builds the translating vCPU's index into code that all of them run.
        refuse("each vCPU needs its own thread; with -icount or thread=single, use one vCPU");
    }
    // SAFETY: this is the vCPU's own callback, and the `Cpu` stays in its state.
    let (state, entry, mut cpu) = unsafe {
        (
            &mut *vcpus.states[index as usize].get(),
            &mut *vcpus.entry(index),
            Cpu::new(plugin().arch == Arch::S390x),
        )
    };
    let target = plugin()
        .target(index as usize, &mut cpu)
        .unwrap_or_else(|message| refuse(&message));
    *state = Some(Vcpu {
        index: index as usize,
        target,
        cpu,
        ledger: Ledger::new(plugin().arch, &mut entry.cells),
        discontinuities: 0,
        demands: Vec::with_capacity(64),
        instructions: Vec::new(),
    });
}

pub extern "C" fn on_hook(index: c_uint, data: sys::Data) {
    let (offset, token) = (data & PAGE_OFFSET, data >> PAGE_OFFSET.count_ones());
    serve(index, |target, context| {
        let Some(block) = context.block else {
            return target.hook(context, offset, token);
        };
        let mut ahead = block.from(offset);
        block.take_back(ahead, &mut context.books);
        let flow = target.hook(context, offset, token);
        if flow != Flow::Continue {
            (ahead, context.block) = (ahead.get(..1).unwrap_or_default(), None);
        }
        block.put_back(ahead, &mut context.books);
        flow
    });
}

#[cold]
#[inline(never)]
pub extern "C" fn on_deadline(index: c_uint, block: sys::Data) {
    // SAFETY: the block is running, so it has not been flushed.
    let address: u64 = unsafe { Ticket(block).block() }.map_or(0, |block| block.address);
    serve(index, |target, context| {
        let flow = target.deadline(context, address);
        if flow != Flow::Continue {
            context.interrupted(address, true);
        }
        flow
    });
}

/// For each mode, the callbacks that count a block without and with a branch, and check the
/// deadline in instructions. One call costs less than the inline code for a check alone.
pub const ON_BLOCK: [[sys::VcpuCallback; 2]; Modes::COUNT] = [
    [on_block::<0, 0>, on_block::<0, 1>],
    [on_block::<1, 0>, on_block::<1, 1>],
    [on_block::<2, 0>, on_block::<2, 1>],
    [on_block::<3, 0>, on_block::<3, 1>],
    [on_block::<4, 0>, on_block::<4, 1>],
];

extern "C" fn on_block<const MODE: usize, const BRANCHES: u64>(index: c_uint, block: sys::Data) {
    let entries: *mut Entry = ENTRIES.load(Relaxed);
    // SAFETY: as in `with_vcpu`.
    let entry: &mut Entry = unsafe { &mut *entries.byte_add(index as usize * Entry::STRIDE) };
    entry.block = Ticket(block);
    let branches = &mut entry.cells[Event::Branches as usize][MODE];
    *branches = branches.wrapping_add(BRANCHES);
    let instructions = &mut entry.cells[Event::Instructions as usize][MODE];
    *instructions = instructions.wrapping_add(Ticket(block).length());
    if instructions.cast_signed() >= 0 {
        on_deadline(index, block);
    }
}

pub extern "C" fn on_landing(index: c_uint, address: sys::Data) {
    serve(index, |target, context| target.landing(context, address));
}

pub extern "C" fn on_discontinuity(index: c_uint, kind: c_int, from: u64, to: u64, _: sys::Data) {
    let kind = if kind == sys::DISCON_INTERRUPT {
        Discontinuity::Interrupt
    } else {
        Discontinuity::Exception
    };
    // Another vCPU may have changed a mapping, and the handler may be about to.
    memory::on_remap(index, plugin().caches.data());
    memory::on_settle(index, plugin().caches.data());
    if to != from {
        plugin().translator.add_landing(to);
    }
    with_vcpu(index, |vcpu, entry| {
        vcpu.enter(entry, |target, context| {
            target.discontinuity(context, kind, from)
        });
        vcpu.discontinuities = (vcpu.discontinuities + 1) % HOUSEKEEPING_INTERVAL;
        if vcpu.discontinuities == 0 {
            vcpu.enter(entry, |target, context| target.poll(context));
            // A review goes by the host's clock, and translating again moves the ends of blocks.
            if !plugin().deterministic {
                plugin().switch.review(vcpu.index);
            }
        }
        vcpu.arm(entry);
    });
}

/// A block starts with an instruction that works in rounds, and this may not be its first.
pub extern "C" fn on_round(index: c_uint, address: sys::Data) {
    with_vcpu(index, |vcpu, entry| {
        vcpu.enter(entry, |_, context| context.interrupted(address, false))
    });
}

/// A block of one instruction has accessed memory. When an instruction turns out to address a
/// device, QEMU abandons its block and replays it alone, with memory callbacks only.
pub extern "C" fn on_lone_access(index: c_uint, _: u32, _: u64, lone: sys::Data) {
    with_vcpu(index, |vcpu, entry| {
        // SAFETY: the block is running, so it has not been flushed.
        let Some(lone) = unsafe { Ticket(lone).block() }.filter(|_| entry.block != Ticket(lone))
        else {
            return;
        };
        vcpu.enter(entry, |_, context| {
            if let Some(abandoned) = context.block.take() {
                abandoned.take_back(abandoned.after(lone.address), &mut context.books);
            }
        });
    });
}
