//! The adapter on x86-64: CPUID, the MSR filter, `RDPMC` and the local APIC.

mod cpuid;
mod guest;
mod hook;
mod package_states;
mod packages;
mod vcpu;

use std::os::fd::AsRawFd;
use std::sync::Arc;

use kvm_bindings::{
    KVM_CAP_DISABLE_QUIRKS2, KVM_CAP_PMU_CAPABILITY, KVM_CAP_X86_USER_SPACE_MSR,
    KVM_MSR_EXIT_REASON_FILTER, KVM_PMU_CAP_DISABLE, kvm_enable_cap,
};
use kvm_ioctls::{MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VmFd};
use libc::c_int;

pub use vcpu::VcpuPmu;

use super::GuestRam;
use super::error::{During, Error};
use super::machine::{self, Machine};
use super::roster::Roster;
use crate::device::x86;
use crate::profile::{Arch, Kind, KvmSettings, Profile};
use crate::snapshot::{self, Snapshot};
use package_states::PackageStates;
use packages::Packages;

/// The setting that names the trap strategy.
const STRATEGY: &str = "kvm.rdpmc";

/// A virtual machine in which KVM's own PMU is turned off, to make way for a [`VmPmu`].
#[derive(Debug)]
pub struct Claim(VmFd);

impl Claim {
    /// Claims `vm`, which was made from `kvm` and has no vCPU yet.
    pub fn new(kvm: &impl AsRawFd, vm: &impl AsRawFd) -> Result<Self, Error> {
        let vm = machine::own_vm(kvm, vm)?;
        // KVM offers this only if it has a PMU to turn off.
        let offered = vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into());
        if offered.cast_unsigned() & KVM_PMU_CAP_DISABLE != 0 {
            enable(&vm, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE)?;
        }
        Ok(Self(vm))
    }
}

/// A virtual machine's PMU. Clones share it. `docs/embedding.md` is the guide.
///
/// ```no_run
/// use kvm_ioctls::Kvm;
/// use vpmu::kvm::{Claim, GuestRam, VmPmu};
/// use vpmu::profile::Profile;
///
/// # fn vmm(memory: impl GuestRam + 'static, cpuid: kvm_bindings::CpuId)
/// # -> Result<(), Box<dyn std::error::Error>> {
/// let kvm = Kvm::new()?;
/// let vm = kvm.create_vm()?;
/// let claim = Claim::new(&kvm, &vm)?;
/// let mut vcpu = vm.create_vcpu(0)?;
/// vcpu.set_cpuid2(&cpuid)?;
///
/// let profile = Profile::load("host", &["kvm.rdpmc=patch".into()])?;
/// let pmu = VmPmu::new(claim, &profile, &vcpu, memory, libc::SIGRTMIN() + 1)?;
///
/// // On the vCPU's thread:
/// let mut pmu = pmu.attach(&vcpu)?;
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
    config: Arc<x86::Config>,
    packages: Arc<Packages>,
    package_states: Arc<PackageStates>,
    pub(super) roster: Arc<Roster>,
}

impl VmPmu {
    /// Gives a claimed machine the PMU of `profile`, and routes its MSRs out of KVM.
    ///
    /// The size of a package, and the profile `host`, follow the CPUID of `vcpu`, which is any one
    /// on which the VMM has set its final CPUID.
    /// The adapter handles `kick_signal` for the whole process, and vCPU threads must not block it.
    pub fn new(
        Claim(vm): Claim,
        profile: &Profile,
        vcpu: &impl AsRawFd,
        memory: impl GuestRam + 'static,
        kick_signal: c_int,
    ) -> Result<Self, Error> {
        if let Some(arch) = profile.arch.filter(|&arch| arch != Arch::X86_64) {
            return Err(Error::WrongArch(arch));
        }
        if profile.kind != Kind::None && profile.kvm.rdpmc.is_none() {
            return Err(Error::NoStrategy(STRATEGY));
        }
        let machine = Machine::new(vm, Box::new(memory), profile.kvm.clone(), kick_signal)?;
        let cpuid = cpuid::get(&machine.own_vcpu(vcpu)?)?;
        let mut config = match profile.kind {
            Kind::Host => cpuid::matching_pmu(&cpuid, machine.host.as_deref())?,
            Kind::Described | Kind::None => profile.x86.clone(),
        };
        config.withdraw_events(|event| machine.provenance(event));
        packages::fit(&mut config, profile.kind == Kind::Host, &machine);
        let topology = x86::Topology {
            vcpus: cpuid::package_size(&cpuid),
            smt: config.smt,
            cache: profile.cache,
        };
        let roster = roster(&config, &profile.kvm)?;
        Self::install(machine, config, topology, roster, Vec::new())
    }

    /// Gives a claimed machine the PMU that [`save`](Self::save) made `snapshot` of. Each vCPU takes
    /// on its saved state as it is attached.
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
        let (config, topology) = x86::Config::restore(&saved)?;
        let packages = saved.x86.take().unwrap_or_default().packages;
        let roster = roster(&config, settings)?.restored(saved, STRATEGY)?;
        let machine = Machine::new(vm, Box::new(memory), settings.clone(), kick_signal)?;
        roster.check_supply(&machine)?;
        Self::install(machine, config, topology, roster, packages)
    }

    fn install(
        machine: Machine,
        config: x86::Config,
        topology: x86::Topology,
        roster: Roster,
        packages: Vec<snapshot::Package>,
    ) -> Result<Self, Error> {
        filter_msrs(&machine.vm, &config)?;
        Ok(Self {
            machine: Arc::new(machine),
            config: Arc::new(config),
            packages: Arc::new(Packages::new(topology)),
            package_states: Arc::new(PackageStates::new(packages)),
            roster: Arc::new(roster),
        })
    }

    /// The whole PMU's state, once each vCPU has been through [`VcpuPmu::pause`]. The machine may
    /// then carry on.
    pub fn save(&self) -> Result<Vec<u8>, Error> {
        let mut snapshot = self.roster.save(&self.machine)?;
        snapshot.x86 = Some(snapshot::X86 {
            packages: self.package_states.save(),
            ..self.config.save(&self.packages.topology)
        });
        Ok(snapshot.to_bytes()?)
    }

    /// Gives its PMU to `vcpu`, which has its final CPUID and has not run, and announces the PMU in
    /// that CPUID. Call it on the thread that runs that vCPU, and no other.
    pub fn attach(&self, vcpu: &impl AsRawFd) -> Result<VcpuPmu, Error> {
        VcpuPmu::new(self, self.machine.own_vcpu(vcpu)?)
    }
}

/// An empty roster for a machine that has the PMU of `config`.
fn roster(config: &x86::Config, settings: &KvmSettings) -> Result<Roster, Error> {
    let strategy =
        (config.msr_ranges().next()).map(|_| settings.rdpmc.ok_or(Error::NoStrategy(STRATEGY)));
    Ok(Roster::new(strategy.transpose()?))
}

fn enable(vm: &VmFd, cap: u32, flags: u32) -> Result<(), Error> {
    let cap = kvm_enable_cap {
        cap,
        args: [flags.into(), 0, 0, 0],
        ..Default::default()
    };
    vm.enable_cap(&cap).during("KVM_ENABLE_CAP")
}

fn filter_msrs(vm: &VmFd, config: &x86::Config) -> Result<(), Error> {
    /// A clear bit sends an MSR to user space. KVM reads whole words of the map.
    static DENY: [u8; 64] = [0; 64];

    let ranges: Vec<_> = config
        .msr_ranges()
        .map(|range| MsrFilterRange {
            flags: MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE,
            base: *range.start(),
            msr_count: range.end() - range.start() + 1,
            bitmap: &DENY,
        })
        .collect();
    if ranges.is_empty() {
        return Ok(());
    }
    // Before Linux 5.18, KVM would keep its own PMU and answer RDPMC from it with zeros. That cannot
    // be told from a KVM that has none, so look for another capability of the same release.
    if vm.check_extension_raw(KVM_CAP_DISABLE_QUIRKS2.into()) <= 0 {
        return Err(Error::MissingCapability("a way to turn off its own PMU"));
    }
    enable(vm, KVM_CAP_X86_USER_SPACE_MSR, KVM_MSR_EXIT_REASON_FILTER)?;
    vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &ranges)
        .during("KVM_X86_SET_MSR_FILTER")
}
