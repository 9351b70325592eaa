//! Linux's 32-bit boot protocol (`Documentation/arch/x86/boot.rst`).

use std::io::Cursor;

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{BzImage, KernelLoader};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::Result;

pub const RAM: u32 = 512 << 20;
const ZERO_PAGE: u64 = 0x7000;
const COMMAND_LINE: u32 = 0x2_0000;
const BIOS_AREA: u64 = 0x9_fc00;
const HIGH_MEMORY: u64 = 0x10_0000;

/// What the machine boots.
pub struct Linux {
    pub kernel: Vec<u8>,
    pub initramfs: Vec<u8>,
    pub command_line: String,
}

impl Linux {
    /// Loads it into `memory`, and puts `vcpu` at its entry point.
    pub fn load(&self, memory: &GuestMemoryMmap, vcpu: &VcpuFd) -> Result<()> {
        let start = Some(GuestAddress(HIGH_MEMORY));
        let kernel = BzImage::load(memory, None, &mut Cursor::new(&self.kernel), start)?;
        let mut params = boot_params {
            hdr: kernel.setup_header.ok_or("the kernel has no header")?,
            ..Default::default()
        };
        params.hdr.type_of_loader = 0xff;

        let size = u32::try_from(self.initramfs.len())?;
        let unpacked_end = (params.hdr.pref_address).saturating_add(params.hdr.init_size.into());
        let initramfs = RAM.saturating_sub(size.max(1)) & !0xfff;
        if u64::from(initramfs) < unpacked_end {
            return Err("the kernel and its initramfs do not fit in memory".into());
        }
        memory.write_slice(&self.initramfs, GuestAddress(initramfs.into()))?;
        (params.hdr.ramdisk_image, params.hdr.ramdisk_size) = (initramfs, size);

        if self.command_line.len() > params.hdr.cmdline_size as usize {
            return Err("the command line is too long".into());
        }
        memory.write_slice(
            self.command_line.as_bytes(),
            GuestAddress(COMMAND_LINE.into()),
        )?;
        params.hdr.cmd_line_ptr = COMMAND_LINE;

        for (index, range) in [0..BIOS_AREA, HIGH_MEMORY..RAM.into()].iter().enumerate() {
            params.e820_table[index] = boot_e820_entry {
                addr: range.start,
                size: range.end - range.start,
                r#type: 1,
            };
            params.e820_entries += 1;
        }
        memory.write_obj(params, GuestAddress(ZERO_PAGE))?;

        // Flat segments in protected mode. The kernel loads a GDT of its own at once.
        let flat = |selector, type_| kvm_segment {
            limit: u32::MAX,
            selector,
            type_,
            present: 1,
            db: 1,
            s: 1,
            g: 1,
            ..Default::default()
        };
        let (mut sregs, data) = (vcpu.get_sregs()?, flat(0x18, 0x3));
        (sregs.cs, sregs.ds, sregs.es, sregs.ss) = (flat(0x10, 0xb), data, data, data);
        sregs.cr0 = 0x11;
        vcpu.set_sregs(&sregs)?;
        Ok(vcpu.set_regs(&kvm_regs {
            rip: kernel.kernel_load.0,
            rsi: ZERO_PAGE,
            rflags: 0x2,
            ..Default::default()
        })?)
    }
}
