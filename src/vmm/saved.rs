//! Saving a machine that is paused, and building one from what was saved.

use std::io::{Read, Write};
use std::num::NonZeroU8;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use prost::Message;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::format::{self, SavedMachine};
use super::{Context, Error, Paused, Vmm, arch};
use crate::check::Monitor;
use crate::lock::lock;
use crate::profile::KvmSettings;
use crate::snapshot::{self, envelope};

/// What a restored machine gets from its new host.
#[derive(Debug)]
pub struct Restore {
    /// As in [`Config`](super::Config), and as many as the machine had.
    pub serial: Vec<OwnedFd>,
    /// The source and limits of its PMU. If they name no trap strategy, it is `patch`.
    pub settings: KvmSettings,
    /// What checks and traces the guest's driver from now on.
    pub monitor: Option<Arc<Monitor>>,
}

impl Paused<'_> {
    /// Writes the whole machine to `sink`. If that fails, the machine can still carry on.
    pub fn save(&self, mut sink: impl Write) -> Result<(), Error> {
        let board = &self.board;
        // A vCPU's thread pauses its PMU, and KVM lets no vCPU be in use while the GIC is read.
        let vcpus = self.save_vcpus()?;
        let machine = SavedMachine {
            memory: board.memory.iter().map(GuestMemoryRegion::len).sum(),
            pmu: board.pmu.save()?,
            uarts: board.uarts.iter().map(|uart| lock(uart).save()).collect(),
            vcpus: vcpus.iter().map(Message::encode_to_vec).collect(),
            platform: board.platform.save(&board.vm)?.encode_to_vec(),
        };
        let head = envelope::seal(arch::MAGIC, &machine)?;
        format::write(&head, &board.memory, &mut sink).context("writing the snapshot")
    }
}

impl Vmm {
    /// Builds the machine that [`Paused::save`] wrote to `source`, and starts it. Nothing runs, and
    /// no port is read or written, unless all of it is sound. The guest's clocks go on from their
    /// saved values. This takes over the first two real-time signals.
    pub fn restore(mut source: impl Read, mut restore: Restore) -> Result<Self, Error> {
        let head = format::read_head(arch::MAGIC, &mut source)?;
        let saved: SavedMachine = envelope::open(arch::MAGIC, &head)?;
        let cpus = u8::try_from(saved.vcpus.len()).ok();
        if cpus.and_then(NonZeroU8::new).is_none() {
            return Err(snapshot::Error::invalid("it has no vCPU, or too many").into());
        }
        if saved.uarts.len() != restore.serial.len() {
            return Err(Error::OtherPorts(saved.uarts.len()));
        }
        let platform = format::message(&saved.platform)?;
        let vcpus = saved.vcpus.iter().map(|vcpu| format::message(vcpu));
        let vcpus = vcpus.collect::<Result<Vec<_>, _>>()?;
        let (kvm, vm, memory) = super::create_vm(saved.memory, restore.serial.len())?;
        format::read_memory(&mut source, &head, &memory)?;

        super::patch_by_default(&mut restore.settings);
        let claim = crate::kvm::Claim::new(&kvm, &vm)?;
        let (settings, signal) = (&restore.settings, super::kick_signal());
        let pmu = crate::kvm::VmPmu::restore(claim, &saved.pmu, settings, memory.clone(), signal)?;
        let (platform, vcpus) = arch::restore(&kvm, &vm, &platform, &vcpus)?;

        // A port raises its interrupt again, so it comes after the interrupt controller.
        let uarts = super::add_uarts(&vm, restore.serial)?;
        for (uart, saved) in uarts.iter().zip(&saved.uarts) {
            lock(uart).restore(saved)?;
        }
        let built = super::Built {
            platform,
            vcpus,
            pmu,
        };
        Self::run(vm, memory, uarts, built, restore.monitor)
    }
}
