//! Fetching packages from a Debian mirror, without root and without Debian's tools.
//!
//! The archive key signs a suite's `InRelease`, which has the SHA-256 of each package index, which
//! has the SHA-256 of each package.

mod index;
pub mod lock;
mod signature;

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{self, Read};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use liblzma::read::XzDecoder;
use serde::{Deserialize, Serialize};

use super::cache::{Cache, sha256};
use index::Index;
pub use index::Package;

/// More than any `InRelease` file needs.
const RELEASE_LIMIT: u64 = 8 << 20;
/// How long the mirror may stay silent.
const PATIENCE: Duration = Duration::from_secs(60);
/// How often a download is tried.
const ATTEMPTS: usize = 3;

/// The mirror's address: `$VPMU_MIRROR`, or Debian's own.
pub fn mirror_url() -> String {
    let url = env::var("VPMU_MIRROR").ok().filter(|url| !url.is_empty());
    url.as_deref()
        .unwrap_or("http://deb.debian.org/debian")
        .trim_end_matches('/')
        .to_owned()
}

/// A file on the mirror, as a signed list or a lock file describes it.
#[derive(Clone, Deserialize, Serialize)]
pub struct Remote {
    path: String,
    size: u64,
    /// Its SHA-256, in hexadecimal.
    pub sha256: String,
}

/// One architecture's packages on the mirror. It makes no request until it is asked for something.
pub struct Archive<'a> {
    cache: &'a Cache,
    arch: &'a str,
    offline: bool,
    agent: ureq::Agent,
    indexes: HashMap<String, Index>,
}

impl<'a> Archive<'a> {
    /// The packages for `arch`, by Debian's name for it. With `offline`, only those in `cache`.
    pub fn new(cache: &'a Cache, arch: &'a str, offline: bool) -> Self {
        let config = ureq::Agent::config_builder()
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE));
        Self {
            cache,
            arch,
            offline,
            agent: config.build().into(),
            indexes: HashMap::new(),
        }
    }

    /// The packages `roots`, each as `NAME/SUITE`, and the dependencies that `follow` accepts.
    ///
    /// A dependency comes from its dependant's suite, or else from the release that the suite
    /// backports to. That meets Debian's version constraints without comparing versions.
    pub fn resolve(
        &mut self,
        roots: &[String],
        follow: impl Fn(&str) -> bool,
    ) -> Result<Vec<Package>> {
        let mut wanted = VecDeque::new();
        for root in roots {
            let (name, suite) = root
                .split_once('/')
                .with_context(|| format!("{root} names no suite"))?;
            wanted.push_back((vec![name.to_owned()], suite.to_owned()));
        }
        let mut packages = Vec::new();
        let mut present = HashSet::new();
        while let Some((choices, suite)) = wanted.pop_front() {
            if choices.iter().any(|name| present.contains(name)) {
                continue;
            }
            let (package, suite) = self.choose(&choices, &suite)?.with_context(|| {
                format!(
                    "Debian {suite} has no package {:?} for {}",
                    choices[0], self.arch
                )
            })?;
            present.insert(package.name.clone());
            present.extend(package.provides.iter().cloned());
            let needed = package
                .depends
                .iter()
                .filter(|choices| choices.iter().all(|name| follow(name)));
            wanted.extend(needed.map(|choices| (choices.clone(), suite.clone())));
            packages.push(package);
        }
        Ok(packages)
    }

    /// Downloads `packages`, and shows `visit` each member of each.
    pub fn unpack(
        &self,
        label: &str,
        packages: &[Package],
        mut visit: impl FnMut(&mut tar::Entry<Box<dyn Read + '_>>) -> Result<()>,
    ) -> Result<()> {
        let bar = progress_bar(
            label,
            packages.iter().map(|package| package.file.size).sum(),
        );
        for package in packages {
            let deb = self.download(&package.file, &bar)?;
            unpack_deb(&deb, &mut visit)
                .with_context(|| format!("cannot unpack {}", package.file.path))?;
        }
        Ok(())
    }

    /// The first real package among `choices`, or else one that provides any of them.
    fn choose(&mut self, choices: &[String], suite: &str) -> Result<Option<(Package, String)>> {
        for lookup in [Index::named, Index::providing] {
            for name in choices {
                for suite in [suite, suite.trim_end_matches("-backports")] {
                    if let Some(package) = lookup(self.index(suite)?, name)? {
                        return Ok(Some((package, suite.to_owned())));
                    }
                }
            }
        }
        Ok(None)
    }

    fn index(&mut self, suite: &str) -> Result<&Index> {
        if !self.indexes.contains_key(suite) {
            let index = self.fetch_index(suite)?;
            self.indexes.insert(suite.to_owned(), index);
        }
        Ok(&self.indexes[suite])
    }

    fn fetch_index(&self, suite: &str) -> Result<Index> {
        let path = format!("dists/{suite}/InRelease");
        let signed = self.get(&path, RELEASE_LIMIT, &ProgressBar::hidden())?;
        let release = signature::verify(&signed)
            .with_context(|| format!("cannot trust {}/{path}", mirror_url()))?;
        let file = index::locate(&release, suite, self.arch)?;
        let packed = self.download(&file, &progress_bar(&format!("{suite} index"), file.size))?;
        Ok(Index::new(io::read_to_string(XzDecoder::new(&packed[..]))?))
    }

    /// The contents of `file`, checked against its hash, from the cache if it has them.
    fn download(&self, file: &Remote, bar: &ProgressBar) -> Result<Vec<u8>> {
        let name = format!("downloads/{}", file.sha256);
        let start = bar.position();
        let fetch = || {
            self.cache.get(&name, |part| {
                let data = self.get(&file.path, file.size, bar)?;
                ensure!(
                    sha256(&data) == file.sha256,
                    "{}/{} does not have the SHA-256 that is listed for it",
                    mirror_url(),
                    file.path
                );
                Ok(fs::write(part, data)?)
            })
        };
        let path = fetch()?;
        let mut data = fs::read(&path)?;
        if sha256(&data) != file.sha256 {
            fs::remove_file(&path)?;
            data = fs::read(fetch()?)?;
        }
        bar.set_position(start + file.size);
        Ok(data)
    }

    /// At most `limit` bytes of the file at `path` on the mirror.
    fn get(&self, path: &str, limit: u64, bar: &ProgressBar) -> Result<Vec<u8>> {
        ensure!(!self.offline, "--offline forbids downloading {path}");
        let url = format!("{}/{path}", mirror_url());
        ensure!(
            url.starts_with("http://"),
            "VPMU_MIRROR must start with http:// (signatures protect the files)"
        );
        let start = bar.position();
        let attempt = || -> Result<Vec<u8>> {
            bar.set_position(start);
            let body = self.agent.get(&url).call()?.into_body().into_reader();
            let mut data = Vec::new();
            bar.wrap_read(body.take(limit)).read_to_end(&mut data)?;
            Ok(data)
        };
        (1..ATTEMPTS)
            .fold(attempt(), |result, _| result.or_else(|_| attempt()))
            .with_context(|| format!("cannot download {url} (VPMU_MIRROR names another mirror)"))
    }
}

fn unpack_deb(
    deb: &[u8],
    visit: &mut impl FnMut(&mut tar::Entry<Box<dyn Read + '_>>) -> Result<()>,
) -> Result<()> {
    let mut members = ar::Archive::new(deb);
    while let Some(member) = members.next_entry() {
        let member = member?;
        let data: Box<dyn Read> = match member.header().identifier() {
            b"data.tar.xz" => Box::new(XzDecoder::new(member)),
            b"data.tar.gz" => Box::new(flate2::read::GzDecoder::new(member)),
            _ => continue,
        };
        return tar::Archive::new(data)
            .entries()?
            .try_for_each(|entry| visit(&mut entry?));
    }
    anyhow::bail!("it has no data.tar.xz or data.tar.gz")
}

/// A bar on standard error, shown only if that is a terminal.
fn progress_bar(label: &str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(
        "Fetching {msg:24} {wide_bar} {bytes:>10} of {total_bytes:10}",
    );
    ProgressBar::new(bytes)
        .with_style(style.expect("the template is valid"))
        .with_message(label.to_owned())
        .with_finish(ProgressFinish::AndClear)
}
