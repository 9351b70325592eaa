//! The rules, as the command line picks them and tells of their findings.

use anyhow::{Context, Result, ensure};
use strum::VariantArray;

use super::options::DebugOptions;
use super::output::note;
use crate::check::{Finding, Rule};
use crate::profile::Profile;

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
