//! What earlier releases saved, today's reader opens whole.

use std::fs;
use std::path::Path;

use super::*;
use crate::snapshot::{Snapshot, VERSION};

/// The one block of RAM in each golden file.
const RAM: (u64, [u8; 16]) = (0x4001_0000, *b"in place of RAM.");

/// The bytes of a golden file, in which each line is an offset and bytes. The rest are zeros.
fn golden(version: u32, arch: &str) -> Vec<u8> {
    let name = format!("src/vmm/format/golden/v{version}-{arch}.hex");
    let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(name));
    let (text, mut bytes) = (text.expect("a golden file for each version"), Vec::new());
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        let (offset, digits) = line.split_once(' ').unwrap();
        bytes.resize(usize::from_str_radix(offset, 16).unwrap(), 0);
        let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
        bytes.extend((0..digits.len()).step_by(2).map(byte));
    }
    bytes
}

/// Decodes a message, of which no field may be lost.
fn whole<M: Message + Default>(bytes: &[u8]) -> M {
    let decoded: M = message(bytes).unwrap();
    assert!(decoded.encode_to_vec() == bytes, "a field was lost");
    decoded
}

/// Reads a machine of one vCPU to its end, and checks what is the same on any architecture.
fn open<P: Message + Default, V: Message + Default>(magic: [u8; 8], bytes: &[u8]) -> (P, V) {
    let mut source = bytes;
    let head = read_head(magic, &mut source).unwrap();
    let machine: SavedMachine = envelope::open(magic, &head).unwrap();
    whole::<SavedMachine>(&head[envelope::HEADER..head.len() - 4]);
    assert_eq!((machine.memory, machine.uarts.len()), (768 << 20, 4));
    // The console's IER and MCR.
    let console: [u8; 9] = structure(&machine.uarts[0].registers).unwrap();
    assert_eq!([console[2], console[6]], [0x5, 0xb]);
    let pmu = Snapshot::from_bytes(&machine.pmu).unwrap();
    assert!(pmu.interrupts_delivered >= 20 && pmu.vcpus.len() == 1);

    let memory = Memory::from_ranges(&[(GuestAddress(RAM.0), RAM.1.len())]).unwrap();
    read_memory(&mut source, &head, &memory).unwrap();
    assert!(source.is_empty());
    assert_eq!(memory.read_obj(GuestAddress(RAM.0)).ok(), Some(RAM.1));
    let mut again = Vec::new();
    write(&head, &memory, &mut again).unwrap();
    assert!(again == bytes, "the RAM is written differently");
    (whole(&machine.platform), whole(&machine.vcpus[0]))
}

#[test]
fn each_version_of_an_x86_machine_opens_whole() {
    for version in 1..=VERSION {
        let (platform, vcpu): (x86::SavedPlatform, x86::SavedVcpu) =
            open(x86::MAGIC, &golden(version, "x86_64"));
        assert_eq!((platform.clock, vcpu.tsc_khz), (13_732_404_527, 2_596_119));
        assert_eq!((vcpu.cpuid.len(), vcpu.msrs.len()), (61, 131));
        #[cfg(target_arch = "x86_64")]
        check_structures(&platform, &vcpu);
    }
}

/// These are `kvm-bindings`' types, which a new release of that could size or lay out differently.
#[cfg(target_arch = "x86_64")]
fn check_structures(platform: &x86::SavedPlatform, vcpu: &x86::SavedVcpu) {
    use kvm_bindings::*;

    let io_apic: kvm_irqchip = structure(&platform.irqchips[2]).unwrap();
    assert_eq!(io_apic.chip_id, KVM_IRQCHIP_IOAPIC);
    let vendor: kvm_cpuid_entry2 = structure(&vcpu.cpuid[0]).unwrap();
    assert_eq!(
        [vendor.ebx, vendor.edx, vendor.ecx].as_bytes(),
        b"AuthenticAMD"
    );
    let regs: kvm_regs = structure(&vcpu.regs).unwrap();
    assert_eq!((regs.rip, regs.rflags), (0x45_26f0, 0x203));
    let sregs: kvm_sregs = structure(&vcpu.sregs).unwrap();
    assert_eq!((sregs.cs.selector, sregs.cs.dpl), (0x33, 3));
    assert_eq!((sregs.efer, sregs.apic_base), (0xd01, 0xfee0_0d00));
    let mxcsr = structure::<kvm_xsave>(&vcpu.xsave).unwrap().region[6];
    let xcr0 = structure::<kvm_xcrs>(&vcpu.xcrs).unwrap().xcrs[0].value;
    assert_eq!((mxcsr, xcr0), (0x1f80, 0x207));
    let debug: kvm_debugregs = structure(&vcpu.debug_regs).unwrap();
    assert_eq!((debug.dr6, debug.dr7), (0xffff_0ff0, 0x400));
    // LVTPC delivers an NMI.
    let apic: kvm_lapic_state = structure(&vcpu.lapic).unwrap();
    assert_eq!(apic.regs[0x340..0x344], [0, 4, 0, 0]);
    let events: kvm_vcpu_events = structure(&vcpu.events).unwrap();
    assert_eq!((events.interrupt.nr, events.flags), (0xec, 0xd));
}

#[test]
fn each_version_of_an_arm64_machine_opens_whole() {
    for version in 1..=VERSION {
        let (platform, vcpu): (arm64::SavedPlatform, arm64::SavedVcpu) =
            open(arm64::MAGIC, &golden(version, "aarch64"));
        let (pc, iidr) = (&vcpu.registers[32], &platform.gic[0]);
        assert_eq!((vcpu.registers.len(), platform.gic.len()), (259, 107));
        assert_eq!(pc.id, 0x6030_0000_0010_0040);
        assert_eq!(pc.value, 0xffff_c746_5eaf_bdac_u64.to_le_bytes());
        assert_eq!(
            (iidr.group, iidr.attribute, iidr.value),
            (1, 8, 0x4b00_343b)
        );
    }
}
