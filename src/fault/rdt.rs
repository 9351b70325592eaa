//! Faults of resource monitoring, which all alter what QM_CTR reads.

use super::dice::Dice;
use super::x86::near_saturation;
use crate::device::x86::rdt;
use crate::device::{CacheGeometry, Perturbation, Register};
use crate::profile::Profile;

const QM_EVTSEL: Register = Register::Msr(rdt::QM_EVTSEL);
const QM_CTR: Register = Register::Msr(rdt::QM_CTR);
const PQR_ASSOC: Register = Register::Msr(rdt::PQR_ASSOC);

const RMID: u64 = 0x3ff;
const EVENT: u64 = 0xff;
const OCCUPANCY: u64 = 1;
const UNAVAILABLE: u64 = 1 << 62;
const ERROR: u64 = 1 << 63;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    NearWrap,
    /// Notes the count at which each counter last restarted.
    Unavailable,
    Error,
    /// Notes the RMIDs that have been used.
    StickyOccupancy,
}

pub struct Monitor {
    kind: Kind,
    dice: Dice,
    counter_mask: u64,
    unit_bytes: u64,
    /// This vCPU's QM_EVTSEL.
    select: u64,
}

impl Monitor {
    pub fn boxed(kind: Kind, dice: Dice, profile: &Profile) -> Box<dyn Perturbation> {
        let rdt = profile.x86.rdt;
        Box::new(Self {
            kind,
            dice,
            counter_mask: rdt.map_or(0, |rdt| (1 << rdt.counter_bits) - 1),
            unit_bytes: rdt.map_or(CacheGeometry::LINE_BYTES, |rdt| rdt.unit_bytes.into()),
            select: 0,
        })
    }
}

impl Perturbation for Monitor {
    fn read(&mut self, register: Register, count: u64) -> u64 {
        if register != QM_CTR || count & (UNAVAILABLE | ERROR) != 0 {
            return count;
        }
        let (dice, is_occupancy) = (&mut self.dice, self.select & EVENT == OCCUPANCY);
        match self.kind {
            Kind::Error if dice.strikes_one_in(dice.value) => ERROR,
            Kind::NearWrap if !is_occupancy => {
                dice.strike();
                count.wrapping_sub(dice.value) & self.counter_mask
            }
            Kind::Unavailable if !is_occupancy => {
                if dice.strikes_one_in(dice.value) {
                    dice.notes().insert(self.select, count);
                    return UNAVAILABLE;
                }
                let restart: u64 = dice.notes().get(&self.select).copied().unwrap_or(0);
                count.wrapping_sub(restart) & self.counter_mask
            }
            Kind::StickyOccupancy
                if is_occupancy && dice.notes().contains_key(&(self.select >> 32)) =>
            {
                dice.strike();
                count.max((dice.value << 10).div_ceil(self.unit_bytes))
            }
            _ => count,
        }
    }

    fn write(&mut self, register: Register, value: u64) -> u64 {
        match (register, self.kind) {
            // The device refuses a write with any other bit.
            (QM_EVTSEL, _) if value & !(RMID << 32 | EVENT) == 0 => self.select = value,
            (PQR_ASSOC, Kind::StickyOccupancy) => drop(self.dice.notes().insert(value & RMID, 0)),
            (_, Kind::NearWrap) => return near_saturation(&self.dice, register, value),
            _ => {}
        }
        value
    }
}
