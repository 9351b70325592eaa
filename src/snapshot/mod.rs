//! The saved state of a machine's PMU, and its encoding. `docs/snapshots.md` is the manual.
//!
//! A VMM on KVM needs nothing here but [`Error`]: it gets and gives back bytes.
//!
//! These types are the format, and stand apart from the live ones so that those are free to change.
//! A field's number and meaning never change. A new field needs a new [`VERSION`] only if a reader
//! that skipped it would restore a wrong machine.

#![forbid(unsafe_code)]

pub(crate) mod envelope;
pub mod hardware;
mod state;
#[cfg(test)]
mod tests;

pub use state::{Arm64, EventUse, Package, PatchSite, Register, Snapshot, Traffic, Vcpu, X86};

/// The version of the format that this release writes. It reads that one and all before it.
pub const VERSION: u32 = 1;
/// The most vCPUs that a snapshot holds, which is KVM's own limit.
pub const MAX_VCPUS: usize = 4096;
/// The most bytes that it takes.
pub const MAX_BYTES: usize = 8 << 20;

const MAGIC: [u8; 8] = *b"VPMU-PMU";

/// Why a snapshot is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It begins as no snapshot of this kind does.
    #[error("this is not a vpmu snapshot of the kind expected")]
    NotASnapshot,
    /// Its end is missing.
    #[error("the snapshot is truncated")]
    Truncated,
    /// It is not as it was written.
    #[error("the snapshot is corrupt: its checksum or length does not match")]
    Corrupt,
    /// It has, or says that it has, more than [`MAX_BYTES`].
    #[error("the snapshot is larger than the limit of {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    /// A later release wrote it, in this version of the format.
    #[error("the snapshot has format version {0}, but this release of vpmu reads up to {VERSION}")]
    Newer(u32),
    /// It is intact, but holds what no machine could have saved.
    #[error("the snapshot is invalid: {0}")]
    Invalid(String),
    /// It is of a machine of another architecture.
    #[error("the snapshot is of a machine of another architecture")]
    WrongArch,
    /// The guest has used this event, which the new source lacks.
    #[error(
        "the guest has counted {0}, which this host cannot supply; restore it on a host whose \
         counters are available to the VMM"
    )]
    Unsupplied(String),
    /// The settings name another trap strategy than the one that the guest is under.
    #[error("the guest was saved with {key}={saved}, so it must be restored with that too")]
    OtherStrategy {
        /// The setting.
        key: &'static str,
        /// Its value in the snapshot.
        saved: String,
    },
}

impl Error {
    pub(crate) fn invalid(reason: impl ToString) -> Self {
        Self::Invalid(reason.to_string())
    }
}

impl Snapshot {
    /// Its encoding.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        envelope::seal(MAGIC, self)
    }

    /// Decodes a snapshot that is whole and no newer than this release. Each device judges its own
    /// values as it is restored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let snapshot: Self = envelope::open(MAGIC, bytes)?;
        if snapshot.vcpus.len() > MAX_VCPUS {
            return Err(Error::invalid(format!("it has over {MAX_VCPUS} vCPUs")));
        }
        if !snapshot.vcpus.is_sorted_by(|a, b| a.id < b.id) {
            return Err(Error::invalid("its vCPUs are repeated or out of order"));
        }
        Ok(snapshot)
    }
}
