//! The PMU's place on QEMU's `virt` machine: its node in the device tree, and its interrupt line.
//!
//! QEMU describes no PMU when its own is off, so the plugin edits the tree in guest memory before
//! the first instruction runs. The same tree says where the interrupt controller is.

use std::ops::Range;

use dtoolkit::Node;
use dtoolkit::fdt::Fdt;
use dtoolkit::model::{DeviceTree, DeviceTreeNode, DeviceTreeProperty};
use dtoolkit::standard::NodeStandard;
use zerocopy::big_endian::U32;
use zerocopy::little_endian as le;

use crate::device::arm64::{INTID, PPI};
use crate::qemu::cpu::{Cpu, Space};

/// Where QEMU puts the tree for firmware and ELF files, or else the code that enters a kernel.
const RAM: u64 = 0x4000_0000;
/// The literal from which that code loads the tree's address.
const TREE_POINTER: u64 = RAM + 24;
const FDT_MAGIC: u32 = 0xd00d_feed;
/// The limit of Linux's boot protocol.
const LARGEST_TREE: u32 = 2 << 20;

// The cells of an interrupt in the GIC's bindings.
const GIC_PPI: u32 = 1;
const LEVEL_HIGH: u32 = 4;
const GICV2_CPU_MASK_SHIFT: u32 = 8;

// Offsets in GICv2's distributor, and in the second frame of a GICv3 redistributor.
const ISPENDR0: u64 = 0x200;
const ICPENDR0: u64 = 0x280;
const FRAME: u64 = 0x1_0000;
const GICR_TYPER: u64 = 8;
const GICR_TYPER_VLPIS: u64 = 1 << 1;

enum Gic {
    V2 { distributor: u64 },
    V3 { redistributors: Vec<Range<u64>> },
}

/// The machine, as it was before the guest could change it.
pub struct Board {
    /// The first instruction after a reset.
    pub entry: u64,
    tree_address: u64,
    /// The tree with the PMU in it.
    tree: Vec<u8>,
    gic: Gic,
}

impl Board {
    /// Examines a machine that is about to run its first instruction, at `entry`.
    pub fn new(cpu: &mut Cpu, entry: u64, compatible: &str) -> Result<Self, String> {
        let (tree_address, original) =
            find_tree(cpu).ok_or("found no device tree; the plugin needs QEMU's virt machine")?;
        let fdt = Fdt::new(&original).map_err(|error| format!("bad device tree: {error}"))?;
        let gic = Gic::find(fdt).ok_or("the plugin needs gic-version=2, 3 or 4")?;

        let cpu_mask: u32 = match gic {
            Gic::V2 { .. } => 0xff << GICV2_CPU_MASK_SHIFT,
            Gic::V3 { .. } => 0,
        };
        let interrupt = [GIC_PPI, PPI, cpu_mask | LEVEL_HIGH].map(u32::to_be_bytes);
        let mut node = DeviceTreeNode::new_unchecked("pmu");
        node.add_property(DeviceTreeProperty::new_unchecked("compatible", compatible));
        node.add_property(DeviceTreeProperty::new_unchecked(
            "interrupts",
            interrupt.as_flattened(),
        ));
        let mut tree = DeviceTree::from_fdt(&fdt);
        tree.root.add_child(node);
        let tree: Vec<u8> = tree.to_dtb();
        if tree.len() > original.len() {
            return Err("the device tree has no room for a PMU node".to_owned());
        }
        Ok(Self {
            entry,
            tree_address,
            tree,
            gic,
        })
    }

    /// Replaces the tree that QEMU loads at each reset.
    pub fn install_tree(&self, cpu: &mut Cpu) {
        cpu.write(Space::Physical, self.tree_address, &self.tree[..]);
    }

    /// The interrupt line of the vCPU with that index.
    pub fn line(&self, cpu: &mut Cpu, index: usize) -> Option<Line> {
        let registers: u64 = match &self.gic {
            // These registers are banked.
            Gic::V2 { distributor } => *distributor,
            Gic::V3 { redistributors } => {
                let typer: le::U64 =
                    cpu.read(Space::Physical, redistributors.first()?.start + GICR_TYPER)?;
                let frames: usize = if typer.get() & GICR_TYPER_VLPIS != 0 {
                    4
                } else {
                    2
                };
                let mut all = redistributors
                    .iter()
                    .flat_map(|region| region.clone().step_by(1 << 16).step_by(frames));
                all.nth(index)? + FRAME
            }
        };
        Some(Line { registers })
    }
}

fn find_tree(cpu: &mut Cpu) -> Option<(u64, Vec<u8>)> {
    let pointer: le::U64 = cpu.read(Space::Physical, TREE_POINTER)?;
    [RAM, pointer.get()].into_iter().find_map(|address| {
        let [magic, size] = cpu
            .read::<[U32; 2]>(Space::Physical, address)?
            .map(U32::get);
        if magic != FDT_MAGIC || size > LARGEST_TREE {
            return None;
        }
        let mut tree = Vec::new();
        while tree.len() < size as usize {
            tree.extend(cpu.read::<[u8; 4096]>(Space::Physical, address + tree.len() as u64)?);
        }
        tree.truncate(size as usize);
        Some((address, tree))
    })
}

impl Gic {
    fn find(fdt: Fdt) -> Option<Self> {
        fdt.root().children().find_map(|node| {
            let mut regions = node.reg().ok()??.filter_map(|region| {
                let start: u64 = region.address().ok()?;
                Some(start..start.checked_add(region.size().ok()?)?)
            });
            let distributor: u64 = regions.next()?.start;
            if node.is_compatible("arm,gic-v3") {
                Some(Self::V3 {
                    redistributors: regions.collect(),
                })
            } else {
                node.is_compatible("arm,cortex-a15-gic")
                    .then_some(Self::V2 { distributor })
            }
        })
    }
}

/// A plugin cannot drive the GIC's input, only its pending latch, which acknowledging clears.
#[derive(Clone, Copy)]
pub struct Line {
    registers: u64,
}

impl Line {
    pub fn set_pending(self, cpu: &mut Cpu) {
        cpu.write(
            Space::Physical,
            self.registers + ISPENDR0,
            &le::U32::new(1 << INTID),
        );
    }

    pub fn clear_pending(self, cpu: &mut Cpu) {
        // QEMU's GICv2 clears the latch of every vCPU, so write only when it is needed.
        let pending: Option<le::U32> = cpu.read(Space::Physical, self.registers + ISPENDR0);
        if pending.is_some_and(|pending| pending.get() & 1 << INTID != 0) {
            cpu.write(
                Space::Physical,
                self.registers + ICPENDR0,
                &le::U32::new(1 << INTID),
            );
        }
    }
}
