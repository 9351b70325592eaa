//! The instructions, operands and ring of the CPU-measurement facilities. Bits count from the right.

use super::{Decoded, Layout};
use crate::device::Register;
use crate::device::s390::{Instruction, Item};

#[rustfmt::skip]
mod layout {
    use super::Layout;

    pub const INFORMATION: Layout = &[
        ("DSDES", 0, 16), ("BSDES", 16, 16), ("Cd", 32, 1), ("Cs", 33, 1), ("Ed", 40, 1),
        ("Es", 41, 1), ("Ad", 48, 1), ("As", 49, 1),
    ];
    pub const CONTROLS: Layout = &[
        ("Cd", 0, 1), ("Cs", 1, 1), ("Ed", 8, 1), ("Es", 9, 1), ("H", 62, 1), ("S", 63, 1),
    ];
    pub const COUNTER_INFORMATION: Layout = &[
        ("Activation", 0, 16), ("Enable", 16, 16), ("Authorization", 32, 16), ("CFVN", 48, 16),
    ];
    pub const COUNTER_CONTROLS: Layout = &[("Activation", 0, 16), ("Enable", 16, 16)];
    pub const TRAILER: Layout = &[
        ("DSDES", 0, 16), ("BSDES", 16, 16), ("T", 61, 1), ("A", 62, 1), ("F", 63, 1),
    ];
    pub const ALERT: Layout = &[
        ("CACA", 7, 1), ("LSDA", 22, 1), ("SACA", 23, 1), ("PRA", 29, 1), ("ISE", 30, 1),
        ("IAE", 31, 1),
    ];
}

const QSI: [&str; 6] = [
    "state",
    "min-interval",
    "max-interval",
    "TEAR",
    "DEAR",
    "cpu-speed",
];
const LSCTL: [&str; 4] = ["controls", "interval", "TEAR", "DEAR"];

/// Names what passes through the facilities' seams.
pub fn s390(register: Register) -> Decoded {
    let Register::S390(item) = register else {
        return Decoded::default();
    };
    let operand = |instruction: &str, names: &[&str], first: Layout, index: usize| {
        let name = match names.get(index) {
            Some(name) => format!("{instruction}.{name}"),
            None => format!("{instruction}.{index}"),
        };
        Decoded::new(name, if index == 0 { first } else { &[] })
    };
    match item {
        Item::Instruction(instruction) => Decoded::new(mnemonic(instruction), &[("CC", 0, 2)]),
        Item::SamplingInformation(index) => operand("QSI", &QSI, layout::INFORMATION, index),
        Item::SamplingControls(index) => operand("LSCTL", &LSCTL, layout::CONTROLS, index),
        Item::CounterInformation(index) => {
            operand("QCTRI", &["state"], layout::COUNTER_INFORMATION, index)
        }
        Item::CounterControls => Decoded::new("LCCTL.controls", layout::COUNTER_CONTROLS),
        Item::Counter(number) => Decoded::count("counter", format!("counter {number}")),
        Item::TableEntry(address) => Decoded::new("SDBT.entry", &[("Link", 0, 1)]).at(address),
        Item::Trailer(block) => Decoded::new("SDB.trailer", layout::TRAILER).at(block),
        Item::TrailerSwap(block) => Decoded::new("SDB.swap", layout::TRAILER).at(block),
        Item::Alert => Decoded::new("alert", layout::ALERT),
    }
}

fn mnemonic(instruction: Instruction) -> &'static str {
    match instruction {
        Instruction::Qsi(_) => "QSI",
        Instruction::Lsctl(_) => "LSCTL",
        Instruction::Qctri(_) => "QCTRI",
        Instruction::Lcctl(_) => "LCCTL",
        Instruction::Ecctr(_) => "ECCTR",
        Instruction::Scctr { .. } => "SCCTR",
        Instruction::Stcctm { .. } => "STCCTM",
    }
}
