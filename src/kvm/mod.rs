//! The KVM adapter: what a VMM calls to give its guests a PMU.
//!
//! It takes raw descriptors and reads exits through its own mapping of the run page, so it works
//! beside any version of `kvm-ioctls`. Start at [`VmPmu`].

mod error;
mod gate;
mod kick;
mod machine;
mod memory;
mod meter;
mod pace;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use error::Error;
pub use machine::Notice;
pub use memory::GuestRam;
pub use meter::Metrics;
#[cfg(target_arch = "x86_64")]
pub use x86::{Claim, CpuidEntry, VcpuPmu, VmPmu};
