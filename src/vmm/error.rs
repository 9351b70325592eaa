//! What can go wrong in the VMM.

use std::io;

/// Why a machine could not start, or stopped without the guest's asking.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no KVM, or this user may not use it.
    #[error("cannot open /dev/kvm: {0}")]
    NoKvm(io::Error),
    /// A system call or an ioctl failed.
    #[error("{call} failed: {cause}")]
    System {
        /// Its name.
        call: &'static str,
        /// What it returned.
        cause: io::Error,
    },
    /// The host has not that much memory to give.
    #[error("cannot allocate the guest's memory: {0}")]
    Allocate(Box<dyn std::error::Error + Send + Sync>),
    /// The kernel is in no known format, or is larger than the guest's memory.
    #[error("the kernel is malformed or does not fit in the guest's memory: {0}")]
    Kernel(#[from] linux_loader::loader::Error),
    /// The kernel has no 64-bit entry point.
    #[error("the kernel is not a 64-bit one")]
    Not64Bit,
    /// The kernel is compressed, or is not for arm64.
    #[error("the kernel is not an uncompressed arm64 Image, such as arch/arm64/boot/Image")]
    NotAnImage,
    /// What the kernel is handed does not fit beside it.
    #[error("the kernel and its initramfs do not fit in the guest's memory")]
    TooLittleMemory,
    /// The kernel's command line has more bytes than this.
    #[error("the kernel's command line is longer than {0} bytes")]
    CommandLine(usize),
    /// More serial ports than this were asked for.
    #[error("there are only {0} serial ports")]
    TooManyPorts(usize),
    /// The snapshot's machine had this many serial ports, and was given another number.
    #[error("the saved machine needs {0} serial ports")]
    OtherPorts(usize),
    /// A snapshot was refused.
    #[error(transparent)]
    Snapshot(#[from] crate::snapshot::Error),
    /// This host's KVM will not take the saved value of a register.
    #[error("this host's KVM refuses the saved value of the register {0:#x}")]
    Register(u64),
    /// The saved machine's processor had this feature, which this host's lacks.
    #[error("the saved machine's processor has {0}, which this host's lacks")]
    Feature(String),
    /// The machine stopped before it could be paused.
    #[error("the machine has stopped")]
    Stopped,
    /// The PMU failed.
    #[error(transparent)]
    Pmu(#[from] crate::kvm::Error),
    /// A vCPU exited for a reason that the VMM cannot handle.
    #[error("KVM cannot run the guest any further: it exited with {0}")]
    Exit(String),
}

impl From<vm_memory::GuestMemoryError> for Error {
    fn from(_: vm_memory::GuestMemoryError) -> Self {
        Self::TooLittleMemory
    }
}

/// Names the call that an error came from.
pub(super) trait Context<T> {
    fn context(self, call: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, call: &'static str) -> Result<T, Error> {
        let cause = self.map_err(Into::into);
        cause.map_err(|cause| Error::System { call, cause })
    }
}
