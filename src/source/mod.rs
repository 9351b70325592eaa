//! Where counts come from: implementations of [`Source`](crate::device::Source).

#[cfg(feature = "kvm")]
pub mod perf;
#[cfg(feature = "kvm")]
pub mod runtime;
pub mod tcg;
