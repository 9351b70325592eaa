//! From the options to the machine that they describe.

use std::ffi::OsStr;

use anyhow::{Result, ensure};

use super::cache::sha256;
use super::host;
use super::options::{Accel, PmuOptions, RunOptions};
use super::root::Root;
use crate::fault::Plan;
use crate::profile::{self, Arch, Kind, Profile};

/// A profile, with what follows from it.
pub struct Target {
    /// The hardware that the guest sees.
    pub profile: Profile,
    /// A built-in profile's name, or a file's hash. Baselines store it.
    pub name: String,
    /// The guest's architecture.
    pub arch: Arch,
    /// The back end. Never [`Accel::Auto`].
    pub accel: Accel,
    /// The faults to inject, and the seed.
    pub faults: Plan,
    /// Whether the seed decides the whole run.
    pub deterministic: bool,
}

impl PmuOptions {
    /// The profile's name or file.
    fn profile_name(&self, arch: Arch, accel: Accel) -> &OsStr {
        let default = match (accel, arch) {
            (Accel::Kvm | Accel::NestedKvm, _) => "host",
            (_, Arch::X86_64) => "amd-zen4",
            (_, Arch::Aarch64) => "arm-pmuv3",
            (_, Arch::S390x) => "s390-z15",
        };
        self.pmu.as_deref().unwrap_or(default.as_ref())
    }

    /// Loads the profile and settles the defaults.
    pub fn target(&self, accel: Accel) -> Result<Target> {
        self.target_or(accel, host::arch()?)
    }

    /// The same, for the architecture `usual` unless the options name another.
    fn target_or(&self, accel: Accel, usual: Arch) -> Result<Target> {
        let arch = self.arch.unwrap_or(usual);
        let asked = self.profile_name(arch, accel);
        let (profile, table) = Profile::load_with_table(asked, &self.set)?;
        let name = match profile::builtin_names().find(|it| asked.eq_ignore_ascii_case(it)) {
            Some(name) => name.to_owned(),
            None => format!("file {:.12}", sha256(serde_json::to_vec(&table)?)),
        };
        if let (Some(own), Some(asked)) = (profile.arch, self.arch) {
            ensure!(
                own == asked,
                "the profile is for {own}, but --arch is {asked}"
            );
        }
        let is_host = profile.kind == Kind::Host;
        let accel = match accel {
            Accel::Auto if is_host => Accel::Kvm,
            Accel::Auto => Accel::Tcg,
            chosen => chosen,
        };
        ensure!(
            !is_host || accel != Accel::Tcg,
            "the profile `host` needs KVM; under TCG, name a CPU's profile"
        );
        ensure!(
            accel == Accel::Tcg || self.fault.is_empty() && !self.deterministic,
            "--fault and --deterministic need --accel tcg and a CPU's profile"
        );
        Ok(Target {
            deterministic: self.deterministic,
            faults: Plan::new(&self.fault, self.seed, &profile)?,
            arch: profile.arch.unwrap_or(arch),
            profile,
            name,
            accel,
        })
    }
}

impl RunOptions {
    /// Loads the profile and settles the defaults.
    pub fn target(&self) -> Result<Target> {
        let Some(root) = Root::of(self)? else {
            return self.hardware.target(self.accel);
        };
        let usual = root.arch().map_or_else(host::arch, Ok)?;
        let target = self.hardware.target_or(self.accel, usual)?;
        check_root(self, &target)?;
        Ok(target)
    }
}

/// Refuses what does not go with `--root`.
fn check_root(options: &RunOptions, target: &Target) -> Result<()> {
    ensure!(
        target.accel == Accel::Tcg,
        "--root needs --accel tcg and a CPU's profile"
    );
    ensure!(
        !target.deterministic,
        "--deterministic cannot repeat the host's pace in serving --root; use --copy"
    );
    ensure!(
        options.package.is_empty() && options.initrd.is_none(),
        "--root replaces the files that --package and --initrd add to"
    );
    Ok(())
}
