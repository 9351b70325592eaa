//! The rules of Arm's PMUv3 and of Apple's core PMU.

use super::decode::{self, Decoded};
use super::overflow::Owed;
use super::{Rule, Rules, Scene};
use crate::device::arm64::apple::{self, PMCR0_ENABLE, PMCR0_PMI_ENABLE, Pmcr0, per_counter};
use crate::device::arm64::pmuv3::{self, Bits, CYCLE, Pmcr};
use crate::device::arm64::{Config, SystemRegister};
use crate::device::{Access, Outcome, Register};

pub struct Arm64 {
    /// PMUv3's event counters.
    counters: Option<usize>,
    /// The bit at which Apple's counters overflow.
    overflow_bit: Option<u32>,
    owed: Owed,
    pminten: u64,
    pmselr: usize,
}

impl Arm64 {
    pub fn new(config: &Config) -> Self {
        Self {
            counters: config.pmuv3.as_ref().map(|pmuv3| pmuv3.counters.into()),
            overflow_bit: config.apple.as_ref().map(|it| it.core.overflow_bit()),
            owed: Owed::default(),
            pminten: 0,
            pmselr: 0,
        }
    }

    fn pmuv3(
        &mut self,
        encoding: SystemRegister,
        access: &Access,
        scene: &mut Scene,
    ) -> Option<()> {
        use pmuv3::Register::{Clear, Count, Pmselr, Pmxevcntr, Pmxevtyper, Set, Type};

        let (counters, register) = (self.counters?, pmuv3::Register::decode(encoding)?);
        let missing: Option<usize> = match register {
            Count(CYCLE) | Type(CYCLE) => None,
            Count(index) | Type(index) => Some(index),
            Pmxevtyper if self.pmselr == CYCLE => None,
            Pmxevcntr | Pmxevtyper => Some(self.pmselr),
            _ => None,
        };
        if let Some(index) = missing.filter(|index| *index >= counters) {
            let name: String = self.decode(access).name;
            let detail = format!("{name} reached counter {index}, but PMCR_EL0.N is {counters}");
            scene.broke(Rule::UnimplementedCounter, detail);
        }
        let Outcome::Done(value) = access.outcome else {
            return None;
        };
        match (register, access.written.is_some()) {
            (Pmselr, true) => self.pmselr = (value & 31) as usize,
            (Set(Bits::Pminten), true) => self.pminten |= value,
            (Clear(Bits::Pminten), true) => self.pminten &= !value,
            (Set(Bits::Pmovs) | Clear(Bits::Pmovs), false) => self.owed.read(value & self.pminten),
            (Clear(Bits::Pmovs), true) => self.owed.settle(value),
            (pmuv3::Register::Pmcr, true) if Pmcr::from_bits(value).e() => {
                let owed: u64 = self.owed.resume(self.pminten)?;
                let detail = format!("PMCR_EL0.E was set with overflow flags {owed:#x} still set");
                scene.broke(Rule::ArmOverflowNotAcked, detail);
            }
            _ => {}
        }
        Some(())
    }

    fn apple(
        &mut self,
        encoding: SystemRegister,
        access: &Access,
        scene: &mut Scene,
    ) -> Option<()> {
        let (overflow_bit, Outcome::Done(value)) = (self.overflow_bit?, access.outcome) else {
            return None;
        };
        match (apple::Register::decode(encoding)?, access.written.is_some()) {
            (apple::Register::Pmsr, false) => self.owed.read(value),
            (apple::Register::Pmc(index), true) if value >> overflow_bit & 1 == 0 => {
                self.owed.settle(1 << index);
            }
            // With IACT still set, the handler has not finished.
            (apple::Register::Pmcr0, true)
                if Pmcr0::from_bits(value).imode() != 0 && !Pmcr0::from_bits(value).iact() =>
            {
                let armed = per_counter(value, PMCR0_ENABLE) & per_counter(value, PMCR0_PMI_ENABLE);
                let owed: u64 = self.owed.resume(armed.into())?;
                let detail =
                    format!("PMCR0 enabled the interrupt with PMSR bits {owed:#x} still set");
                scene.broke(Rule::PmsrNotCleared, detail);
            }
            _ => {}
        }
        Some(())
    }
}

impl Rules for Arm64 {
    fn access(&mut self, access: &Access, scene: &mut Scene) {
        if let Register::System(encoding) = access.register {
            self.pmuv3(encoding, access, scene);
            self.apple(encoding, access, scene);
        }
    }

    fn interrupt(&mut self) {
        self.owed.interrupt();
    }

    fn decode(&self, access: &Access) -> Decoded {
        decode::arm64(access.register, self.pmselr)
    }
}
