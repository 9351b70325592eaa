//! The rules of the x86 PMUs and of resource monitoring.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::decode::{self, Decoded};
use super::overflow::Owed;
use super::{Rule, Rules, Scene};
use crate::device::x86::amd_core::{self as amd, PerfEvtSel};
use crate::device::x86::rdt::{self, QmEvtSel};
use crate::device::x86::{Config, Package, amd_uncore, intel_core as intel};
use crate::device::{Access, Outcome, Register};
use crate::lock::lock;

/// The bits of Intel's global status that are counters'.
const INTEL_COUNTERS: u64 = (1 << 48) - 1;

/// The true count at each bandwidth counter's last read, by package, RMID and event. Any vCPU of
/// the package may make the next.
pub type Readings = Arc<Mutex<HashMap<(usize, u16, u8), u64>>>;

pub struct X86 {
    config: Config,
    package: Arc<Package>,
    readings: Readings,
    owed: Owed,
    /// What the global status last read as.
    status: u64,
    /// AMD's counters that are enabled in their own PerfEvtSel.
    amd_enabled: u64,
    qm_evtsel: QmEvtSel,
}

impl X86 {
    pub fn new(config: &Config, package: &Arc<Package>, readings: &Readings) -> Self {
        Self {
            config: config.clone(),
            package: Arc::clone(package),
            readings: Arc::clone(readings),
            owed: Owed::default(),
            status: 0,
            amd_enabled: 0,
            qm_evtsel: QmEvtSel::new(),
        }
    }

    fn read(&mut self, msr: u32, value: u64, scene: &mut Scene) {
        match msr {
            // Linux leaves the bit of a counter that it has stopped, and warns of that itself.
            amd::GLOBAL_STATUS => self.owed.read(value & self.amd_enabled),
            intel::GLOBAL_STATUS => {
                self.status = value;
                self.owed.read(value & INTEL_COUNTERS);
            }
            rdt::QM_CTR => _ = self.read_bandwidth(scene),
            _ => {}
        }
    }

    fn write(&mut self, msr: u32, value: u64, scene: &mut Scene) {
        match msr {
            // Linux writes ones to all the bits of AMD's that it has no reason to keep.
            amd::GLOBAL_STATUS_CLR | intel::GLOBAL_STATUS_RESET => self.owed.settle(value),
            amd::GLOBAL_CTL | intel::GLOBAL_CTRL => {
                if let Some(owed) = self.owed.resume(value) {
                    let detail =
                        format!("counters were enabled with status bits {owed:#x} still set");
                    scene.broke(Rule::X86OverflowNotAcked, detail);
                }
            }
            rdt::QM_EVTSEL => self.qm_evtsel = QmEvtSel::from_bits(value),
            _ if amd_uncore::L3.contains(&msr) && msr & 1 == 0 => self.select_l3(msr, value, scene),
            _ => {}
        }
        // AMD's core ignores reserved bits, so nothing else tells of them.
        let defined: u64 = if let Some(amd::Msr::PerfEvtSel(index)) = amd::Msr::at(msr) {
            let enabled = u64::from(PerfEvtSel::from_bits(value).en());
            self.amd_enabled = self.amd_enabled & !(1 << index) | enabled << index;
            PerfEvtSel::DEFINED
        } else if let (amd::GLOBAL_CTL, Some(core)) = (msr, &self.config.amd_core) {
            !u64::MAX.unbounded_shl(core.counters.into())
        } else {
            return;
        };
        if value & !defined != 0 {
            let (name, reserved) = (self.name(msr), value & !defined);
            let detail =
                format!("{value:#x} was written to {name}, in which {reserved:#x} is reserved");
            scene.broke(Rule::ReservedBits, detail);
        }
    }

    /// A write raised #GP. Drivers probe for registers and features that way, which is no offence.
    fn refused(&mut self, msr: u32, value: u64, scene: &mut Scene) {
        let general = (self.config.intel_core.as_ref()).map_or(0, |core| core.counters.into());
        let offends = match msr {
            intel::FIXED_CTR_CTRL | intel::GLOBAL_CTRL | intel::GLOBAL_STATUS_SET => true,
            rdt::QM_EVTSEL | rdt::PQR_ASSOC => true,
            // A driver may echo whatever the status held.
            intel::GLOBAL_STATUS_RESET => {
                self.owed.settle(value);
                value & !self.status != 0
            }
            _ => {
                let mut banks = [intel::PERFEVTSEL, intel::A_PMC].into_iter();
                intel::FIXED_CTR.contains(&msr)
                    || banks.any(|bank| msr.wrapping_sub(*bank.start()) < general)
            }
        };
        if offends {
            let detail = format!("writing {value:#x} to {} raised #GP", self.name(msr));
            scene.broke(Rule::ReservedBits, detail);
        }
    }

    fn select_l3(&self, msr: u32, control: u64, scene: &mut Scene) {
        let Some(layout) = self.config.amd_uncore.as_ref().map(|it| it.l3_layout) else {
            return;
        };
        let mut threads = (0..8).flat_map(|core| [(core, 0), (core, 1)]);
        let missing = match () {
            () if control & amd_uncore::ENABLE == 0 => return,
            () if !threads.all(|thread| layout.selects(control, thread)) => "threads",
            () if layout.lanes(control) != u16::MAX => "slices",
            () => return,
        };
        let detail = format!(
            "{control:#x} in {} leaves out some {missing}",
            self.name(msr)
        );
        scene.broke(Rule::L3NarrowMask, detail);
    }

    fn read_bandwidth(&self, scene: &mut Scene) -> Option<()> {
        let (config, rmid, event) = (
            self.config.rdt?,
            self.qm_evtsel.rmid(),
            self.qm_evtsel.event(),
        );
        // RMID 0 gets all the traffic while nobody monitors, so a gap in its reads proves nothing.
        if !(1..config.rmids).contains(&rmid)
            || ![rdt::TOTAL_BANDWIDTH, rdt::LOCAL_BANDWIDTH].contains(&event)
        {
            return None;
        }
        let now: u64 = self.package.source().traffic(rmid)? / config.lines_per_unit();
        let key = (Arc::as_ptr(&self.package).addr(), rmid, event);
        let advance: u64 = now.saturating_sub(lock(&self.readings).insert(key, now)?);
        let width: u8 = config.counter_bits;
        (advance >> width != 0).then(|| {
            let detail = format!(
                "event {event} of RMID {rmid} advanced by {advance} between reads, but has {width} bits"
            );
            scene.broke(Rule::MbmWrapMissed, detail);
        })
    }

    fn name(&self, msr: u32) -> String {
        decode::x86(Register::Msr(msr), &self.config).name
    }
}

impl Rules for X86 {
    fn access(&mut self, access: &Access, scene: &mut Scene) {
        let Register::Msr(msr) = access.register else {
            return;
        };
        match (access.written, access.outcome) {
            (None, Outcome::Done(value)) => self.read(msr, value, scene),
            (Some(value), Outcome::Done(_)) => self.write(msr, value, scene),
            (Some(value), Outcome::Raise(_)) if !scene.perturbed => self.refused(msr, value, scene),
            _ => {}
        }
    }

    fn interrupt(&mut self) {
        self.owed.interrupt();
    }

    fn decode(&self, access: &Access) -> Decoded {
        decode::x86(access.register, &self.config)
    }
}
