//! The machine: RAM, KVM's interrupt controllers and timer, COM1 and one vCPU.

use std::io::{self, Read};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_pit_config, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuExit, VmFd};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};

use crate::boot::{Linux, RAM};
use crate::{Result, pmu};

const COM1: u16 = 0x3f8;
const COM1_IRQ: u32 = 4;

type Console = Mutex<Serial<Interrupt, NoEvents, io::Stdout>>;

struct Interrupt(Arc<VmFd>);

impl Trigger for Interrupt {
    type E = kvm_ioctls::Error;

    fn trigger(&self) -> std::result::Result<(), Self::E> {
        self.0.set_irq_line(COM1_IRQ, true)?;
        self.0.set_irq_line(COM1_IRQ, false)
    }
}

/// Runs `linux` until it reboots.
pub fn run(linux: &Linux) -> Result<()> {
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM as usize)])?;
    let kvm = Kvm::new().map_err(|error| format!("/dev/kvm: {error}"))?;
    let vm = Arc::new(kvm.create_vm()?);
    let pmu_claim = pmu::Claim::new(&kvm, &*vm)?;

    let region = kvm_userspace_memory_region {
        memory_size: RAM.into(),
        userspace_addr: memory.get_host_address(GuestAddress(0))? as u64,
        ..Default::default()
    };
    // SAFETY: the mapping lives for as long as the vCPU does.
    unsafe { vm.set_user_memory_region(region) }?;
    vm.set_tss_address(0xfffb_d000)?;
    vm.create_irq_chip()?;
    vm.create_pit2(kvm_pit_config::default())?;
    let console = Serial::new(Interrupt(Arc::clone(&vm)), io::stdout());
    let console = Arc::new(Mutex::new(console));
    let keyboard = Arc::clone(&console);
    std::thread::spawn(move || type_into(&keyboard));

    let mut vcpu = vm.create_vcpu(0)?;
    let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    for entry in cpuid.as_mut_slice() {
        // It is APIC ID 0, alone in its package and under a hypervisor.
        match entry.function {
            1 => (entry.ebx, entry.ecx) = (entry.ebx & 0xffff | 1 << 16, entry.ecx | 1 << 31),
            0xb | 0x1f => (entry.eax, entry.ebx, entry.ecx, entry.edx) = (0, 0, 0, 0),
            0x8000_0008 => entry.ecx = 0,
            _ => {}
        }
    }
    vcpu.set_cpuid2(&cpuid)?;
    linux.load(&memory, &vcpu)?;

    let vm_pmu = pmu::create(pmu_claim, &vcpu, &memory)?;
    let mut vcpu_pmu = vm_pmu.attach(&vcpu)?;
    let register = |port: u16| {
        u8::try_from(port.wrapping_sub(COM1))
            .ok()
            .filter(|n| *n < 8)
    };
    loop {
        vcpu_pmu.before_run()?;
        let exit = vcpu.run();
        match exit {
            _ if vcpu_pmu.after_run(exit.is_ok())? => {}
            Ok(VcpuExit::IoOut(port, values)) => {
                if let (Some(register), [value]) = (register(port), values) {
                    console.lock().unwrap().write(register, *value)?;
                }
            }
            Ok(VcpuExit::IoIn(port, values)) => {
                let read = |register| console.lock().unwrap().read(register);
                values.fill(register(port).map_or(0xff, read));
            }
            Ok(VcpuExit::MmioRead(_, values)) => values.fill(0xff),
            Ok(VcpuExit::MmioWrite(..)) => {}
            Ok(VcpuExit::Shutdown) => break,
            Ok(exit) => return Err(format!("the guest exited with {exit:?}").into()),
            Err(error) if error.errno() == libc::EINTR => {}
            Err(error) => return Err(error.into()),
        }
    }
    pmu::log(&vm_pmu, &vcpu_pmu);
    Ok(())
}

fn type_into(console: &Console) {
    for byte in io::stdin().lock().bytes().map_while(io::Result::ok) {
        while console.lock().unwrap().enqueue_raw_bytes(&[byte]).is_err() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
