//! The MSRs of AMD's and Intel's manuals.

use std::ops::RangeInclusive;

use super::{Decoded, Layout};
use crate::device::Register;
use crate::device::x86::amd_uncore::Unit;
use crate::device::x86::{Config, L3Layout, amd_core as amd, amd_uncore, intel_core as intel, rdt};

#[rustfmt::skip]
mod layout {
    use super::Layout;

    pub const AMD_SELECT: Layout = &[
        ("EventSelect", 0, 8), ("EventSelect", 32, 4), ("UnitMask", 8, 8), ("Usr", 16, 1),
        ("Os", 17, 1), ("Edge", 18, 1), ("Int", 20, 1), ("En", 22, 1), ("Inv", 23, 1),
        ("CntMask", 24, 8), ("GuestOnly", 40, 1), ("HostOnly", 41, 1),
    ];
    pub const AMD_GLOBAL: Layout = &[("Counters", 0, 6)];
    pub const L3_MASKS: Layout = &[
        ("EventSelect", 0, 8), ("UnitMask", 8, 8), ("En", 22, 1), ("SliceMask", 48, 4),
        ("ThreadMask", 56, 8),
    ];
    pub const L3_IDS: Layout = &[
        ("EventSelect", 0, 8), ("UnitMask", 8, 8), ("En", 22, 1), ("CoreId", 42, 3),
        ("EnAllSlices", 46, 1), ("EnAllCores", 47, 1), ("SliceId", 48, 3), ("ThreadMask", 56, 2),
    ];
    pub const DF: Layout = &[
        ("EventSelect", 0, 8), ("EventSelect", 32, 4), ("EventSelect", 59, 2), ("UnitMask", 8, 8),
        ("En", 22, 1),
    ];
    pub const DF_V2: Layout = &[
        ("EventSelect", 0, 8), ("EventSelect", 32, 6), ("UnitMask", 8, 8), ("UnitMask", 24, 4),
        ("En", 22, 1),
    ];
    pub const UMC: Layout = &[("EventSelect", 0, 8), ("RdWrMask", 8, 2), ("En", 31, 1)];

    pub const INTEL_SELECT: Layout = &[
        ("EventSelect", 0, 8), ("UMASK", 8, 8), ("USR", 16, 1), ("OS", 17, 1), ("E", 18, 1),
        ("PC", 19, 1), ("INT", 20, 1), ("ANY", 21, 1), ("EN", 22, 1), ("INV", 23, 1),
        ("CMASK", 24, 8),
    ];
    pub const FIXED_CTRL: Layout = &[
        ("EN0", 0, 2), ("ANY0", 2, 1), ("PMI0", 3, 1), ("EN1", 4, 2), ("ANY1", 6, 1),
        ("PMI1", 7, 1), ("EN2", 8, 2), ("ANY2", 10, 1), ("PMI2", 11, 1),
    ];
    pub const INTEL_GLOBAL: Layout = &[
        ("PMC", 0, 8), ("FIXED_CTR", 32, 3), ("LBR_Frz", 58, 1), ("CTR_Frz", 59, 1),
        ("ASCI", 60, 1), ("OvfUncore", 61, 1), ("OvfBuf", 62, 1), ("CondChgd", 63, 1),
    ];
    pub const DEBUGCTL: Layout = &[
        ("LBR", 0, 1), ("BTF", 1, 1), ("FREEZE_LBRS_ON_PMI", 11, 1),
        ("FREEZE_PERFMON_ON_PMI", 12, 1),
    ];

    pub const QM_EVTSEL: Layout = &[("EvtID", 0, 8), ("RMID", 32, 10)];
    pub const QM_CTR: Layout = &[("Data", 0, 62), ("Unavailable", 62, 1), ("Error", 63, 1)];
    pub const PQR_ASSOC: Layout = &[("RMID", 0, 10), ("COS", 32, 32)];
}

/// Names an MSR or an index of `RDPMC`.
pub fn x86(register: Register, config: &Config) -> Decoded {
    match register {
        Register::Msr(msr) => {
            let known = single(msr).or_else(|| banked(msr, config));
            known
                .unwrap_or_else(|| Decoded::new("MSR", &[]))
                .at(msr.into())
        }
        Register::Rdpmc(index) => Decoded::count("RDPMC", rdpmc(index, config)),
        _ => Decoded::default(),
    }
}

fn single(msr: u32) -> Option<Decoded> {
    let (name, layout): (&str, Layout) = match msr {
        amd::GLOBAL_STATUS => ("PerfCntrGlobalStatus", layout::AMD_GLOBAL),
        amd::GLOBAL_CTL => ("PerfCntrGlobalCtl", layout::AMD_GLOBAL),
        amd::GLOBAL_STATUS_CLR => ("PerfCntrGlobalStatusClr", layout::AMD_GLOBAL),
        amd::GLOBAL_STATUS_SET => ("PerfCntrGlobalStatusSet", layout::AMD_GLOBAL),
        intel::DEBUGCTL => ("IA32_DEBUGCTL", layout::DEBUGCTL),
        intel::PERF_CAPABILITIES => ("IA32_PERF_CAPABILITIES", &[("FW_WRITE", 13, 1)]),
        intel::FIXED_CTR_CTRL => ("IA32_FIXED_CTR_CTRL", layout::FIXED_CTRL),
        intel::GLOBAL_STATUS => ("IA32_PERF_GLOBAL_STATUS", layout::INTEL_GLOBAL),
        intel::GLOBAL_CTRL => ("IA32_PERF_GLOBAL_CTRL", layout::INTEL_GLOBAL),
        intel::GLOBAL_STATUS_RESET => ("IA32_PERF_GLOBAL_STATUS_RESET", layout::INTEL_GLOBAL),
        intel::GLOBAL_STATUS_SET => ("IA32_PERF_GLOBAL_STATUS_SET", layout::INTEL_GLOBAL),
        intel::GLOBAL_INUSE => ("IA32_PERF_GLOBAL_INUSE", &[]),
        rdt::QM_EVTSEL => ("QM_EVTSEL", layout::QM_EVTSEL),
        rdt::QM_CTR => ("QM_CTR", layout::QM_CTR),
        rdt::PQR_ASSOC => ("PQR_ASSOC", layout::PQR_ASSOC),
        _ => return None,
    };
    Some(Decoded::new(name, layout))
}

fn banked(msr: u32, config: &Config) -> Option<Decoded> {
    let index =
        |bank: RangeInclusive<u32>| bank.contains(&msr).then(|| (msr - bank.start()) as usize);
    let control = |name: &str, layout, n: usize| Decoded::new(format!("{name}{n}"), layout);
    let count = |name: &str, unit: &str, n: usize| {
        Decoded::count(format!("{name}{n}"), format!("{unit} {n}"))
    };
    let pair = |bank, [select, counter, unit]: [&str; 3], layout| {
        index(bank).map(|n| match n % 2 {
            0 => control(select, layout, n / 2),
            _ => count(counter, unit, n / 2),
        })
    };
    let l3 = match config.amd_uncore.as_ref().map(|uncore| uncore.l3_layout) {
        Some(L3Layout::Masks) => layout::L3_MASKS,
        _ => layout::L3_IDS,
    };
    let df = match config.perfmon_v2() {
        true => layout::DF_V2,
        false => layout::DF,
    };
    let core = amd::Msr::at(msr).and_then(|register| match register {
        amd::Msr::PerfEvtSel(n) => Some(control("PerfEvtSel", layout::AMD_SELECT, n)),
        amd::Msr::PerfCtr(n) => Some(count("PerfCtr", "core", n)),
        _ => None,
    });
    let (umc, select) = (layout::UMC, layout::INTEL_SELECT);
    core.or_else(|| pair(amd_uncore::L3, ["L3PerfEvtSel", "L3PerfCtr", "L3"], l3))
        .or_else(|| pair(amd_uncore::DF, ["DfPerfEvtSel", "DfPerfCtr", "DF"], df))
        .or_else(|| pair(amd_uncore::UMC, ["UmcPerfCtl", "UmcPerfCtr", "UMC"], umc))
        .or_else(|| index(intel::PERFEVTSEL).map(|n| control("IA32_PERFEVTSEL", select, n)))
        .or_else(|| index(intel::PMC).map(|n| count("IA32_PMC", "core", n)))
        .or_else(|| index(intel::A_PMC).map(|n| count("IA32_A_PMC", "core", n)))
        .or_else(|| index(intel::FIXED_CTR).map(|n| count("IA32_FIXED_CTR", "fixed", n)))
        .or_else(|| index(intel::OFFCORE_RSP).map(|n| control("MSR_OFFCORE_RSP_", &[], n)))
        .or_else(|| index(rdt::L3_MASK).map(|n| control("L3_MASK_", &[], n)))
}

fn rdpmc(index: u32, config: &Config) -> String {
    match Unit::of_rdpmc(index).filter(|_| config.amd_uncore.is_some()) {
        Some((Unit::L3, n)) => format!("L3 {n}"),
        Some((_, n)) => format!("DF {n}"),
        _ if index & intel::RDPMC_FIXED != 0 => format!("fixed {}", index & !intel::RDPMC_FIXED),
        _ => format!("core {index}"),
    }
}
