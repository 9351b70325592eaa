//! The list of rules.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use crate::profile::{Kind, Profile};

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// The driver broke the hardware's contract.
    Error,
    /// What it did is allowed, but seldom meant.
    Advice,
}

/// Something that a driver must not do. As text, it is its id.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[serde(into = "&str", try_from = "String")]
#[non_exhaustive]
#[allow(missing_docs, reason = "`Rule::summary` describes each")]
pub enum Rule {
    #[strum(serialize = "s390.partial-sdb-reset")]
    PartialSdbReset,
    #[strum(serialize = "s390.interval-out-of-range")]
    IntervalOutOfRange,
    #[strum(serialize = "s390.bad-sdbt")]
    BadSdbt,
    #[strum(serialize = "x86.reserved-bits")]
    ReservedBits,
    #[strum(serialize = "x86.overflow-not-acked")]
    X86OverflowNotAcked,
    #[strum(serialize = "amd.l3-narrow-mask")]
    L3NarrowMask,
    #[strum(serialize = "rdt.mbm-wrap-missed")]
    MbmWrapMissed,
    #[strum(serialize = "arm.unimplemented-counter")]
    UnimplementedCounter,
    #[strum(serialize = "arm.overflow-not-acked")]
    ArmOverflowNotAcked,
    #[strum(serialize = "apple.pmsr-not-cleared")]
    PmsrNotCleared,
}

impl TryFrom<String> for Rule {
    type Error = strum::ParseError;

    fn try_from(id: String) -> Result<Self, Self::Error> {
        id.parse()
    }
}

impl Rule {
    /// How much it matters.
    pub fn severity(self) -> Severity {
        match self {
            Self::L3NarrowMask => Severity::Advice,
            _ => Severity::Error,
        }
    }

    /// What the driver did.
    pub fn summary(self) -> &'static str {
        self.texts()[0]
    }

    /// Why that is wrong, with the manual's section where the model follows one.
    pub fn reason(self) -> &'static str {
        self.texts()[1]
    }

    /// What to do about it.
    pub fn hint(self) -> &'static str {
        self.texts()[2]
    }

    /// Whether `profile` has the hardware that the rule is about. For `host`, it may have.
    pub fn fits(self, profile: &Profile) -> bool {
        let (x86, arm64) = (&profile.x86, &profile.arm64);
        let host = |arch| profile.kind == Kind::Host && std::env::consts::ARCH == arch;
        let intel = x86.intel_core.is_some() || host("x86_64");
        match self {
            Self::PartialSdbReset | Self::IntervalOutOfRange | Self::BadSdbt => {
                profile.s390.sampling.is_some()
            }
            Self::ReservedBits => intel || x86.amd_core.is_some() || x86.rdt.is_some(),
            Self::X86OverflowNotAcked => intel || x86.perfmon_v2(),
            Self::L3NarrowMask => x86.amd_uncore.is_some(),
            Self::MbmWrapMissed => x86.rdt.is_some(),
            Self::UnimplementedCounter | Self::ArmOverflowNotAcked => {
                arm64.pmuv3.is_some() || host("aarch64")
            }
            Self::PmsrNotCleared => arm64.apple.is_some(),
        }
    }

    fn texts(self) -> [&'static str; 3] {
        match self {
            Self::PartialSdbReset => [
                "The alert's handler reset a block that the sampler then went on filling",
                "The sampler resumes at its data-entry address, so a block is the program's only \
                 once it is full or sampling is disabled.",
                "In the handler, stop at the first block whose full bit is clear.",
            ],
            Self::IntervalOutOfRange => [
                "LSCTL was given an interval outside the limits that QSI reports",
                "Such a request is refused with condition code 3, and sampling does not start.",
                "Clamp the interval wherever it changes, as after throttling.",
            ],
            Self::BadSdbt => [
                "The sampler met a table or block that it cannot use",
                "A table lists aligned blocks and ends with a link to a table whose first entry is \
                 a block. Anything else stops sampling.",
                "Check the paths that build or extend the ring, above all after a failed \
                 allocation, and that its addresses are physical.",
            ],
            Self::ReservedBits => [
                "A write set reserved bits of a counter's or monitor's register",
                "Reserved bits must be written as zero. Intel raises #GP, and a later processor may \
                 give them a meaning (Intel SDM volume 4; AMD APM volume 2, 13.2).",
                "Mask the value by the counters and widths that CPUID reports.",
            ],
            Self::X86OverflowNotAcked => [
                "The PMI's handler restarted a counter whose status bit it saw and did not clear",
                "The bit stays set until software clears it, so the next PMI reports an overflow \
                 that did not happen (Intel SDM volume 3, global status; AMD APM volume 2, 13.2).",
                "Acknowledge each bit that was read, also for a counter that yields no sample.",
            ],
            Self::L3NarrowMask => [
                "An L3 counter was started for only some threads or slices",
                "One counter serves all the cores of an L3, and counts only what its masks select \
                 (AMD's Processor Programming Reference, L3 performance event select).",
                "Select all threads and slices, unless the user asked for fewer.",
            ],
            Self::MbmWrapMissed => [
                "A bandwidth counter went round its whole range between two reads",
                "QM_CTR wraps without notice, so software must read it at least once a round \
                 (Intel SDM volume 3, Memory Bandwidth Monitoring).",
                "Poll every RMID that is in use, often enough for the width that CPUID reports.",
            ],
            Self::UnimplementedCounter => [
                "The kernel accessed an event counter that does not exist",
                "An access to a counter from PMCR_EL0.N up is CONSTRAINED UNPREDICTABLE, and may \
                 be UNDEFINED (Arm ARM, PMEVCNTR<n>_EL0 and PMSELR_EL0).",
                "Bound the counter's index by PMCR_EL0.N.",
            ],
            Self::ArmOverflowNotAcked => [
                "The handler restarted the PMU with an overflow flag that it saw and did not clear",
                "The interrupt is a level, which stays asserted while a flag and its enable are \
                 set (Arm ARM, generating overflow interrupt requests).",
                "Write every flag that was read back to PMOVSCLR_EL0.",
            ],
            Self::PmsrNotCleared => [
                "The handler turned the interrupt on again with a counter still overflowed",
                "A bit of PMSR clears only when its counter is reloaded, and until then the \
                 interrupt recurs. Apple has no public manual; XNU's handler asserts this.",
                "Reload or disable each counter that PMSR names before leaving the handler.",
            ],
        }
    }
}
