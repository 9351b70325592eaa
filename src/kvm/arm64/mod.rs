//! The adapter on arm64: the kernel's patch, the hypercall filter and the PMU's interrupt.

mod registers;
mod vcpu;

use std::os::fd::AsRawFd;
use std::sync::Arc;

use kvm_bindings::{
    KVM_ARM_VM_SMCCC_CTRL, KVM_ARM_VM_SMCCC_FILTER, kvm_device_attr, kvm_smccc_filter,
    kvm_smccc_filter_action_KVM_SMCCC_FILTER_FWD_TO_USER as FORWARD_TO_USER,
};
use kvm_ioctls::VmFd;
use libc::c_int;

pub use vcpu::VcpuPmu;

use super::GuestRam;
use super::error::{During, Error};
use super::machine::{self, Machine};
use super::patch::{FORWARDED, Patch};
use super::roster::Roster;
use crate::device::Outcome;
use crate::device::arm64::{Config, Direction, Level, Move, PPI, Pmu, SystemRegister};
use crate::profile::{Arch, Kind, KvmSettings, Profile};
use crate::snapshot::Snapshot;
use crate::source::perf::HostPmu;
use crate::source::runtime::RunTime;

/// The rate of modelled cycles. KVM does not tell the processor's own, so a cycle is a nanosecond.
const KHZ: u32 = 1_000_000;
/// The setting that names the trap strategy.
const STRATEGY: &str = "kvm.sysreg";

/// A virtual machine that is to get a [`VmPmu`]. Its vCPUs must be initialised without
/// `KVM_ARM_VCPU_PMU_V3`.
#[derive(Debug)]
pub struct Claim(VmFd);

impl Claim {
    /// Claims `vm`, which was made from `kvm`.
    pub fn new(kvm: &impl AsRawFd, vm: &impl AsRawFd) -> Result<Self, Error> {
        machine::own_vm(kvm, vm).map(Self)
    }
}

/// The properties of the device tree's `/pmu` node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceTreeNode {
    /// The string `compatible`.
    pub compatible: &'static str,
    /// The cells of `interrupts`, as a GIC takes them.
    pub interrupts: [u32; 3],
}

/// A virtual machine's PMU. Clones share it. `docs/embedding.md` is the guide.
///
/// ```no_run
/// use kvm_ioctls::Kvm;
/// use vpmu::kvm::{Claim, GuestRam, VmPmu};
/// use vpmu::profile::Profile;
///
/// # fn vmm(memory: impl GuestRam + 'static, kernel: u64)
/// # -> Result<(), Box<dyn std::error::Error>> {
/// let kvm = Kvm::new()?;
/// let vm = kvm.create_vm()?;
/// let claim = Claim::new(&kvm, &vm)?;
/// let mut vcpu = vm.create_vcpu(0)?;
///
/// // Once the kernel is loaded:
/// let profile = Profile::load("host", &["kvm.sysreg=patch".into()])?;
/// let pmu = VmPmu::new(claim, &profile, kernel, memory, libc::SIGRTMIN() + 1)?;
/// let node_for_the_device_tree = pmu.device_tree_node();
///
/// // On the vCPU's thread:
/// let mut pmu = pmu.attach(&vcpu, 0)?;
/// loop {
///     pmu.before_run()?;
///     let exit = vcpu.run();
///     if pmu.after_run(exit.is_ok())? {
///         continue;
///     }
///     // The VMM's own exits, and EINTR.
/// }
/// # }
/// ```
#[derive(Clone)]
pub struct VmPmu {
    pub(super) machine: Arc<Machine>,
    config: Arc<Config>,
    patch: Arc<Patch>,
    pub(super) roster: Arc<Roster>,
}

impl VmPmu {
    /// Gives a claimed machine the PMU of `profile`, and patches the Linux `Image` that is loaded
    /// at the physical address `kernel`. No vCPU may have run. A kernel that is refused is left
    /// as it was.
    ///
    /// The adapter takes the hypercalls whose function ID has bit 29 set. It handles `kick_signal`
    /// for the whole process, and vCPU threads must not block it.
    pub fn new(
        Claim(vm): Claim,
        profile: &Profile,
        kernel: u64,
        memory: impl GuestRam + 'static,
        kick_signal: c_int,
    ) -> Result<Self, Error> {
        if let Some(arch) = profile.arch.filter(|&arch| arch != Arch::Aarch64) {
            return Err(Error::WrongArch(arch));
        }
        if profile.kind != Kind::None && profile.kvm.sysreg.is_none() {
            return Err(Error::NoStrategy(STRATEGY));
        }
        let machine = Machine::new(vm, Box::new(memory), profile.kvm.clone(), kick_signal)?;
        let config = match profile.kind {
            Kind::Host => matching_pmu(machine.host.as_deref()),
            Kind::Described | Kind::None => profile.arm64.clone(),
        };
        let roster = roster(&config, &profile.kvm)?;
        let mut patch = Patch::default();
        if config.compatible().is_some() {
            let memory = &*machine.memory;
            patch = Patch::plan(memory, kernel, needs_trap(&config)).map_err(Error::Refused)?;
            forward_hypercalls(&machine.vm)?;
            patch.apply(memory).map_err(Error::Refused)?;
        }
        Ok(Self::of(machine, config, patch, roster))
    }

    /// Gives a claimed machine the PMU that [`save`](Self::save) made `snapshot` of. No vCPU may
    /// have run, and each takes on its saved state as it is attached. The kernel's patch is in the
    /// memory that the VMM restores.
    ///
    /// The hardware is the snapshot's. The source and the limits are those of `settings`, which must
    /// name the trap strategy that the guest is under. All of the snapshot is checked first, and
    /// one that is refused changes nothing in the machine.
    pub fn restore(
        Claim(vm): Claim,
        snapshot: &[u8],
        settings: &KvmSettings,
        memory: impl GuestRam + 'static,
        kick_signal: c_int,
    ) -> Result<Self, Error> {
        let mut saved = Snapshot::from_bytes(snapshot)?;
        let config = Config::restore(&saved)?;
        let patch = Patch::restore(&saved.arm64.take().unwrap_or_default(), needs_trap(&config))?;
        let roster = roster(&config, settings)?.restored(saved, STRATEGY)?;
        let machine = Machine::new(vm, Box::new(memory), settings.clone(), kick_signal)?;
        roster.check_supply(&machine)?;
        if config.compatible().is_some() {
            forward_hypercalls(&machine.vm)?;
        }
        Ok(Self::of(machine, config, patch, roster))
    }

    fn of(machine: Machine, config: Config, patch: Patch, roster: Roster) -> Self {
        Self {
            machine: Arc::new(machine),
            config: Arc::new(config),
            patch: Arc::new(patch),
            roster: Arc::new(roster),
        }
    }

    /// The whole PMU's state, once each vCPU has been through [`VcpuPmu::pause`]. The machine may
    /// then carry on.
    pub fn save(&self) -> Result<Vec<u8>, Error> {
        let mut snapshot = self.roster.save(&self.machine)?;
        self.patch.save(snapshot.arm64.insert(self.config.save()));
        Ok(snapshot.to_bytes()?)
    }

    /// What the VMM must add to the device tree, unless the profile has no PMU.
    pub fn device_tree_node(&self) -> Option<DeviceTreeNode> {
        const GIC_PPI: u32 = 1;
        const LEVEL_HIGH: u32 = 4;

        Some(DeviceTreeNode {
            compatible: self.config.compatible()?,
            interrupts: [GIC_PPI, PPI, LEVEL_HIGH],
        })
    }

    /// Gives its PMU to `vcpu`, which is initialised and was the machine's `index`th, counted from
    /// zero. Call it on the thread that runs that vCPU, and no other.
    pub fn attach(&self, vcpu: &impl AsRawFd, index: u32) -> Result<VcpuPmu, Error> {
        VcpuPmu::new(self, self.machine.own_vcpu(vcpu)?, index)
    }
}

/// An empty roster for a machine that has the PMU of `config`.
fn roster(config: &Config, settings: &KvmSettings) -> Result<Roster, Error> {
    let strategy =
        (config.compatible()).map(|_| settings.sysreg.ok_or(Error::NoStrategy(STRATEGY)));
    Ok(Roster::new(strategy.transpose()?))
}

/// PMUv3, with no more counters than `host` has free.
fn matching_pmu(host: Option<&HostPmu>) -> Config {
    let mut config = Profile::load("arm-pmuv3", &[]).expect("built in").arm64;
    if let (Some(pmuv3), Some(host)) = (&mut config.pmuv3, host) {
        // The guest then multiplexes, and knows it, instead of losing counts.
        pmuv3.counters = host.free_counters(pmuv3.counters).max(1);
    }
    config
}

/// Whether an access must reach the adapter. One that the device would find undefined is left for
/// KVM, which finds the same.
fn needs_trap(config: &Config) -> impl FnMut(Move) -> bool {
    let (mut device, mut source) = (Pmu::new(config, Arc::default()), RunTime::new(KHZ));
    move |access| match (access.direction, access.register) {
        (Direction::Read, SystemRegister::ID_AA64DFR0_EL1) => true,
        (Direction::Read, register) => {
            matches!(
                device.mrs(register, Level::El1, &mut source),
                Outcome::Done(_)
            )
        }
        (Direction::Write, register) => {
            device.msr(register, 0, Level::El1, &mut source) == Outcome::Done(())
        }
    }
}

/// Has KVM hand over each hypercall whose function ID has [`FORWARDED`].
fn forward_hypercalls(vm: &VmFd) -> Result<(), Error> {
    let mut attribute = kvm_device_attr {
        group: KVM_ARM_VM_SMCCC_CTRL,
        attr: KVM_ARM_VM_SMCCC_FILTER.into(),
        ..Default::default()
    };
    if vm.has_device_attr(&attribute).is_err() {
        return Err(Error::MissingCapability("the SMCCC filter"));
    }
    for base in (FORWARDED..=u32::MAX).step_by(2 * FORWARDED as usize) {
        let filter = kvm_smccc_filter {
            base,
            nr_functions: FORWARDED,
            action: FORWARD_TO_USER.try_into().expect("a small number"),
            ..Default::default()
        };
        attribute.addr = &raw const filter as u64;
        vm.set_device_attr(&attribute)
            .during("KVM_ARM_VM_SMCCC_FILTER")?;
    }
    Ok(())
}
