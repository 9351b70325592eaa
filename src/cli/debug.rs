//! The options that watch a driver: `--strict`, `--trace`, `--gdb` and `--break-on`.

use std::num::NonZeroU16;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use strum::VariantArray;

use super::output::note;
use crate::check::{Finding, Rule};
use crate::profile::Profile;

/// The options that watch a driver.
#[derive(Args, Clone, Default)]
pub struct DebugOptions {
    /// Exit 123 if the guest kernel warns, or its driver breaks a rule of severity `error`.
    #[arg(long)]
    pub strict: bool,
    /// Write each access to the PMU and each interrupt to this file, as one JSON object a line.
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Let gdb attach on this port of 127.0.0.1, and turn KASLR off.
    #[arg(long, value_name = "PORT")]
    pub gdb: Option<NonZeroU16>,
    /// Stop the guest for gdb when it breaks this rule (see `vpmu list rules`).
    #[arg(long, value_name = "RULE")]
    pub break_on: Option<String>,
}

impl DebugOptions {
    /// The rule of `--break-on`, which must be one that can be broken on `profile`.
    pub fn break_rule(&self, profile: &Profile) -> Result<Option<Rule>> {
        let Some(id) = &self.break_on else {
            return Ok(None);
        };
        let rule: Result<Rule, _> = id.parse();
        let fitting = rule
            .ok()
            .filter(|rule| rule.fits(profile))
            .with_context(|| {
                let valid: Vec<&str> = rules(Some(profile)).map(Into::into).collect();
                let problem = match rule {
                    Ok(_) => format!("the rule {id} does not fit this profile"),
                    Err(_) => format!("unknown rule {id:?}"),
                };
                match valid.is_empty() {
                    true => format!("{problem}. The profile has no rules"),
                    false => format!("{problem}. The profile's rules are {}", valid.join(", ")),
                }
            })?;
        ensure!(
            self.gdb.is_some(),
            "--break-on stops the guest for a debugger, so it needs --gdb PORT"
        );
        Ok(Some(fitting))
    }
}

/// The rules that fit `profile`, or all of them.
pub fn rules(profile: Option<&Profile>) -> impl Iterator<Item = Rule> {
    let all = Rule::VARIANTS.iter().copied();
    all.filter(move |rule| profile.is_none_or(|profile| rule.fits(profile)))
}

/// Tells the user of each finding, and once for each rule what to do about it.
pub fn tell(findings: &[Finding]) {
    for rule in rules(None) {
        let of_rule = findings.iter().filter(|finding| finding.rule == rule);
        if of_rule.inspect(|finding| note(finding)).count() != 0 {
            note(format_args!("  why: {}", rule.reason()));
            note(format_args!("  hint: {}", rule.hint()));
        }
    }
}
