//! The machine's device tree.

use std::fs::File;
use std::io::{self, Read};

use vm_fdt::{FdtWriter, FdtWriterResult};

use super::gic::{DISTRIBUTOR, Gic};
use super::{RAM, UART_IRQS, UART_STRIDE, UARTS, mpidr};
use crate::kvm::DeviceTreeNode;
use crate::vmm::{Config, Context, Error};

const GIC_PHANDLE: u32 = 1;
// The cells of an interrupt in the GIC's bindings.
const SPI: u32 = 0;
const PPI: u32 = 1;
const EDGE_RISING: u32 = 1;
const LEVEL_HIGH: u32 = 4;
/// The secure, physical, virtual and hypervisor timers, as KVM wires them.
const TIMER_PPIS: [u32; 4] = [13, 14, 11, 10];
const UART_CLOCK: u32 = 1_843_200;

/// What the tree describes.
pub struct Tree<'a> {
    pub config: &'a Config,
    /// The address and size of the initramfs.
    pub initrd: (u64, u64),
    pub gic: &'a Gic,
    pub pmu: Option<DeviceTreeNode>,
}

impl Tree<'_> {
    /// The flattened tree.
    pub fn build(&self) -> Result<Vec<u8>, Error> {
        let mut seed = [0; 8];
        let random = File::open("/dev/urandom").and_then(|mut file| file.read_exact(&mut seed));
        random.context("reading /dev/urandom")?;
        let tree = self.write(u64::from_ne_bytes(seed));
        tree.map_err(io::Error::other)
            .context("writing the device tree")
    }

    fn write(&self, kaslr_seed: u64) -> FdtWriterResult<Vec<u8>> {
        let mut tree = FdtWriter::new()?;
        node(&mut tree, "", |root| {
            root.property_string("compatible", "linux,dummy-virt")?;
            root.property_u32("#address-cells", 2)?;
            root.property_u32("#size-cells", 2)?;
            root.property_u32("interrupt-parent", GIC_PHANDLE)?;
            node(root, "chosen", |chosen| {
                let (initrd, size) = self.initrd;
                chosen.property_string("bootargs", &self.config.boot.command_line)?;
                chosen.property_u64("linux,initrd-start", initrd)?;
                chosen.property_u64("linux,initrd-end", initrd + size)?;
                chosen.property_u64("kaslr-seed", kaslr_seed)
            })?;
            node(root, &format!("memory@{RAM:x}"), |memory| {
                memory.property_string("device_type", "memory")?;
                memory.property_array_u64("reg", &[RAM, self.config.memory])
            })?;
            self.processors(root)?;
            self.devices(root)
        })?;
        tree.finish()
    }

    fn processors(&self, root: &mut FdtWriter) -> FdtWriterResult<()> {
        node(root, "psci", |psci| {
            psci.property_string("compatible", "arm,psci-0.2")?;
            psci.property_string("method", "hvc")
        })?;
        node(root, "cpus", |cpus| {
            cpus.property_u32("#address-cells", 1)?;
            cpus.property_u32("#size-cells", 0)?;
            (0..self.config.cpus.get())
                .map(mpidr)
                .try_for_each(|mpidr| {
                    node(cpus, &format!("cpu@{mpidr:x}"), |cpu| {
                        cpu.property_string("device_type", "cpu")?;
                        cpu.property_string("compatible", "arm,armv8")?;
                        cpu.property_string("enable-method", "psci")?;
                        cpu.property_u32("reg", mpidr)
                    })
                })
        })
    }

    fn devices(&self, root: &mut FdtWriter) -> FdtWriterResult<()> {
        node(root, &format!("intc@{DISTRIBUTOR:x}"), |gic| {
            gic.property_string("compatible", self.gic.compatible)?;
            gic.property_array_u64("reg", &self.gic.reg)?;
            gic.property_null("interrupt-controller")?;
            gic.property_u32("#interrupt-cells", 3)?;
            gic.property_phandle(GIC_PHANDLE)
        })?;
        node(root, "timer", |timer| {
            let interrupts = TIMER_PPIS.map(|number| [PPI, number, LEVEL_HIGH]);
            timer.property_string("compatible", "arm,armv8-timer")?;
            timer.property_array_u32("interrupts", interrupts.as_flattened())?;
            timer.property_null("always-on")
        })?;
        if let Some(properties) = self.pmu {
            node(root, "pmu", |pmu| {
                pmu.property_string("compatible", properties.compatible)?;
                pmu.property_array_u32("interrupts", &properties.interrupts)
            })?;
        }
        // Linux numbers the ports in this order.
        let uarts = (0..).zip(UART_IRQS).take(self.config.serial.len());
        for (address, irq) in uarts.map(|(index, irq)| (UARTS + index * UART_STRIDE, irq)) {
            node(root, &format!("serial@{address:x}"), |uart| {
                uart.property_string("compatible", "ns16550a")?;
                uart.property_array_u64("reg", &[address, 8])?;
                uart.property_u32("clock-frequency", UART_CLOCK)?;
                uart.property_array_u32("interrupts", &[SPI, irq, EDGE_RISING])
            })?;
        }
        Ok(())
    }
}

fn node(
    parent: &mut FdtWriter,
    name: &str,
    fill: impl FnOnce(&mut FdtWriter) -> FdtWriterResult<()>,
) -> FdtWriterResult<()> {
    let node = parent.begin_node(name)?;
    fill(parent)?;
    parent.end_node(node)
}
