//! `--expect`: the failures that the user knows of.

use std::path::Path;

use anyhow::{Context, Result};

use crate::profile::input;

const LIMIT_MIB: u64 = 1;

/// Each is a test's name, and text that its known reasons for failing contain.
#[derive(Default)]
pub struct Expectations(Vec<(String, String)>);

impl Expectations {
    pub fn read(path: &Path) -> Result<Self> {
        let text = input::text(path, LIMIT_MIB)
            .with_context(|| format!("cannot read --expect {}", path.display()))?;
        Ok(Self::parse(&text))
    }

    fn parse(text: &str) -> Self {
        let text = text.to_lowercase();
        let lines = text.lines().map(str::trim);
        let entries = lines
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(|line| {
                let (test, reason) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
                (
                    test.trim_end_matches(':').to_owned(),
                    reason.trim().to_owned(),
                )
            });
        Self(entries.collect())
    }

    /// Whether `test` is known to fail for `reason`.
    pub fn cover(&self, test: &str, reason: &str) -> bool {
        let reason = reason.to_lowercase();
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
        let known = Expectations::parse("Resctrl\n\n# note\n cpum_sf/throttle:\tS390.interval \n");
        assert!(known.cover("resctrl", "anything"));
        assert!(known.cover("cpum_sf/throttle", "s390.interval-out-of-range: too long"));
        assert!(!known.cover("cpum_sf/throttle", "the guest kernel crashed"));
        assert!(!known.name("#") && !known.name("amd_core"));
    }
}
