//! Drivers that play a hostile guest, snapshot or client, and panic if a promise is broken.
//!
//! Each takes any bytes as its script. The unit tests give it seeded ones, and the targets in
//! `fuzz/` give it libFuzzer's. It returns how often it got to the heart of its subject, by which
//! the tests know that it still does.

mod arm64;
#[cfg(feature = "broker")]
mod broker;
mod input;
#[cfg(feature = "kvm")]
pub(crate) mod kernel_image;
mod s390;
mod snapshot;
#[cfg(test)]
mod tests;
mod twins;
mod x86;

use std::sync::Arc;

pub use arm64::{apple, pmuv3};
#[cfg(feature = "broker")]
pub use broker::broker;
#[cfg(feature = "kvm")]
pub use kernel_image::kernel_image;
pub use s390::s390;
pub use snapshot::snapshot;
pub use x86::{amd, intel};

use crate::check::{Entry, Monitor, Trace};
use crate::profile::Profile;
use input::Input;

/// Loads built-in profiles, each given as its name and then its overrides, between spaces.
fn profiles(lines: &[&str]) -> Vec<Profile> {
    let load = |line: &&str| {
        let words: Vec<String> = line.split(' ').map(Into::into).collect();
        Profile::load(&words[0], &words[1..]).unwrap()
    };
    lines.iter().map(load).collect()
}

/// The rules see all that a guest does, and now and then so does the trace, which is slow.
fn monitor(input: &mut Input) -> Arc<Monitor> {
    struct Nowhere;
    impl Trace for Nowhere {
        fn record(&self, _: usize, _: Entry) {}
        fn flush(&self) {}
    }

    let mut monitor = Monitor::default();
    if input.one_in(8) {
        monitor.trace_to(Nowhere);
    }
    Arc::new(monitor)
}
