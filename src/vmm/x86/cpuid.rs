//! The guest's CPUID: the host's, as one socket of single-threaded cores.

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, Kvm, VcpuFd};

use crate::vmm::{Context, Error};

/// The CPUID of vCPU `index` of `cpus`, before the PMU is added.
pub fn for_vcpu(kvm: &Kvm, index: u8, cpus: u8) -> Result<Vec<kvm_cpuid_entry2>, Error> {
    const VMX: u32 = 1 << 5;
    const TSC_DEADLINE: u32 = 1 << 24;
    const HYPERVISOR: u32 = 1 << 31;
    const HTT: u32 = 1 << 28;
    const SVM: u32 = 1 << 2;

    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES);
    let supported = supported.context("KVM_GET_SUPPORTED_CPUID")?;
    let mut entries = supported.as_slice().to_vec();
    // Without the topology leaves, the guest goes by the core counts set below.
    entries.retain(|entry| !matches!(entry.function, 0x1f | 0x8000_0026));

    let (id, cpus) = (u32::from(index), u32::from(cpus));
    let id_bits = cpus.next_power_of_two().ilog2();
    for r in &mut entries {
        match r.function {
            1 => {
                r.ebx = r.ebx & 0xffff | cpus << 16 | id << 24;
                r.ecx = r.ecx & !VMX | HYPERVISOR;
                if kvm.check_extension(Cap::TscDeadlineTimer) {
                    r.ecx |= TSC_DEADLINE;
                }
                r.edx |= HTT;
            }
            // Cache properties: all cores share the third level, and nothing else.
            4 | 0x8000_001d if r.eax != 0 => {
                let sharers = if r.eax >> 5 & 7 == 3 { cpus } else { 1 };
                let cores = if r.function == 4 { cpus.min(64) } else { 1 };
                r.eax = r.eax & 0x3fff | (sharers - 1) << 14 | (cores - 1) << 26;
            }
            0xb => (r.eax, r.ebx, r.ecx, r.edx) = (0, 0, 0, id),
            0x8000_0001 => r.ecx &= !SVM,
            0x8000_0008 => r.ecx = id_bits << 12 | (cpus - 1),
            0x8000_001e => (r.eax, r.ebx, r.ecx) = (id, id, 0),
            _ => {}
        }
    }
    Ok(entries)
}

/// The CPUID that `vcpu` has.
pub fn get(vcpu: &VcpuFd) -> Result<Vec<kvm_cpuid_entry2>, Error> {
    let cpuid = vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES);
    let mut entries = cpuid.context("KVM_GET_CPUID2")?.as_slice().to_vec();
    // An older KVM does not say how many of the entries it filled.
    entries.retain(|entry| *entry != kvm_cpuid_entry2::default());
    Ok(entries)
}

/// Replaces the CPUID of `vcpu`, which has not run.
pub fn set(vcpu: &VcpuFd, entries: &[kvm_cpuid_entry2]) -> Result<(), Error> {
    let cpuid = CpuId::from_entries(entries).map_err(std::io::Error::other);
    (vcpu.set_cpuid2(&cpuid.context("listing CPUID")?)).context("KVM_SET_CPUID2")
}

/// Refuses a `guest` that has been offered instructions which the `host` lacks. KVM takes any CPUID,
/// and the guest would fault when it came to use them.
pub fn check_features(guest: &[kvm_cpuid_entry2], host: &[kvm_cpuid_entry2]) -> Result<(), Error> {
    /// A leaf and subleaf, and such bits of EAX to EDX. The others follow the guest's control
    /// registers, tell of something that is missing, or are for the VMM or the PMU to set.
    const FEATURES: [(u32, u32, [u32; 4]); 6] = [
        (1, 0, [0, 0, 0x76d8_3203, 0]),
        (7, 0, [0, !0xb040, !0x10, !0]),
        (7, 1, [!0, 0, 0, 0]),
        (0xd, 0, [!0, 0, 0, !0]),
        (0xd, 1, [!0, 0, 0, 0]),
        (0x8000_0001, 0, [0, 0, 0x161, 0x0c00_0000]),
    ];

    for (leaf, subleaf, masks) in FEATURES {
        let [offered, present] = [guest, host].map(|cpuid| {
            let entry = (cpuid.iter()).find(|it| (it.function, it.index) == (leaf, subleaf));
            entry.map_or([0; 4], |it| [it.eax, it.ebx, it.ecx, it.edx])
        });
        for (index, register) in ["EAX", "EBX", "ECX", "EDX"].into_iter().enumerate() {
            let lacking = offered[index] & masks[index] & !present[index];
            if lacking != 0 {
                let bit = lacking.trailing_zeros();
                let name = format!("CPUID {leaf:#x}.{subleaf} {register}[{bit}]");
                return Err(Error::Feature(name));
            }
        }
    }
    Ok(())
}
