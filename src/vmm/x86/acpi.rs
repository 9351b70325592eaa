//! The ACPI tables of a hardware-reduced machine: processors, serial ports, power-off and reset.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};

use super::{RESET_PORT, SLEEP_PORT, UART_IRQS, UART_PORTS};

/// Where the tables go: in the BIOS area, which the guest searches for the RSDP.
pub const ADDRESS: u64 = 0xe_0000;

const OEM: [u8; 6] = *b"VPMU  ";
const OEM_TABLE: [u8; 8] = *b"VPMUVMM ";
const LOCAL_APIC: u32 = 0xfee0_0000;
const IO_APIC: u32 = 0xfec0_0000;
/// IAPC_BOOT_ARCH: no VGA and no CMOS clock. The keyboard controller's bit stays clear.
const NO_LEGACY_DEVICES: u16 = 1 << 2 | 1 << 5;
/// Room for the RSDP, which comes first.
const RSDP_SPACE: usize = 64;

/// The bytes to place at [`ADDRESS`].
pub fn tables(cpus: u8, uarts: usize) -> Vec<u8> {
    let mut bytes = vec![0; RSDP_SPACE];
    let mut add = |table: &dyn Aml| {
        let address = ADDRESS + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };

    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, 1)
        .dsdt_64(add(&dsdt(uarts)))
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup);
    fadt.iapc_boot_arch = NO_LEGACY_DEVICES.into();
    fadt.reset_reg = port(RESET_PORT);
    fadt.sleep_control_reg = port(SLEEP_PORT);
    fadt.sleep_status_reg = port(SLEEP_PORT);

    let controller = LocalInterruptController::Address(LOCAL_APIC);
    let mut madt = MADT::new(OEM, OEM_TABLE, 1, controller);
    madt.add_structure(IoApic::new(0, IO_APIC, 0));
    for cpu in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(cpu, cpu, EnabledStatus::Enabled));
    }

    let mut xsdt = XSDT::new(OEM, OEM_TABLE, 1);
    xsdt.add_entry(add(&fadt.finalize()));
    xsdt.add_entry(add(&madt));

    let mut rsdp = Vec::new();
    Rsdp::new(OEM, add(&xsdt)).to_aml_bytes(&mut rsdp);
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    bytes
}

fn port(port: u16) -> GAS {
    let (space, size) = (AddressSpace::SystemIo, AccessSize::ByteAccess);
    GAS::new(space, 8, 0, size, port.into())
}

fn dsdt(uarts: usize) -> Sdt {
    let mut body = Vec::new();
    for index in 0..uarts {
        let ports = aml::IO::new(UART_PORTS[index], UART_PORTS[index], 1, 8);
        let interrupt = aml::Interrupt::new(true, true, false, false, UART_IRQS[index]);
        let resources = aml::ResourceTemplate::new(vec![&ports, &interrupt]);
        aml::Device::new(
            format!("_SB_.COM{}", index + 1).as_str().into(),
            vec![
                &aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0501")),
                &aml::Name::new("_UID".into(), &index),
                &aml::Name::new("_CRS".into(), &resources),
            ],
        )
        .to_aml_bytes(&mut body);
    }
    aml::Name::new("_S5_".into(), &aml::Package::new(vec![&5u8])).to_aml_bytes(&mut body);

    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, OEM_TABLE, 1);
    dsdt.append_slice(&body);
    dsdt
}
