//! What the reference VMM is told and what it answers, in forms that can cross into the rig.

use std::fs::File;
use std::num::NonZeroU8;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::device::Report;
use crate::profile::Profile;
use crate::vmm::{Boot, Config, Vmm};

/// All that the VMM is told but its files.
#[derive(Deserialize, Serialize)]
pub struct Plan {
    pub cpus: NonZeroU8,
    pub memory: u64,
    pub command_line: String,
    pub profile: Profile,
}

impl Plan {
    /// Boots the machine.
    pub fn start(self, kernel: &Path, initramfs: &Path, serial: Vec<OwnedFd>) -> Result<Vmm> {
        let open = |path: &Path| File::open(path).with_context(|| format!("cannot open {path:?}"));
        Ok(Vmm::start(Config {
            boot: Boot {
                kernel: open(kernel)?,
                initrd: Some(open(initramfs)?),
                command_line: self.command_line,
            },
            cpus: self.cpus,
            memory: self.memory,
            serial,
            profile: self.profile,
        })?)
    }
}

/// What the VMM has to say once its machine has stopped.
#[derive(Deserialize, Serialize)]
pub struct Account {
    pub report: Report,
    pub notices: Vec<String>,
}

impl Account {
    /// Waits until `vmm` has stopped.
    pub fn of(vmm: Vmm) -> Result<Self> {
        let pmu = vmm.pmu().clone();
        vmm.wait()?;
        Ok(Self {
            report: pmu.report(),
            notices: pmu.notices().iter().map(ToString::to_string).collect(),
        })
    }
}
