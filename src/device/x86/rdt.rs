//! Resource monitoring and L3 allocation: Intel's RDT (Software Developer's Manual, volume 3,
//! "Debug, Branch Profile, TSC, and Intel Resource Director Technology Features") and AMD's PQoS
//! (AMD64 Architecture Programmer's Manual, volume 2, chapter 19). They have the same registers, and
//! differ in the values that those refuse.

use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bitfield_struct::bitfield;
use serde::{Deserialize, Serialize};

use super::bank::gp_unless;
use super::package::Wiring;
use super::{Cpuid, Flaw, GP, Vendor};
use crate::device::{CacheGeometry, MAX_CLASSES, MAX_RMIDS, Outcome, SharedEvent};
use crate::lock::lock;

pub(crate) const QM_EVTSEL: u32 = 0xc8d;
pub(crate) const QM_CTR: u32 = 0xc8e;
pub(crate) const PQR_ASSOC: u32 = 0xc8f;
pub(crate) const L3_MASK: RangeInclusive<u32> = 0xc90..=0xc9f;
pub(super) const MSR_RANGE: RangeInclusive<u32> = QM_EVTSEL..=*L3_MASK.end();

const MONITORING_LEAF: u32 = 0xf;
const ALLOCATION_LEAF: u32 = 0x10;
/// The width of a bandwidth counter for which CPUID states no more.
const BASE_WIDTH: u8 = 24;

// QM_CTR.
pub(crate) const UNAVAILABLE: u64 = 1 << 62;
pub(crate) const ERROR: u64 = 1 << 63;

// QM_EVTSEL's events. With one node, all bandwidth is local.
pub(crate) const OCCUPANCY: u8 = 1;
pub(crate) const TOTAL_BANDWIDTH: u8 = 2;
pub(crate) const LOCAL_BANDWIDTH: u8 = 3;

#[bitfield(u64)]
pub(crate) struct QmEvtSel {
    pub event: u8,
    #[bits(24)]
    reserved_low: u32,
    #[bits(10)]
    pub rmid: u16,
    #[bits(22)]
    reserved_high: u32,
}

impl QmEvtSel {
    /// What the register holds after a write of `value`, unless that raises #GP. Intel takes an
    /// RMID out of range, and reports it in QM_CTR.
    pub(crate) fn accept(value: u64, config: &RdtConfig, vendor: Vendor) -> Option<Self> {
        Self::defined(value).filter(|it| vendor == Vendor::Intel || it.rmid() < config.rmids)
    }

    fn defined(value: u64) -> Option<Self> {
        Some(Self::from_bits(value)).filter(|it| it.reserved_low() | it.reserved_high() == 0)
    }
}

/// The sizes of resource monitoring and allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RdtConfig {
    /// How many RMIDs there are.
    pub rmids: u16,
    /// The width of the bandwidth counters.
    pub counter_bits: u8,
    /// The bytes that one count stands for.
    pub unit_bytes: u32,
    /// How many classes of service have an L3 mask. With none, there is no allocation.
    #[serde(default)]
    pub classes: u8,
}

impl RdtConfig {
    pub(super) fn check(&self) -> Result<(), Flaw> {
        if !(1..=MAX_RMIDS).contains(&self.rmids.into()) {
            return Err(("x86.rdt.rmids", "must be from 1 to 1024"));
        }
        if !(BASE_WIDTH..=62).contains(&self.counter_bits) {
            return Err(("x86.rdt.counter_bits", "must be from 24 to 62"));
        }
        if self.lines_per_unit() * CacheGeometry::LINE_BYTES != u64::from(self.unit_bytes) {
            return Err(("x86.rdt.unit_bytes", "must be a positive multiple of 64"));
        }
        if usize::from(self.classes) > MAX_CLASSES {
            return Err(("x86.rdt.classes", "must be from 0 to 16"));
        }
        Ok(())
    }

    pub(crate) fn lines_per_unit(&self) -> u64 {
        (u64::from(self.unit_bytes) / CacheGeometry::LINE_BYTES).max(1)
    }

    pub(super) fn cpuid_leaves(&self) -> impl Iterator<Item = (u32, u32)> + use<> {
        let allocation = [(ALLOCATION_LEAF, 0), (ALLOCATION_LEAF, 1)];
        let allocation = (self.classes > 0).then_some(allocation);
        [(7, 0), (MONITORING_LEAF, 0), (MONITORING_LEAF, 1)]
            .into_iter()
            .chain(allocation.into_iter().flatten())
    }

    /// Amends an answer for a machine whose L3 has that many `ways`.
    pub(super) fn cpuid(&self, ways: u8, leaf: u32, subleaf: u32, answer: &mut Cpuid) {
        const MONITORING: u32 = 1 << 12;
        const ALLOCATION: u32 = 1 << 15;
        /// In the masks of resources.
        const L3: u32 = 1 << 1;
        const ALL_THREE_EVENTS: u32 = 0b111;

        let (last_rmid, allocates) = (u32::from(self.rmids) - 1, self.classes > 0);
        let [eax, ebx, ecx, edx] = match (leaf, subleaf) {
            (7, 0) => {
                answer.ebx &= !ALLOCATION;
                answer.ebx |= MONITORING | if allocates { ALLOCATION } else { 0 };
                return;
            }
            (MONITORING_LEAF, 0) => [0, last_rmid, 0, L3],
            (MONITORING_LEAF, 1) => {
                let extra_bits = (self.counter_bits - BASE_WIDTH).into();
                [extra_bits, self.unit_bytes, last_rmid, ALL_THREE_EVENTS]
            }
            (ALLOCATION_LEAF, 0) if allocates => [0, L3, 0, 0],
            (ALLOCATION_LEAF, 1) if allocates => {
                [u32::from(ways) - 1, 0, 0, u32::from(self.classes) - 1]
            }
            (MONITORING_LEAF | ALLOCATION_LEAF, _) => [0; 4],
            _ => return,
        };
        *answer = Cpuid { eax, ebx, ecx, edx };
    }
}

/// The registers of which each vCPU has its own.
#[derive(Default)]
pub(super) struct ThreadRegisters {
    pqr_assoc: u64,
    qm_evtsel: QmEvtSel,
}

#[cfg(feature = "snapshot")]
impl ThreadRegisters {
    /// A snapshot may hold an RMID out of range for either vendor. It only makes QM_CTR an error.
    pub fn restore_qm_evtsel(&mut self, value: u64) -> Outcome<()> {
        let select = QmEvtSel::defined(value);
        select
            .map_or(Outcome::Raise(GP), Outcome::Done)
            .map(|select| self.qm_evtsel = select)
    }
}

/// An RMID's bandwidth counter, in lines.
#[derive(Clone, Copy, Default)]
struct Bandwidth {
    /// What it is ahead of the source's total, having been restored.
    carried: u64,
    /// Its last known value, once the guest has read it.
    last: Option<u64>,
}

/// The part that a package's vCPUs share.
pub(super) struct Rdt {
    // Configuration.
    config: RdtConfig,
    vendor: Vendor,
    all_ways: u16,

    // Glue.
    in_use: AtomicBool,

    // Guest-visible state.
    masks: Mutex<Box<[u16]>>,
    bandwidth: Mutex<Box<[Bandwidth]>>,
}

impl Rdt {
    pub fn new(config: RdtConfig, vendor: Vendor, ways: u8) -> Self {
        let all_ways = !u16::MAX.unbounded_shl(ways.into());
        Self {
            config,
            vendor,
            all_ways,
            in_use: AtomicBool::new(false),
            masks: Mutex::new(vec![all_ways; config.classes.into()].into()),
            bandwidth: Mutex::new(vec![Bandwidth::default(); config.rmids.into()].into()),
        }
    }

    pub fn reset(&self, wiring: &Wiring) {
        self.in_use.store(false, Relaxed);
        for class in 0..self.config.classes {
            self.allocate(class, self.all_ways, wiring);
        }
    }

    /// Whether the guest has begun to monitor or allocate. No register says when it has finished:
    /// lines keep their RMID, and are evicted, while no vCPU uses it.
    pub fn in_use(&self) -> bool {
        self.in_use.load(Relaxed)
    }

    pub fn rdmsr(&self, thread: &ThreadRegisters, msr: u32, wiring: &Wiring) -> Outcome<u64> {
        match msr {
            QM_EVTSEL => Outcome::Done(thread.qm_evtsel.into_bits()),
            QM_CTR => Outcome::Done(self.count(thread.qm_evtsel, wiring)),
            PQR_ASSOC => Outcome::Done(thread.pqr_assoc),
            _ => (self.class_of(msr)).map(|class| lock(&self.masks)[usize::from(class)].into()),
        }
    }

    pub fn wrmsr(
        &self,
        (vcpu, thread): (usize, &mut ThreadRegisters),
        msr: u32,
        value: u64,
        wiring: &Wiring,
    ) -> Outcome<()> {
        match msr {
            QM_EVTSEL => QmEvtSel::accept(value, &self.config, self.vendor)
                .map_or(Outcome::Raise(GP), Outcome::Done)
                .map(|select| thread.qm_evtsel = select),
            QM_CTR => Outcome::Raise(GP),
            PQR_ASSOC => match (
                u16::try_from(value & 0xffff_ffff),
                u8::try_from(value >> 32),
            ) {
                (Ok(rmid), Ok(class))
                    if rmid < self.config.rmids && class < self.config.classes.max(1) =>
                {
                    if std::mem::replace(&mut thread.pqr_assoc, value) != value {
                        self.in_use.store(true, Relaxed);
                        wiring.source.associate(vcpu, rmid, class);
                    }
                    Outcome::Done(())
                }
                _ => Outcome::Raise(GP),
            },
            _ => self.class_of(msr).and_then(|class| {
                (self.ways_of(value)).map(|ways| self.allocate(class, ways, wiring))
            }),
        }
    }

    /// The ways that a write of `mask` allows. Intel needs one run of them; AMD takes any or none.
    fn ways_of(&self, mask: u64) -> Outcome<u16> {
        let ways = (mask & 0xffff) as u16 & self.all_ways;
        let run = ways.unbounded_shr(ways.trailing_zeros());
        let one_run = u64::from(ways) == mask && run != 0 && run & run.wrapping_add(1) == 0;
        gp_unless(one_run || self.vendor == Vendor::Amd, ways)
    }

    /// The lines read from memory under `rmid`, which exists.
    fn traffic(&self, rmid: u16, wiring: &Wiring) -> Option<u64> {
        let counter = &mut lock(&self.bandwidth)[usize::from(rmid)];
        counter.last = Some(wiring.source.traffic(rmid)?.wrapping_add(counter.carried));
        counter.last
    }

    /// The class whose mask is in `msr`.
    fn class_of(&self, msr: u32) -> Outcome<u8> {
        if !L3_MASK.contains(&msr) {
            return Outcome::NotOurs;
        }
        let class = (msr & 0xf) as u8;
        gp_unless(class < self.config.classes, class)
    }

    fn allocate(&self, class: u8, ways: u16, wiring: &Wiring) {
        let mut masks = lock(&self.masks);
        if std::mem::replace(&mut masks[usize::from(class)], ways) != ways {
            wiring.source.allocate(class, ways);
        }
    }

    fn count(&self, select: QmEvtSel, wiring: &Wiring) -> u64 {
        let (source, rmid) = (&wiring.source, select.rmid());
        let (event, lines, width) = match select.event() {
            _ if rmid >= self.config.rmids => return ERROR,
            OCCUPANCY => (SharedEvent::L3Occupancy, source.occupancy(rmid), 62),
            TOTAL_BANDWIDTH | LOCAL_BANDWIDTH => (
                SharedEvent::MemoryBandwidth,
                self.traffic(rmid, wiring),
                self.config.counter_bits,
            ),
            _ => return ERROR,
        };
        self.in_use.store(true, Relaxed);
        wiring.note(event, lines.is_some());
        lines.map_or(UNAVAILABLE, |lines| {
            (lines / self.config.lines_per_unit()) & ((1 << width) - 1)
        })
    }
}

#[cfg(feature = "snapshot")]
impl Rdt {
    /// Each RMID whose bandwidth the guest has read, with its lines. Nobody could tell the others'
    /// from zero.
    pub fn bandwidth_read(&self, wiring: &Wiring) -> Vec<(u16, u64)> {
        let lines = |rmid| {
            let last = lock(&self.bandwidth)[usize::from(rmid)].last?;
            Some((rmid, self.traffic(rmid, wiring).unwrap_or(last)))
        };
        (0..self.config.rmids).filter_map(lines).collect()
    }

    /// Has the bandwidth of `rmid`, if there is that RMID, count on from `lines`.
    pub fn carry(&self, rmid: u16, lines: u64, wiring: &Wiring) -> Option<()> {
        let mut counters = lock(&self.bandwidth);
        let counter = counters.get_mut(usize::from(rmid))?;
        counter.carried = lines.wrapping_sub(wiring.source.traffic(rmid).unwrap_or(0));
        counter.last = Some(lines);
        Some(())
    }

    /// Sets [`Rdt::in_use`].
    pub fn set_in_use(&self, in_use: bool) {
        self.in_use.store(in_use, Relaxed);
    }
}
