//! `vpmu list`.

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde_json::{Value, json};

use super::debug;
use super::options::{Accel, PmuOptions};
use super::output::table;
use crate::check::Rule;
use crate::fault::{FAULTS, Fault};
use crate::profile::{self, Profile};
use crate::source;

/// `vpmu list`.
#[derive(Args)]
pub struct List {
    /// What to list.
    #[arg(value_enum, ignore_case = true, default_value = "profiles")]
    topic: Topic,
    /// Print JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hardware: PmuOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum Topic {
    /// The built-in profiles.
    Profiles,
    /// The events of --pmu, and where their counts come from under TCG.
    Events,
    /// The faults, or those that fit --pmu. The JSON says what a correct driver does under each.
    Faults,
    /// The rules, or those that fit --pmu. The JSON has each one's reason and hint.
    Rules,
}

impl List {
    /// The list, as a table or as JSON.
    pub fn text(&self) -> Result<String> {
        let mut rows = Vec::new();
        let keys = match self.topic {
            Topic::Profiles => {
                for name in profile::builtin_names() {
                    let profile = Profile::load(name, &[])?;
                    let arch = profile
                        .arch
                        .map_or("any".to_owned(), |arch| arch.to_string());
                    rows.push([name.to_owned(), arch, profile.description]);
                }
                ["name", "arch", "description"]
            }
            Topic::Events => {
                let target = self.hardware.target(Accel::Tcg)?;
                for (code, event) in target.profile.events() {
                    rows.push([
                        event.to_string(),
                        format!("r{code:x}"),
                        source::tcg::provenance(target.arch, event).to_string(),
                    ]);
                }
                for (code, event) in target.profile.x86.shared_events() {
                    let provenance = source::tcg::provenance(target.arch, event.basis()[0]);
                    rows.push([event.to_string(), code, provenance.to_string()]);
                }
                ["name", "code", "provenance"]
            }
            Topic::Faults => return self.faults(),
            Topic::Rules => return self.rules(),
        };
        if self.json {
            let objects: Vec<Value> = rows
                .into_iter()
                .map(|row| keys.into_iter().zip(row).collect())
                .collect();
            return Ok(serde_json::to_string_pretty(&objects)?);
        }
        Ok(table([keys.map(str::to_uppercase)].into_iter().chain(rows)))
    }

    fn rules(&self) -> Result<String> {
        let named = self.hardware.pmu.as_ref();
        let target = named
            .map(|_| self.hardware.target(Accel::Auto))
            .transpose()?;
        let rules = debug::rules(target.as_ref().map(|target| &target.profile));
        if self.json {
            let object = |rule: Rule| {
                json!({
                    "id": rule, "severity": rule.severity(), "description": rule.summary(),
                    "reason": rule.reason(), "hint": rule.hint(),
                })
            };
            return Ok(serde_json::to_string_pretty(
                &rules.map(object).collect::<Value>(),
            )?);
        }
        let rows = rules.map(|rule| {
            [
                rule.to_string(),
                rule.severity().to_string(),
                rule.summary().to_owned(),
            ]
        });
        let heading = ["ID", "SEVERITY", "DESCRIPTION"].map(String::from);
        Ok(table([heading].into_iter().chain(rows)))
    }

    fn faults(&self) -> Result<String> {
        let mut faults: Vec<&Fault> = FAULTS.iter().collect();
        if self.hardware.pmu.is_some() {
            let profile = self.hardware.target(Accel::Auto)?.profile;
            faults.retain(|fault| fault.fits(&profile));
        }
        let builtin = profile::builtin_names().map(|name| Ok((name, Profile::load(name, &[])?)));
        let builtin: Vec<_> = builtin.collect::<Result<_>>()?;
        let (mut objects, mut rows) = (Vec::new(), Vec::new());
        for fault in faults {
            let fitting = builtin.iter().filter(|(_, profile)| fault.fits(profile));
            let mut object = serde_json::to_value(fault)?;
            object["profiles"] = fitting.map(|(name, _)| *name).collect();
            objects.push(object);
            let value = fault.value.as_ref();
            let default = value.map(|value| format!("{}={}", value.name, value.default));
            let default = default.unwrap_or_default();
            rows.push([fault.name.to_owned(), default, fault.summary.to_owned()]);
        }
        if self.json {
            return Ok(serde_json::to_string_pretty(&objects)?);
        }
        let heading = ["NAME", "DEFAULT", "DESCRIPTION"].map(String::from);
        Ok(table([heading].into_iter().chain(rows)))
    }
}
