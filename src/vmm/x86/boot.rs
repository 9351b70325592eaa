//! Linux's 64-bit boot protocol (`Documentation/arch/x86/boot.rst`).

use std::os::unix::fs::FileExt;

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::bootparam::{XLF_KERNEL_64, boot_e820_entry, boot_params};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::{LOW_RAM_LIMIT, RESET_PORT, acpi};
use crate::vmm::{Boot, Context, Error, Memory};

const GDT: u64 = 0x500;
const ZERO_PAGE: u64 = 0x7000;
const STACK_TOP: u64 = 0x9000;
const PML4: u64 = 0x9000;
const PDPT: u64 = 0xa000;
const PAGE_DIRECTORIES: u64 = 0xb000;
const COMMAND_LINE: u64 = 0x2_0000;
const BIOS_AREA: u64 = 0x9_fc00;
const RESET_VECTOR: u64 = 0xf_fff0;
const HIGH_MEMORY: u64 = 0x10_0000;

/// COMMAND_LINE_SIZE, less the terminator.
const COMMAND_LINE_LIMIT: usize = 2047;
/// The 64-bit entry point's offset in a bzImage.
const STARTUP_64: u64 = 0x200;
const E820_RAM: u32 = 1;
const UNREGISTERED_LOADER: u8 = 0xff;

/// Loads the kernel and all that it is handed, and returns its entry point.
pub fn load(memory: &Memory, boot: &mut Boot, cpus: u8, uarts: usize) -> Result<u64, Error> {
    let mut params = boot_params::default();
    let (entry, kernel_end) = load_kernel(memory, boot, &mut params)?;
    params.hdr.type_of_loader = UNREGISTERED_LOADER;

    let low_ram = memory.iter().next().map_or(0, GuestMemoryRegion::len);
    let (initrd, initrd_size) = boot.load_initrd(memory, kernel_end..low_ram)?;
    params.hdr.ramdisk_image = low(initrd);
    params.hdr.ramdisk_size = low(initrd_size);

    if boot.command_line.len() > COMMAND_LINE_LIMIT {
        return Err(Error::CommandLine(COMMAND_LINE_LIMIT));
    }
    memory.write_slice(boot.command_line.as_bytes(), GuestAddress(COMMAND_LINE))?;
    params.hdr.cmd_line_ptr = low(COMMAND_LINE);

    memory.write_slice(&acpi::tables(cpus, uarts), GuestAddress(acpi::ADDRESS))?;
    params.acpi_rsdp_addr = acpi::ADDRESS;

    // Linux restarts a hardware-reduced machine through its firmware, not through ACPI. This is
    // all the firmware that there is: `mov dx, RESET_PORT; out dx, al`.
    let [port_low, port_high] = RESET_PORT.to_le_bytes();
    memory.write_obj(
        [0xba, port_low, port_high, 0xee],
        GuestAddress(RESET_VECTOR),
    )?;

    let high = memory.iter().map(|region| {
        let start = region.start_addr().0;
        start.max(HIGH_MEMORY)..start + region.len()
    });
    for range in std::iter::once(0..BIOS_AREA).chain(high) {
        params.e820_table[usize::from(params.e820_entries)] = boot_e820_entry {
            addr: range.start,
            size: range.end - range.start,
            r#type: E820_RAM,
        };
        params.e820_entries += 1;
    }
    memory.write_obj(params, GuestAddress(ZERO_PAGE))?;
    Ok(entry)
}

/// Returns the entry point, and the end of the memory that the kernel needs to start.
fn load_kernel(
    memory: &Memory,
    boot: &mut Boot,
    params: &mut boot_params,
) -> Result<(u64, u64), Error> {
    let mut magic = [0; 4];
    let is_elf = boot.kernel.read_exact_at(&mut magic, 0).is_ok() && magic == *b"\x7fELF";
    let load = if is_elf { Elf::load } else { BzImage::load };
    let kernel = load(
        memory,
        None,
        &mut boot.kernel,
        Some(GuestAddress(HIGH_MEMORY)),
    )?;
    let start = kernel.kernel_load.0;
    let Some(header) = kernel.setup_header else {
        params.hdr.header = u32::from_le_bytes(*b"HdrS");
        params.hdr.version = 0x020c;
        return Ok((start, kernel.kernel_end));
    };
    if u32::from(header.xloadflags) & u32::from(XLF_KERNEL_64) == 0 {
        return Err(Error::Not64Bit);
    }
    params.hdr = header;
    let unpacked_end = (header.pref_address.max(start)).saturating_add(header.init_size.into());
    Ok((start + STARTUP_64, unpacked_end.max(kernel.kernel_end)))
}

fn low(value: u64) -> u32 {
    u32::try_from(value).expect("boot data lies below 4 GiB")
}

/// Puts the boot processor in long mode at `entry`, with low memory identity-mapped.
pub fn enter(vcpu: &VcpuFd, memory: &Memory, entry: u64) -> Result<(), Error> {
    const PRESENT_WRITABLE: u64 = 0x3;
    const HUGE: u64 = 0x80;
    const CR0_PE_ET_PG: u64 = 0x8000_0011;
    const CR4_PAE: u64 = 0x20;
    const EFER_LME_LMA: u64 = 0x500;
    // The protocol wants flat code at selector 0x10, and flat data at 0x18.
    const DESCRIPTORS: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

    let put = |table: u64, index: u64, entry: u64| {
        memory.write_obj(entry | PRESENT_WRITABLE, GuestAddress(table + 8 * index))
    };
    put(PML4, 0, PDPT)?;
    for gib in 0..LOW_RAM_LIMIT >> 30 {
        put(PDPT, gib, PAGE_DIRECTORIES + (gib << 12))?;
    }
    for page in 0..LOW_RAM_LIMIT >> 21 {
        put(PAGE_DIRECTORIES, page, page << 21 | HUGE)?;
    }
    memory.write_obj(DESCRIPTORS, GuestAddress(GDT))?;

    let flat = kvm_segment {
        limit: u32::MAX,
        present: 1,
        s: 1,
        g: 1,
        ..Default::default()
    };
    let data = kvm_segment {
        selector: 0x18,
        type_: 0x3,
        db: 1,
        ..flat
    };
    let mut sregs = vcpu.get_sregs().context("KVM_GET_SREGS")?;
    sregs.cs = kvm_segment {
        selector: 0x10,
        type_: 0xb,
        l: 1,
        ..flat
    };
    (sregs.ds, sregs.es, sregs.ss) = (data, data, data);
    (sregs.gdt.base, sregs.gdt.limit) = (GDT, 31);
    (sregs.cr0, sregs.cr3, sregs.cr4) = (CR0_PE_ET_PG, PML4, CR4_PAE);
    sregs.efer = EFER_LME_LMA;
    vcpu.set_sregs(&sregs).context("KVM_SET_SREGS")?;

    let regs = kvm_regs {
        rip: entry,
        rsp: STACK_TOP,
        rsi: ZERO_PAGE,
        rflags: 0x2,
        ..Default::default()
    };
    vcpu.set_regs(&regs).context("KVM_SET_REGS")
}
