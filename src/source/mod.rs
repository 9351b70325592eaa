//! Where counts come from: implementations of [`Source`](crate::device::Source).

pub mod cache;
#[cfg(feature = "kvm")]
pub mod fills;
#[cfg(feature = "kvm")]
mod host_events;
#[cfg(feature = "kvm")]
pub mod perf;
#[cfg(feature = "kvm")]
pub mod runtime;
pub mod tcg;
