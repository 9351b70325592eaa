//! A hypervisor-side virtual PMU, against which unmodified guest kernel drivers run.
//!
//! - [`device`] has the register models. They need no hypervisor, clock or I/O.
//! - [`check`] holds a guest's driver to rules, and traces it.
//! - [`profile`] describes the hardware that a device presents.
//! - `snapshot` is the format in which their state is saved.
//! - [`source`] has what supplies a device with counts.

#[cfg(feature = "broker")]
pub mod broker;
pub mod check;
#[cfg(feature = "cli")]
pub mod cli;
pub mod device;
#[cfg(feature = "faults")]
pub mod fault;
#[cfg(all(any(test, fuzzing), feature = "snapshot"))]
#[doc(hidden)]
pub mod fuzz;
#[cfg(feature = "kvm")]
pub mod kvm;
mod lock;
pub mod profile;
#[cfg(feature = "qemu-plugin")]
mod qemu;
#[cfg(feature = "rig")]
#[doc(hidden)]
pub mod rig;
#[cfg(feature = "sandbox")]
pub mod sandbox;
#[cfg(feature = "snapshot")]
pub mod snapshot;
pub mod source;
#[cfg(feature = "vmm")]
pub mod vmm;
