//! The x86-64 target.
//!
//! TCG ignores the PMU's MSRs, so `CPUID`, `RDMSR` and `WRMSR` run as they are, and their results
//! are replaced before the next instruction.

mod apic;
mod decode;
mod flush;
mod injection;
mod rdpmc;
mod registers;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::block::Instruction;
use super::cpu::{Cpu, Space};
use super::memory::Caches;
use super::plugin;
use super::target::{Context, Discontinuity, Flow, NEXT_BLOCK, PAGE_OFFSET, Target};
use crate::device::x86::{Config, Cpuid, Package, Pmu, Topology, rdpmc_allowed};
use crate::device::{Demand, Modes, Outcome, Site, Tally};
use crate::profile::{Arch, Profile};
use crate::source::tcg;
use apic::Apic;
use decode::{Hook, Kind};
use flush::Addressing;
use injection::Injection;
use rdpmc::{Answer, Unwinder};
use registers::{Registers, low};

/// A reserved x2APIC register, for which TCG raises #GP in either APIC mode.
const FAULTING_MSR: u64 = 0x800;

const VMCB_EXIT_CODE: u64 = 0x70;
const VMCB_RIP: u64 = 0x578;
/// The exits for INTR, NMI, SMI, INIT and VINTR, which come between instructions.
const ASYNCHRONOUS_EXITS: std::ops::RangeInclusive<u64> = 0x60..=0x64;

/// How often the machine has been reset. QEMU does not tell a plugin.
static RESETS: AtomicU32 = AtomicU32::new(0);

/// What is left to do for an instruction that TCG is executing.
#[derive(Clone, Copy)]
enum Fixup {
    Cpuid { leaf: u32, subleaf: u32 },
    Result(u64),
    RestoreRcx(u64),
    Rdpmc(Answer),
}

#[derive(Clone, Copy)]
struct Pending {
    fixup: Fixup,
    /// Where the next instruction is in its page.
    next: u64,
    /// That instruction has no hook, because it starts a block.
    needs_block: bool,
}

/// A `VMRUN` that has not returned. QEMU does not report #VMEXIT, so it is known by where it leads.
#[derive(Clone, Copy)]
struct Vmrun {
    vmcb: u64,
    host_rip: u64,
    host_cr3: u64,
    injection: Injection,
}

/// Fits `profile` to what TCG can count, and builds the devices that its vCPUs share.
pub fn package(
    profile: &mut Profile,
    vcpus: usize,
    caches: &Caches,
    tally: &Arc<Tally>,
) -> Arc<Package> {
    let config = &mut profile.x86;
    config.withdraw_events(|event| tcg::provenance(Arch::X86_64, event));
    let topology = Topology {
        vcpus: vcpus.try_into().unwrap_or(u16::MAX),
        smt: config.smt,
        cache: profile.cache,
    };
    let source = caches.l3.clone();
    Arc::new(Package::new(config, topology, source, Arc::clone(tally)))
}

pub struct X86 {
    // Configuration.
    config: &'static Config,
    registers: Registers,
    addressing: Addressing,
    tally: Arc<Tally>,
    package: Arc<Package>,
    index: usize,

    // The guest's state.
    pmu: Pmu,
    apic: Apic,
    vmrun: Option<Vmrun>,
    resets: u32,
    /// The highest basic and extended CPUID leaves that QEMU itself has.
    last_leaves: [u32; 2],
    /// The initial APIC ID, as QEMU last gave it in CPUID leaf 1.
    apic_id: u32,

    // Work in progress.
    pending: Option<Pending>,
    unwinder: Unwinder,
    /// An exception was raised, and the coming interrupt is its delivery.
    raised: bool,
}

impl X86 {
    pub fn new(
        config: &'static Config,
        tally: &Arc<Tally>,
        package: &Arc<Package>,
        index: usize,
        cpu: &Cpu,
    ) -> Result<Self, String> {
        Ok(Self {
            config,
            registers: Registers::find(cpu)?,
            addressing: Addressing::find(cpu)?,
            tally: Arc::clone(tally),
            package: Arc::clone(package),
            index,
            pmu: Self::fresh_pmu(config, tally, package, index),
            apic: Apic::default(),
            vmrun: None,
            resets: 0,
            last_leaves: [u32::MAX; 2],
            apic_id: index.try_into().map_err(|_| "too many vCPUs")?,
            pending: None,
            unwinder: Unwinder::default(),
            raised: false,
        })
    }

    fn fresh_pmu(config: &Config, tally: &Arc<Tally>, package: &Arc<Package>, index: usize) -> Pmu {
        let mut pmu = Pmu::new(config, Arc::clone(tally))
            .in_package(Arc::clone(package), index)
            .perturbed(plugin().faults.perturbation(index));
        pmu.seams.observer = Some(plugin().monitor.x86(index, config, package));
        pmu
    }

    fn follow_reset(&mut self) {
        let resets = RESETS.load(Relaxed);
        if resets != self.resets {
            (self.resets, self.apic, self.vmrun) = (resets, Apic::default(), None);
            self.pmu = Self::fresh_pmu(self.config, &self.tally, &self.package, self.index);
        }
    }

    /// Passes a hooked instruction to the device. `next` is the page offset after it.
    fn start(&mut self, context: &mut Context, hook: Hook, next: u64) -> Option<Fixup> {
        let (cpu, source, registers) = (&mut *context.cpu, &mut context.books, self.registers);
        let (ecx, cpl) = (low(cpu, registers.rcx), registers.cpl(cpu));
        let outcome: Outcome<Option<Fixup>> = match hook.kind {
            Kind::Cpuid => {
                self.follow_reset();
                return Some(Fixup::Cpuid {
                    leaf: low(cpu, registers.rax),
                    subleaf: ecx,
                });
            }
            Kind::Rdpmc => {
                let cr4 = cpu.get(registers.cr4);
                let value: Option<u64> = match self.pmu.rdpmc(ecx, cpl, cr4, source) {
                    Outcome::NotOurs => return None,
                    Outcome::Done(value) => Some(value),
                    Outcome::Raise(_) => None,
                };
                // TCG raises the #GP for privilege itself.
                let unwinds = rdpmc_allowed(cpl, cr4) && registers.in_long_mode(cpu);
                return unwinds.then_some(Fixup::Rdpmc(Answer {
                    value,
                    length: hook.length,
                }));
            }
            _ if cpl != 0 => return None,
            Kind::Rdmsr => self
                .pmu
                .rdmsr(ecx, source)
                .or_else(|| self.apic.rdmsr(ecx))
                .map(|value| Some(Fixup::Result(value))),
            Kind::Wrmsr => {
                let value = registers.edx_eax(cpu);
                self.apic.watch(cpu, ecx, value);
                self.pmu.wrmsr(ecx, value, source).map(|()| None)
            }
            Kind::Vmrun => {
                // Inside a block RIP lags, but stays in the page.
                let host_rip = (cpu.get(registers.rip) & !PAGE_OFFSET).wrapping_add(next);
                let vmcb = cpu.get(registers.rax);
                self.vmrun = Some(Vmrun {
                    vmcb,
                    injection: Injection::of(cpu, vmcb),
                    host_rip,
                    host_cr3: cpu.get(registers.cr3),
                });
                return None;
            }
            Kind::Reset => {
                if !registers.in_long_mode(cpu) {
                    RESETS.fetch_add(1, Relaxed);
                    self.package.reset();
                    self.follow_reset();
                }
                return None;
            }
            Kind::Follower => return None,
        };
        match outcome {
            Outcome::NotOurs => None,
            Outcome::Done(fixup) => fixup,
            Outcome::Raise(_) => {
                let rcx = cpu.get(registers.rcx);
                cpu.set(registers.rcx, FAULTING_MSR);
                Some(Fixup::RestoreRcx(rcx))
            }
        }
    }

    /// Replaces the result of the instruction before the one at `pc`.
    fn finish(&mut self, cpu: &mut Cpu, pc: u64) {
        match self
            .pending
            .take()
            .filter(|pending| (pending.next ^ pc) & PAGE_OFFSET == 0)
        {
            Some(Pending {
                fixup: Fixup::Cpuid { leaf, subleaf },
                ..
            }) => self.amend_cpuid(cpu, leaf, subleaf),
            Some(Pending {
                fixup: Fixup::Result(value),
                ..
            }) => self.registers.set_edx_eax(cpu, value),
            _ => {}
        }
    }

    fn amend_cpuid(&mut self, cpu: &mut Cpu, leaf: u32, subleaf: u32) {
        let Registers {
            rax, rbx, rcx, rdx, ..
        } = self.registers;
        let [eax, ebx, ecx, edx] = [rax, rbx, rcx, rdx].map(|register| low(cpu, register));
        let mut answer = Cpuid { eax, ebx, ecx, edx };
        let last = &mut self.last_leaves[(leaf >> 31) as usize];
        if leaf << 1 == 0 {
            *last = eax;
        } else if leaf == 1 {
            self.apic_id = ebx >> 24;
        } else if leaf > *last
            && self
                .config
                .cpuid_leaves()
                .any(|(ours, _)| leaf <= ours && (leaf ^ ours) >> 31 == 0)
        {
            // Past its own last leaf QEMU repeats another, but the guest was told of more.
            answer = Cpuid::default();
        }
        let topology = self.package.topology();
        self.config
            .cpuid(topology, self.apic_id, (leaf, subleaf), &mut answer);
        for (register, value) in [
            (rax, answer.eax),
            (rbx, answer.ebx),
            (rcx, answer.ecx),
            (rdx, answer.edx),
        ] {
            cpu.set(register, value.into());
        }
    }

    fn deliver_pmi(&mut self, cpu: &mut Cpu) {
        if self.pmu.take_pmi() && self.apic.deliver(cpu) {
            self.tally.interrupt_delivered();
            if self.config.intel_core.is_some() {
                self.apic.mask(cpu);
            }
        }
    }

    /// The `VMRUN` whose guest is running the block that is starting.
    fn running_guest(&self, cpu: &mut Cpu) -> Option<Vmrun> {
        self.vmrun.filter(|vmrun| {
            cpu.get(self.registers.rip) != vmrun.host_rip
                || cpu.get(self.registers.cr3) != vmrun.host_cr3
        })
    }

    /// Settles the counts for an interrupt or exception that has been delivered.
    fn delivered(&mut self, context: &mut Context, from: u64) {
        let (cpu, registers, raised) = (
            &mut *context.cpu,
            self.registers,
            std::mem::take(&mut self.raised),
        );
        self.unwinder.redirect(cpu, &registers, raised);
        let faulted = match self.pending {
            Some(Pending {
                fixup: Fixup::Rdpmc(answer),
                ..
            }) => {
                self.unwinder.expect(cpu, &registers, answer);
                answer.value.is_none()
            }
            // A fault in fetching an instruction comes after the last block has finished.
            _ => raised && context.block.is_some() && cpu.get(registers.cr2) != from,
        };
        // VMRUN itself may fault.
        let at_vmrun = |vmrun: &mut Vmrun| {
            raised
                && vmrun.host_rip == from.wrapping_add(3)
                && vmrun.host_cr3 == cpu.get(registers.cr3)
        };
        self.vmrun.take_if(at_vmrun);
        if let Some(vmrun) = &mut self.vmrun {
            vmrun.injection.delivered(cpu, &registers, from);
        }
        self.finish(cpu, from);
        context.interrupted(from, faulted);
    }
}

impl Target for X86 {
    fn decode(&mut self, cpu: &mut Cpu, instructions: &mut [Instruction]) {
        let after_reset = instructions
            .first()
            .is_some_and(|first| first.address == decode::RESET_VECTOR);
        decode::decode(
            instructions,
            !after_reset && self.running_guest(cpu).is_some(),
        );
    }

    fn mode(&mut self, cpu: &mut Cpu) -> Modes {
        match (self.running_guest(cpu).is_some(), self.registers.cpl(cpu)) {
            (false, 0) => Modes::KERNEL,
            (false, _) => Modes::USER,
            (true, 0) => Modes::NESTED_KERNEL,
            (true, _) => Modes::NESTED_USER,
        }
    }

    fn hook(&mut self, context: &mut Context, offset: u64, token: u64) -> Flow {
        self.finish(context.cpu, offset);
        let hook = Hook::from_token(token);
        if hook.kind != Kind::Follower {
            let next = offset + u64::from(hook.length);
            self.pending = self.start(context, hook, next).map(|fixup| {
                let completes = matches!(fixup, Fixup::Cpuid { .. } | Fixup::Result(_));
                Pending {
                    fixup,
                    next,
                    needs_block: completes && hook.ends_block,
                }
            });
            let (cpu, registers) = (&mut *context.cpu, self.registers);
            self.pmu.seams.locate(|| {
                let stack: u64 = cpu.get(registers.rsp);
                Site {
                    stack_top: cpu.read(Space::Virtual, stack),
                    ..Site::at(cpu.get(registers.rip) & !PAGE_OFFSET | offset)
                }
            });
            self.deliver_pmi(context.cpu);
        }
        Flow::Continue
    }

    fn flushed(&mut self, cpu: &mut Cpu, token: u64) -> Option<u64> {
        Some(self.addressing.address(cpu, token.into()))
    }

    fn deadline(&mut self, context: &mut Context, address: u64) -> Flow {
        self.finish(context.cpu, address);
        self.poll(context);
        Flow::Continue
    }

    fn awaits_landing(&self) -> bool {
        self.unwinder.is_waiting() || self.vmrun.is_some()
    }

    fn landing(&mut self, context: &mut Context, _: u64) -> Flow {
        if self.running_guest(context.cpu).is_none()
            && let Some(Vmrun { vmcb, .. }) = self.vmrun.take()
        {
            self.raised = false;
            let mut field = |offset: u64| {
                context
                    .cpu
                    .read::<u64>(Space::Physical, vmcb.wrapping_add(offset))
            };
            if let (Some(exit), Some(rip)) = (field(VMCB_EXIT_CODE), field(VMCB_RIP)) {
                context.interrupted(rip, !ASYNCHRONOUS_EXITS.contains(&exit));
            }
        }
        let nested = (self.vmrun.as_mut())
            .map(|vmrun| vmrun.injection.landing(context.cpu, &self.registers));
        let jump = nested.filter(|flow| *flow != Flow::Continue);
        jump.unwrap_or_else(|| self.unwinder.unwind(context.cpu, &self.registers))
    }

    fn discontinuity(&mut self, context: &mut Context, kind: Discontinuity, from: u64) {
        // QEMU reports an exception twice: when raised, with a stale address, and when delivered.
        if kind == Discontinuity::Interrupt {
            return self.delivered(context, from);
        }
        self.raised = true;
        if let Some(Pending {
            fixup: Fixup::RestoreRcx(rcx),
            ..
        }) = self.pending
        {
            context.cpu.set(self.registers.rcx, rcx);
            self.pending = None;
        }
    }

    fn poll(&mut self, context: &mut Context) {
        self.pmu.poll(&mut context.books);
        self.deliver_pmi(context.cpu);
    }

    fn demands(&self, demands: &mut Vec<Demand>) {
        demands.extend(self.pmu.demands().chain(self.package.demands()));
        demands.extend(
            self.pending
                .is_some_and(|pending| pending.needs_block)
                .then_some(NEXT_BLOCK),
        );
    }
}
