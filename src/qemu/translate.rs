//! Adds counting, deadline checks and hooks to each block as QEMU translates it.

use std::mem::offset_of;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::block::{Block, Ending, Instruction, Ticket};
use super::target::PAGE_OFFSET;
use super::vcpu::{self, Entry};
use super::{memory, plugin, sys};
use crate::device::Event;
use crate::source::cache::{MISSES, is_cache_event};
use crate::source::tcg::ledger::{EXPIRED_BELOW, Events, Needs};

pub struct Translator {
    /// The page offsets at which a block may be a landing. A handler is named here on its way to
    /// running for the first time, and so before it is translated.
    landings: Box<[AtomicBool]>,
    /// Translated code points at these until QEMU flushes it, which bounds their number.
    #[allow(clippy::vec_box, reason = "a block must not move")]
    blocks: Mutex<Vec<Box<Block>>>,
}

impl Translator {
    pub fn new() -> Self {
        Self {
            landings: (0..=PAGE_OFFSET).map(|_| AtomicBool::new(false)).collect(),
            blocks: Mutex::default(),
        }
    }

    pub fn add_landing(&self, address: u64) {
        if !self.landing(address).load(Relaxed) {
            self.landing(address).store(true, Relaxed);
        }
    }

    fn landing(&self, address: u64) -> &AtomicBool {
        &self.landings[(address & PAGE_OFFSET) as usize]
    }
}

/// A block while QEMU's translation callback runs, which is how long its handles are valid.
struct Translation(sys::Handle);

impl Translation {
    fn address(&self) -> u64 {
        // SAFETY: the handle is valid.
        unsafe { sys::qemu_plugin_tb_vaddr(self.0) }
    }

    fn fetch(&self, instructions: &mut Vec<Instruction>) {
        instructions.clear();
        // SAFETY: the handle is valid, each index is in range, and QEMU is told the buffer's size.
        unsafe {
            instructions.resize(sys::qemu_plugin_tb_n_insns(self.0), Instruction::default());
            for (index, instruction) in instructions.iter_mut().enumerate() {
                let handle = sys::qemu_plugin_tb_get_insn(self.0, index);
                let encoding = &mut instruction.encoding;
                instruction.length =
                    sys::qemu_plugin_insn_data(handle, encoding.as_mut_ptr(), encoding.len());
                instruction.address = sys::qemu_plugin_insn_vaddr(handle);
                instruction.synthetic = sys::qemu_plugin_insn_haddr(handle).is_null();
            }
        }
    }

    fn inline(&self, operation: u32, offset: usize, operand: u64) {
        let member = plugin().vcpus.member(offset);
        // SAFETY: the handle is valid, and the member is inside the scoreboard's entry.
        unsafe {
            sys::qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(
                self.0, operation, member, operand,
            )
        }
    }

    fn call(&self, callback: sys::VcpuCallback, flags: u32, data: sys::Data) {
        // SAFETY: the handle is valid.
        unsafe { sys::qemu_plugin_register_vcpu_tb_exec_cb(self.0, callback, flags, data) }
    }

    fn call_if(
        &self,
        offset: usize,
        (condition, operand): (u32, u64),
        callback: sys::VcpuCallback,
        data: sys::Data,
    ) {
        let member = plugin().vcpus.member(offset);
        // SAFETY: as in `inline`.
        unsafe {
            sys::qemu_plugin_register_vcpu_tb_exec_cond_cb(
                self.0,
                callback,
                sys::RW_REGS_PC,
                condition,
                member,
                operand,
                data,
            );
        }
    }

    fn hook(&self, index: usize, while_waiting: bool, data: sys::Data) {
        let member = plugin().vcpus.member(offset_of!(Entry, awaits_landing));
        let condition = if while_waiting {
            sys::COND_NE
        } else {
            sys::COND_ALWAYS
        };
        // SAFETY: the handle is valid, and the index is one that `fetch` gave.
        unsafe {
            let instruction = sys::qemu_plugin_tb_get_insn(self.0, index);
            sys::qemu_plugin_register_vcpu_insn_exec_cond_cb(
                instruction,
                vcpu::on_hook,
                sys::RW_REGS_PC,
                condition,
                member,
                0,
                data,
            );
        }
    }

    fn watch_memory(&self, mode: usize, instructions: &[Instruction], counted: Events) {
        let (modelled, caches) = (counted.contains(Event::L1dMisses), plugin().caches.data());
        for (index, instruction) in instructions.iter().enumerate() {
            // SAFETY: the handle is valid, the index is one that `fetch` gave, and the member is
            // inside the scoreboard's entry.
            unsafe {
                let handle = sys::qemu_plugin_tb_get_insn(self.0, index);
                if counted.contains(Event::L1dAccesses) {
                    let member = plugin().vcpus.member(Entry::cell(Event::L1dAccesses, mode));
                    sys::qemu_plugin_register_vcpu_mem_inline_per_vcpu(
                        handle,
                        sys::MEM_RW,
                        sys::INLINE_ADD,
                        member,
                        1,
                    );
                }
                if modelled && instruction.remaps {
                    sys::qemu_plugin_register_vcpu_insn_exec_cb(
                        handle,
                        memory::on_remap,
                        sys::NO_REGS,
                        caches,
                    );
                } else if modelled && let Some(token) = instruction.flushes {
                    sys::qemu_plugin_register_vcpu_insn_exec_cb(
                        handle,
                        memory::on_line_flush,
                        sys::R_REGS,
                        token,
                    );
                } else if modelled && !instruction.bracketed {
                    for (callback, accesses) in memory::ON_ACCESS[mode]
                        .into_iter()
                        .zip([sys::MEM_R, sys::MEM_W])
                    {
                        sys::qemu_plugin_register_vcpu_mem_cb(
                            handle,
                            callback,
                            sys::NO_REGS,
                            accesses,
                            caches,
                        );
                    }
                }
            }
        }
    }

    /// Lets the block take back what QEMU makes the vCPU start twice.
    fn watch_restarts(&self, instructions: &[Instruction], ticket: Ticket) {
        let first: &Instruction = &instructions[0];
        if first.ending == Ending::Repeats {
            self.call(vcpu::on_round, sys::NO_REGS, first.address);
        } else if instructions.len() == 1 && !first.events.contains(Event::Branches) {
            // SAFETY: the handle is valid, and the block has this instruction.
            unsafe {
                let only = sys::qemu_plugin_tb_get_insn(self.0, 0);
                sys::qemu_plugin_register_vcpu_mem_cb(
                    only,
                    vcpu::on_lone_access,
                    sys::NO_REGS,
                    sys::MEM_RW,
                    ticket.0,
                );
            }
        }
    }

    fn count(&self, mode: usize, instructions: &[Instruction], Needs { counted, checked }: Needs) {
        self.watch_memory(mode, instructions, counted);
        if checked == Events::default() && counted.iter().all(is_cache_event) {
            return;
        }
        let block = Box::new(Block::new(mode, instructions, counted));
        let (ticket, mut inline) = (Ticket::new(&block), counted);
        // Any block may follow a cache event, which is not known ahead.
        let may_expire = |event: &Event| block.count(*event) != 0 || is_cache_event(*event);
        let mut checks: Events = checked.iter().filter(may_expire).collect();
        self.watch_restarts(instructions, ticket);
        if MISSES.iter().any(|miss| checked.contains(*miss)) {
            self.call(memory::on_settle, sys::NO_REGS, plugin().caches.data());
        }
        let branches = usize::try_from(block.count(Event::Branches)).ok();
        let counter = branches.and_then(|branches| vcpu::ON_BLOCK[mode].get(branches));
        let counter = counter.filter(|_| checks.contains(Event::Instructions));
        if counter.is_some() {
            inline.remove(Event::Instructions);
            inline.remove(Event::Branches);
            checks.remove(Event::Instructions);
        } else {
            self.inline(sys::INLINE_STORE, offset_of!(Entry, block), ticket.0);
        }
        for event in inline.iter().filter(|event| block.count(*event) != 0) {
            self.inline(
                sys::INLINE_ADD,
                Entry::cell(event, mode),
                block.count(event),
            );
        }
        // A deadline may take the whole block back, so all of it is counted first.
        if let Some(counter) = counter {
            self.call(*counter, sys::RW_REGS_PC, ticket.0);
        }
        for event in checks.iter() {
            self.call_if(
                Entry::cell(event, mode),
                (sys::COND_LT, EXPIRED_BELOW),
                vcpu::on_deadline,
                ticket.0,
            );
        }
        plugin()
            .translator
            .blocks
            .lock()
            .expect("a panic aborts")
            .push(block);
    }
}

pub extern "C" fn on_translate(handle: sys::Handle, _: sys::Data) {
    let (translator, translation) = (&plugin().translator, Translation(handle));
    vcpu::with_translating(|target, cpu, instructions| {
        translation.fetch(instructions);
        target.decode(cpu, instructions);
        if translator.landing(translation.address()).load(Relaxed) {
            translation.call_if(
                offset_of!(Entry, awaits_landing),
                (sys::COND_NE, 0),
                vcpu::on_landing,
                translation.address(),
            );
        }
        let needs: Needs = plugin().switch.current();
        if needs != Needs::default()
            && let Some(mode) = target.mode(cpu).indices().next()
        {
            translation.count(mode, instructions, needs);
        }
        for (index, instruction) in instructions.iter().enumerate() {
            if let Some(token) = instruction.hook {
                translation.hook(
                    index,
                    instruction.hook_while_waiting,
                    token << PAGE_OFFSET.count_ones() | instruction.address & PAGE_OFFSET,
                );
            }
            if instruction.lands_after {
                translator.add_landing(instruction.address.wrapping_add(instruction.length as u64));
            }
        }
    });
}

pub extern "C" fn on_flush(_: sys::Data) {
    // SAFETY: QEMU flushes with all vCPUs stopped.
    unsafe { plugin().vcpus.forget_blocks() };
    plugin()
        .translator
        .blocks
        .lock()
        .expect("a panic aborts")
        .clear();
}
