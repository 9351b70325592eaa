//! What a machine's PMU holds.

use prost::Message;

use super::hardware::{AmdCore, AmdUncore, Apple, Cache, Identity, IntelCore, Pmuv3, Rdt};

/// A machine's PMU.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Snapshot {
    /// What its vCPUs share, if it is an x86-64 machine.
    #[prost(message, optional, tag = "1")]
    pub x86: Option<X86>,
    /// What they share, if it is an arm64 machine.
    #[prost(message, optional, tag = "2")]
    pub arm64: Option<Arm64>,
    /// Its vCPUs, in the order of their IDs.
    #[prost(message, repeated, tag = "3")]
    pub vcpus: Vec<Vcpu>,
    /// The trap strategy that the guest is under, as a profile names it.
    #[prost(string, optional, tag = "4")]
    pub strategy: Option<String>,
    /// The events that the guest has used.
    #[prost(message, repeated, tag = "5")]
    pub events: Vec<EventUse>,
    /// The interrupts that the devices have asked for.
    #[prost(uint64, tag = "6")]
    pub interrupts_raised: u64,
    /// Those that were sent on to the guest.
    #[prost(uint64, tag = "7")]
    pub interrupts_delivered: u64,
}

/// A line of the report.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct EventUse {
    /// The event's name or raw code.
    #[prost(string, tag = "1")]
    pub name: String,
    /// Where its counts came from.
    #[prost(string, tag = "2")]
    pub provenance: String,
}

/// One vCPU's PMU.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Vcpu {
    /// Its APIC ID on x86-64, and its index on arm64.
    #[prost(uint32, tag = "1")]
    pub id: u32,
    /// Its registers. One that is not here has its reset value.
    #[prost(message, repeated, tag = "2")]
    pub registers: Vec<Register>,
    /// On x86-64, whether a PMI has yet to be sent. On arm64, whether the line has been raised.
    #[prost(bool, tag = "3")]
    pub interrupt: bool,
    /// The cycles that PMUv3's divider holds, below 64.
    #[prost(uint32, tag = "4")]
    pub cycle_divider: u32,
    /// On x86-64, the virtual address of the hook on the guest's #GP handler.
    #[prost(uint64, optional, tag = "5")]
    pub hook: Option<u64>,
}

/// A register, as the guest would read it.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Register {
    /// An MSR's address, or the 16 bits from op0 to op2 of a system register.
    #[prost(uint32, tag = "1")]
    pub number: u32,
    /// What it holds.
    #[prost(uint64, tag = "2")]
    pub value: u64,
}

/// The hardware of an x86-64 machine, and the state that its vCPUs share.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct X86 {
    /// The processor, if the profile named one.
    #[prost(message, optional, tag = "1")]
    pub cpu: Option<Identity>,
    /// Whether pairs of vCPUs are the threads of a core.
    #[prost(bool, tag = "2")]
    pub smt: bool,
    /// How many vCPUs a package has.
    #[prost(uint32, tag = "3")]
    pub package_size: u32,
    /// The three levels of data cache, from the first.
    #[prost(message, repeated, tag = "4")]
    pub caches: Vec<Cache>,
    /// AMD's core counters.
    #[prost(message, optional, tag = "5")]
    pub amd_core: Option<AmdCore>,
    /// AMD's shared counters.
    #[prost(message, optional, tag = "6")]
    pub amd_uncore: Option<AmdUncore>,
    /// Intel's core counters.
    #[prost(message, optional, tag = "7")]
    pub intel_core: Option<IntelCore>,
    /// Resource monitoring.
    #[prost(message, optional, tag = "8")]
    pub rdt: Option<Rdt>,
    /// The packages, in the order of their IDs.
    #[prost(message, repeated, tag = "9")]
    pub packages: Vec<Package>,
}

/// The shared devices of one package.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Package {
    /// The bits of its vCPUs' APIC IDs above their places in it.
    #[prost(uint32, tag = "1")]
    pub id: u32,
    /// Its registers. One that is not here has its reset value.
    #[prost(message, repeated, tag = "2")]
    pub registers: Vec<Register>,
    /// Whether the guest has begun to use resource monitoring.
    #[prost(bool, tag = "3")]
    pub monitoring: bool,
    /// The bandwidth counters that the guest has read.
    #[prost(message, repeated, tag = "4")]
    pub traffic: Vec<Traffic>,
}

/// An RMID's bandwidth counter.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Traffic {
    /// The RMID.
    #[prost(uint32, tag = "1")]
    pub rmid: u32,
    /// The lines read from memory under it.
    #[prost(uint64, tag = "2")]
    pub lines: u64,
}

/// The hardware of an arm64 machine, and the changes to its kernel.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Arm64 {
    /// Arm's PMU.
    #[prost(message, optional, tag = "1")]
    pub pmuv3: Option<Pmuv3>,
    /// Apple's.
    #[prost(message, optional, tag = "2")]
    pub apple: Option<Apple>,
    /// The accesses that were turned into branches.
    #[prost(message, repeated, tag = "3")]
    pub sites: Vec<PatchSite>,
    /// The address after each `WFI` in the kernel, modulo 2 MiB.
    #[prost(uint64, repeated, tag = "4")]
    pub idle: Vec<u64>,
}

/// An access that was turned into a branch to a stub.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct PatchSite {
    /// The `MRS` or `MSR` that stood there.
    #[prost(uint32, tag = "1")]
    pub instruction: u32,
    /// Its physical address.
    #[prost(uint64, tag = "2")]
    pub address: u64,
    /// The stub's.
    #[prost(uint64, tag = "3")]
    pub stub: u64,
}
