//! Reading the VMM's CPUID to pick a PMU, and amending it to announce one.

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::VcpuFd;

use crate::device::x86::{Config, Cpuid, L3Layout, Topology};
use crate::device::{Event, Provenance};
use crate::kvm::error::{During, Error};
use crate::profile::Profile;
use crate::source::perf::HostPmu;

const LEVELS_LEAF: u32 = 0xb;
const KVM_FEATURES_LEAF: u32 = 0x4000_0001;
/// PV_UNHALT, PV_SEND_IPI and PV_SCHED_YIELD.
const KVM_HYPERCALL_FEATURES: u32 = 1 << 7 | 1 << 11 | 1 << 13;
const AMD_CACHE_LEAF: u32 = 0x8000_001d;
const AMD_IDS_LEAF: u32 = 0x8000_001e;
const AMD_PERF_MON_LEAF: u32 = 0x8000_0022;

/// One answer of CPUID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuidEntry {
    /// The guest's EAX.
    pub leaf: u32,
    /// The guest's ECX, if the answer depends on it.
    pub subleaf: Option<u32>,
    /// The answer.
    pub registers: Cpuid,
}

impl From<&kvm_cpuid_entry2> for CpuidEntry {
    fn from(entry: &kvm_cpuid_entry2) -> Self {
        let &kvm_cpuid_entry2 {
            eax, ebx, ecx, edx, ..
        } = entry;
        Self {
            leaf: entry.function,
            subleaf: (entry.flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX != 0).then_some(entry.index),
            registers: Cpuid { eax, ebx, ecx, edx },
        }
    }
}

impl From<&CpuidEntry> for kvm_cpuid_entry2 {
    fn from(entry: &CpuidEntry) -> Self {
        let Cpuid { eax, ebx, ecx, edx } = entry.registers;
        Self {
            function: entry.leaf,
            index: entry.subleaf.unwrap_or(0),
            flags: entry.subleaf.map_or(0, |_| KVM_CPUID_FLAG_SIGNIFCANT_INDEX),
            eax,
            ebx,
            ecx,
            edx,
            ..Self::default()
        }
    }
}

/// The CPUID that the VMM has given `vcpu`.
pub fn get(vcpu: &VcpuFd) -> Result<Vec<CpuidEntry>, Error> {
    let cpuid = vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES);
    let cpuid = cpuid.during("KVM_GET_CPUID2")?;
    // An older KVM does not say how many of the entries it filled.
    let filled = (cpuid.as_slice().iter()).filter(|entry| **entry != kvm_cpuid_entry2::default());
    let cpuid: Vec<CpuidEntry> = filled.map(Into::into).collect();
    answer(&cpuid, 0, 0).ok_or(Error::NoCpuid)?;
    Ok(cpuid)
}

/// Replaces the CPUID of `vcpu`, which has not run.
pub fn set(vcpu: &VcpuFd, cpuid: &[CpuidEntry]) -> Result<(), Error> {
    let entries: Vec<kvm_cpuid_entry2> = cpuid.iter().map(Into::into).collect();
    let cpuid = CpuId::from_entries(&entries).map_err(std::io::Error::other);
    let done = vcpu.set_cpuid2(&cpuid.during("KVM_SET_CPUID2")?);
    done.during("KVM_SET_CPUID2")
}

/// What `cpuid` answers for a leaf and subleaf.
fn answer(cpuid: &[CpuidEntry], leaf: u32, subleaf: u32) -> Option<Cpuid> {
    let answers = |e: &&CpuidEntry| e.leaf == leaf && e.subleaf.is_none_or(|s| s == subleaf);
    cpuid.iter().find(answers).map(|entry| entry.registers)
}

fn vendor(cpuid: &[CpuidEntry]) -> String {
    let Cpuid { ebx, ecx, edx, .. } = answer(cpuid, 0, 0).unwrap_or_default();
    String::from_utf8_lossy([ebx, edx, ecx].map(u32::to_le_bytes).as_flattened()).into_owned()
}

/// The APIC ID of the vCPU that has `cpuid`.
pub fn apic_id(cpuid: &[CpuidEntry]) -> u32 {
    let leaf = |leaf| answer(cpuid, leaf, 0).unwrap_or_default();
    match leaf(LEVELS_LEAF) {
        levels if levels.ebx != 0 => levels.edx,
        _ => leaf(1).ebx >> 24,
    }
}

/// How many vCPUs each package has, by `cpuid`.
pub fn package_size(cpuid: &[CpuidEntry]) -> u16 {
    let core_level = answer(cpuid, LEVELS_LEAF, 1).map_or(0, |level| level.ebx & 0xffff);
    let threads = match core_level {
        0 => answer(cpuid, 1, 0).map_or(0, |features| features.ebx >> 16 & 0xff),
        threads => threads,
    };
    threads.max(1).try_into().unwrap_or(u16::MAX)
}

/// The PMU of the processor that `cpuid` describes, with no more counters than `host` has free,
/// and no shared device that it cannot supply.
pub fn matching_pmu(cpuid: &[CpuidEntry], host: Option<&HostPmu>) -> Result<Config, Error> {
    let leaf = |leaf| answer(cpuid, leaf, 0).unwrap_or_default();
    let vendor = vendor(cpuid);

    // KVM passes on the PMU's own CPUID bits only when the host has a PMU, so go by the model.
    let signature = leaf(1).eax;
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    let model = signature >> 4 & 0xf | signature >> 12 & 0xf0;
    let name = match (&*vendor, family, model) {
        ("GenuineIntel", ..) => "intel-arch",
        ("AuthenticAMD", 0x19, 0x10..=0x1f | 0x60..=0xaf) | ("AuthenticAMD", 0x1a.., _) => {
            "amd-zen4"
        }
        ("AuthenticAMD" | "HygonGenuine", ..) => "amd-zen2",
        _ => return Err(Error::UnknownVendor(vendor)),
    };
    let mut config = Profile::load(name, &[]).expect("built in").x86;
    config.cpu = None;

    // With no more counters than are free, the guest multiplexes, and knows it.
    if let (Some(core), Some(host)) = (&mut config.amd_core, host) {
        let free = host.free_counters(core.counters);
        if free < core.counters {
            core.counters = if core.perfmon_v2 { free.max(1) } else { 4 };
        }
    }
    if let (Some(core), Some(host)) = (&mut config.intel_core, host) {
        core.counters = host.free_counters(core.counters).max(1);
    }

    let supplied = |event| host.is_some_and(|host| host.provenance(event) == Provenance::Measured);
    config.rdt = config.rdt.filter(|_| supplied(Event::L3Misses));
    let l3_threads = answer(cpuid, AMD_CACHE_LEAF, 3).map(|l3| (l3.eax >> 14 & 0xfff) + 1);
    let one_l3 = l3_threads >= Some(package_size(cpuid).into());
    if !(one_l3 && supplied(Event::L2Misses) && supplied(Event::L3Misses)) {
        config.amd_uncore = None;
    }
    if let Some(uncore) = &mut config.amd_uncore {
        config.smt = leaf(AMD_IDS_LEAF).ebx >> 8 & 0xff != 0;
        if family >= 0x19 {
            uncore.l3_layout = L3Layout::Ids;
        }
    }
    Ok(config)
}

/// Makes `cpuid` announce the PMU of `config` in a package of that `topology`, and no other.
pub fn amend(config: &Config, topology: &Topology, cpuid: &mut Vec<CpuidEntry>) {
    let apic_id = apic_id(cpuid);
    let foreign = (config.cpu).is_some_and(|cpu| <&str>::from(cpu.vendor) != vendor(cpuid));
    for (leaf, subleaf) in config.cpuid_leaves() {
        if subleaf != 0 {
            // An entry for every subleaf would shadow this one.
            for entry in cpuid.iter_mut().filter(|entry| entry.leaf == leaf) {
                entry.subleaf.get_or_insert(0);
            }
        }
        if answer(cpuid, leaf, subleaf).is_none() {
            cpuid.push(CpuidEntry {
                leaf,
                subleaf: Some(subleaf),
                registers: Cpuid::default(),
            });
        }
    }
    let hooks_rdpmc = config.msr_ranges().next().is_some();
    for entry in cpuid {
        let (leaf, subleaf) = (entry.leaf, entry.subleaf.unwrap_or(0));
        hide(leaf, subleaf, hooks_rdpmc, &mut entry.registers);
        if foreign && leaf == KVM_FEATURES_LEAF {
            // The guest would use its own vendor's hypercall instruction. KVM answers the wrong
            // one by patching it, which faults in read-only code.
            entry.registers.eax &= !KVM_HYPERCALL_FEATURES;
        }
        config.cpuid(topology, apic_id, (leaf, subleaf), &mut entry.registers);
    }
}

/// Hides KVM's own PMU, and what would defeat a hook on the #GP handler: FRED bypasses the IDT,
/// and a shadow stack would keep the frame that we undo.
fn hide(leaf: u32, subleaf: u32, hooks_rdpmc: bool, answer: &mut Cpuid) {
    const DEBUG_STORE_64_AND_PDCM: u32 = 1 << 2 | 1 << 15;
    const DEBUG_STORE: u32 = 1 << 21;
    const SHADOW_STACK: u32 = 1 << 7;
    const FRED: u32 = 1 << 17;
    const IBS_AND_PERF_CTR_EXTENSIONS: u32 = 1 << 10 | 1 << 23 | 1 << 24 | 1 << 28;

    match (leaf, subleaf) {
        (1, _) => {
            answer.ecx &= !DEBUG_STORE_64_AND_PDCM;
            answer.edx &= !DEBUG_STORE;
        }
        (7, 0) if hooks_rdpmc => answer.ecx &= !SHADOW_STACK,
        (7, 1) if hooks_rdpmc => answer.eax &= !FRED,
        (0xa | AMD_PERF_MON_LEAF, _) => *answer = Cpuid::default(),
        (0x8000_0001, _) => answer.ecx &= !IBS_AND_PERF_CTR_EXTENSIONS,
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn amend(config: &Config, cpuid: &mut Vec<CpuidEntry>) {
        let topology = Topology {
            vcpus: package_size(cpuid),
            smt: config.smt,
            cache: Default::default(),
        };
        super::amend(config, &topology, cpuid);
    }

    fn processor(vendor: &[u8; 12], signature: u32) -> Vec<CpuidEntry> {
        let [ebx, edx, ecx] = [0, 1, 2].map(|i| u32::from_le_bytes(vendor.as_chunks().0[i]));
        let all = u32::MAX;
        let leaves = [
            (0, None, [0xd, ebx, ecx, edx]),
            (1, None, [signature, 0, 0, 0]),
            (7, Some(0), [1, 0, all, 0]),
            (7, Some(1), [all, 0, 0, 0]),
            (0x8000_0000, None, [0x8000_0008, 0, 0, 0]),
            (0x8000_0001, None, [0, 0, all, 0]),
        ];
        let entry = |(leaf, subleaf, [eax, ebx, ecx, edx]): (_, _, [u32; 4])| CpuidEntry {
            leaf,
            subleaf,
            registers: Cpuid { eax, ebx, ecx, edx },
        };
        leaves.map(entry).into()
    }

    #[test]
    fn host_keeps_its_identity_and_gets_perfmon_v2_from_zen_4_on() {
        for (signature, v2) in [
            (0x83_0f10, false),
            (0xa0_0f11, false),
            (0xa1_0f11, true),
            (0xb0_0f21, true),
        ] {
            let before = processor(b"AuthenticAMD", signature);
            let mut after = before.clone();
            amend(&matching_pmu(&before, None).unwrap(), &mut after);
            assert_eq!(after[..2], before[..2]);
            assert_eq!(after[4].registers.eax == AMD_PERF_MON_LEAF, v2);
            assert_eq!(after.iter().any(|e| e.leaf == AMD_PERF_MON_LEAF), v2);
        }
    }

    #[test]
    fn host_on_intel_keeps_its_identity_and_gets_the_architectural_pmu_alone() {
        let before = processor(b"GenuineIntel", 0x5_0657);
        let (mut after, config) = (before.clone(), matching_pmu(&before, None).unwrap());
        amend(&config, &mut after);
        assert_eq!(after[0], before[0]);
        assert_eq!(after[1].registers.eax, 0x5_0657);
        assert_eq!(answer(&after, 0xa, 0).unwrap().eax & 0xffff, 0x404);
        assert_eq!((config.rdt, answer(&after, 0xf, 0)), (None, None));
    }

    #[test]
    fn host_hides_the_uncore_that_no_host_counter_supplies() {
        let config = matching_pmu(&processor(b"AuthenticAMD", 0xa1_0f11), None).unwrap();
        assert_eq!((config.amd_uncore, config.rdt), (None, None));
    }

    #[test]
    fn fred_and_shadow_stacks_are_hidden_only_where_there_is_a_pmu() {
        let mut with = processor(b"AuthenticAMD", 0xa1_0f11);
        let mut without = with.clone();
        amend(&matching_pmu(&with, None).unwrap(), &mut with);
        amend(&Config::default(), &mut without);
        let bits = |cpuid: &[CpuidEntry]| {
            let [shadow_stack, fred, core] = [2, 3, 5].map(|index| cpuid[index].registers);
            [
                shadow_stack.ecx >> 7 & 1,
                fred.eax >> 17 & 1,
                core.ecx >> 23 & 1,
            ]
        };
        assert_eq!((bits(&with), bits(&without)), ([0, 0, 1], [1, 1, 0]));
    }

    #[test]
    fn host_on_an_unknown_vendor_is_an_error_that_names_it() {
        let error = matching_pmu(&processor(b"CentaurHauls", 0x6f2), None).unwrap_err();
        assert!(error.to_string().contains("CentaurHauls"), "{error}");
    }
}
