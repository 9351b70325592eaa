//! The contents of `images/images.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use glob::Pattern;
use serde::Deserialize;

use crate::profile::Arch;

/// The built-in catalog.
pub static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../images/images.toml")).expect("images.toml is valid")
});

/// Which packages make each image. `docs/images.md` explains the fields.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Catalog {
    pub default_series: String,
    pub root_modules: Vec<String>,
    pub never: Globs,
    pub omit: Globs,
    pub userland: Selection,
    pub qemu: Selection,
    #[serde(rename = "x86_64")]
    x86_64: Port,
    aarch64: Port,
    s390x: Port,
}

impl Catalog {
    pub fn port(&self, arch: Arch) -> &Port {
        match arch {
            Arch::X86_64 => &self.x86_64,
            Arch::Aarch64 => &self.aarch64,
            Arch::S390x => &self.s390x,
        }
    }
}

/// A few files out of some packages and their dependencies.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    #[serde(default)]
    pub packages: Vec<String>,
    pub skip: Globs,
    pub files: Globs,
}

impl Selection {
    /// Whether the dependency `name` is needed.
    pub fn follows(&self, name: &str) -> bool {
        !CATALOG.never.matches(name) && !self.skip.matches(name)
    }
}

/// What differs between architectures.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Port {
    pub debian: String,
    pub loader: String,
    pub suite: String,
    pub packages: Vec<String>,
    pub virtio_modules: Vec<String>,
    pub spare_modules: Vec<String>,
    pub kernels: BTreeMap<String, String>,
}

/// A list of patterns.
#[derive(Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Globs(Vec<Pattern>);

impl Globs {
    pub fn matches(&self, text: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(text))
    }
}

impl TryFrom<Vec<String>> for Globs {
    type Error = glob::PatternError;

    fn try_from(patterns: Vec<String>) -> Result<Self, Self::Error> {
        patterns
            .iter()
            .map(|pattern| Pattern::new(pattern))
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl std::fmt::Debug for Globs {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_list()
            .entries(self.0.iter().map(Pattern::as_str))
            .finish()
    }
}
