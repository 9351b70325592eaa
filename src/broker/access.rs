//! Who may use the broker.

use std::fs;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;

use super::peer::Peer;

/// Who may connect, besides root and the broker's own user. If it names nobody, that is whoever may
/// write to `/dev/kvm` by its owner, group and mode: the events count only while a vCPU runs.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// User IDs.
    pub users: Vec<RangeInclusive<u32>>,
    /// Group IDs, whose members may.
    pub groups: Vec<u32>,
}

impl Access {
    pub(super) fn check(&self, peer: &Peer) -> Result<(), &'static str> {
        if [0, rustix::process::geteuid().as_raw()].contains(&peer.user) {
            return Ok(());
        }
        let (allowed, reason) = if self.users.is_empty() && self.groups.is_empty() {
            let reason = "it may not use /dev/kvm; name it with --allow-user or --allow-group";
            (may_use_kvm(peer), reason)
        } else {
            let named = self.users.iter().any(|users| users.contains(&peer.user))
                || self.groups.iter().any(|group| peer.groups.contains(group));
            (named, "neither --allow-user nor --allow-group names it")
        };
        allowed.then_some(()).ok_or(reason)
    }
}

fn may_use_kvm(peer: &Peer) -> bool {
    fs::metadata("/dev/kvm").is_ok_and(|device| {
        let write_bit = match () {
            () if device.uid() == peer.user => 0o200,
            () if peer.groups.contains(&device.gid()) => 0o020,
            () => 0o002,
        };
        device.mode() & write_bit != 0
    })
}
