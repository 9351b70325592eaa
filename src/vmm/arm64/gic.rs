//! KVM's interrupt controller (`Documentation/virt/kvm/devices/arm-vgic*.rst`).

use kvm_bindings::{
    KVM_DEV_ARM_VGIC_CTRL_INIT, KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_DEV_ARM_VGIC_GRP_CTRL,
    KVM_VGIC_V2_ADDR_TYPE_CPU, KVM_VGIC_V2_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_DIST,
    KVM_VGIC_V3_ADDR_TYPE_REDIST, kvm_create_device, kvm_device_attr,
    kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V2 as GIC_V2,
    kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3 as GIC_V3,
};
use kvm_ioctls::VmFd;

use crate::vmm::{Context, Error};

const FRAME: u64 = 64 << 10;
pub const DISTRIBUTOR: u64 = 0x0800_0000;
/// GICv3's redistributors, or GICv2's CPU interface.
const PER_CPU: u64 = DISTRIBUTOR + FRAME;

/// The controller, as a device tree describes it.
pub struct Gic {
    pub compatible: &'static str,
    /// The address and size of each of its two regions.
    pub reg: [u64; 4],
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
        let (device, compatible, regions, frames) = match create(GIC_V3) {
            Ok(device) => {
                let regions = [KVM_VGIC_V3_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_REDIST];
                (device, "arm,gic-v3", regions, 2 * u64::from(cpus))
            }
            Err(_) => {
                let device = create(GIC_V2).context("creating a GIC")?;
                let regions = [KVM_VGIC_V2_ADDR_TYPE_DIST, KVM_VGIC_V2_ADDR_TYPE_CPU];
                (device, "arm,gic-400", regions, 1)
            }
        };
        let set = |group, attribute: u32, value: &u64| {
            let set = device.set_device_attr(&kvm_device_attr {
                group,
                attr: attribute.into(),
                addr: std::ptr::from_ref(value) as u64,
                flags: 0,
            });
            set.context("setting up the GIC")
        };
        set(KVM_DEV_ARM_VGIC_GRP_ADDR, regions[0], &DISTRIBUTOR)?;
        set(KVM_DEV_ARM_VGIC_GRP_ADDR, regions[1], &PER_CPU)?;
        set(KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_DEV_ARM_VGIC_CTRL_INIT, &0)?;
        Ok(Self {
            compatible,
            reg: [DISTRIBUTOR, FRAME, PER_CPU, frames * FRAME],
        })
    }
}
