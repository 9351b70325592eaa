//! The seccomp filter under which each thread goes before it touches anything of the guest's.

use super::{Context, Error};
use crate::kvm::VmPmu;
use crate::sandbox::{Part, confine};

/// Confines a vCPU's thread, which has attached `pmu`.
pub fn vcpu(pmu: &VmPmu) -> Result<(), Error> {
    let parts = [Part::for_vcpu(pmu.settings()), &[Part::ReferenceVcpu]];
    confine(&parts.concat()).context("seccomp")
}

/// Confines the event loop's thread, which has started the others.
pub fn events() -> Result<(), Error> {
    confine(&[Part::Runtime, Part::ReferenceEvents]).context("seccomp")
}
