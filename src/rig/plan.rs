//! What the reference VMM is told and what it answers, in forms that can cross into the rig.

use std::fs::File;
use std::num::NonZeroU8;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::check::{Monitor, Report};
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
    /// The value of a kernel argument that is meant for the rig, as it was last given. The guest
    /// ignores it.
    pub fn argument(&self, key: &str) -> Option<&str> {
        let mut words = self.command_line.split_whitespace().rev();
        words.find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    /// Boots the machine.
    pub fn start(
        self,
        kernel: &Path,
        initramfs: &Path,
        serial: Vec<OwnedFd>,
        monitor: Monitor,
    ) -> Result<Running> {
        let monitor = Arc::new(monitor);
        let open = |path: &Path| File::open(path).with_context(|| format!("cannot open {path:?}"));
        let vmm = Vmm::start(Config {
            #[cfg(target_arch = "x86_64")]
            cpuid_template: (self.argument("vpmu.cpuid").map(super::template::named))
                .transpose()?,
            boot: Boot {
                kernel: open(kernel)?,
                initrd: Some(open(initramfs)?),
                command_line: self.command_line,
            },
            cpus: self.cpus,
            memory: self.memory,
            serial,
            profile: self.profile,
            monitor: Some(Arc::clone(&monitor)),
        })?;
        Ok(Running { vmm, monitor })
    }
}

/// A machine that has been started.
pub struct Running {
    pub vmm: Vmm,
    pub monitor: Arc<Monitor>,
}

/// What the VMM has to say once its machine has stopped.
#[derive(Deserialize, Serialize)]
pub struct Account {
    pub report: Report,
    pub notices: Vec<String>,
}

impl Account {
    /// Waits until the machine has stopped.
    pub fn of(Running { vmm, monitor }: Running) -> Result<Self> {
        let pmu = vmm.pmu().clone();
        vmm.wait()?;
        Ok(Self {
            report: monitor.report(pmu.report()),
            notices: pmu.notices().iter().map(ToString::to_string).collect(),
        })
    }
}
