//! The hardware that a guest was shown, which it keeps wherever it is restored. Each field means
//! what the profile's key of that name does, and a name is spelt as in a profile.

use prost::Message;

/// An event code.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Code {
    /// What the guest selects.
    #[prost(uint64, tag = "1")]
    pub code: u64,
    /// What that counts.
    #[prost(string, tag = "2")]
    pub event: String,
}

/// A level of data cache.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Cache {
    /// Its capacity.
    #[prost(uint32, tag = "1")]
    pub kib: u32,
    /// The lines in a set.
    #[prost(uint32, tag = "2")]
    pub ways: u32,
}

/// An x86 processor.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Identity {
    /// Its maker's CPUID string.
    #[prost(string, tag = "1")]
    pub vendor: String,
    /// Its family.
    #[prost(uint32, tag = "2")]
    pub family: u32,
    /// Its model.
    #[prost(uint32, tag = "3")]
    pub model: u32,
    /// Its revision.
    #[prost(uint32, tag = "4")]
    pub stepping: u32,
}

/// AMD's core counters.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct AmdCore {
    /// How many there are.
    #[prost(uint32, tag = "1")]
    pub counters: u32,
    /// Whether there are global registers.
    #[prost(bool, tag = "2")]
    pub perfmon_v2: bool,
    /// Their events.
    #[prost(message, repeated, tag = "3")]
    pub events: Vec<Code>,
}

/// AMD's shared counters.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct AmdUncore {
    /// The layout of the L3's control registers.
    #[prost(string, tag = "1")]
    pub l3_layout: String,
    /// How many memory channels there are.
    #[prost(uint32, tag = "2")]
    pub channels: u32,
    /// The L3's events.
    #[prost(message, repeated, tag = "3")]
    pub l3_events: Vec<Code>,
    /// The data fabric's.
    #[prost(message, repeated, tag = "4")]
    pub df_events: Vec<Code>,
    /// The memory controllers'.
    #[prost(message, repeated, tag = "5")]
    pub umc_events: Vec<Code>,
}

/// Intel's core counters.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct IntelCore {
    /// How many general ones there are.
    #[prost(uint32, tag = "1")]
    pub counters: u32,
    /// Their events, less those that CPUID denied.
    #[prost(message, repeated, tag = "2")]
    pub events: Vec<Code>,
    /// The off-core response events.
    #[prost(message, repeated, tag = "3")]
    pub offcore_events: Vec<Code>,
}

/// Resource monitoring and allocation.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Rdt {
    /// How many RMIDs there are.
    #[prost(uint32, tag = "1")]
    pub rmids: u32,
    /// The width of the bandwidth counters.
    #[prost(uint32, tag = "2")]
    pub counter_bits: u32,
    /// The bytes that one count stands for.
    #[prost(uint32, tag = "3")]
    pub unit_bytes: u32,
    /// How many classes of service have a mask.
    #[prost(uint32, tag = "4")]
    pub classes: u32,
}

/// Arm's PMU.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Pmuv3 {
    /// The version of the architecture.
    #[prost(string, tag = "1")]
    pub version: String,
    /// How many event counters there are.
    #[prost(uint32, tag = "2")]
    pub counters: u32,
    /// Their events.
    #[prost(message, repeated, tag = "3")]
    pub events: Vec<Code>,
}

/// Apple's PMU.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Apple {
    /// The kind of core.
    #[prost(string, tag = "1")]
    pub core: String,
    /// The events of its general counters.
    #[prost(message, repeated, tag = "2")]
    pub events: Vec<Code>,
}
