//! Saving and restoring the arm64 PMUs.

use std::sync::Arc;

use super::{AppleConfig, Config, Level, Pmu, Pmuv3Config, SystemRegister};
use crate::device::saved::{Prompt, collect, flaw, name, named, narrow, replay};
use crate::device::unstarted::Unstarted;
use crate::device::{EventMap, Outcome, Source};
use crate::snapshot::{self, Error, Snapshot, hardware};

/// The level that reaches every register.
const LEVEL: Level = Level::El2;

/// The registers that hold a vCPU's state, each before those that act on it. Of a pair that sets
/// and clears bits, it is the one that sets.
fn registers() -> impl Iterator<Item = u32> {
    let pmevcntr_and_pmevtyper = (0..64).map(|index| [3, 14, 8 + index / 8, index % 8]);
    // PMCCNTR, PMSELR, PMUSERENR, PMOVSSET, PMINTENSET, PMCNTENSET and PMCR.
    let pmuv3 = [
        [3, 9, 13, 0],
        [3, 9, 12, 5],
        [3, 9, 14, 0],
        [3, 9, 14, 3],
        [0, 9, 14, 1],
        [3, 9, 12, 1],
        [3, 9, 12, 0],
    ];
    let pmc = (0..=10).map(|crm| [2, 15, crm, 0]);
    let pmesr_down_to_pmcr0 = (0..=6).rev().map(|crm| [1, 15, crm, 0]);
    let pmcr1_el12 = [1, 15, 7, 2];
    (pmevcntr_and_pmevtyper.chain(pmuv3))
        .chain(pmc.chain([pmcr1_el12]).chain(pmesr_down_to_pmcr0))
        .map(|[op1, crn, crm, op2]| SystemRegister::new(3, op1, crn, crm, op2).0.into())
}

fn register(number: u32) -> Option<SystemRegister> {
    number.try_into().ok().map(SystemRegister)
}

impl Pmu {
    /// The state of a vCPU that is not running. The back end fills in its own fields.
    pub fn save(&mut self, source: &mut dyn Source) -> snapshot::Vcpu {
        let (Some(model), source) = (&mut self.model, &mut Prompt(source)) else {
            return snapshot::Vcpu::default();
        };
        model.poll(source);
        let read = |number| Outcome::of(register(number), |it| model.mrs(it, LEVEL, source));
        snapshot::Vcpu {
            registers: collect(registers(), read),
            interrupt: self.asserted,
            cycle_divider: (model.divider()).map_or(0, |divider| (divider.value() & 0xff) as u32),
            ..Default::default()
        }
    }

    /// Has a PMU in its reset state, and with no seams yet, count on from `saved`.
    pub fn restored(
        mut self,
        saved: &snapshot::Vcpu,
        source: &mut dyn Source,
    ) -> Result<Self, Error> {
        replay(
            &saved.registers,
            &mut (&mut self, Prompt(source)),
            |(pmu, source), number, value| {
                Outcome::of(register(number), |it| pmu.msr(it, value, LEVEL, source))
            },
            |(pmu, source), number| Outcome::of(register(number), |it| pmu.mrs(it, LEVEL, source)),
        )?;
        let cycles = saved.cycle_divider;
        let divider = self.model.as_mut().and_then(|model| model.divider());
        if divider.map_or(cycles != 0, |divider| divider.add(cycles.into()) != 0) {
            return Err(Error::invalid(format!("no divider holds {cycles} cycles")));
        }
        (self.requested, self.asserted) = (saved.interrupt, saved.interrupt);
        Ok(self)
    }
}

impl Config {
    /// This hardware, without any changes to a kernel.
    pub fn save(&self) -> snapshot::Arm64 {
        snapshot::Arm64 {
            pmuv3: self.pmuv3.as_ref().map(|pmuv3| hardware::Pmuv3 {
                version: name(pmuv3.version),
                counters: pmuv3.counters.into(),
                events: pmuv3.events.save(),
            }),
            apple: self.apple.as_ref().map(|apple| hardware::Apple {
                core: name(apple.core),
                events: apple.events.save(),
            }),
            ..Default::default()
        }
    }

    /// The hardware of a snapshot, on which all of its vCPUs are sure to restore.
    pub fn restore(snapshot: &Snapshot) -> Result<Self, Error> {
        let saved = snapshot.arm64.as_ref().ok_or(Error::WrongArch)?;
        let pmuv3 = saved.pmuv3.as_ref().map(|pmuv3| {
            Ok(Pmuv3Config {
                version: named(&pmuv3.version)?,
                counters: narrow("counters", pmuv3.counters)?,
                events: EventMap::restore(&pmuv3.events)?,
            })
        });
        let apple = saved.apple.as_ref().map(|apple| {
            Ok(AppleConfig {
                core: named(&apple.core)?,
                events: EventMap::restore(&apple.events)?,
            })
        });
        let config = Self {
            pmuv3: pmuv3.transpose()?,
            apple: apple.transpose()?,
        };
        config.check().map_err(flaw)?;

        // A rehearsal, on devices that are connected to nothing.
        let tally = Arc::default();
        for vcpu in &snapshot.vcpus {
            Pmu::new(&config, Arc::clone(&tally)).restored(vcpu, &mut Unstarted)?;
        }
        Ok(config)
    }
}
