//! `--expect`: the failures that the user knows of.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAX_BYTES: u64 = 1 << 20;

/// Each is a test's name, and text that its known reasons for failing contain.
#[derive(Default)]
pub struct Expectations(Vec<(String, String)>);

impl Expectations {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<String> {
            let mut limited = File::open(path)?.take(MAX_BYTES + 1);
            let text = io::read_to_string(&mut limited);
            ensure!(limited.limit() > 0, "it is larger than the limit of 1 MiB");
            Ok(text?)
        };
        Ok(Self::parse(&read().with_context(|| {
            format!("cannot read --expect {}", path.display())
        })?))
    }

    fn parse(text: &str) -> Self {
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let entries = lines
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(|line| {
                let (test, reason) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
                (
                    test.trim_end_matches(':').to_ascii_lowercase(),
                    reason.trim().to_owned(),
                )
            });
        Self(entries.collect())
    }

    /// Whether `test` is known to fail for `reason`.
    pub fn cover(&self, test: &str, reason: &str) -> bool {
        self.0
            .iter()
            .any(|(name, text)| name == test && reason.contains(text))
    }

    /// Whether `test` is known to fail at all.
    pub fn name(&self, test: &str) -> bool {
        self.0.iter().any(|(name, _)| name == test)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_covers_a_test_or_only_the_reasons_that_it_quotes() {
        let known = Expectations::parse(
            "\u{feff}Resctrl\r\n\r\n# note\r\n cpum_sf/throttle:\ts390.interval \r\n",
        );
        assert!(known.cover("resctrl", "anything"));
        assert!(known.cover("cpum_sf/throttle", "s390.interval-out-of-range: too long"));
        assert!(!known.cover("cpum_sf/throttle", "the guest kernel crashed"));
        assert!(!known.name("#") && !known.name("amd_core"));
    }
}
