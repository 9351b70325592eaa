//! One vCPU's PMU: its hypercalls, and its interrupt line.

use std::sync::Arc;

use kvm_bindings::{
    KVM_ARM_IRQ_TYPE_PPI, KVM_ARM_IRQ_TYPE_SHIFT, KVM_ARM_IRQ_VCPU_MASK, KVM_ARM_IRQ_VCPU_SHIFT,
    KVM_ARM_IRQ_VCPU2_SHIFT, KVM_EXIT_HYPERCALL, KVM_MP_STATE_RUNNABLE,
};
use kvm_ioctls::VcpuFd;

use super::registers::Register;
use super::{KHZ, VmPmu};
use crate::device::arm64::{Direction, INTID, Level, Move, Pmu, SystemRegister};
use crate::device::{Outcome, Site};
use crate::kvm::Metrics;
use crate::kvm::error::{During, Error};
use crate::kvm::meter::Meter;
use crate::kvm::patch::{FORWARDED, Patch};
use crate::kvm::roster::Place;
use crate::source::runtime::Activity;

/// The SMC Calling Convention's answer to an unknown function.
const NOT_SUPPORTED: u64 = u64::MAX;

/// One vCPU's PMU. The VMM brackets every `KVM_RUN` with [`before_run`](Self::before_run) and
/// [`after_run`](Self::after_run).
pub struct VcpuPmu {
    vm: VmPmu,
    vcpu: VcpuFd,
    meter: Meter,
    /// This vCPU's PPI, as `KVM_IRQ_LINE` numbers it.
    line: u32,
    asserted: bool,
    /// Whether the GIC is known to agree with `asserted`. A VMM may or may not restore its lines,
    /// and a PMU that was unplugged may have left this one high.
    driven: bool,
    device: Pmu,
    place: Place,
}

impl VcpuPmu {
    pub(super) fn new(vm: &VmPmu, vcpu: VcpuFd, index: u32) -> Result<Self, Error> {
        let (high, low) = (index >> 8, index & KVM_ARM_IRQ_VCPU_MASK);
        let (place, saved) = vm.roster.join(index)?;
        let mut meter = Meter::new(Arc::clone(&vm.machine), &vcpu, KHZ)?;
        let mut device = Pmu::new(&vm.config, Arc::clone(&vm.machine.tally));
        if let Some(saved) = &saved {
            device = device.restored(saved, meter.access())?;
        }
        device.seams.observer =
            (vm.machine.monitor.get()).map(|monitor| monitor.arm64(index as usize, &vm.config));
        Ok(Self {
            vm: vm.clone(),
            meter,
            line: high << KVM_ARM_IRQ_VCPU2_SHIFT
                | KVM_ARM_IRQ_TYPE_PPI << KVM_ARM_IRQ_TYPE_SHIFT
                | low << KVM_ARM_IRQ_VCPU_SHIFT
                | INTID,
            asserted: saved.as_ref().is_some_and(|saved| saved.interrupt),
            driven: vm.config.compatible().is_none(),
            device,
            place,
            vcpu,
        })
    }

    /// Sets the interrupt line, and arranges to be back for the next overflow. With no counter in
    /// use it makes no system call.
    pub fn before_run(&mut self) -> Result<(), Error> {
        self.place.resume();
        let kicked = self.meter.kicked();
        if kicked {
            self.device.poll(&mut self.meter);
        }
        if kicked || self.meter.accessed() {
            let raised = self.update_line()?;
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
        let look = || activity(&self.vcpu, &self.vm.patch);
        self.meter.leave(succeeded, look)?;
        let handled = succeeded && self.handle_exit()?;
        self.meter.metrics.exits += u64::from(handled);
        Ok(handled)
    }

    /// Hands this vCPU's state to [`VmPmu::save`]. The next [`before_run`](Self::before_run) takes
    /// it back.
    pub fn pause(&mut self) -> Result<(), Error> {
        self.place.pause(self.device.save(self.meter.access()));
        Ok(())
    }

    /// What the PMU has cost this vCPU.
    pub fn metrics(&self) -> Metrics {
        self.meter.metrics
    }

    fn handle_exit(&mut self) -> Result<bool, Error> {
        let run = self.vcpu.get_kvm_run();
        // SAFETY: the member is plain integers, and is used only under its own exit reason.
        let function = unsafe { run.__bindgen_anon_1.hypercall.nr };
        let forwarded = u64::from(FORWARDED);
        if run.exit_reason != KVM_EXIT_HYPERCALL
            || function & forwarded == 0
            || self.vm.config.compatible().is_none()
        {
            return Ok(false);
        }
        let Some(trap) = self.vm.patch.trap(Register::PC.get(&self.vcpu)?) else {
            // The guest's own call gets the answer that KVM would have given.
            Register::X0.set(&self.vcpu, NOT_SUPPORTED)?;
            return Ok(true);
        };
        let overwrites_x0 = (trap.access.direction, trap.access.xt) == (Direction::Read, Some(0));
        if trap.marked && !overwrites_x0 {
            let x0 = Register::X0.get(&self.vcpu)?;
            Register::X0.set(&self.vcpu, x0 & !forwarded)?;
        }
        self.perform(trap.access)?;
        (self.device.seams).locate(|| Site::at(trap.resume.wrapping_sub(4)));
        Register::PC.set(&self.vcpu, trap.resume)?;
        Ok(true)
    }

    /// `HVC` is undefined at EL0, and only accesses that succeed at EL1 were patched.
    fn perform(&mut self, access: Move) -> Result<(), Error> {
        let (register, xt) = (access.register, access.xt.map(Register::core));
        let read = match (access.direction, register) {
            (Direction::Read, SystemRegister::ID_AA64DFR0_EL1) => {
                let own = Register::system(register).get(&self.vcpu)?;
                Outcome::Done(self.vm.config.id_aa64dfr0(own))
            }
            (Direction::Read, _) => self.device.mrs(register, Level::El1, self.meter.access()),
            (Direction::Write, _) => {
                let value = xt.map_or(Ok(0), |xt| xt.get(&self.vcpu))?;
                let _ = (self.device).msr(register, value, Level::El1, self.meter.access());
                return Ok(());
            }
        };
        match (read, xt) {
            (Outcome::Done(value), Some(xt)) => xt.set(&self.vcpu, value),
            _ => Ok(()),
        }
    }

    /// Passes the device's level on to the GIC, and tells whether it rose.
    fn update_line(&mut self) -> Result<bool, Error> {
        let level = self.device.interrupt_level();
        let was = std::mem::replace(&mut self.asserted, level);
        if std::mem::replace(&mut self.driven, true) && was == level {
            return Ok(false);
        }
        let machine = &self.vm.machine;
        let done = machine.vm.set_irq_line(self.line, level);
        done.during("KVM_IRQ_LINE")?;
        let rose = level && !was;
        if rose {
            machine.tally.interrupt_delivered();
        }
        Ok(rose)
    }
}

fn activity(vcpu: &VcpuFd, patch: &Patch) -> Result<Activity, Error> {
    if Level::from_pstate(Register::PSTATE.get(vcpu)?) == Level::El0 {
        return Ok(Activity::User);
    }
    // KVM calls a vCPU runnable even while it waits in WFI.
    let state = vcpu.get_mp_state().during("KVM_GET_MP_STATE")?.mp_state;
    let halted = state != KVM_MP_STATE_RUNNABLE || patch.is_idle(Register::PC.get(vcpu)?);
    Ok(if halted {
        Activity::Halted
    } else {
        Activity::Kernel
    })
}
