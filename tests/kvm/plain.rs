//! A machine on plain `kvm-ioctls`, whose vCPUs run a few instructions at a time on the caller's
//! thread. It is for tests and benchmarks that make the adapter's calls themselves.

#![allow(dead_code, reason = "the tests and the benchmarks each use a part")]

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_regs, kvm_segment, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vpmu::kvm::{Claim, Error, VcpuPmu, VmPmu};
use vpmu::profile::Profile;

// Endless loops around one instruction, by their addresses.
pub const RDMSR: u64 = 0x8000;
/// Flips the bits of EBX in EAX each time.
pub const WRMSR: u64 = 0x8010;
pub const RDPMC: u64 = 0x8020;

const SIZE: usize = 2 << 20;
const GDT: u64 = 0x500;
const PML4: u64 = 0x1000;
const IDT: u64 = 0x4000;
const HANDLER: u64 = 0x8030;
const STACK: u64 = 0x1_0000;

pub struct Plain {
    pub vcpus: Vec<VcpuFd>,
    claim: Option<Claim>,
    _vm: VmFd,
    pub memory: GuestMemoryMmap,
}

impl Plain {
    /// A claimed machine in long mode, with one package of that many `cpus`.
    pub fn new(cpus: u32) -> Self {
        let kvm = Kvm::new().unwrap();
        let vm = kvm.create_vm().unwrap();
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), SIZE)]).unwrap();
        let region = kvm_userspace_memory_region {
            memory_size: SIZE as u64,
            userspace_addr: memory.get_host_address(GuestAddress(0)).unwrap() as u64,
            ..Default::default()
        };
        // SAFETY: the mapping outlives the machine.
        unsafe { vm.set_user_memory_region(region) }.unwrap();
        for (address, word) in [
            (GDT + 8, 0x00af_9b00_0000_ffff),
            (PML4, 0x2003),
            (0x2000, 0x3003),
            (0x3000, 0x83),
            (IDT + 16 * 13, 0x8e00_0008_0000 | HANDLER),
            (RDMSR, u64::from_le_bytes(*b"\x0f\x32\xeb\xfc\0\0\0\0")),
            (WRMSR, u64::from_le_bytes(*b"\x0f\x30\x31\xd8\xeb\xfa\0\0")),
            (RDPMC, u64::from_le_bytes(*b"\x0f\x33\xeb\xfc\0\0\0\0")),
            // A no-op, `cld` and `hlt`.
            (HANDLER, u64::from_le_bytes(*b"\x0f\x1f\x00\xfc\xf4\0\0\0")),
        ] {
            memory.write_obj(word, GuestAddress(address)).unwrap();
        }
        Self {
            claim: Some(Claim::new(&kvm, &vm).unwrap()),
            vcpus: (0..cpus).map(|id| vcpu(&kvm, &vm, id, cpus)).collect(),
            _vm: vm,
            memory,
        }
    }

    pub fn profile(name: &str) -> Profile {
        let settings = ["kvm.source=runtime", "kvm.rdpmc=patch"].map(String::from);
        Profile::load(name, &settings).unwrap()
    }

    pub fn give(&mut self, profile: &Profile) -> VmPmu {
        let (claim, memory) = (self.claim.take().unwrap(), self.memory.clone());
        VmPmu::new(claim, profile, &self.vcpus[0], memory, libc::SIGRTMIN() + 1).unwrap()
    }

    pub fn restore(&mut self, snapshot: &[u8], profile: &Profile) -> Result<VmPmu, Error> {
        let (claim, memory) = (self.claim.take().unwrap(), self.memory.clone());
        VmPmu::restore(claim, snapshot, &profile.kvm, memory, libc::SIGRTMIN() + 1)
    }
}

fn vcpu(kvm: &Kvm, vm: &VmFd, id: u32, cpus: u32) -> VcpuFd {
    let vcpu = vm.create_vcpu(id.into()).unwrap();
    let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).unwrap();
    cpuid.retain(|entry| entry.function != 0xb);
    for (index, ebx) in [(0, 1), (1, cpus)] {
        let mut level = cpuid.as_slice()[0];
        (level.function, level.index, level.flags) = (0xb, index, 1);
        (level.eax, level.ebx, level.ecx, level.edx) = (0, ebx, 0, id);
        cpuid.push(level).unwrap();
    }
    vcpu.set_cpuid2(&cpuid).unwrap();

    let mut sregs = vcpu.get_sregs().unwrap();
    sregs.cs = kvm_segment {
        selector: 8,
        base: 0,
        limit: u32::MAX,
        l: 1,
        g: 1,
        ..sregs.cs
    };
    (sregs.gdt.base, sregs.idt.base) = (GDT, IDT);
    (sregs.cr0, sregs.cr3, sregs.cr4, sregs.efer) = (0x8000_0011, PML4, 0x20, 0x500);
    vcpu.set_sregs(&sregs).unwrap();
    vcpu
}

/// Has `vcpu`, whose last instruction is complete, enter a loop with ECX, EDX:EAX and EBX.
pub fn point(vcpu: &VcpuFd, rip: u64, index: u32, value: u64, flip: u64) {
    let regs = kvm_regs {
        rip,
        rsp: STACK,
        rcx: index.into(),
        rax: value & 0xffff_ffff,
        rdx: value >> 32,
        rbx: flip,
        rflags: 2,
        ..Default::default()
    };
    vcpu.set_regs(&regs).unwrap();
}

/// Runs `vcpu` up to its next exit, which must be the PMU's.
pub fn step(vcpu: &mut VcpuFd, pmu: &mut VcpuPmu) {
    loop {
        pmu.before_run().unwrap();
        let exit = vcpu.run();
        if pmu.after_run(exit.is_ok()).unwrap() {
            return;
        }
        assert_eq!(exit.unwrap_err().errno(), libc::EINTR);
    }
}

/// Has the guest write an MSR, and leaves the PMU paused.
pub fn write(vcpu: &mut VcpuFd, pmu: &mut VcpuPmu, msr: u32, value: u64) {
    point(vcpu, WRMSR, msr, value, 0);
    step(vcpu, pmu);
    pmu.pause().unwrap();
}

/// Has the guest read an MSR, and leaves the PMU paused.
pub fn read(vcpu: &mut VcpuFd, pmu: &mut VcpuPmu, msr: u32) -> u64 {
    point(vcpu, RDMSR, msr, 0, 0);
    step(vcpu, pmu);
    pmu.pause().unwrap();
    let regs = vcpu.get_regs().unwrap();
    assert_eq!(regs.rip, RDMSR + 2, "the instruction is not complete");
    regs.rdx << 32 | regs.rax
}
