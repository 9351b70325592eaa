//! One vCPU's PMU: its exits, and its interrupt.

use std::sync::Arc;

use kvm_bindings::{
    KVM_EXIT_DEBUG, KVM_EXIT_IO, KVM_EXIT_IO_OUT, KVM_EXIT_X86_RDMSR, KVM_EXIT_X86_WRMSR,
    KVM_MAX_CPUID_ENTRIES, KVM_MP_STATE_RUNNABLE, kvm_msi,
};
use kvm_ioctls::VcpuFd;
use zerocopy::IntoBytes;

use super::hook::{self, Hook};
use super::packages::Shared;
use super::{CpuidEntry, VmPmu, cpuid};
use crate::device::x86::{Lvt, Pmu};
use crate::device::{Outcome, Site};
use crate::kvm::Metrics;
use crate::kvm::error::{During, Error};
use crate::kvm::machine::Machine;
use crate::kvm::meter::Meter;
use crate::profile::RdpmcStrategy::{Breakpoint, Patch};
use crate::source::runtime::Activity;

/// The offset of the APIC's ID, which is the register's top byte.
const APIC_ID: usize = 0x23;
const DELIVERY_MODE: u32 = 0x700;
const DELIVER_NMI: u32 = 0x400;

/// One vCPU's PMU. The VMM brackets every `KVM_RUN` with [`before_run`](Self::before_run) and
/// [`after_run`](Self::after_run).
pub struct VcpuPmu {
    machine: Arc<Machine>,
    vcpu: VcpuFd,
    meter: Meter,
    hook: Hook,
    device: Pmu,
    shared: Shared,
}

impl VcpuPmu {
    pub(super) fn new(vm: &VmPmu, vcpu: VcpuFd) -> Result<Self, Error> {
        let khz = vcpu.get_tsc_khz().during("KVM_GET_TSC_KHZ")?;
        let cpuid = vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES);
        let cpuid = cpuid.during("KVM_GET_CPUID2")?;
        let cpuid: Vec<CpuidEntry> = cpuid.as_slice().iter().map(Into::into).collect();
        let apic_id = cpuid::apic_id(&cpuid);
        let (shared, place) = vm.packages.join(apic_id, &vm.config, &vm.machine);
        let mut device = Pmu::new(&vm.config, Arc::clone(&vm.machine.tally))
            .in_package(Arc::clone(&shared.package), place);
        device.seams.observer = (vm.machine.monitor.get())
            .map(|monitor| monitor.x86(apic_id as usize, &vm.config, &shared.package));
        Ok(Self {
            machine: Arc::clone(&vm.machine),
            meter: Meter::new(Arc::clone(&vm.machine), &vcpu, khz)?,
            hook: Hook::default(),
            device,
            shared,
            vcpu,
        })
    }

    /// Delivers a due interrupt, and arranges to be back for the next. With no counter in use it
    /// makes no system call.
    pub fn before_run(&mut self) -> Result<(), Error> {
        let kicked = self.meter.kicked();
        if kicked {
            self.device.poll(&mut self.meter);
        }
        if kicked || self.meter.accessed() {
            let raised = self.device.take_pmi();
            if raised {
                self.interrupt()?;
            }
            self.meter.settle(self.device.demands(), raised)?;
        }
        self.meter.enter();
        Ok(())
    }

    /// Takes note that `KVM_RUN` has returned, with an exit if it `succeeded`. Returns whether
    /// that exit was the PMU's, and so needs nothing more from the VMM.
    ///
    /// A kick ends `KVM_RUN` with `EINTR`, after which the VMM simply runs the vCPU again.
    pub fn after_run(&mut self, succeeded: bool) -> Result<bool, Error> {
        self.meter.leave(succeeded, || activity(&self.vcpu))?;
        let handled = succeeded && self.handle_exit()?;
        if handled {
            let rip = || self.vcpu.get_regs().map_or(0, |registers| registers.rip);
            self.device.seams.locate(|| Site::at(rip()));
        }
        self.meter.metrics.exits += u64::from(handled);
        Ok(handled)
    }

    /// What the PMU has cost this vCPU.
    pub fn metrics(&self) -> Metrics {
        self.meter.metrics
    }

    fn handle_exit(&mut self) -> Result<bool, Error> {
        let run = self.vcpu.get_kvm_run();
        let (reason, exit) = (run.exit_reason, &mut run.__bindgen_anon_1);
        // SAFETY: each member is plain integers, and is used only under its own exit reason.
        let (msr, io, debug) = unsafe { (exit.msr, exit.io, exit.debug.arch) };
        let rdpmc = |index, cpl, cr4| self.device.rdpmc(index, cpl, cr4, self.meter.access());
        let outcome = match (reason, self.machine.settings.rdpmc) {
            (KVM_EXIT_X86_RDMSR, _) => self.device.rdmsr(msr.index, self.meter.access()),
            (KVM_EXIT_X86_WRMSR, _) => {
                let outcome = self.device.wrmsr(msr.index, msr.data, self.meter.access());
                outcome.map(|()| msr.data)
            }
            (KVM_EXIT_IO, Some(Patch))
                if io.port == u16::from(hook::PORT)
                    && u32::from(io.direction) == KVM_EXIT_IO_OUT =>
            {
                return self.hook.port_written(&self.vcpu, &self.machine, rdpmc);
            }
            (KVM_EXIT_DEBUG, Some(Breakpoint)) => {
                return self
                    .hook
                    .debug_exit(&self.vcpu, &self.machine, debug, rdpmc);
            }
            _ => return Ok(false),
        };
        (exit.msr.data, exit.msr.error) = match outcome {
            Outcome::NotOurs => return Ok(false),
            Outcome::Done(value) => (value, 0),
            Outcome::Raise(_) => (0, 1),
        };
        self.shared.settle(msr.index);
        if reason == KVM_EXIT_X86_WRMSR && self.device.any_counter_enabled() {
            self.hook.ensure(&self.vcpu, &self.machine)?;
        }
        Ok(true)
    }

    /// Sends the PMI as LVTPC says. KVM tells nobody of writes to it, so it is read each time.
    fn interrupt(&self) -> Result<(), Error> {
        let apic = self.vcpu.get_lapic().during("KVM_GET_LAPIC")?;
        let page = apic.regs.as_bytes();
        let lvt = Lvt(u32::from_le_bytes(page[Lvt::OFFSET..].as_chunks().0[0]));
        let Some((address_lo, data)) = lvt.message(page[APIC_ID]) else {
            return Ok(());
        };
        if data & DELIVERY_MODE == DELIVER_NMI {
            // Unlike a message, this needs no APIC ID, whose width depends on the VMM.
            self.vcpu.nmi().during("KVM_NMI")?;
        } else {
            let message = kvm_msi {
                address_lo,
                data,
                ..Default::default()
            };
            // It fails, or reaches nobody, if the guest has turned its APIC off.
            if !self
                .machine
                .vm
                .signal_msi(message)
                .is_ok_and(|taken| taken > 0)
            {
                return Ok(());
            }
        }
        self.machine.tally.interrupt_delivered();
        Ok(())
    }
}

fn activity(vcpu: &VcpuFd) -> Result<Activity, Error> {
    if vcpu.get_sregs().during("KVM_GET_SREGS")?.ss.dpl != 0 {
        return Ok(Activity::User);
    }
    Ok(
        match vcpu.get_mp_state().during("KVM_GET_MP_STATE")?.mp_state {
            KVM_MP_STATE_RUNNABLE => Activity::Kernel,
            _ => Activity::Halted,
        },
    )
}
