//! A hypervisor-side virtual PMU.

#[cfg(feature = "cli")]
pub mod cli;
