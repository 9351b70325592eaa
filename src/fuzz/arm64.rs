//! A guest of the arm64 PMUs.

use std::sync::{Arc, LazyLock};

use super::twins::{Cpu, Machine, Twins};
use super::{Input, profiles};
use crate::check::Monitor;
use crate::device::arm64::{Config, Level, Pmu, SystemRegister};
use crate::device::{Demand, Modes, Outcome, Seams, Tally};
use crate::profile::Profile;
use crate::snapshot::{self, Error, Snapshot};

pub static PMUV3: LazyLock<Vec<Snapshot>> = LazyLock::new(|| {
    hardware(&[
        "arm-pmuv3",
        "arm-pmuv3 arm64.pmuv3.version=v3.0 arm64.pmuv3.counters=31",
        "arm-pmuv3 arm64.pmuv3.version=v3.4 arm64.pmuv3.counters=3",
        "arm-pmuv3 arm64.pmuv3.version=v3.1 arm64.pmuv3.counters=0",
    ])
});
pub static APPLE: LazyLock<Vec<Snapshot>> = LazyLock::new(|| hardware(&["apple-m1", "apple-m2"]));

/// Arm's PMUv3. Returns the interrupts.
pub fn pmuv3(bytes: &[u8]) -> u64 {
    let input = &mut Input::new(bytes);
    Twins::<Arm64>::play(input.pick(&PMUV3), input)
}

/// Apple's PMU. Returns the interrupts.
pub fn apple(bytes: &[u8]) -> u64 {
    let input = &mut Input::new(bytes);
    Twins::<Arm64>::play(input.pick(&APPLE), input)
}

fn hardware(lines: &[&str]) -> Vec<Snapshot> {
    let save = |Profile { arm64, .. }| {
        let saved = Snapshot {
            arm64: Some(arm64.save()),
            ..Snapshot::default()
        };
        assert_eq!(Config::restore(&saved), Ok(arm64));
        saved
    };
    profiles(lines).into_iter().map(save).collect()
}

/// An `MSR` of the value, or without one an `MRS`.
#[derive(Debug)]
pub struct Action(SystemRegister, Level, Option<u64>);

pub struct Arm64 {
    config: Config,
    pmus: Vec<Pmu>,
    /// The level of each vCPU's line.
    lines: Vec<bool>,
}

impl Arm64 {
    /// Mostly the PMU's registers, and their neighbours.
    fn register(&self, input: &mut Input) -> SystemRegister {
        let mut field = |last: u16| input.up_to(last);
        let [op1, crn, crm, op2] = match (field(15), self.config.apple.is_some()) {
            (..6, false) => [3, 9, 12, field(5)],
            (6..8, false) => [3, 9, 13 + field(1), field(3)],
            (8..10, false) => [0, 9, 14, 1 + field(1)],
            (10..13, false) => [3, 14, 8 + 4 * field(1), field(3)],
            (13, false) => [3, 14, 8 + field(7), field(7)],
            (14, false) => [3 * field(1), 9, 12 + field(2), field(7)],
            (..6, true) => [1, 15, field(1), 0],
            (6..8, true) => [1, 15, 5 + field(1), 0],
            (8..13, true) => [2, 15, field(11), 0],
            (13..15, true) => [1, 15, field(15), 2 * field(1)],
            _ => [field(7), field(15), field(15), field(7)],
        };
        SystemRegister::new(3, op1, crn, crm, op2)
    }

    fn value(&self, input: &mut Input) -> u64 {
        /// SW_INCR, CHAIN, and the events that the source has.
        const PMUV3_EVENTS: [u64; 5] = [0x00, 0x1e, 0x08, 0x11, 0x21];
        const APPLE_EVENTS: [u64; 3] = [0x8c8c_0202, 0x028d_8c8d, 0xcb8c_0100];

        match (input.up_to(7_u8), self.config.apple.is_some()) {
            (0, _) => input.any(),
            (1, _) => input.magnitude(64),
            (2 | 3, false) => input.near_overflow(&[32, 32, 64]),
            (4 | 5, false) => input.magnitude(8) | input.up_to(1) << 31,
            (_, false) => input.pick(&PMUV3_EVENTS) | input.magnitude(5) << 27,
            (2..5, true) => input.near_overflow(&[47, 48, 63, 64]),
            (5, true) => *input.pick(&APPLE_EVENTS),
            (_, true) => input.any::<u32>().into(),
        }
    }
}

impl Machine for Arm64 {
    type Action = Action;

    const MODES: Modes = Modes::USER.union(Modes::KERNEL).union(Modes::HYPERVISOR);

    fn restore(
        saved: &Snapshot,
        cpus: &mut [Cpu],
        tally: &Arc<Tally>,
        _: Option<&Self>,
    ) -> Result<Self, Error> {
        let config = Config::restore(saved)?;
        let restore = |(saved, cpu): (_, &mut Cpu)| {
            let pmu = Pmu::new(&config, Arc::clone(tally));
            pmu.restored(saved, cpu).expect("rehearsed")
        };
        Ok(Self {
            pmus: saved.vcpus.iter().zip(cpus).map(restore).collect(),
            lines: saved.vcpus.iter().map(|vcpu| vcpu.interrupt).collect(),
            config,
        })
    }

    fn save(&mut self, cpus: &mut [Cpu]) -> Snapshot {
        let save = |(id, (pmu, cpu)): (u32, (&mut Pmu, &mut Cpu))| snapshot::Vcpu {
            id,
            ..pmu.save(cpu)
        };
        Snapshot {
            vcpus: ((0..).zip(self.pmus.iter_mut().zip(cpus)).map(save)).collect(),
            arm64: Some(self.config.save()),
            ..Snapshot::default()
        }
    }

    fn observe(&mut self, monitor: &Arc<Monitor>) {
        for (vcpu, pmu) in self.pmus.iter_mut().enumerate() {
            pmu.seams.observer = Some(monitor.arm64(vcpu, &self.config));
        }
    }

    fn seams(&mut self, vcpu: usize) -> &mut Seams {
        &mut self.pmus[vcpu].seams
    }

    fn choose(&self, input: &mut Input) -> Action {
        let level = *input.pick(&[Level::El1, Level::El1, Level::El2, Level::El0]);
        let written = (!input.one_in(4)).then(|| self.value(input));
        Action(self.register(input), level, written)
    }

    fn perform(&mut self, vcpu: usize, action: &Action, cpu: &mut Cpu) -> Outcome<u64> {
        let (pmu, &Action(register, level, written)) = (&mut self.pmus[vcpu], action);
        let outcome = match written {
            Some(value) => pmu.msr(register, value, level, cpu).map(|()| 0),
            None => pmu.mrs(register, level, cpu),
        };
        assert_eq!(outcome != Outcome::NotOurs, self.config.owns(register));
        outcome
    }

    fn poll(&mut self, vcpu: usize, cpu: &mut Cpu) {
        self.pmus[vcpu].poll(cpu);
    }

    fn demands(&self, vcpu: usize) -> Vec<Demand> {
        self.pmus[vcpu].demands().collect()
    }

    fn interrupt(&mut self, vcpu: usize) -> (bool, bool) {
        let level = self.pmus[vcpu].interrupt_level();
        let was_high = std::mem::replace(&mut self.lines[vcpu], level);
        (level, level && !was_high)
    }
}
