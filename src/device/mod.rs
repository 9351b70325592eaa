//! Register models of performance-monitoring hardware.
//!
//! Nothing here ticks. A device reads totals from a [`Source`] when the guest touches it, and
//! states its [`Demand`]s: what must be counted, and at which total it wants to be polled. A back
//! end decodes the guest's traps, meets those demands and delivers the interrupts.

#![forbid(unsafe_code)]

mod access;
pub mod arm64;
mod cache;
mod counter;
mod event;
mod perturbation;
mod report;
pub mod s390;
#[cfg(feature = "snapshot")]
pub(crate) mod saved;
mod seam;
#[cfg(any(test, all(fuzzing, feature = "snapshot")))]
pub(crate) mod testing;
mod unstarted;
pub mod x86;

pub use access::{Access, Exception, Outcome, Register};
pub use cache::{CacheGeometry, CacheLevel, CacheSource, MAX_CLASSES, MAX_RMIDS};
pub use counter::Demand;
use counter::{Counter, Tap};
pub use event::{Event, EventMap, Modes, Provenance, Selection, SharedEvent, Source};
pub use perturbation::{Authorization, Perturbation};
pub use report::{EventUse, Interrupts, Report, Sampling, Tally};
pub use seam::{Observer, Seams, Site};

/// A profile's key, and what is wrong with its value.
pub(crate) type Flaw = (&'static str, &'static str);
