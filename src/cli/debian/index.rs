//! Debian's release files and package indexes.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use serde::{Deserialize, Serialize};

use super::Remote;

/// A binary package. A lock file has all but its relations.
#[derive(Clone, Deserialize, Serialize)]
pub struct Package {
    /// Its name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// What it needs: one name out of each list.
    #[serde(skip)]
    pub(super) depends: Vec<Vec<String>>,
    #[serde(skip)]
    pub(super) provides: Vec<String>,
    /// Its file.
    #[serde(flatten)]
    pub file: Remote,
}

/// Where `release`, the text of a release file, says that the package index for `arch` is.
pub(super) fn locate(release: &str, suite: &str, arch: &str) -> Result<Remote> {
    ensure!(
        field(release, "Codename") == Some(suite),
        "the mirror's release file for {suite} is another suite's"
    );
    let folder = format!("main/binary-{arch}");
    let name = format!("{folder}/Packages.xz");
    let listed = release
        .lines()
        .skip_while(|line| *line != "SHA256:")
        .find_map(|line| {
            let [sha256, size, path] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            (path == name).then_some((sha256, size))
        });
    let (sha256, size) =
        listed.with_context(|| format!("Debian {suite} has no packages for {arch}"))?;
    // The name by hash stays valid while the mirror is being updated.
    let path = match field(release, "Acquire-By-Hash") {
        Some("yes") => format!("dists/{suite}/{folder}/by-hash/SHA256/{sha256}"),
        _ => format!("dists/{suite}/{name}"),
    };
    Ok(Remote {
        path,
        size: size.parse()?,
        sha256: sha256.to_owned(),
    })
}

/// A `Packages` file. Of its 70,000 stanzas a run needs a hundred, so they are parsed on demand.
pub(super) struct Index {
    text: String,
    stanzas: HashMap<String, Range<usize>>,
}

impl Index {
    pub(super) fn new(text: String) -> Self {
        let mut stanzas = HashMap::new();
        let mut start = 0;
        for end in memmem::find_iter(text.as_bytes(), "\n\n").chain([text.len()]) {
            // Versions are listed oldest first, so the newest stays.
            if let Some(name) = field(&text[start..end], "Package") {
                stanzas.insert(name.to_owned(), start..end);
            }
            start = end;
        }
        Self { text, stanzas }
    }

    pub(super) fn named(&self, name: &str) -> Result<Option<Package>> {
        self.stanzas
            .get(name)
            .map(|range| parse(&self.text[range.clone()]))
            .transpose()
    }

    /// The first package, by name, that provides the virtual package `name`.
    pub(super) fn providing(&self, name: &str) -> Result<Option<Package>> {
        let mentions = memmem::Finder::new(name);
        let provider = self.stanzas.iter().filter(|(_, range)| {
            let stanza = &self.text[(*range).clone()];
            mentions.find(stanza.as_bytes()).is_some()
                && relations(stanza, "Provides")
                    .flatten()
                    .any(|provided| provided == name)
        });
        provider
            .map(|(name, _)| name)
            .min()
            .map_or(Ok(None), |name| self.named(name))
    }
}

fn parse(stanza: &str) -> Result<Package> {
    let required = |key| {
        field(stanza, key)
            .map(str::to_owned)
            .with_context(|| format!("a package in the index has no {key}"))
    };
    Ok(Package {
        name: required("Package")?,
        version: required("Version")?,
        depends: relations(stanza, "Pre-Depends")
            .chain(relations(stanza, "Depends"))
            .collect(),
        provides: relations(stanza, "Provides").flatten().collect(),
        file: Remote {
            path: required("Filename")?,
            size: required("Size")?.parse()?,
            sha256: required("SHA256")?,
        },
    })
}

fn field<'a>(stanza: &'a str, key: &str) -> Option<&'a str> {
    stanza
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(": "))
}

/// The names in a field such as `a (>= 1) | b:any, c`.
fn relations(stanza: &str, key: &str) -> impl Iterator<Item = Vec<String>> {
    let name = |relation: &str| {
        relation
            .trim()
            .chars()
            .take_while(|c| !" (:".contains(*c))
            .collect()
    };
    field(stanza, key)
        .into_iter()
        .flat_map(|list| list.split(','))
        .map(move |choices| choices.split('|').map(name).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index() -> Index {
        let stanza = |fields| format!("{fields}\nFilename: f\nSize: 1\nSHA256: 00\n\n");
        Index::new(
            [
                "Package: a\nVersion: 1",
                "Package: a\nVersion: 2\nPre-Depends: b (>= 1)\nDepends: c:any | awk, d",
                "Package: mawk\nVersion: 1\nProvides: awk (= 1), other",
            ]
            .map(stanza)
            .concat(),
        )
    }

    #[test]
    fn the_last_version_is_taken_with_bare_dependency_names() {
        let package = index().named("a").unwrap().unwrap();
        assert_eq!(package.version, "2");
        assert_eq!(package.depends, [vec!["b"], vec!["c", "awk"], vec!["d"]]);
    }

    #[test]
    fn a_virtual_package_is_found_through_its_provider() {
        assert!(index().named("awk").unwrap().is_none());
        assert_eq!(index().providing("awk").unwrap().unwrap().name, "mawk");
    }

    #[test]
    fn a_signed_release_of_another_suite_is_refused() {
        let release = "Codename: sid\nSHA256:\n 00 5 main/binary-amd64/Packages.xz\n";
        assert_eq!(locate(release, "sid", "amd64").unwrap().size, 5);
        assert!(locate(release, "trixie", "amd64").is_err());
    }
}
