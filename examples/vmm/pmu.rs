//! All that the VMM adds for the PMU, but the calls in its loop.

use kvm_ioctls::VcpuFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
pub use vpmu::kvm::Claim;
use vpmu::kvm::{GuestRam, VcpuPmu, VmPmu};
use vpmu::profile::Profile;

struct Ram(GuestMemoryMmap);

impl GuestRam for Ram {
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        self.0.read_slice(bytes, GuestAddress(address)).is_ok()
    }

    fn write(&self, address: u64, bytes: &[u8]) -> bool {
        self.0.write_slice(bytes, GuestAddress(address)).is_ok()
    }
}

/// The PMU that suits the CPUID of `vcpu`. It may patch the guest's #GP handler.
pub fn create(claim: Claim, vcpu: &VcpuFd, memory: &GuestMemoryMmap) -> crate::Result<VmPmu> {
    let profile = Profile::load("host", &["kvm.rdpmc=patch".into()])?;
    let (ram, kick_signal) = (Ram(memory.clone()), libc::SIGRTMIN() + 1);
    Ok(VmPmu::new(claim, &profile, vcpu, ram, kick_signal)?)
}

/// Tells what the guest counted, and what that cost.
pub fn log(machine: &VmPmu, vcpu: &VcpuPmu) {
    for event in machine.report().events {
        eprintln!("vmm: {} {}", event.name, event.provenance);
    }
    for notice in machine.notices() {
        eprintln!("vmm: {notice}");
    }
    eprintln!("vmm: {:?}", vcpu.metrics());
}
