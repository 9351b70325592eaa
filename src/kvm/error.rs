//! What can go wrong in the adapter.

use std::io;

use crate::profile::Arch;
use crate::source::perf;

/// Why the adapter could not do its job.
///
/// One that [`VcpuPmu`](super::VcpuPmu) returns because of what the guest did leaves the vCPU
/// fit to run, but the guest's next counter read may fault.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A system call or an ioctl failed.
    #[error("{call} failed: {cause}")]
    System {
        /// Its name.
        call: &'static str,
        /// What it returned.
        cause: io::Error,
    },
    /// The host's KVM is too old.
    #[error("this host's KVM lacks {0}; it needs Linux 5.18 on x86-64, and 6.4 on arm64")]
    MissingCapability(&'static str),
    /// The settings ask for the host's counters, which cannot be had.
    #[error(transparent)]
    Perf(#[from] perf::Error),
    /// The settings name a broker that cannot be used.
    #[error("cannot use the broker at {socket:?}: {cause}")]
    Broker {
        /// Its socket.
        socket: std::path::PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// The profile is for another architecture than the host's.
    #[error("KVM cannot run a profile for {0} on this host")]
    WrongArch(Arch),
    /// The profile `host` met a processor whose PMU has no model.
    #[error("there is no PMU model for processors by {0:?}")]
    UnknownVendor(String),
    /// The VMM has not set the vCPU's CPUID, which the PMU follows.
    #[error("the vCPU has no CPUID yet; call KVM_SET_CPUID2 first")]
    NoCpuid,
    /// The VMM named no way to trap the guest's counter reads.
    #[error("the setting {0} must name a trap strategy")]
    NoStrategy(&'static str),
    /// The guest started a counter while it had no 64-bit #GP handler to hook.
    #[error(
        "the guest started a counter, but has no 64-bit #GP handler through which to serve RDPMC"
    )]
    NoHandler,
    /// The guest's #GP handler is not one that may be patched.
    #[error(
        "the guest's #GP handler is not Linux's: at {address:#x} it has {code:02x?}, which will \
         not be patched; set kvm.rdpmc=breakpoint"
    )]
    UnknownHandler {
        /// The guest's virtual address of `code`.
        address: u64,
        /// What stands where the patch would go.
        code: [u8; 4],
    },
    /// The kernel's image cannot be patched, and was left as it is.
    #[cfg(target_arch = "aarch64")]
    #[error("cannot give this kernel a PMU on KVM: {0}")]
    Refused(super::Refusal),
    /// A vCPU had to be stopped, but its thread never called `after_run`.
    #[error("a vCPU did not stop when kicked; is the kick signal blocked in its thread?")]
    VcpuDidNotStop,
    /// A vCPU with this APIC ID, or on arm64 this index, has its PMU already.
    #[error("a vCPU with the ID {0} is attached already; does each have its own?")]
    AlreadyAttached(u32),
    /// The machine cannot be saved, because this vCPU has not been paused since it last ran.
    #[error("the vCPU with the ID {0} is not paused")]
    NotPaused(u32),
    /// A snapshot was refused, and nothing was changed.
    #[error(transparent)]
    Snapshot(#[from] crate::snapshot::Error),
}

/// Names the call that an error came from.
pub(super) trait During<T> {
    fn during(self, call: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, call: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::System {
            call,
            cause: cause.into(),
        })
    }
}
