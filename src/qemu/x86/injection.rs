//! Keeps QEMU from delivering twice an interrupt that `VMRUN` injects.
//!
//! QEMU delivers it at once, but leaves it pending too. If the vCPU next leaves translated code for
//! anything but an exception or an interrupt, as it does when the plugin has code translated again,
//! the vector is delivered again wherever the nested guest has got to, and may crash it.
//!
//! So the plugin brings that about where it can be undone: at the handler's first block, where a
//! second delivery changes nothing but the stack pointer.

use super::registers::Registers;
use crate::device::x86::ExceptionFrame;
use crate::qemu::cpu::{Cpu, Space};
use crate::qemu::target::Flow;

const VMCB_EVENTINJ: u64 = 0xa8;
const VALID: u32 = 1 << 31;
/// It is zero for an external interrupt.
const TYPE: u32 = 7 << 8;

/// How far one `VMRUN`'s interrupt has come.
#[derive(Clone, Copy)]
pub enum Injection {
    /// There is none, or it is no longer pending.
    None,
    Awaited,
    /// Its handler starts with these registers.
    Delivered {
        rip: u64,
        rsp: u64,
        provoked: bool,
    },
}

impl Injection {
    /// What the `VMRUN` of `vmcb` is about to inject.
    pub fn of(cpu: &mut Cpu, vmcb: u64) -> Self {
        match cpu.read::<u32>(Space::Physical, vmcb.wrapping_add(VMCB_EVENTINJ)) {
            Some(event) if event & (VALID | TYPE) == VALID => Self::Awaited,
            _ => Self::None,
        }
    }

    /// An event has been delivered to the nested guest, which was at `from`.
    pub fn delivered(&mut self, cpu: &mut Cpu, registers: &Registers, from: u64) {
        let (now_rip, now_rsp) = (cpu.get(registers.rip), cpu.get(registers.rsp));
        *self = match *self {
            Self::Awaited if registers.in_long_mode(cpu) => Self::Delivered {
                rip: now_rip,
                rsp: now_rsp,
                provoked: false,
            },
            Self::Delivered { rip, rsp, .. } if [from, now_rip] == [rip; 2] => {
                if now_rsp == (rsp & !15).wrapping_sub(size_of::<ExceptionFrame>() as u64) {
                    cpu.set(registers.rsp, rsp);
                }
                Self::None
            }
            _ => Self::None,
        };
    }

    /// A block of the nested guest's is starting.
    pub fn landing(&mut self, cpu: &mut Cpu, registers: &Registers) -> Flow {
        match self {
            Self::Delivered { rip, provoked, .. }
                if !*provoked && cpu.get(registers.rip) == *rip =>
            {
                *provoked = true;
                Flow::Jump(*rip)
            }
            _ => {
                *self = Self::None;
                Flow::Continue
            }
        }
    }
}
