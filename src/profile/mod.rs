//! Profiles: TOML descriptions of the hardware that a guest sees.

pub(crate) mod input;
mod kvm;
mod layer;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

pub use kvm::{KvmSettings, RdpmcStrategy, SourceChoice, SysregStrategy};

use crate::device::{CacheGeometry, Event, arm64, s390, x86};
use layer::Layer;

const BUILTIN: &[(&str, &str)] = &[
    ("amd-zen2", include_str!("builtin/amd-zen2.toml")),
    ("amd-zen4", include_str!("builtin/amd-zen4.toml")),
    ("apple-m1", include_str!("builtin/apple-m1.toml")),
    ("apple-m2", include_str!("builtin/apple-m2.toml")),
    ("arm-pmuv3", include_str!("builtin/arm-pmuv3.toml")),
    ("host", include_str!("builtin/host.toml")),
    ("intel-arch", include_str!("builtin/intel-arch.toml")),
    ("none", include_str!("builtin/none.toml")),
    ("s390-z15", include_str!("builtin/s390-z15.toml")),
];

/// TCG runs `rep movsb` a byte at a time. Told that it is slow, a guest copies by words.
const NO_FAST_STRINGS: &str = "erms=off,fsrm=off,fsrs=off,fzrm=off,fsrc=off";

/// The names of the built-in profiles.
pub fn builtin_names() -> impl Iterator<Item = &'static str> {
    BUILTIN.iter().map(|(name, _)| *name)
}

/// Why a profile cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The name is neither a built-in profile nor a file.
    #[error(
        "unknown profile {name:?}; did you mean {nearest}? The built-in profiles are {}",
        builtin_names().collect::<Vec<_>>().join(", ")
    )]
    Unknown {
        /// What was asked for.
        name: String,
        /// The built-in profile with the most similar name.
        nearest: &'static str,
    },
    /// The file cannot be read as text.
    #[error("cannot read the profile {path:?}: {cause}")]
    Read {
        /// The file.
        path: PathBuf,
        /// What went wrong.
        cause: std::io::Error,
    },
    /// The text is malformed, or a value is out of range.
    #[error("{place}: {message}")]
    Invalid {
        /// The file and line, or the override, and the key.
        place: String,
        /// What is wrong there.
        message: String,
    },
}

/// A guest architecture.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Arch {
    /// AMD64.
    X86_64,
    /// 64-bit Arm.
    Aarch64,
    /// z/Architecture.
    S390x,
}

/// Where a profile's PMU comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The profile's own tables describe it.
    #[default]
    Described,
    /// The KVM adapter derives it from the host.
    Host,
    /// There is none.
    None,
}

/// The hardware that a guest sees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Profile {
    /// One line for `vpmu list`.
    #[serde(default)]
    pub description: String,
    /// Where the PMU comes from.
    #[serde(default)]
    pub kind: Kind,
    /// The architecture. Only a profile that describes no PMU may leave it open.
    pub arch: Option<Arch>,
    /// The data caches.
    #[serde(default)]
    pub cache: CacheGeometry,
    /// The x86 devices.
    #[serde(default)]
    pub x86: x86::Config,
    /// The arm64 devices.
    #[serde(default)]
    pub arm64: arm64::Config,
    /// The s390 devices.
    #[serde(default)]
    pub s390: s390::Config,
    /// How the KVM adapter works.
    #[serde(default)]
    pub kvm: KvmSettings,
}

/// A key, and what is wrong with its value.
type Flaw = (&'static str, String);

impl Profile {
    /// Loads a built-in profile, or else a file, and applies `KEY=VALUE` overrides to it.
    pub fn load(name_or_file: impl AsRef<OsStr>, overrides: &[String]) -> Result<Self, Error> {
        Self::load_with_table(name_or_file.as_ref(), overrides).map(|(profile, _)| profile)
    }

    /// The same, with what the file or the built-in profile itself says. A pipe can be read only once.
    pub(crate) fn load_with_table(
        name_or_file: &OsStr,
        overrides: &[String],
    ) -> Result<(Self, toml::Table), Error> {
        let path = Path::new(name_or_file);
        let name = path.to_string_lossy();
        let is_file = path.is_file() || name.contains(['/', '.']);
        let top = match Layer::builtin(&name) {
            Err(Error::Unknown { .. }) if is_file => Layer::file(path)?,
            layer => layer?,
        };
        let (table, mut layers) = (top.table.clone(), vec![top]);
        // Only a built-in profile can be extended, so there is no loop.
        while let Some(base) = layers[0].take_base()? {
            layers.insert(0, base);
        }
        for text in overrides {
            layers.push(Layer::assignment(text)?);
        }
        let profile: Self =
            serde_path_to_error::deserialize(layer::merge(&layers)?).map_err(|error| {
                layer::blame(&layers, &error.path().to_string(), error.inner().message())
            })?;
        profile
            .check()
            .map_err(|(key, message)| layer::blame(&layers, key, &message))?;
        Ok((profile, table))
    }

    /// The profile as a file that stands alone.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a profile holds only what TOML can")
    }

    /// The events that the guest can select, each with its raw code.
    pub fn events(&self) -> Vec<(u64, Event)> {
        self.x86
            .events()
            .chain(self.arm64.events().into_iter().flat_map(|map| map.iter()))
            .chain(self.s390.counters.iter().flat_map(|set| set.events.iter()))
            .collect()
    }

    /// The value of QEMU's `-cpu` option for this profile on `arch`.
    pub fn qemu_cpu(&self, arch: Arch) -> String {
        match arch {
            Arch::X86_64 => {
                // A guest picks its code paths by model, so a baseline gets the default profile's.
                let zen4 = x86::Identity {
                    vendor: x86::Vendor::Amd,
                    family: 0x19,
                    model: 0x11,
                    stepping: 1,
                };
                let x86::Identity {
                    vendor,
                    family,
                    model,
                    stepping,
                } = self.x86.cpu.unwrap_or(zen4);
                let vendor: &str = vendor.into();
                format!(
                    "max,la57=off,{NO_FAST_STRINGS},vendor={vendor},family={family},model={model},stepping={stepping}"
                )
            }
            Arch::Aarch64 => "cortex-a76,pmu=off".to_owned(),
            Arch::S390x => "qemu".to_owned(),
        }
    }

    /// Checks what the types of the fields cannot.
    fn check(&self) -> Result<(), Flaw> {
        let described = self.kind == Kind::Described;
        if described && self.arch.is_none() {
            return Err((
                "arch",
                "is missing; set it, or name a built-in profile in `extends`".into(),
            ));
        }
        if self.kvm.in_kernel && self.kind != Kind::None {
            return Err(("kvm.in_kernel", "belongs only in the profile `none`".into()));
        }
        self.cache.check()?;
        for (key, arch, is_set) in [
            ("x86", Arch::X86_64, self.x86 != Default::default()),
            ("arm64", Arch::Aarch64, self.arm64 != Default::default()),
            ("s390", Arch::S390x, self.s390 != Default::default()),
        ] {
            if is_set && !(described && self.arch == Some(arch)) {
                let message = format!("belongs only in a profile that describes an {arch} PMU");
                return Err((key, message));
            }
        }
        self.arm64
            .check()
            .and(self.s390.check())
            .map_err(|(key, message)| (key, message.into()))?;
        self.x86
            .check()
            .map_err(|(key, message)| (key, message.into()))?;
        Ok(())
    }
}
