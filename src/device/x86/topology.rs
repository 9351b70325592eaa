//! The caches, cores and threads that CPUID describes, from which a guest works out which
//! processors share a counter.

use bitfield_struct::bitfield;

use super::amd_core::FEATURES_LEAF;
use super::{Cpuid, Vendor};
use crate::device::{CacheGeometry, CacheLevel};

const INTEL_DESCRIPTORS_LEAF: u32 = 2;
const INTEL_CACHE_LEAF: u32 = 4;
const LEVELS_LEAF: u32 = 0xb;
const AMD_L1_LEAF: u32 = 0x8000_0005;
const L2_AND_L3_LEAF: u32 = 0x8000_0006;
const AMD_SIZE_LEAF: u32 = 0x8000_0008;
const AMD_CACHE_LEAF: u32 = 0x8000_001d;
const AMD_IDS_LEAF: u32 = 0x8000_001e;
/// Each vendor's successor to [`LEVELS_LEAF`], which a guest would believe first.
const NEWER_LEVELS_LEAVES: [u32; 2] = [0x1f, 0x8000_0026];

const LINE_BYTES: u32 = (CacheGeometry::LINE_BYTES & 0xff) as u32;
/// No profile describes the instruction cache, but guests expect one.
const L1I: CacheLevel = CacheLevel { kib: 32, ways: 8 };

/// EAX of leaves 4 and 8000001Dh. The counts are less one.
#[bitfield(u32)]
struct CacheProperties {
    #[bits(5)]
    kind: u8,
    #[bits(3)]
    level: u8,
    self_initializing: bool,
    #[bits(5)]
    __: u8,
    #[bits(12)]
    sharing_threads: u32,
    #[bits(6)]
    package_cores: u32,
}

/// A package of cores with one L3. The low bits of an APIC ID are a vCPU's place in it, and with
/// SMT the lowest is its thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topology {
    /// How many vCPUs the package has.
    pub vcpus: u16,
    /// Whether each core has two threads.
    pub smt: bool,
    /// The data caches.
    pub cache: CacheGeometry,
}

impl Topology {
    /// How many low bits of an APIC ID are a vCPU's place in its package.
    pub fn id_bits(&self) -> u32 {
        self.threads().next_power_of_two().ilog2()
    }

    /// The core and the thread of the vCPU at that place.
    pub(super) fn core_and_thread(&self, vcpu: usize) -> (usize, usize) {
        let threads = self.threads_per_core() as usize;
        (vcpu / threads, vcpu % threads)
    }

    fn threads_per_core(&self) -> u32 {
        1 + u32::from(self.smt)
    }

    fn threads(&self) -> u32 {
        u32::from(self.vcpus.max(1)).next_multiple_of(self.threads_per_core())
    }

    /// The leaves and subleaves that [`Topology::cpuid`] fills in for `vendor`.
    pub(super) fn cpuid_leaves(vendor: Vendor) -> impl Iterator<Item = (u32, u32)> {
        let (caches, single): (u32, &[u32]) = match vendor {
            Vendor::Intel => (INTEL_CACHE_LEAF, &[INTEL_DESCRIPTORS_LEAF, L2_AND_L3_LEAF]),
            Vendor::Amd => (
                AMD_CACHE_LEAF,
                &[AMD_L1_LEAF, L2_AND_L3_LEAF, AMD_SIZE_LEAF, AMD_IDS_LEAF],
            ),
        };
        (single.iter().map(|leaf| (*leaf, 0)))
            .chain((0..5).map(move |subleaf| (caches, subleaf)))
            .chain((0..3).map(|subleaf| (LEVELS_LEAF, subleaf)))
    }

    /// Amends the back end's answer to CPUID on the vCPU with `apic_id`, as `vendor` would give it.
    pub(super) fn cpuid(
        &self,
        vendor: Vendor,
        apic_id: u32,
        leaf: u32,
        subleaf: u32,
        answer: &mut Cpuid,
    ) {
        const HTT: u32 = 1 << 28;
        const TOPOLOGY_EXTENSIONS: u32 = 1 << 22;
        /// One round of descriptors, of which the only one says to use leaf 4.
        const SEE_LEAF_4: u32 = 0xff01;

        let CacheGeometry { l1d, l2, l3 } = self.cache;
        match (vendor, leaf) {
            (_, 1) => {
                answer.ebx = answer.ebx & 0xff00_ffff | self.threads().min(0xff) << 16;
                answer.edx |= HTT;
            }
            (_, LEVELS_LEAF) => *answer = self.level(apic_id, subleaf),
            (Vendor::Intel, INTEL_DESCRIPTORS_LEAF) => {
                *answer = Cpuid {
                    eax: SEE_LEAF_4,
                    ..Cpuid::default()
                };
            }
            (Vendor::Intel, INTEL_CACHE_LEAF) | (Vendor::Amd, AMD_CACHE_LEAF) => {
                *answer = self.cache(vendor, subleaf);
            }
            (Vendor::Intel, L2_AND_L3_LEAF) => {
                *answer = Cpuid {
                    ecx: l2.kib << 16 | outer_level(l2),
                    ..Cpuid::default()
                };
            }
            (Vendor::Intel, AMD_SIZE_LEAF) => answer.ecx = 0,
            (Vendor::Intel, FEATURES_LEAF) => answer.ecx &= !TOPOLOGY_EXTENSIONS,
            (Vendor::Amd, FEATURES_LEAF) => answer.ecx |= TOPOLOGY_EXTENSIONS,
            (Vendor::Amd, AMD_L1_LEAF) => {
                [answer.ecx, answer.edx] = [l1d, L1I].map(|level| {
                    level.kib.min(0xff) << 24 | u32::from(level.ways) << 16 | 1 << 8 | LINE_BYTES
                });
            }
            (Vendor::Amd, L2_AND_L3_LEAF) => {
                answer.ecx = l2.kib << 16 | 1 << 8 | outer_level(l2);
                answer.edx = (l3.kib / 512) << 18 | 1 << 8 | outer_level(l3);
            }
            (Vendor::Amd, AMD_SIZE_LEAF) => {
                answer.ecx = self.id_bits() << 12 | (self.threads() - 1).min(0xff);
            }
            (Vendor::Amd, AMD_IDS_LEAF) => {
                let core = apic_id % (1 << self.id_bits()) / self.threads_per_core();
                *answer = Cpuid {
                    eax: apic_id,
                    ebx: u32::from(self.smt) << 8 | core & 0xff,
                    ecx: apic_id >> self.id_bits() & 0xff,
                    edx: 0,
                };
            }
            // The other vendor's leaves are reserved.
            (_, INTEL_DESCRIPTORS_LEAF | INTEL_CACHE_LEAF)
            | (_, AMD_L1_LEAF | AMD_CACHE_LEAF | AMD_IDS_LEAF) => *answer = Cpuid::default(),
            _ if NEWER_LEVELS_LEAVES.contains(&leaf) => *answer = Cpuid::default(),
            _ => {}
        }
    }

    fn level(&self, apic_id: u32, subleaf: u32) -> Cpuid {
        const THREAD: u32 = 1;
        const CORE: u32 = 2;

        let (kind, id_bits, threads) = match subleaf {
            0 => (THREAD, self.smt.into(), self.threads_per_core()),
            1 => (CORE, self.id_bits(), self.threads()),
            _ => (0, 0, 0),
        };
        Cpuid {
            eax: id_bits,
            ebx: threads,
            ecx: kind << 8 | subleaf & 0xff,
            edx: apic_id,
        }
    }

    fn cache(&self, vendor: Vendor, subleaf: u32) -> Cpuid {
        const DATA: u8 = 1;
        const INSTRUCTIONS: u8 = 2;
        const UNIFIED: u8 = 3;

        let (core, package) = (self.threads_per_core(), 1 << self.id_bits());
        let (kind, level, size, sharing) = match subleaf {
            0 => (DATA, 1, self.cache.l1d, core),
            1 => (INSTRUCTIONS, 1, L1I, core),
            2 => (UNIFIED, 2, self.cache.l2, core),
            3 => (UNIFIED, 3, self.cache.l3, package),
            _ => return Cpuid::default(),
        };
        let cores = match vendor {
            Vendor::Intel => (package / core).min(64),
            Vendor::Amd => 1,
        };
        Cpuid {
            eax: CacheProperties::new()
                .with_kind(kind)
                .with_level(level)
                .with_self_initializing(true)
                .with_sharing_threads(sharing.min(1 << 12) - 1)
                .with_package_cores(cores - 1)
                .into_bits(),
            ebx: (u32::from(size.ways) - 1) << 22 | (LINE_BYTES - 1),
            ecx: ((size.sets() - 1) & 0xffff_ffff) as u32,
            edx: 0,
        }
    }
}

/// The associativity and line size of the L2 or L3, as leaf 80000006h encodes them.
fn outer_level(level: CacheLevel) -> u32 {
    let ways = match level.ways {
        ways @ ..=4 => ways.into(),
        5 => 4,
        6..=7 => 5,
        8..=15 => 6,
        16.. => 8,
    };
    ways << 12 | LINE_BYTES
}
