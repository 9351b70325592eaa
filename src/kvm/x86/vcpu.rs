//! One vCPU's PMU: its exits, and its interrupt.

use std::sync::Arc;

use kvm_bindings::{
    KVM_EXIT_DEBUG, KVM_EXIT_IO, KVM_EXIT_IO_OUT, KVM_EXIT_X86_RDMSR, KVM_EXIT_X86_WRMSR,
    KVM_MP_STATE_RUNNABLE, kvm_msi,
};
use kvm_ioctls::VcpuFd;
use zerocopy::IntoBytes;

use super::hook::{self, Hook};
use super::packages::Shared;
use super::{VmPmu, cpuid};
use crate::device::x86::rdt::PQR_ASSOC;
use crate::device::x86::{Lvt, Pmu};
use crate::device::{Outcome, Site};
use crate::kvm::Metrics;
use crate::kvm::error::{During, Error};
use crate::kvm::kick::Thread;
use crate::kvm::machine::Machine;
use crate::kvm::meter::Meter;
use crate::kvm::roster::Place;
use crate::profile::RdpmcStrategy::{Breakpoint, Patch};
use crate::source::runtime::Activity;

/// The offset of the APIC's ID register.
const APIC_ID: usize = 0x20;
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
    place: Place,
    /// Whether KVM has yet to complete the instruction whose exit we handled.
    mid_instruction: bool,
}

impl VcpuPmu {
    pub(super) fn new(vm: &VmPmu, vcpu: VcpuFd) -> Result<Self, Error> {
        let (config, machine, topology) = (&*vm.config, &vm.machine, &vm.packages.topology);
        let given = cpuid::get(&vcpu)?;
        let apic_id = cpuid::apic_id(&given);
        let (place, saved) = vm.roster.join(apic_id)?;
        let mut amended = given.clone();
        cpuid::amend(config, topology, &mut amended);
        // A restored vCPU's CPUID announces the PMU already.
        if amended != given && !machine.settings.in_kernel {
            cpuid::set(&vcpu, &amended)?;
        }

        let khz = vcpu.get_tsc_khz().during("KVM_GET_TSC_KHZ")?;
        let mut meter = Meter::new(Arc::clone(machine), &vcpu, khz)?;
        let (shared, seat) = vm.packages.join(apic_id, config, machine);
        (vm.package_states).join(apic_id >> topology.id_bits(), &shared.package)?;
        let mut device = Pmu::new(config, Arc::clone(&machine.tally))
            .in_package(Arc::clone(&shared.package), seat);
        let mut hook = Hook::default();
        if let Some(saved) = saved {
            device = device.restored(&saved, meter.access())?;
            hook = Hook::restore(saved.hook, &vcpu, machine)?;
        }
        device.seams.observer = (machine.monitor.get())
            .map(|monitor| monitor.x86(apic_id as usize, config, &shared.package));
        Ok(Self {
            machine: Arc::clone(machine),
            vcpu,
            meter,
            hook,
            device,
            shared,
            place,
            mid_instruction: false,
        })
    }

    /// Delivers a due interrupt, and arranges to be back for the next. With no counter in use it
    /// makes no system call.
    pub fn before_run(&mut self) -> Result<(), Error> {
        if self.place.resume() {
            // The shared devices may have been restored, and their host events not yet started.
            self.shared.settle(PQR_ASSOC);
        }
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
        self.mid_instruction = handled;
        Ok(handled)
    }

    /// Hands this vCPU's state to [`VmPmu::save`]. The next [`before_run`](Self::before_run) takes
    /// it back.
    ///
    /// Call it before saving the vCPU's own registers. If the last exit was the PMU's, it has KVM
    /// complete that instruction, which changes them.
    pub fn pause(&mut self) -> Result<(), Error> {
        if self.mid_instruction {
            // With a kick pending, KVM does only that.
            Thread::current(self.machine.kick_signal).kick();
            match self.vcpu.run() {
                Err(error) if error.errno() == libc::EINTR => self.mid_instruction = false,
                Err(error) => return Err(error).during("KVM_RUN"),
                Ok(_) => return Err(Error::VcpuDidNotStop),
            }
        }
        let mut state = self.device.save(self.meter.access());
        state.hook = self.hook.site();
        self.place.pause(state);
        Ok(())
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
        let register = |offset: usize| u32::from_le_bytes(page[offset..].as_chunks().0[0]);
        let id = apic_id(register(APIC_ID));
        let Some((address_lo, data)) = Lvt(register(Lvt::OFFSET)).message(id.to_le_bytes()[0])
        else {
            return Ok(());
        };
        if data & DELIVERY_MODE == DELIVER_NMI {
            self.vcpu.nmi().during("KVM_NMI")?;
        } else {
            let message = kvm_msi {
                address_lo,
                address_hi: id & !0xff,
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

/// The ID in an APIC's `register`: its top byte, or all of it if the VMM has asked KVM for 32-bit IDs.
fn apic_id(register: u32) -> u32 {
    if register.trailing_zeros() >= 24 {
        register >> 24
    } else {
        register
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

#[cfg(test)]
mod tests {
    #[test]
    fn an_apic_id_is_read_in_either_of_kvms_formats() {
        let ids = [0, 3 << 24, 3, 0x100].map(super::apic_id);
        assert_eq!(ids, [0, 3, 3, 0x100]);
    }
}
