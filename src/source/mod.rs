//! Where counts come from: implementations of [`Source`](crate::device::Source).

#[cfg(feature = "broker")]
pub mod broker;
pub mod cache;
#[cfg(feature = "kvm")]
pub mod fills;
#[cfg(feature = "kvm")]
pub(crate) mod host_events;
#[cfg(feature = "kvm")]
pub mod occupancy;
#[cfg(feature = "kvm")]
pub mod perf;
#[cfg(feature = "kvm")]
pub mod runtime;
pub mod tcg;

/// Why a request to the broker came to nothing.
#[cfg(feature = "kvm")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The broker said no.
    Refused,
    /// There is no broker at present, so it was never made.
    Away,
    /// It may have been carried out, or may yet be.
    Unanswered,
}
