//! QEMU's s390x CPU: its registers, its low storage and its clock.

use std::time::Instant;

use zerocopy::FromBytes;
use zerocopy::big_endian::U64;

use super::decode::Hook;
use crate::device::s390::{self, Processor, Psw, PswMask};
use crate::qemu::block::Block;
use crate::qemu::cpu::{Cpu, Register, Space};
use crate::qemu::plugin;
use crate::qemu::target::{Flow, PAGE_OFFSET};

/// Assigned storage locations (Principles of Operation, chapter 3), as real addresses.
pub mod lowcore {
    /// Followed by the CPU address and the interruption code.
    pub const EXTERNAL_PARAMETER: u64 = 0x80;
    /// The instruction-length code, then the interruption code.
    pub const PROGRAM_IDENTIFICATION: u64 = 0x8c;
    pub const PROGRAM_CODE: u64 = 0x8e;
    pub const TRANSLATION_EXCEPTION_ID: u64 = 0xa8;
    pub const BREAKING_EVENT_ADDRESS: u64 = 0x110;
    pub const EXTERNAL_OLD_PSW: u64 = 0x130;
    pub const PROGRAM_OLD_PSW: u64 = 0x150;
    pub const EXTERNAL_NEW_PSW: u64 = 0x1b0;
    pub const PROGRAM_NEW_PSW: u64 = 0x1d0;
}

/// The address bits that an addressing mode has.
fn address_mask(addressing_mode: u8) -> u64 {
    match addressing_mode {
        0 => 0xff_ffff,
        1 => 0x7fff_ffff,
        _ => u64::MAX,
    }
}

pub fn psw([mask, address]: [U64; 2]) -> Psw {
    Psw {
        mask: mask.get().into(),
        address: address.get(),
    }
}

pub fn psw_image(psw: Psw) -> [U64; 2] {
    [psw.mask.into(), psw.address].map(U64::new)
}

pub struct Registers {
    pub general: Vec<Register>,
    /// Reading it computes the condition code, which is possible only between blocks.
    pub pswm: Register,
    /// It lags while one block leads straight to another.
    pub pswa: Register,
    pub cr0: Register,
    cr4: Register,
    prefix: Register,
}

impl Registers {
    pub fn find(cpu: &Cpu) -> Result<Self, String> {
        let general = (0..16).map(|number| cpu.register(&format!("r{number}")));
        Ok(Self {
            general: general.collect::<Result<_, _>>()?,
            pswm: cpu.register("pswm")?,
            pswa: cpu.register("pswa")?,
            cr0: cpu.register("cr0")?,
            cr4: cpu.register("cr4")?,
            prefix: cpu.register("prefix")?,
        })
    }

    pub fn mask(&self, cpu: &mut Cpu) -> PswMask {
        cpu.get(self.pswm).into()
    }

    pub fn get(&self, cpu: &mut Cpu, number: u8) -> u64 {
        cpu.get(self.general[usize::from(number)])
    }

    /// The address of the instruction's storage operand.
    pub fn operand(&self, cpu: &mut Cpu, hook: Hook) -> u64 {
        let (base, displacement) = hook.operand();
        let base: u64 = if base == 0 { 0 } else { self.get(cpu, base) };
        base.wrapping_add_signed(displacement) & address_mask(hook.addressing_mode())
    }

    /// Reads this CPU's low storage. QEMU keeps the prefix inside memory.
    pub fn read_low<T: FromBytes>(&self, cpu: &mut Cpu, location: u64) -> T {
        let address: u64 = cpu.get(self.prefix) + location;
        cpu.read(Space::Physical, address)
            .unwrap_or_else(T::new_zeroed)
    }

    pub fn write_low(&self, cpu: &mut Cpu, location: u64, bytes: &[u8]) {
        let address: u64 = cpu.get(self.prefix) + location;
        cpu.write(Space::Physical, address, bytes);
    }

    /// Makes `psw` current.
    pub fn load(&self, cpu: &mut Cpu, psw: Psw) -> Flow {
        // QEMU checks the mask against the address that is being left, and aborts later if the new
        // one does not fit the mode. A reserved bit gets the specification exception that is due.
        let fits: bool = psw.address & !address_mask(psw.mask.addressing_mode()) == 0;
        cpu.set(self.pswm, psw.mask.into_bits() | u64::from(!fits) << 63);
        Flow::Jump(psw.address)
    }
}

/// The time-of-day clock, which QEMU shows to the guest but not to a plugin. So it is what the
/// guest last read, plus the time since. In a deterministic run it stands still between readings.
pub struct Clock {
    reading: u64,
    read_at: Option<Instant>,
}

impl Clock {
    pub fn at(reading: u64) -> Self {
        Self {
            reading,
            read_at: (!plugin().deterministic).then(Instant::now),
        }
    }

    fn now(&self) -> u64 {
        // Bit 51 ticks once a microsecond.
        let elapsed = self.read_at.map_or(0, |at| at.elapsed().as_nanos()) * 4096 / 1000;
        self.reading.wrapping_add(elapsed.try_into().unwrap_or(0))
    }
}

/// What the plugin follows because QEMU has no register for it.
pub struct Shadow {
    pub clock: Clock,
    pub program_parameter: u64,
}

/// The vCPU as the device sees it, during one callback.
pub struct View<'a> {
    pub cpu: &'a mut Cpu,
    pub registers: &'a Registers,
    pub shadow: &'a Shadow,
    pub psw: Psw,
    /// The block that is starting at that PSW, whose cycles have all been counted.
    pub block: Option<&'a Block>,
}

fn space(space: s390::Space) -> Space {
    match space {
        s390::Space::Logical => Space::Virtual,
        s390::Space::Absolute => Space::Physical,
    }
}

impl Processor for View<'_> {
    fn read(&mut self, kind: s390::Space, address: u64, bytes: &mut [u8]) -> bool {
        self.cpu.read_into(space(kind), address, bytes)
    }

    fn write(&mut self, kind: s390::Space, address: u64, bytes: &[u8]) -> bool {
        self.cpu.write(space(kind), address, bytes)
    }

    fn psw(&mut self, cycles_ago: u64) -> Psw {
        let step = self
            .block
            .and_then(|block| block.steps.iter().nth_back(cycles_ago.try_into().ok()?));
        let address: u64 = step.map_or(self.psw.address, |step| {
            self.psw.address & !PAGE_OFFSET | u64::from(step.offset)
        });
        Psw {
            address,
            ..self.psw
        }
    }

    fn cr0(&mut self) -> u64 {
        self.cpu.get(self.registers.cr0)
    }

    fn primary_asn(&mut self) -> u16 {
        (self.cpu.get(self.registers.cr4) & 0xffff) as u16
    }

    fn program_parameter(&mut self) -> u64 {
        self.shadow.program_parameter
    }

    fn tod(&mut self) -> u64 {
        self.shadow.clock.now()
    }
}
