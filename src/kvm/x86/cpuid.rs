//! Reading the VMM's CPUID to pick a PMU, and amending it to announce one.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

use crate::device::x86::{Config, Cpuid};
use crate::kvm::Error;
use crate::profile::Profile;
use crate::source::perf::HostPmu;

const AMD_PERF_MON_LEAF: u32 = 0x8000_0022;

/// One answer of CPUID, free of any version of `kvm-bindings`.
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

/// The PMU of the processor that `cpuid` describes, with no more counters than `host` has free.
pub fn matching_pmu(cpuid: &[CpuidEntry], host: Option<&HostPmu>) -> Result<Config, Error> {
    let leaf = |leaf| {
        let entry = cpuid.iter().find(|entry| entry.leaf == leaf);
        entry.map_or(Cpuid::default(), |entry| entry.registers)
    };
    let Cpuid { ebx, ecx, edx, .. } = leaf(0);
    let vendor = [ebx, edx, ecx].map(u32::to_le_bytes);
    let vendor = String::from_utf8_lossy(vendor.as_flattened());
    if !matches!(&*vendor, "AuthenticAMD" | "HygonGenuine") {
        return Err(Error::UnknownVendor(vendor.into_owned()));
    }

    // KVM passes on the PMU's own CPUID bits only when the host has a PMU, so go by the model.
    let signature = leaf(1).eax;
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    let model = signature >> 4 & 0xf | signature >> 12 & 0xf0;
    let name = match (family, model) {
        (0x19, 0x10..=0x1f | 0x60..=0xaf) | (0x1a.., _) => "amd-zen4",
        _ => "amd-zen2",
    };
    let mut config = Profile::load(name, &[]).expect("built in").x86;
    config.cpu = None;
    if let (Some(core), Some(host)) = (&mut config.amd_core, host) {
        // The guest then multiplexes, and knows it, instead of losing counts.
        let free = host.free_counters(core.counters);
        if free < core.counters {
            core.counters = if core.perfmon_v2 { free.max(1) } else { 4 };
        }
    }
    Ok(config)
}

/// Makes `cpuid` announce the PMU of `config`, and no other.
pub fn amend(config: &Config, cpuid: &mut Vec<CpuidEntry>) {
    for (leaf, subleaf) in config.cpuid_leaves() {
        let answers = |e: &CpuidEntry| e.leaf == leaf && e.subleaf.is_none_or(|s| s == subleaf);
        if !cpuid.iter().any(answers) {
            cpuid.push(CpuidEntry {
                leaf,
                subleaf: Some(subleaf),
                registers: Cpuid::default(),
            });
        }
    }
    let hooks_rdpmc = config.msr_ranges().next().is_some();
    for entry in cpuid {
        let subleaf = entry.subleaf.unwrap_or(0);
        hide(entry.leaf, subleaf, hooks_rdpmc, &mut entry.registers);
        config.cpuid(entry.leaf, subleaf, &mut entry.registers);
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
