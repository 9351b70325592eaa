//! KVM's interrupt controller (`Documentation/virt/kvm/devices/arm-vgic*.rst`).

use std::collections::BTreeSet;
use std::ops::Range;

use kvm_bindings::{
    KVM_DEV_ARM_VGIC_CTRL_INIT, KVM_DEV_ARM_VGIC_GRP_ADDR,
    KVM_DEV_ARM_VGIC_GRP_CPU_REGS as CPU_REGS, KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS as CPU_SYSREGS,
    KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_DEV_ARM_VGIC_GRP_DIST_REGS as DIST_REGS,
    KVM_DEV_ARM_VGIC_GRP_LEVEL_INFO as LEVEL_INFO, KVM_DEV_ARM_VGIC_GRP_NR_IRQS,
    KVM_DEV_ARM_VGIC_GRP_REDIST_REGS as REDIST_REGS, KVM_VGIC_V2_ADDR_TYPE_CPU,
    KVM_VGIC_V2_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_REDIST,
    kvm_create_device, kvm_device_attr, kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V2 as GIC_V2,
    kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3 as GIC_V3,
};
use kvm_ioctls::{DeviceFd, VmFd};

use super::mpidr;
use crate::snapshot;
use crate::vmm::format::arm64::GicRegister;
use crate::vmm::{Context, Error};

const FRAME: u64 = 64 << 10;
pub const DISTRIBUTOR: u64 = 0x0800_0000;
/// GICv3's redistributors, or GICv2's CPU interface.
const PER_CPU: u64 = DISTRIBUTOR + FRAME;

const PRIVATE: Range<u64> = 0..32;
/// The fewest that KVM allows.
const SHARED: Range<u64> = 32..64;

// Offsets in the distributor. A redistributor's second frame has the same for its own interrupts.
const CTLR: u64 = 0;
const IIDR: u64 = 0x8;
const ICENABLER: u64 = 0x180;
/// The registers that have a field for each interrupt, with its bits: IGROUPR, ICENABLER, ISENABLER,
/// ICFGR, IPRIORITYR, ISPENDR and ISACTIVER. Some interrupts reset to enabled, so all are first
/// disabled.
const FIELDS: [(u64, u64); 7] = [
    (0x80, 1),
    (ICENABLER, 1),
    (0x100, 1),
    (0xc00, 2),
    (0x400, 8),
    (0x200, 1),
    (0x300, 1),
];
const IROUTER: (u64, u64) = (0x6000, 64);
const ITARGETSR: (u64, u64) = (0x800, 8);
const SPENDSGIR: (u64, u64) = (0xf20, 8);
/// GICv2's CPU interface: CTLR, PMR, BPR, ABPR and APR0.
const GICC: [u64; 5] = [0, 0x4, 0x8, 0x1c, 0xd0];
/// GICv3's, by CRn, CRm and op2: SRE, CTLR, IGRPEN0, IGRPEN1, PMR, BPR0, BPR1, AP0R0 and AP1R0. KVM
/// gives a guest five bits of priority, for which there are no further AP registers.
const ICC: [[u64; 3]; 9] = [
    [12, 12, 5],
    [12, 12, 4],
    [12, 12, 6],
    [12, 12, 7],
    [4, 6, 0],
    [12, 8, 3],
    [12, 12, 3],
    [12, 8, 4],
    [12, 9, 0],
];

/// The controller.
pub struct Gic {
    /// As a device tree names it.
    pub compatible: &'static str,
    /// The address and size of each of its two regions.
    pub reg: [u64; 4],
    device: DeviceFd,
    /// The group and attribute of each register that holds state, in the order of restoring.
    registers: Vec<(u32, u64)>,
}

impl Gic {
    /// Gives `vm`, all of whose `cpus` exist, a GICv3, or a GICv2 if that is what the host has.
    pub fn create(vm: &VmFd, cpus: u8) -> Result<Self, Error> {
        let create = |type_| {
            vm.create_device(&mut kvm_create_device {
                type_,
                ..Default::default()
            })
        };
        let (device, compatible, regions, frames, registers) = match create(GIC_V3) {
            Ok(device) => {
                let regions = [KVM_VGIC_V3_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_REDIST];
                let frames = 2 * u64::from(cpus);
                (device, "arm,gic-v3", regions, frames, v3_registers(cpus))
            }
            Err(_) => {
                let device = create(GIC_V2).context("creating a GIC")?;
                let regions = [KVM_VGIC_V2_ADDR_TYPE_DIST, KVM_VGIC_V2_ADDR_TYPE_CPU];
                (device, "arm,gic-400", regions, 1, v2_registers(cpus))
            }
        };
        let gic = Self {
            compatible,
            reg: [DISTRIBUTOR, FRAME, PER_CPU, frames * FRAME],
            device,
            registers,
        };
        gic.set(KVM_DEV_ARM_VGIC_GRP_ADDR, regions[0].into(), DISTRIBUTOR)?;
        gic.set(KVM_DEV_ARM_VGIC_GRP_ADDR, regions[1].into(), PER_CPU)?;
        gic.set(KVM_DEV_ARM_VGIC_GRP_NR_IRQS, 0, SHARED.end)?;
        let init = KVM_DEV_ARM_VGIC_CTRL_INIT.into();
        gic.set(KVM_DEV_ARM_VGIC_GRP_CTRL, init, 0)?;
        Ok(gic)
    }

    /// The state of the controller, while no vCPU is in use.
    pub fn save(&self) -> Result<Vec<GicRegister>, Error> {
        let save = |&(group, attribute): &(u32, u64)| {
            let clears =
                matches!(group, DIST_REGS | REDIST_REGS) && attribute & 0xff80 == ICENABLER;
            let value = match clears {
                true => u32::MAX.into(),
                false => self.get(group, attribute)?,
            };
            Ok(GicRegister {
                group,
                attribute,
                value,
            })
        };
        self.registers.iter().map(save).collect()
    }

    /// Has a new controller take on a saved state.
    pub fn restore(&self, saved: &[GicRegister]) -> Result<(), Error> {
        let groups: BTreeSet<u32> = self.registers.iter().map(|(group, _)| *group).collect();
        if saved.iter().any(|saved| !groups.contains(&saved.group)) {
            let reason = format!("its GIC is not this host's {}", self.compatible);
            return Err(snapshot::Error::Invalid(reason).into());
        }
        (saved.iter()).try_for_each(|saved| self.set(saved.group, saved.attribute, saved.value))
    }

    // An attribute has 32 or 64 bits, and the host is little-endian.
    fn set(&self, group: u32, attr: u64, value: u64) -> Result<(), Error> {
        let done = self.device.set_device_attr(&kvm_device_attr {
            group,
            attr,
            addr: &raw const value as u64,
            flags: 0,
        });
        done.context("setting up the GIC")
    }

    fn get(&self, group: u32, attr: u64) -> Result<u64, Error> {
        let mut value: u64 = 0;
        let mut attribute = kvm_device_attr {
            group,
            attr,
            addr: &raw mut value as u64,
            flags: 0,
        };
        // SAFETY: KVM writes at most 64 bits for a register, at the address of `value`.
        unsafe { self.device.get_device_attr(&mut attribute) }.context("reading the GIC")?;
        Ok(value)
    }
}

/// The offsets of the 32-bit registers that hold `fields` for those `interrupts`.
fn words(fields: &[(u64, u64)], interrupts: Range<u64>) -> impl Iterator<Item = u64> {
    fields.iter().flat_map(move |(base, bits)| {
        (base + interrupts.start * bits / 8..base + interrupts.end * bits / 8).step_by(4)
    })
}

fn v3_registers(cpus: u8) -> Vec<(u32, u64)> {
    let distributor = [IIDR, CTLR].into_iter();
    let distributor = distributor.chain(words(&[IROUTER], SHARED).chain(words(&FIELDS, SHARED)));
    let mut registers: Vec<_> = distributor.map(|offset| (DIST_REGS, offset)).collect();
    registers.push((LEVEL_INFO, SHARED.start));
    for cpu in (0..cpus).map(|index| u64::from(mpidr(index)) << 32) {
        let icc = ICC.map(|[crn, crm, op2]| 3 << 14 | crn << 7 | crm << 3 | op2);
        registers.extend(words(&FIELDS, PRIVATE).map(|offset| (REDIST_REGS, cpu | FRAME | offset)));
        registers.push((LEVEL_INFO, cpu | PRIVATE.start));
        registers.extend(icc.map(|encoding| (CPU_SYSREGS, cpu | encoding)));
    }
    registers
}

fn v2_registers(cpus: u8) -> Vec<(u32, u64)> {
    let distributor = [IIDR, CTLR].into_iter();
    let distributor = distributor.chain(words(&[ITARGETSR], SHARED).chain(words(&FIELDS, SHARED)));
    let mut registers: Vec<_> = distributor.map(|offset| (DIST_REGS, offset)).collect();
    for cpu in (0..cpus).map(|index| u64::from(index) << 32) {
        let banked = words(&FIELDS, PRIVATE).chain(words(&[SPENDSGIR], 0..16));
        registers.extend(banked.map(|offset| (DIST_REGS, cpu | offset)));
        registers.extend(GICC.map(|offset| (CPU_REGS, cpu | offset)));
    }
    registers
}
