//! What KVM holds of an x86-64 machine. Its structures are the kernel's stable interface, so they
//! are saved as they are.

use prost::Message;

use crate::snapshot::Register;

/// How a snapshot of such a machine begins.
pub const MAGIC: [u8; 8] = *b"VPMU-X64";

#[derive(Message)]
pub struct SavedPlatform {
    /// The two PICs and the I/O APIC.
    #[prost(bytes, repeated, tag = "1")]
    pub irqchips: Vec<Vec<u8>>,
    /// KVM's clock, in nanoseconds.
    #[prost(uint64, tag = "2")]
    pub clock: u64,
}

#[derive(Message)]
pub struct SavedVcpu {
    #[prost(bytes, repeated, tag = "1")]
    pub cpuid: Vec<Vec<u8>>,
    #[prost(uint32, tag = "2")]
    pub tsc_khz: u32,
    #[prost(uint32, tag = "3")]
    pub mp_state: u32,
    #[prost(bytes, tag = "4")]
    pub regs: Vec<u8>,
    #[prost(bytes, tag = "5")]
    pub sregs: Vec<u8>,
    #[prost(bytes, tag = "6")]
    pub xsave: Vec<u8>,
    #[prost(bytes, tag = "7")]
    pub xcrs: Vec<u8>,
    #[prost(bytes, tag = "8")]
    pub debug_regs: Vec<u8>,
    #[prost(bytes, tag = "9")]
    pub lapic: Vec<u8>,
    /// In KVM's order, which has the TSC before the deadline that depends on it.
    #[prost(message, repeated, tag = "10")]
    pub msrs: Vec<Register>,
    #[prost(bytes, tag = "11")]
    pub events: Vec<u8>,
}
