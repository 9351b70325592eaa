//! What `vpmu stat --json` prints, and the gate that holds a later run to it.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::grouped;
use crate::cli::image::Version;
use crate::cli::options::RunOptions;
use crate::cli::stored;
use crate::cli::target::Target;
use crate::device::Provenance;
use crate::profile::Arch;

/// A later release may add keys. It changes this only along with a reader for the old format.
const FORMAT: &str = "vpmu-stat/1";

/// What decides whether two runs' counts can be compared.
#[derive(PartialEq, Deserialize, Serialize)]
pub struct Machine {
    /// A built-in profile's name, or a file's hash.
    profile: String,
    /// The overrides of `--set`.
    set: Vec<String>,
    arch: Arch,
    accel: String,
}

impl Machine {
    pub fn of(options: &RunOptions, target: &Target) -> Result<Self> {
        let accel = target.accel.to_possible_value();
        Ok(Self {
            profile: target.name.clone(),
            set: options.hardware.set.clone(),
            arch: target.arch,
            accel: accel.context("it has no name")?.get_name().to_owned(),
        })
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let set: String = self.set.iter().map(|it| format!(", {it}")).collect();
        write!(f, "{} ({}, {}{set})", self.profile, self.arch, self.accel)
    }
}

/// One event's result.
#[derive(Deserialize, Serialize)]
pub struct Count {
    pub name: String,
    /// `None` if the event is unavailable. The key must be there, or a slip would open the gate.
    #[serde(deserialize_with = "Option::deserialize")]
    pub count: Option<u64>,
    pub provenance: Provenance,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<u64>,
    /// `None` if the event is not held to a limit.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub within_limit: Option<bool>,
}

impl Count {
    pub fn new(name: String, count: Option<u64>, provenance: Provenance) -> Self {
        Self {
            name,
            count,
            provenance,
            baseline: None,
            within_limit: None,
        }
    }

    /// By how many percent it has risen from the baseline.
    pub fn change(&self) -> Option<f64> {
        let (now, then) = (self.count?, self.baseline?);
        let rise = (i128::from(now) - i128::from(then)) as f64;
        Some(if now == then {
            0.0
        } else {
            100.0 * rise / then as f64
        })
    }
}

/// One run's results.
#[derive(Deserialize, Serialize)]
pub struct Counts {
    format: String,
    #[serde(default)]
    version: String,
    #[serde(default)]
    pub command: Vec<String>,
    status: u8,
    #[serde(flatten)]
    pub machine: Machine,
    pub events: Vec<Count>,
    #[serde(default)]
    pub packages: Vec<Version>,
}

impl Counts {
    pub fn new(command: Vec<String>, status: u8, machine: Machine, events: Vec<Count>) -> Self {
        Self {
            format: FORMAT.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            command,
            status,
            machine,
            events,
            packages: Vec::new(),
        }
    }
}

/// Parses `--limit`.
pub fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    (number.filter(|number: &f64| number.is_finite() && *number >= 0.0))
        .ok_or("expected a percentage such as 0.5")
}

/// What an event's names have in common, however they are spelt.
fn key(name: &str) -> String {
    name.trim().to_ascii_lowercase()
}

/// A baseline, and the events that may rise from it by only so much.
pub struct Gate {
    baseline: Vec<Count>,
    held: Vec<String>,
    limit: f64,
}

impl Gate {
    /// Reads the baseline for a run on `machine` that counts the events `named`, or else the
    /// baseline's.
    pub fn new(
        path: &Path,
        machine: &Machine,
        named: &[String],
        limit: Option<f64>,
    ) -> Result<Self> {
        stored::read(path, FORMAT)
            .and_then(|baseline| Self::with(baseline, machine, named, limit))
            .with_context(|| format!("cannot use --baseline {}", path.display()))
    }

    fn with(
        baseline: Counts,
        machine: &Machine,
        named: &[String],
        limit: Option<f64>,
    ) -> Result<Self> {
        let (then, status) = (&baseline.machine, baseline.status);
        ensure!(
            then == machine,
            "it is from the profile {then}, and this run's is {machine}"
        );
        ensure!(status == 0, "its command failed with status {status}");
        let counted = baseline.events.iter().filter(|it| it.count.is_some());
        let counted: Vec<String> = counted.map(|event| key(&event.name)).collect();
        let named: Vec<String> = named.iter().map(|name| key(name)).collect();
        ensure!(!counted.is_empty(), "it has no counts");
        for name in &named {
            ensure!(
                counted.contains(name),
                "it has no count of {name}, only of {}",
                counted.join(", ")
            );
        }
        // The kernel's share moves with timer ticks, and so with the host's load.
        let user: Vec<_> = counted
            .iter()
            .filter(|it| it.ends_with(":u"))
            .cloned()
            .collect();
        let mut choices = [&named[..], &user, &counted].into_iter();
        let held = choices.find(|names| limit.is_some() && !names.is_empty());
        Ok(Self {
            baseline: baseline.events,
            held: held.unwrap_or_default().to_vec(),
            limit: limit.unwrap_or(f64::INFINITY),
        })
    }

    /// The baseline's events.
    pub fn events(&self) -> Vec<String> {
        self.baseline.iter().map(|it| it.name.clone()).collect()
    }

    /// Adds the baseline to `counts`, and says which of them are past the limit.
    pub fn judge(&self, counts: &mut Counts) -> Result<Vec<String>> {
        let mut breaches = Vec::new();
        for event in &mut counts.events {
            let name = key(&event.name);
            let then = self.baseline.iter().find(|it| key(&it.name) == name);
            event.baseline = then.and_then(|it| it.count);
            if !self.held.contains(&name) {
                continue;
            }
            let (name, limit) = (&event.name, self.limit);
            let change = (event.change()).with_context(|| {
                format!("{name} is unavailable here, so the gate cannot hold it")
            })?;
            event.within_limit = Some(change <= limit);
            if change > limit {
                let [then, now] = [event.baseline, event.count].map(|it| grouped(it.unwrap_or(0)));
                breaches.push(format!(
                    "{name} rose by {change:.3}%, from {then} to {now}, past the limit of {limit}%"
                ));
            }
        }
        Ok(breaches)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(user: Option<u64>, kernel: u64) -> Counts {
        let machine = Machine {
            profile: "amd-zen4".into(),
            set: Vec::new(),
            arch: Arch::X86_64,
            accel: "tcg".into(),
        };
        let events = [("instructions:u", user), ("instructions:k", Some(kernel))];
        let events = events.map(|(name, count)| Count::new(name.into(), count, Provenance::Exact));
        Counts::new(Vec::new(), 0, machine, events.into())
    }

    fn breaches(then: Counts, named: &[&str], mut now: Counts) -> Result<usize> {
        let named: Vec<_> = named.iter().map(|&name| name.to_owned()).collect();
        let gate = Gate::with(then, &now.machine, &named, Some(0.5))?;
        Ok(gate.judge(&mut now)?.len())
    }

    #[test]
    fn only_a_rise_beyond_the_limit_fails() {
        for (then, now, failures) in [
            (1000, 1005, 0),
            (1000, 1006, 1),
            (1000, 1, 0),
            (0, 0, 0),
            (0, 1, 1),
        ] {
            let found = breaches(counts(Some(then), 1), &[], counts(Some(now), 1));
            assert_eq!(found.unwrap(), failures, "{then} to {now}");
        }
    }

    #[test]
    fn the_kernels_count_is_held_only_if_it_is_named_or_alone() {
        for (user, named, failures) in [
            (Some(1), &[][..], 0),
            (Some(1), &["instructions:k"], 1),
            (None, &[], 1),
        ] {
            let found = breaches(counts(user, 100), named, counts(user, 200));
            assert_eq!(found.unwrap(), failures);
        }
    }

    #[test]
    fn an_event_is_held_in_any_letter_case() {
        let mut then = counts(Some(100), 100);
        then.events[0].name = "Instructions:U".into();
        assert_eq!(breaches(then, &[], counts(Some(200), 200)).unwrap(), 1);
        let (then, now) = (counts(Some(1), 100), counts(Some(1), 200));
        assert_eq!(breaches(then, &["INSTRUCTIONS:K"], now).unwrap(), 1);
    }

    #[test]
    fn a_missing_count_on_either_side_is_no_pass() {
        assert!(breaches(counts(Some(1), 1), &[], counts(None, 1)).is_err());
        assert!(breaches(counts(None, 1), &["instructions:u"], counts(Some(1), 1)).is_err());
    }
}
