//! What KVM holds of an arm64 machine.

use prost::Message;

/// How a snapshot of such a machine begins.
pub const MAGIC: [u8; 8] = *b"VPMU-A64";

#[derive(Message)]
pub struct SavedPlatform {
    #[prost(message, repeated, tag = "1")]
    pub gic: Vec<GicRegister>,
}

#[derive(Message)]
pub struct SavedVcpu {
    #[prost(message, repeated, tag = "1")]
    pub registers: Vec<SavedRegister>,
    #[prost(uint32, tag = "2")]
    pub mp_state: u32,
    #[prost(bool, tag = "3")]
    pub serror_pending: bool,
    #[prost(uint64, optional, tag = "4")]
    pub serror_esr: Option<u64>,
}

#[derive(Message)]
pub struct SavedRegister {
    /// As `KVM_GET_REG_LIST` gives it.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(bytes, tag = "2")]
    pub value: Vec<u8>,
}

/// One of the GIC's registers, as KVM's attributes name it.
#[derive(Message)]
pub struct GicRegister {
    #[prost(uint32, tag = "1")]
    pub group: u32,
    #[prost(uint64, tag = "2")]
    pub attribute: u64,
    #[prost(uint64, tag = "3")]
    pub value: u64,
}
