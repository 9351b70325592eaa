//! Intel's processors as a Firecracker guest sees them, to test that the PMU follows a VMM's CPUID.

use anyhow::{Result, bail};
use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

type Cpuid = Vec<kvm_cpuid_entry2>;

/// A signature, and the most that a processor shows in the leaves where the two differ.
struct Model {
    signature: u32,
    leaf_7_ebx: u32,
    xsave_components: u32,
    xsave_features: u32,
    extended_ecx: u32,
    extended_edx: u32,
}

/// What the templates T2, T2S and T2CL make of any Intel host.
const HASWELL: Model = Model {
    signature: 0x3_06f2,
    leaf_7_ebx: 0x7a9,
    xsave_components: 0x7,
    xsave_features: 0x1,
    extended_ecx: 0x21,
    extended_edx: 0x2810_0800,
};

/// A Skylake server without a template, since none of those has its signature.
const SKYLAKE: Model = Model {
    signature: 0x5_0654,
    leaf_7_ebx: 0xd19f_4fbb,
    xsave_components: 0xff,
    xsave_features: 0xf,
    extended_ecx: 0x121,
    extended_edx: 0x2c10_0800,
};

/// The template that the kernel argument `vpmu.cpuid` names.
pub fn named(name: &str) -> Result<fn(&mut Cpuid)> {
    Ok(match name {
        "haswell" => |cpuid| apply(&HASWELL, cpuid),
        "skylake" => |cpuid| apply(&SKYLAKE, cpuid),
        _ => bail!("vpmu.cpuid is haswell or skylake, not {name:?}"),
    })
}

/// As Firecracker leaves it: no PDCM, leaf 0xA all zeros, and five bits of core in an APIC ID. A
/// feature stays only if the host has it.
fn apply(model: &Model, cpuid: &mut Cpuid) {
    /// The guest would use Intel's hypercall instruction on the rig's AMD processor.
    const KVM_HYPERCALL_FEATURES: u32 = 1 << 7 | 1 << 11 | 1 << 13;

    cpuid.retain(|entry| match entry.function {
        7 => entry.index == 0,
        leaf => matches!(leaf, 0 | 1 | 0xd | 0x4000_0000..=0x8000_0001 | 0x8000_0008),
    });
    let (mut id, mut cpus) = (0, 1);
    for e in cpuid.iter_mut() {
        [e.eax, e.ebx, e.ecx, e.edx] = match (e.function, e.index) {
            (0, _) => {
                let [ebx, ecx, edx] = [*b"Genu", *b"ntel", *b"ineI"].map(u32::from_le_bytes);
                [0xd, ebx, ecx, edx]
            }
            (1, _) => {
                (id, cpus) = (e.ebx >> 24, e.ebx >> 16 & 0xff);
                [
                    model.signature,
                    e.ebx,
                    e.ecx & 0xfffa_3203,
                    e.edx & 0x178b_fbff,
                ]
            }
            (7, _) => [0, e.ebx & model.leaf_7_ebx | 1 << 6 | 1 << 13, 0, 0],
            (0xd, 0) => [e.eax & model.xsave_components, e.ebx, e.ecx, 0],
            (0xd, 1) => [e.eax & model.xsave_features, e.ebx, 0, 0],
            (0x4000_0001, _) => [e.eax & !KVM_HYPERCALL_FEATURES, 0, 0, e.edx],
            (0x8000_0000, _) => [0x8000_0008, 0, 0, 0],
            (0x8000_0001, _) => [0, 0, e.ecx & model.extended_ecx, e.edx & model.extended_edx],
            (0x8000_0008, _) => [e.eax, 0, 0, 0],
            _ => continue,
        };
    }
    let cores = (cpus - 1) << 26;
    let added = [
        (4, 0, [cores | 0x121, 0x01c0_003f, 0x3f, 0]),
        (4, 1, [cores | 0x122, 0x01c0_003f, 0x3f, 0]),
        (4, 2, [cores | 0x143, 0x01c0_003f, 0x1ff, 0]),
        (
            4,
            3,
            [cores | (cpus - 1) << 14 | 0x163, 0x04c0_003f, 0x5fff, 6],
        ),
        (0xa, 0, [0; 4]),
        (0xb, 0, [0, 1, 0x100, id]),
        (0xb, 1, [5, cpus, 0x201, id]),
    ];
    cpuid.extend(
        added.map(|(function, index, [eax, ebx, ecx, edx])| kvm_cpuid_entry2 {
            function,
            index,
            flags: if function == 0xa {
                0
            } else {
                KVM_CPUID_FLAG_SIGNIFCANT_INDEX
            },
            eax,
            ebx,
            ecx,
            edx,
            ..Default::default()
        }),
    );
}
