//! The CPU-measurement facilities of one z/Architecture CPU: sampling, counters and the
//! measurement alert. IBM's manual for them is SA23-2260, but the model follows Linux's drivers.

mod counters;
mod cpu;
mod port;
pub(crate) mod ring;
pub(crate) mod sampling;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use counters::{CounterSet, CountersConfig};
pub use cpu::{Alerts, Completion, Instruction, Item, Processor, Psw, PswMask, Space};
pub use sampling::SamplingConfig;

use super::{Demand, Exception, Flaw, Outcome, Perturbation, Register, Seams, Source, Tally};
use counters::Counters;
use port::Port;
use sampling::Sampler;

const COUNTER_FACILITY: u16 = 67;
const SAMPLING_FACILITY: u16 = 68;
const STORE_COUNTER_MULTIPLE_FACILITY: u16 = 142;

/// The bit of control register 0 that lets the problem state extract counters.
const EXTRACTION_AUTHORIZATION: u64 = 1 << (63 - 15);

/// The events that are withdrawn when the guest disables sampling.
const OF_SAMPLING: Alerts = Alerts::PROGRAM_REQUEST
    .union(Alerts::INVALID_ENTRY_ADDRESS)
    .union(Alerts::INCORRECT_TABLE_ENTRY)
    .union(Alerts::LOSS_OF_SAMPLE_DATA);

/// The s390 hardware that a profile describes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The sampling facility.
    pub sampling: Option<SamplingConfig>,
    /// The counter facility.
    pub counters: Option<CountersConfig>,
}

impl Config {
    /// The bits that a back end adds to the list of STORE FACILITY LIST EXTENDED.
    pub fn facilities(&self) -> impl Iterator<Item = u16> {
        let counters = [COUNTER_FACILITY, STORE_COUNTER_MULTIPLE_FACILITY];
        let sampling = self.sampling.iter().map(|_| SAMPLING_FACILITY);
        sampling.chain(self.counters.iter().flat_map(move |_| counters))
    }

    pub(crate) fn check(&self) -> Result<(), Flaw> {
        self.sampling.iter().try_for_each(SamplingConfig::check)?;
        self.counters.iter().try_for_each(CountersConfig::check)
    }
}

/// One vCPU's facilities. After any call that takes a source, the back end checks
/// [`Pmu::alert_pending`] and rereads [`Pmu::demands`].
pub struct Pmu {
    /// The observer and the perturbation.
    pub seams: Seams,
    tally: Arc<Tally>,
    sampler: Option<Sampler>,
    counters: Option<Counters>,
    /// The events that the guest has not been told of.
    alerts: Alerts,
    /// Whether the interruption is pending, which the perturbation may set apart from the events.
    pending: bool,
}

impl Pmu {
    /// Facilities in their reset state, which account to the machine's `tally`.
    pub fn new(config: &Config, tally: Arc<Tally>) -> Self {
        Self {
            seams: Seams::default(),
            tally,
            sampler: config.sampling.as_ref().map(Sampler::new),
            counters: config.counters.as_ref().map(Counters::new),
            alerts: Alerts::empty(),
            pending: false,
        }
    }

    /// Has QUERY COUNTER INFORMATION give that as the machine's highest CPU address, in place of 0.
    #[must_use]
    pub fn with_max_cpu_address(mut self, address: u16) -> Self {
        if let Some(counters) = &mut self.counters {
            counters.max_cpu_address = address;
        }
        self
    }

    /// Attaches `perturbation`, if there is one, to a PMU in its reset state.
    #[must_use]
    pub fn perturbed(mut self, perturbation: Option<Box<dyn Perturbation>>) -> Self {
        self.seams.perturbation = perturbation;
        self
    }

    /// Executes an instruction. One whose facility is not installed is [`Outcome::NotOurs`].
    pub fn execute(
        &mut self,
        instruction: Instruction,
        cpu: &mut dyn Processor,
        source: &mut dyn Source,
    ) -> Outcome<Completion> {
        let was_sampling: bool = self.is_sampling();
        let ending = self.call(cpu, source, |sampler, counters, port| {
            perform(instruction, sampler, counters, port)
        });
        if was_sampling && !self.is_sampling() && self.alerts.intersects(OF_SAMPLING) {
            self.alerts -= OF_SAMPLING;
            self.pending &= !self.alerts.is_empty();
        }
        let item = Item::Instruction(instruction);
        match ending {
            None => Outcome::NotOurs,
            Some(Ok(mut completion)) => {
                let code: u64 = completion.condition_code.unwrap_or(0).into();
                let code = (port::read(&mut self.seams, item, code) & 3) as u8;
                completion.condition_code = completion.condition_code.map(|_| code);
                Outcome::Done(completion)
            }
            Some(Err(exception)) => self
                .seams
                .read(Register::S390(item), Outcome::Raise(exception))
                .map(|_| Completion::default()),
        }
    }

    /// Takes the samples that are due. The back end calls it when a deadline has passed; early
    /// calls are harmless.
    pub fn poll(&mut self, cpu: &mut dyn Processor, source: &mut dyn Source) {
        self.seams.poll(source);
        self.call(cpu, source, |_, _, _| {});
        if let Some(new) = self.seams.authorization() {
            self.authorize(new.basic, new.diagnostic, &new.sets, cpu, source);
        }
    }

    /// Changes what the guest may use, as an operator does. What loses its authorization is
    /// disabled, and the guest gets an alert.
    pub fn authorize(
        &mut self,
        basic: bool,
        diagnostic: bool,
        sets: &[CounterSet],
        cpu: &mut dyn Processor,
        source: &mut dyn Source,
    ) {
        self.call(cpu, source, |sampler, counters, port| {
            if let Some(sampler) = sampler {
                sampler.authorize(basic, diagnostic, port);
            }
            if let Some(counters) = counters {
                counters.authorize(sets, port);
            }
        });
    }

    /// An initial CPU reset, which disables both facilities and withdraws the alert. It takes no
    /// overdue sample, since the storage may be another program's by now.
    pub fn reset(&mut self, cpu: &mut dyn Processor, source: &mut dyn Source) {
        self.connect(cpu, source, |sampler, counters, port| {
            if let Some(sampler) = sampler {
                sampler.reset(port);
            }
            if let Some(counters) = counters {
                counters.reset(port);
            }
        });
        (self.alerts, self.pending) = (Alerts::empty(), false);
    }

    /// What the sampler and the running counters need. Without any, the back end has nothing to do.
    pub fn demands(&self) -> impl Iterator<Item = Demand> + Clone {
        let sampler = self.sampler.as_ref().and_then(Sampler::demand);
        let counters = self.counters.iter().flat_map(Counters::demands);
        sampler
            .into_iter()
            .chain(counters)
            .chain(self.seams.demand())
    }

    /// Whether a measurement alert waits for the CPU to be [`Alerts::enabled`] for it.
    pub fn alert_pending(&self) -> bool {
        self.pending
    }

    /// Delivers the pending alert, and returns its interruption parameter.
    pub fn take_alert(&mut self) -> u32 {
        self.pending = false;
        self.tally.interrupt_delivered();
        let alerts: u64 = std::mem::take(&mut self.alerts).bits().into();
        (port::read(&mut self.seams, Item::Alert, alerts) & 0xffff_ffff) as u32
    }

    fn is_sampling(&self) -> bool {
        self.sampler.as_ref().is_some_and(Sampler::is_enabled)
    }

    /// Brings the sampler up to date, runs `work`, and raises the alert for what happened.
    fn call<T>(
        &mut self,
        cpu: &mut dyn Processor,
        source: &mut dyn Source,
        work: impl FnOnce(Option<&mut Sampler>, Option<&mut Counters>, &mut Port) -> T,
    ) -> T {
        let (result, alerts) = self.connect(cpu, source, |mut sampler, counters, port| {
            if let Some(sampler) = &mut sampler {
                sampler.poll(port);
            }
            (work(sampler, counters, port), port.alerts)
        });
        self.alerts |= alerts;
        if !self.pending && self.seams.interrupt(!alerts.is_empty()) {
            self.pending = true;
            self.tally.interrupt_raised();
        }
        result
    }

    /// Gives `work` the facilities, and their way to the guest.
    fn connect<T>(
        &mut self,
        cpu: &mut dyn Processor,
        source: &mut dyn Source,
        work: impl FnOnce(Option<&mut Sampler>, Option<&mut Counters>, &mut Port) -> T,
    ) -> T {
        let mut port = Port {
            cpu,
            source,
            seams: &mut self.seams,
            tally: &self.tally,
            alerts: Alerts::empty(),
        };
        work(self.sampler.as_mut(), self.counters.as_mut(), &mut port)
    }
}

/// Returns nothing if the instruction's facility is not installed.
fn perform(
    instruction: Instruction,
    sampler: Option<&mut Sampler>,
    counters: Option<&mut Counters>,
    port: &mut Port,
) -> Option<Result<Completion, Exception>> {
    let installed: bool = match instruction {
        Instruction::Qsi(_) | Instruction::Lsctl(_) => sampler.is_some(),
        _ => counters.is_some(),
    };
    if installed && port.cpu.psw(0).mask.problem_state() {
        let extracts = matches!(instruction, Instruction::Ecctr(_));
        if !extracts || port.cpu.cr0() & EXTRACTION_AUTHORIZATION == 0 {
            return Some(Err(Exception::PrivilegedOperation));
        }
    }
    let mut result: Option<u64> = None;
    let condition_code: Result<Option<u8>, Exception> = match instruction {
        Instruction::Qsi(address) => sampler?.qsi(address, port).map(|()| None),
        Instruction::Lsctl(address) => sampler?.lsctl(address, port).map(Some),
        Instruction::Qctri(address) => counters?.qctri(address, port).map(|()| None),
        Instruction::Lcctl(address) => counters?.lcctl(address, port).map(Some),
        Instruction::Ecctr(counter) => {
            result = counters?.ecctr(counter, port);
            Ok(Some(if result.is_some() { 0 } else { 3 }))
        }
        Instruction::Scctr { counter, value } => Ok(Some(counters?.scctr(counter, value, port))),
        Instruction::Stcctm {
            set,
            count,
            address,
        } => counters?.stcctm(set, count, address, port).map(Some),
    };
    Some(condition_code.map(|condition_code| Completion {
        condition_code,
        result,
    }))
}
