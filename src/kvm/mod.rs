//! The KVM adapter: what a VMM calls to give its guests a PMU.
//!
//! It takes raw descriptors and reads exits through its own mapping of the run page, so it works
//! beside any version of `kvm-ioctls`. Start at [`VmPmu`].

mod account;
#[cfg(target_arch = "aarch64")]
mod arm64;
mod error;
mod gate;
mod kick;
mod machine;
mod memory;
mod meter;
mod pace;
// It is plain data work, so every host tests it.
#[cfg(any(target_arch = "aarch64", test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code))]
#[path = "arm64/patch/mod.rs"]
pub(crate) mod patch;
mod roster;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub use arm64::{Claim, DeviceTreeNode, VcpuPmu, VmPmu};
pub use error::Error;
pub use machine::Notice;
pub use memory::GuestRam;
pub use meter::Metrics;
#[cfg(target_arch = "aarch64")]
pub use patch::Refusal;
#[cfg(target_arch = "x86_64")]
pub use x86::{Claim, VcpuPmu, VmPmu};
