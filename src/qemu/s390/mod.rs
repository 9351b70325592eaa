//! The s390x target.
//!
//! A plugin cannot make an external interruption pending in QEMU. So it holds the alert itself, and
//! swaps the PSWs at the start of the first block that is enabled for it.

mod decode;
mod machine;
mod reset;
mod trap;

use std::sync::Arc;

use zerocopy::IntoBytes;
use zerocopy::big_endian::{U16, U64};

use super::block::Instruction;
use super::cpu::{Cpu, Space};
use super::plugin;
use super::target::{Context, Discontinuity, Flow, NEXT_BLOCK, PAGE_OFFSET, Target};
use crate::device::s390::ring::TRAILER;
use crate::device::s390::{self, Alerts, Config, Item, Pmu, Processor, Psw};
use crate::device::{Access, Demand, Modes, Outcome, Register, Site, Source, Tally};
use decode::{Hook, Kind};
use machine::{Clock, Registers, Shadow, View, lowcore};
use trap::Trap;

/// The interruption codes of the segment, page, ASCE-type and region translation exceptions.
const TRANSLATION_EXCEPTIONS: [u16; 6] = [0x10, 0x11, 0x38, 0x39, 0x3a, 0x3b];

/// A store that TCG is making, to be looked at before the next instruction.
#[derive(Clone, Copy)]
enum Store {
    FacilityList { address: u64, length: u64 },
    Clock { address: u64 },
}

pub struct S390 {
    // Configuration.
    config: &'static Config,
    index: usize,
    registers: Registers,

    // The guest's state.
    pmu: Pmu,
    shadow: Shadow,

    // Work in progress.
    trap: Option<Trap>,
    store: Option<Store>,
    /// The guest's next reading of the clock is to set ours.
    wants_clock: bool,
    /// The next block may be enabled for the alert, or comes after a store.
    wants_block: bool,
    /// The block being translated is the target of an EXECUTE.
    translating_target: bool,
    /// An alert has been delivered, and the CPU has stayed disabled since.
    in_handler: bool,
}

impl S390 {
    pub fn new(
        config: &'static Config,
        tally: &Arc<Tally>,
        index: usize,
        cpu: &Cpu,
    ) -> Result<Self, String> {
        let last = u16::try_from(plugin().vcpus.count() - 1).map_err(|_| "too many vCPUs")?;
        let mut pmu = Pmu::new(config, Arc::clone(tally))
            .with_max_cpu_address(last)
            .perturbed(plugin().faults.perturbation(index));
        pmu.seams.observer = Some(plugin().monitor.s390(index, config));
        Ok(Self {
            config,
            index,
            registers: Registers::find(cpu)?,
            pmu,
            shadow: Shadow {
                clock: Clock::at(0),
                program_parameter: 0,
            },
            trap: None,
            store: None,
            wants_clock: false,
            wants_block: false,
            translating_target: false,
            in_handler: false,
        })
    }

    /// Gives `work` the device, and the vCPU as it stands at `psw`.
    fn with_pmu<T>(
        &mut self,
        context: &mut Context,
        psw: Psw,
        work: impl FnOnce(&mut Pmu, &mut dyn Processor, &mut dyn Source) -> T,
    ) -> T {
        let mut view = View {
            cpu: context.cpu,
            registers: &self.registers,
            shadow: &self.shadow,
            psw,
            block: context.block,
        };
        work(&mut self.pmu, &mut view, &mut context.books)
    }

    fn follow_reset(&mut self, context: &mut Context) {
        if reset::take(self.index) {
            self.with_pmu(context, Psw::default(), Pmu::reset);
            (self.trap, self.shadow.program_parameter) = (None, 0);
        }
    }

    fn finish_store(&mut self, cpu: &mut Cpu) {
        match self.store.take() {
            Some(Store::FacilityList { address, length }) => {
                for facility in self.config.facilities() {
                    let offset = u64::from(facility / 8);
                    let address: u64 = address.wrapping_add(offset);
                    if offset < length
                        && let Some(byte) = cpu.read::<u8>(Space::Virtual, address)
                    {
                        cpu.write(Space::Virtual, address, &(byte | 0x80 >> (facility % 8)));
                    }
                }
            }
            Some(Store::Clock { address }) => {
                if let Some(reading) = cpu.read::<U64>(Space::Virtual, address) {
                    self.shadow.clock = Clock::at(reading.get());
                    // A clock that does not run must follow every reading.
                    self.wants_clock = plugin().deterministic;
                }
            }
            None => {}
        }
    }

    /// Interrupts a CPU whose PSW is `old`, if an alert is pending and that PSW allows it.
    fn deliver(&mut self, cpu: &mut Cpu, old: Psw) -> Flow {
        let registers: &Registers = &self.registers;
        if !self.pmu.alert_pending() || !Alerts::enabled(old.mask, cpu.get(registers.cr0)) {
            return Flow::Continue;
        }
        let identification = u64::from(self.pmu.take_alert()) << 32 | u64::from(Alerts::CODE);
        self.pmu.seams.locate(|| Site::at(old.address));
        self.in_handler = true;
        let (identification, old) = (identification.to_be_bytes(), machine::psw_image(old));
        registers.write_low(cpu, lowcore::EXTERNAL_PARAMETER, &identification);
        registers.write_low(cpu, lowcore::EXTERNAL_OLD_PSW, old.as_bytes());
        let new: Psw = machine::psw(registers.read_low(cpu, lowcore::EXTERNAL_NEW_PSW));
        registers.load(cpu, new)
    }

    /// No block starts in the wait state, so a wait that the alert would end is never begun.
    fn deliver_into_wait(&mut self, cpu: &mut Cpu, hook: Hook) -> Flow {
        const SHORT_FORMAT: u64 = 1 << (63 - 12);
        const SHORT_ADDRESS: u64 = 0x7fff_ffff;
        let address: u64 = self.registers.operand(cpu, hook);
        let image: Option<[U64; 2]> = match hook.kind() {
            _ if hook.executed() || !address.is_multiple_of(8) => None,
            Kind::Lpswe => cpu.read(Space::Virtual, address),
            Kind::Lpsw => cpu
                .read::<U64>(Space::Virtual, address)
                .map(|short| [short & !SHORT_ADDRESS ^ SHORT_FORMAT, short & SHORT_ADDRESS]),
            _ => None,
        };
        match image.map(machine::psw) {
            Some(psw) if psw.mask.wait() => self.deliver(cpu, psw),
            _ => Flow::Continue,
        }
    }

    /// Shows the observer a compare-and-swap at `offset` in its page, if that is on a trailer.
    fn report_swap(&mut self, cpu: &mut Cpu, hook: Hook, offset: u64) {
        let address: u64 = self.registers.operand(cpu, hook);
        if address & PAGE_OFFSET == TRAILER
            && let Some(block) = cpu.page_of(address)
            && let Some(flags) = cpu.read::<U64>(Space::Virtual, address)
        {
            self.pmu.seams.observe(Access {
                register: Register::S390(Item::TrailerSwap(block)),
                written: None,
                outcome: Outcome::Done(flags.get()),
            });
            // The PSW's address lags, but stays in the page.
            let pswa = self.registers.pswa;
            self.pmu
                .seams
                .locate(|| Site::at(cpu.get(pswa) & !PAGE_OFFSET | offset));
        }
    }

    /// Whether the instruction at `from` was begun and then cut short by the exception just taken.
    fn faulted(&self, cpu: &mut Cpu, from: u64) -> bool {
        let registers: &Registers = &self.registers;
        let new: Psw = machine::psw(registers.read_low(cpu, lowcore::PROGRAM_NEW_PSW));
        // The other exception is the supervisor call, which retires.
        if new.address != cpu.get(registers.pswa) {
            return false;
        }
        // A fault in fetching an instruction comes after the last block has finished.
        let code: U16 = registers.read_low(cpu, lowcore::PROGRAM_CODE);
        let page: U64 = registers.read_low(cpu, lowcore::TRANSLATION_EXCEPTION_ID);
        !TRANSLATION_EXCEPTIONS.contains(&code.get()) || (page.get() ^ from) & !PAGE_OFFSET != 0
    }

    /// Executes a trapped instruction, as the handler for its operation exception starts.
    fn emulate(&mut self, context: &mut Context, trap: Trap, next: Psw) -> Flow {
        let handler: u64 = context.cpu.get(self.registers.pswm);
        // Operands are translated under the instruction's PSW. The problem state has none.
        if !next.mask.problem_state() {
            context.cpu.set(self.registers.pswm, next.mask.into());
        }
        let outcome = self.with_pmu(context, next, |pmu, cpu, source| {
            pmu.execute(trap.instruction, cpu, source)
        });
        let length = if matches!(trap.instruction, s390::Instruction::Stcctm { .. }) {
            6
        } else {
            4
        };
        self.pmu
            .seams
            .locate(|| Site::at(next.address.wrapping_sub(length)));
        self.wants_clock |= matches!(trap.instruction, s390::Instruction::Lsctl(_));
        self.wants_block |= self.pmu.alert_pending();
        match outcome {
            Outcome::Done(completion) => {
                return trap.complete(context.cpu, &self.registers, next, completion);
            }
            Outcome::Raise(exception) => trap.fail(context.cpu, &self.registers, exception),
            Outcome::NotOurs => {}
        }
        context.cpu.set(self.registers.pswm, handler);
        Flow::Continue
    }
}

impl Target for S390 {
    fn decode(&mut self, cpu: &mut Cpu, instructions: &mut [Instruction]) {
        self.translating_target = instructions.iter().any(|each| each.synthetic);
        decode::decode(instructions, self.registers.mask(cpu));
    }

    fn mode(&mut self, cpu: &mut Cpu) -> Modes {
        // EXECUTE and its target count as one, and with no count there is no deadline between them.
        if self.translating_target {
            Modes::empty()
        } else if self.registers.mask(cpu).problem_state() {
            Modes::USER
        } else {
            Modes::KERNEL
        }
    }

    fn hook(&mut self, context: &mut Context, offset: u64, token: u64) -> Flow {
        self.follow_reset(context);
        self.finish_store(context.cpu);
        let (hook, cpu, registers) = (Hook::from_bits(token), &mut *context.cpu, &self.registers);
        self.in_handler &= !hook.may_enable_external();
        match hook.kind() {
            Kind::Cdsg if self.in_handler => self.report_swap(cpu, hook, offset),
            Kind::Measurement(mnemonic) => {
                self.trap = Some(Trap::new(cpu, registers, mnemonic, hook));
            }
            Kind::Stfle => {
                self.store = Some(Store::FacilityList {
                    address: registers.operand(cpu, hook),
                    length: ((registers.get(cpu, 0) & 0xff) + 1) * 8,
                });
            }
            Kind::StoreClock if self.wants_clock => {
                let address: u64 = registers.operand(cpu, hook);
                self.store = Some(Store::Clock { address });
            }
            Kind::Lpp => {
                let address: u64 = registers.operand(cpu, hook);
                if let Some(parameter) = cpu.read::<U64>(Space::Virtual, address) {
                    self.shadow.program_parameter = parameter.get();
                }
            }
            Kind::Lpsw | Kind::Lpswe | Kind::Unmask if self.pmu.alert_pending() => {
                self.wants_block = true;
                return self.deliver_into_wait(cpu, hook);
            }
            Kind::Sigp => {
                let order: u64 = registers.operand(cpu, hook);
                reset::signal_processor(order, registers.get(cpu, hook.nibble(12)));
            }
            Kind::DiagnoseIpl => reset::diagnose_ipl(registers.get(cpu, hook.nibble(12))),
            _ => {}
        }
        self.wants_block |= self.store.is_some() && hook.ends_block();
        Flow::Continue
    }

    fn deadline(&mut self, context: &mut Context, address: u64) -> Flow {
        self.wants_block = false;
        self.follow_reset(context);
        self.finish_store(context.cpu);
        let mask = self.registers.mask(context.cpu);
        self.with_pmu(context, Psw { mask, address }, Pmu::poll);
        self.pmu.seams.locate(|| Site::at(address));
        self.deliver(context.cpu, Psw { mask, address })
    }

    fn awaits_landing(&self) -> bool {
        self.trap.is_some()
            || self.store.is_some()
            || self.wants_clock
            || self.pmu.alert_pending()
            || self.in_handler
    }

    fn landing(&mut self, context: &mut Context, address: u64) -> Flow {
        if let Some(trap) = self.trap.take_if(|trap| trap.handler == Some(address))
            && let Some(next) = trap.next(context.cpu, &self.registers)
        {
            return self.emulate(context, trap, next);
        }
        Flow::Continue
    }

    fn discontinuity(&mut self, context: &mut Context, kind: Discontinuity, from: u64) {
        self.store = None;
        self.wants_block |= self.pmu.alert_pending();
        let faulted: bool = match &mut self.trap {
            _ if kind == Discontinuity::Interrupt => false,
            Some(Trap { handler, .. }) if handler.is_none() => {
                *handler = Some(context.cpu.get(self.registers.pswa));
                false
            }
            _ => {
                self.trap = None;
                context.block.is_some() && self.faulted(context.cpu, from)
            }
        };
        context.interrupted(from, faulted);
    }

    /// No sampling interval is long enough to go unchecked, and the counters have no deadline.
    fn poll(&mut self, _: &mut Context) {}

    fn demands(&self, demands: &mut Vec<Demand>) {
        demands.extend(self.pmu.demands());
        demands.extend(self.wants_block.then_some(NEXT_BLOCK));
    }
}
