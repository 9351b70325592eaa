//! Two copies of a machine, which their guest must not be able to tell apart.
//!
//! The steady one is polled all the time, is watched by the rules, and is spared each write that
//! the other refused. The restless one is polled only at its deadlines, and is now and then saved,
//! and restored on sources whose totals have other origins.

use std::fmt::Debug;
use std::sync::Arc;

use super::Input;
use crate::check::Monitor;
use crate::device::testing::Work;
use crate::device::{
    Demand, Event, Modes, Outcome, Provenance, Report, Seams, Selection, Site, Source, Tally,
};
use crate::snapshot::{Error, Snapshot};

/// The most vCPUs that run.
pub const VCPUS: usize = 4;
const MOST_STEPS: usize = 512;
/// The longest run, in bits. It overflows a 48-bit counter, but no number of steps wraps a total.
const LONGEST_RUN: u32 = 50;
/// How often one step may ask for a total: a few times for each of 32 counters.
const MOST_READS: usize = 256;

/// A vCPU's source, which notes how much it is used.
#[derive(Clone, Default)]
pub struct Cpu {
    work: Work,
    reads: usize,
}

impl Source for Cpu {
    fn provenance(&self, event: Event) -> Provenance {
        self.work.provenance(event)
    }

    fn total(&mut self, selection: Selection) -> u64 {
        self.reads += 1;
        assert!(self.reads <= MOST_READS, "one step does too much work");
        self.work.total(selection)
    }

    fn defer_overflow(&mut self) -> bool {
        self.work.defer_overflow()
    }
}

/// The devices of one architecture.
pub trait Machine: Sized {
    /// Something that a vCPU does.
    type Action: Debug;

    /// The modes that the architecture has.
    const MODES: Modes;

    /// The vCPUs of `saved` for which there are `cpus`, on the shared sources of the `old` machine.
    /// Only a refusal before any source is touched is an error.
    fn restore(
        saved: &Snapshot,
        cpus: &mut [Cpu],
        tally: &Arc<Tally>,
        old: Option<&Self>,
    ) -> Result<Self, Error>;

    fn save(&mut self, cpus: &mut [Cpu]) -> Snapshot;

    fn observe(&mut self, monitor: &Arc<Monitor>);

    fn seams(&mut self, vcpu: usize) -> &mut Seams;

    fn choose(&self, input: &mut Input) -> Self::Action;

    fn perform(&mut self, vcpu: usize, action: &Self::Action, cpu: &mut Cpu) -> Outcome<u64>;

    fn poll(&mut self, vcpu: usize, cpu: &mut Cpu);

    fn demands(&self, vcpu: usize) -> Vec<Demand>;

    /// The state of the interrupt, and whether the device has just raised it.
    fn interrupt(&mut self, vcpu: usize) -> (bool, bool);
}

struct Twin<M> {
    machine: M,
    cpus: Vec<Cpu>,
    tally: Arc<Tally>,
    /// The account of the machines that it was restored from.
    earlier: Report,
}

impl<M: Machine> Twin<M> {
    fn restore(saved: &Snapshot, mut cpus: Vec<Cpu>, old: Option<&M>) -> Result<Self, Error> {
        let tally = Arc::default();
        Ok(Self {
            earlier: Report::restore(saved)?,
            machine: M::restore(saved, &mut cpus, &tally, old)?,
            cpus,
            tally,
        })
    }

    fn report(&self) -> Report {
        let mut report = self.tally.report();
        report.follow(&self.earlier);
        report
    }

    fn save(&mut self) -> Snapshot {
        self.begin_step();
        let account = self.report().save();
        Snapshot {
            events: account.events,
            interrupts_raised: account.interrupts_raised,
            ..self.machine.save(&mut self.cpus)
        }
    }

    fn begin_step(&mut self) {
        self.cpus.iter_mut().for_each(|cpu| cpu.reads = 0);
    }

    fn perform(&mut self, vcpu: usize, action: &M::Action) -> Outcome<u64> {
        self.machine.perform(vcpu, action, &mut self.cpus[vcpu])
    }

    fn poll(&mut self, vcpu: usize) {
        self.machine.poll(vcpu, &mut self.cpus[vcpu]);
    }

    /// How far off each deadline is.
    fn deadlines(&mut self, vcpu: usize) -> Vec<(Selection, u64)> {
        let distance = |Demand { selection, due }| {
            assert!(M::MODES.contains(selection.modes), "{selection:?}");
            let total = self.cpus[vcpu].work.total(selection);
            Some((selection, due?.saturating_sub(total)))
        };
        let demands = self.machine.demands(vcpu).into_iter();
        demands.filter_map(distance).collect()
    }

    fn is_due(&mut self, vcpu: usize) -> bool {
        self.deadlines(vcpu).iter().any(|(_, left)| *left == 0)
    }
}

pub struct Twins<M> {
    steady: Twin<M>,
    restless: Twin<M>,
    /// The interrupts that the guest has seen raised.
    interrupts: u64,
}

impl<M: Machine> Twins<M> {
    /// Two copies of `saved`, unless it is refused.
    pub fn new(saved: &Snapshot, input: &mut Input) -> Result<Self, Error> {
        let cpus = vec![Cpu::default(); saved.vcpus.len().min(VCPUS)];
        let mut steady = Twin::<M>::restore(saved, cpus.clone(), None)?;
        steady.machine.observe(&super::monitor(input));
        Ok(Self {
            steady,
            restless: Twin::restore(saved, cpus, None)?,
            interrupts: 0,
        })
    }

    /// Plays the rest of the script on that `hardware`, and returns the interrupts.
    pub fn play(hardware: &Snapshot, input: &mut Input) -> u64 {
        let mut twins = Self::reset(hardware, input);
        twins.steps(MOST_STEPS, input);
        twins.finish()
    }

    /// That `hardware`, with some vCPUs in their reset state.
    pub fn reset(hardware: &Snapshot, input: &mut Input) -> Self {
        let mut saved = hardware.clone();
        (saved.vcpus).resize_with(1 + input.up_to(VCPUS - 1), Default::default);
        Self::new(&saved, input).unwrap()
    }

    /// Takes that many steps, or as many as the script has.
    pub fn steps(&mut self, most: usize, input: &mut Input) {
        let Some(last) = self.steady.cpus.len().checked_sub(1) else {
            return;
        };
        let mut vcpu = 0;
        for _ in 0..most.min(MOST_STEPS) {
            if input.is_empty() {
                break;
            }
            self.both().into_iter().for_each(Twin::begin_step);
            match input.any::<u8>() {
                ..192 => self.act(vcpu, input),
                192..244 => self.run(vcpu, input),
                244..250 => vcpu = input.up_to(last),
                250..254 => self.defer(vcpu, input.one_in(3)),
                254.. => drop(self.migrate()),
            }
            self.settle(vcpu, input.up_to(15));
        }
    }

    /// Saves both, replaces the restless one with its snapshot, and returns that.
    pub fn migrate(&mut self) -> Snapshot {
        let [steady, saved] = self.both().map(Twin::save);
        assert_eq!(steady.vcpus, saved.vcpus);
        assert_eq!((&steady.x86, &steady.arm64), (&saved.x86, &saved.arm64));
        let reread = Snapshot::from_bytes(&saved.to_bytes().unwrap());
        assert_eq!(reread.as_ref(), Ok(&saved));

        self.restless.begin_step();
        let mut cpus = self.restless.cpus.clone();
        (cpus.iter_mut()).for_each(|cpu| cpu.work.run(Modes::all(), 4000));
        self.restless = Twin::restore(&saved, cpus, Some(&self.restless.machine)).unwrap();
        for vcpu in 0..saved.vcpus.len() {
            self.both().into_iter().for_each(Twin::begin_step);
            self.settle(vcpu, 0);
        }
        saved
    }

    /// Compares all registers and the books, and returns the interrupts.
    pub fn finish(mut self) -> u64 {
        self.migrate();
        let [steady, restless] = self.both().map(|twin| twin.report().interrupts);
        assert_eq!(steady.raised, restless.raised);
        let raised = self.steady.tally.report().interrupts.raised;
        assert_eq!(raised, self.interrupts);
        raised
    }

    fn both(&mut self) -> [&mut Twin<M>; 2] {
        [&mut self.steady, &mut self.restless]
    }

    fn act(&mut self, vcpu: usize, input: &mut Input) {
        let action = self.steady.machine.choose(input);
        let outcome = self.restless.perform(vcpu, &action);
        if matches!(outcome, Outcome::Done(_)) || input.one_in(2) {
            assert_eq!(self.steady.perform(vcpu, &action), outcome, "{action:x?}");
        }
    }

    /// Executes any number of instructions, or about as many as reach a deadline.
    fn run(&mut self, vcpu: usize, input: &mut Input) {
        let deadlines = self.steady.deadlines(vcpu);
        let (modes, instructions) = if deadlines.is_empty() || input.one_in(2) {
            (M::MODES, input.magnitude(LONGEST_RUN))
        } else {
            let (Selection { event, modes }, left) = *input.pick(&deadlines);
            let left = left.min(1 << (LONGEST_RUN - 2));
            let instructions = match event {
                Event::Cycles => left / 2,
                Event::Branches => left * 4,
                _ => left,
            };
            (modes, (instructions + 1).saturating_sub(input.up_to(2)))
        };
        let mode = *input.pick(&modes.iter().collect::<Vec<_>>());
        for twin in self.both() {
            twin.cpus[vcpu].work.run(mode, instructions);
        }
    }

    fn defer(&mut self, vcpu: usize, defers: bool) {
        for twin in self.both() {
            // What has happened so far answers to the old setting.
            twin.poll(vcpu);
            twin.cpus[vcpu].work.defers = defers;
        }
    }

    /// Does what a back end must after each call, for a guest that is at `pc`.
    fn settle(&mut self, vcpu: usize, pc: u64) {
        self.steady.poll(vcpu);
        if self.restless.is_due(vcpu) {
            self.restless.poll(vcpu);
        }
        for twin in self.both() {
            let spins = twin.is_due(vcpu) && !twin.cpus[vcpu].work.defers;
            assert!(!spins, "a poll did not move a deadline");
        }
        let [steady, restless] = self.both().map(|twin| twin.machine.interrupt(vcpu));
        assert_eq!(steady, restless);
        self.interrupts += u64::from(steady.1);
        self.steady.machine.seams(vcpu).locate(|| Site::at(pc));
    }
}
