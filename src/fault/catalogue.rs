//! Every fault, and what a correct driver does under it.

use super::Device::{AmdCore, AmdCoreV2, AmdUmc, Apple, IntelCore, Pmuv3, Rdt, S390Sampling};
use super::interrupt::{Later, Lost};
use super::leftovers::Leftovers;
use super::rdt::{Kind, Monitor};
use super::s390::{AuthChange, InvalidEntry, SampleLoss};
use super::x86::ReservedStatus;
use super::{Case, Device, Fault, Parameter};

const CORES: &[Device] = &[AmdCore, AmdCoreV2, IntelCore, Pmuv3, Apple];

/// What x86 logs for an NMI that no handler claims.
const UNKNOWN_NMI: &str = "NMI received for unknown reason";
const DAZED: &str = "Dazed and confused";
/// Linux waits 50 µs for the PMI of a counter that it stops, and warns once of an overflow that is
/// still there at a later PMI.
const INACTIVE_OVERFLOW: &str = "New overflows for inactive PMCs";
const INACTIVE_WARNING: &str = "WARNING:.* amd_pmu_v2_handle_irq";

/// The driver copes in silence, and loses nothing.
const fn unharmed(devices: &'static [Device], script: &'static str) -> Case {
    Case {
        devices,
        script,
        logs: &[],
        may_log: &[],
        findings: &[],
        count_error: 0,
        loses_samples: false,
    }
}

/// The s390 sampler has no count but that of its samples.
const fn stops_sampler(script: &'static str, logs: &'static [&'static str]) -> Case {
    Case {
        logs,
        count_error: 100,
        loses_samples: true,
        ..unharmed(&[S390Sampling], script)
    }
}

const fn value(name: &'static str, default: u64) -> Option<Parameter> {
    Some(Parameter {
        name,
        default,
        range: 1..=1_000_000_000,
    })
}

/// The catalogue.
pub static FAULTS: &[Fault] = &[
    Fault {
        name: "late-pmi",
        summary: "One overflow interrupt in four comes up to CYCLES late",
        value: value("CYCLES", 600_000),
        cases: &[Case {
            // AMD's driver claims a stray NMI only within 100 ms of a real one.
            may_log: &[UNKNOWN_NMI, DAZED, INACTIVE_OVERFLOW, INACTIVE_WARNING],
            loses_samples: true,
            ..unharmed(CORES, "faults/late-pmi.sh")
        }],
        build: |dice, _| Later::delay(dice, 4),
    },
    Fault {
        name: "spurious-pmi",
        summary: "One overflow interrupt in four is followed, within CYCLES, by one without a cause",
        value: value("CYCLES", 50_000),
        cases: &[
            Case {
                may_log: &[UNKNOWN_NMI, DAZED],
                ..unharmed(
                    &[AmdCore, AmdCoreV2, Pmuv3, Apple],
                    "faults/spurious-pmi.sh",
                )
            },
            Case {
                logs: &[UNKNOWN_NMI, DAZED],
                ..unharmed(&[IntelCore], "faults/spurious-pmi.sh")
            },
        ],
        build: |dice, _| Later::echo(dice, 4),
    },
    Fault {
        name: "lost-pmi",
        summary: "One overflow interrupt in N never comes",
        value: value("N", 8),
        cases: &[Case {
            may_log: &[INACTIVE_OVERFLOW, INACTIVE_WARNING],
            loses_samples: true,
            ..unharmed(CORES, "faults/lost-pmi.sh")
        }],
        build: |dice, _| Box::new(Lost(dice)),
    },
    Fault {
        name: "skid",
        summary: "Every overflow interrupt comes up to CYCLES late",
        value: value("CYCLES", 100),
        cases: &[unharmed(CORES, "faults/skid.sh")],
        build: |dice, _| Later::delay(dice, 1),
    },
    Fault {
        name: "dirty-reset",
        summary: "Core counters start with arbitrary contents, and marked as overflowed",
        value: None,
        cases: &[unharmed(CORES, "faults/dirty-reset.sh")],
        build: Leftovers::boxed,
    },
    Fault {
        name: "near-wrap",
        summary: "Bandwidth counters start N short of wrapping, and memory-controller counters N short of saturating",
        value: Some(Parameter {
            name: "N",
            default: 4096,
            range: 1..=1 << 23,
        }),
        cases: &[
            unharmed(&[Rdt], "faults/near-wrap.sh"),
            // What comes between saturation and the driver's first read is lost.
            Case {
                count_error: 100,
                ..unharmed(&[AmdUmc], "faults/near-saturation.sh")
            },
        ],
        build: |dice, profile| Monitor::boxed(Kind::NearWrap, dice, profile),
    },
    Fault {
        name: "reserved-status",
        summary: "PerfCntrGlobalStatus has the reserved BIT set beside every overflow",
        value: Some(Parameter {
            name: "BIT",
            default: 48,
            range: 6..=57,
        }),
        cases: &[Case {
            logs: &["Reserved PerfCntrGlobalStatus bits are set"],
            ..unharmed(&[AmdCoreV2], "faults/reserved-status.sh")
        }],
        build: |dice, _| Box::new(ReservedStatus(dice)),
    },
    Fault {
        name: "late-alert",
        summary: "One measurement alert in four comes up to CYCLES late, while the ring fills",
        value: value("CYCLES", 100_000_000),
        cases: &[stops_sampler("faults/late-alert.sh", &[])],
        build: |dice, _| Later::delay(dice, 4),
    },
    Fault {
        name: "sample-loss",
        summary: "One measurement alert in N also reports the loss of sample data",
        value: value("N", 8),
        cases: &[stops_sampler(
            "faults/sampler-error.sh",
            &["cpum_sf: Sample data was lost"],
        )],
        build: |dice, _| Box::new(SampleLoss(dice)),
    },
    Fault {
        name: "invalid-entry",
        summary: "One in N of the sampler's reads of a table entry finds it malformed",
        value: value("N", 1000),
        cases: &[stops_sampler(
            "faults/sampler-error.sh",
            &["cpum_sf: A sampling buffer entry is incorrect"],
        )],
        build: |dice, _| Box::new(InvalidEntry(dice)),
    },
    Fault {
        name: "auth-change",
        summary: "After one measurement alert in eight, sampling is not authorized for up to CYCLES",
        value: value("CYCLES", 20_000_000),
        cases: &[stops_sampler(
            "faults/auth-change.sh",
            &["cpum_sf: Loading sampling controls failed"],
        )],
        build: |dice, profile| AuthChange::boxed(dice, 8, profile),
    },
    Fault {
        name: "rmid-unavailable",
        summary: "One read of a bandwidth counter in N is Unavailable, and the counter restarts at zero",
        value: value("N", 8),
        cases: &[Case {
            // The traffic since the read before is lost.
            count_error: 100,
            ..unharmed(&[Rdt], "faults/rmid-unavailable.sh")
        }],
        build: |dice, profile| Monitor::boxed(Kind::Unavailable, dice, profile),
    },
    Fault {
        name: "rmid-error",
        summary: "One read of an occupancy or bandwidth counter in N is an Error",
        value: value("N", 8),
        cases: &[unharmed(&[Rdt], "faults/rmid-error.sh")],
        build: |dice, profile| Monitor::boxed(Kind::Error, dice, profile),
    },
    Fault {
        name: "sticky-occupancy",
        summary: "An RMID that has been used never occupies less than KIB of the L3",
        // Above the default threshold of every profile, and below the highest that Linux allows.
        value: value("KIB", 384),
        cases: &[Case {
            count_error: 100,
            ..unharmed(&[Rdt], "faults/sticky-occupancy.sh")
        }],
        build: |dice, profile| Monitor::boxed(Kind::StickyOccupancy, dice, profile),
    },
];
