//! Faults of resource monitoring, which all alter what QM_CTR reads.

use super::dice::Dice;
use super::x86::near_saturation;
use crate::device::x86::rdt::{self, ERROR, OCCUPANCY, QmEvtSel, UNAVAILABLE};
use crate::device::x86::{RdtConfig, Vendor};
use crate::device::{Perturbation, Register};
use crate::profile::Profile;

const QM_EVTSEL: Register = Register::Msr(rdt::QM_EVTSEL);
const QM_CTR: Register = Register::Msr(rdt::QM_CTR);
const PQR_ASSOC: Register = Register::Msr(rdt::PQR_ASSOC);

const RMID: u64 = 0x3ff;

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
    /// A profile may have only the memory controllers, which [`Kind::NearWrap`] also fits.
    config: Option<RdtConfig>,
    vendor: Vendor,
    /// This vCPU's QM_EVTSEL.
    select: QmEvtSel,
}

impl Monitor {
    pub fn boxed(kind: Kind, dice: Dice, profile: &Profile) -> Box<dyn Perturbation> {
        Box::new(Self {
            kind,
            dice,
            config: profile.x86.rdt,
            vendor: profile.x86.vendor(),
            select: QmEvtSel::new(),
        })
    }
}

impl Perturbation for Monitor {
    fn read(&mut self, register: Register, count: u64) -> u64 {
        let is_count = register == QM_CTR && count & (UNAVAILABLE | ERROR) == 0;
        let Some(config) = self.config.filter(|_| is_count) else {
            return count;
        };
        let (dice, is_occupancy) = (&mut self.dice, self.select.event() == OCCUPANCY);
        let (select, counter_mask) = (self.select.into_bits(), (1 << config.counter_bits) - 1);
        match self.kind {
            Kind::Error if dice.strikes_one_in(dice.value) => ERROR,
            Kind::NearWrap if !is_occupancy => {
                dice.strike();
                count.wrapping_sub(dice.value) & counter_mask
            }
            Kind::Unavailable if !is_occupancy => {
                if dice.strikes_one_in(dice.value) {
                    dice.notes().insert(select, count);
                    return UNAVAILABLE;
                }
                let restart: u64 = dice.notes().get(&select).copied().unwrap_or(0);
                count.wrapping_sub(restart) & counter_mask
            }
            Kind::StickyOccupancy
                if is_occupancy && dice.notes().contains_key(&self.select.rmid().into()) =>
            {
                dice.strike();
                count.max((dice.value << 10).div_ceil(config.unit_bytes.into()))
            }
            _ => count,
        }
    }

    fn write(&mut self, register: Register, value: u64) -> u64 {
        match (register, self.kind) {
            (QM_EVTSEL, _) => {
                let accept = |config| QmEvtSel::accept(value, config, self.vendor);
                self.select = self.config.as_ref().and_then(accept).unwrap_or(self.select);
            }
            (PQR_ASSOC, Kind::StickyOccupancy) => drop(self.dice.notes().insert(value & RMID, 0)),
            (_, Kind::NearWrap) => return near_saturation(&self.dice, register, value),
            _ => {}
        }
        value
    }
}
