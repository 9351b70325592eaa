//! Delivers the PMI as the vCPU's local APIC would.

use crate::device::Outcome;
use crate::device::x86::Lvt;
use crate::qemu::cpu::{Cpu, Space};

const BASE_MSR: u32 = 0x1b;
const X2APIC_LVTPC_MSR: u32 = 0x834;
const X2APIC_ENABLE: u64 = 1 << 10;
const REGISTERS: u64 = 0xfee0_0000;
const ID_OFFSET: u64 = 0x20;
const LVTPC: u64 = REGISTERS + Lvt::OFFSET as u64;

/// The APIC's ID and LVTPC. A plugin cannot read them in x2APIC mode, so it follows the writes.
#[derive(Clone, Copy, Default)]
pub struct Apic {
    x2apic: Option<(u8, Lvt)>,
}

impl Apic {
    /// Sees a `WRMSR` before it takes effect.
    pub fn watch(&mut self, cpu: &mut Cpu, msr: u32, value: u64) {
        match (msr, &mut self.x2apic) {
            (BASE_MSR, _) => self.x2apic = self.state(cpu).filter(|_| value & X2APIC_ENABLE != 0),
            (X2APIC_LVTPC_MSR, Some((_, lvt))) => *lvt = Lvt((value & 0xffff_ffff) as u32),
            _ => {}
        }
    }

    /// Sends the PMI, unless LVTPC forbids it.
    pub fn deliver(&self, cpu: &mut Cpu) -> bool {
        let message = self.state(cpu).and_then(|(id, lvt)| lvt.message(id));
        message.is_some_and(|(address, data)| cpu.write(Space::Physical, address.into(), &data))
    }

    /// Masks LVTPC, as Intel's APIC does when it sends the PMI.
    pub fn mask(&mut self, cpu: &mut Cpu) {
        if let Some((_, lvt)) = &mut self.x2apic {
            lvt.0 |= Lvt::MASKED;
        } else if let Some((_, Lvt(bits))) = self.state(cpu) {
            cpu.write(Space::Physical, LVTPC, &(bits | Lvt::MASKED));
        }
    }

    /// Answers a read of LVTPC in x2APIC mode, where QEMU's own copy misses [`Apic::mask`].
    pub fn rdmsr(&self, msr: u32) -> Outcome<u64> {
        let state = self.x2apic.filter(|_| msr == X2APIC_LVTPC_MSR);
        Outcome::of(state, |(_, Lvt(bits))| Outcome::Done(bits.into()))
    }

    fn state(&self, cpu: &mut Cpu) -> Option<(u8, Lvt)> {
        self.x2apic.or_else(|| {
            let [.., id]: [u8; 4] = cpu.read(Space::Physical, REGISTERS + ID_OFFSET)?;
            Some((id, Lvt(cpu.read(Space::Physical, LVTPC)?)))
        })
    }
}
