//! Runs one test as a `vpmu run` of its own, and judges it.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::suite::Test;
use crate::check::Severity;
use crate::cli::report::Report;
use crate::cli::status::{FAILED, GUEST_CRASHED, TIMED_OUT};

/// How much of a guest's output is kept.
const OUTPUT_LIMIT: u64 = 1 << 20;

/// What came of one boot.
pub struct Trial {
    /// Why it failed; empty if it passed.
    pub reasons: Vec<String>,
    /// Findings that fail nothing.
    pub advice: Vec<String>,
    /// Whether the guest never saw the script to its end.
    pub cut_short: bool,
    /// All that it printed.
    pub output: String,
    pub time: Duration,
}

/// Runs `vpmu run` and returns its exit status and both of its outputs.
pub fn run(arguments: &[OsString]) -> Result<(u8, String)> {
    let (mut output, sink) = io::pipe()?;
    let mut child = Command::new(std::env::current_exe()?)
        .arg("run")
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(sink.try_clone()?)
        .stderr(sink)
        .spawn()?;
    let mut kept = Vec::new();
    output.by_ref().take(OUTPUT_LIMIT).read_to_end(&mut kept)?;
    io::copy(&mut output, &mut io::sink())?;
    let status = child.wait()?;
    match status.code() {
        Some(code) => Ok((
            code.try_into()?,
            String::from_utf8_lossy(&kept).into_owned(),
        )),
        None => bail!("a run was ended by signal {}", status.signal().unwrap_or(0)),
    }
}

/// Boots `test`. `arguments` come before its own, and make `vpmu run` write JSON to `report`.
pub fn attempt(test: &Test, arguments: &[OsString], report: &Path) -> Result<Trial> {
    let own = (test.packages.iter().map(|name| format!("--package={name}")))
        .chain(test.options.clone())
        .chain(["--", "sh"].map(String::from))
        .chain(test.command.clone());
    let start = Instant::now();
    let (status, output) =
        run(&[arguments, &own.map(OsString::from).collect::<Vec<_>>()].concat())?;
    let report: Option<Report> =
        serde_json::from_slice(&fs::read(report).context("cannot read a report")?).ok();

    let (mut reasons, mut advice) = (Vec::new(), Vec::new());
    let excused: &[&str] = test.fault.map_or(&[], |case| case.findings);
    for finding in report.iter().flat_map(|report| &report.findings) {
        let rule: String = finding.rule.to_string();
        let list = if finding.severity == Severity::Error {
            &mut reasons
        } else {
            &mut advice
        };
        // The scripts probe reserved bits through the msr module, which is not the driver's doing.
        let mut places = finding.symbol.iter().chain(&finding.caller);
        let is_probe = test.device.is_some() && places.any(|name| name.contains("msr_safe_on_cpu"));
        if !is_probe && !excused.contains(&rule.as_str()) {
            list.push(format!("{rule}: {} ({})", finding.detail, finding.place()));
        }
    }
    reasons.extend(
        output
            .lines()
            .filter_map(|line| line.strip_prefix("FAIL "))
            .map(str::to_owned),
    );

    let cut_short = matches!(status, GUEST_CRASHED | TIMED_OUT) || report.is_none();
    let last_words = || {
        output
            .lines()
            .rfind(|line| !line.trim().is_empty())
            .unwrap_or_default()
    };
    match status {
        GUEST_CRASHED => reasons.push(format!("the guest kernel crashed: {}", crash(&output))),
        TIMED_OUT => reasons.push("the guest hung".to_owned()),
        FAILED if report.is_none() => reasons.push(last_words().to_owned()),
        1.. if reasons.is_empty() => {
            reasons.push(format!("exit status {status}: {}", last_words()))
        }
        _ => {}
    }
    let sampled = output
        .lines()
        .filter_map(|line| line.strip_prefix("fact samples "))
        .any(|count| count != "0");
    if sampled
        && report.is_some_and(|report| {
            report.device.interrupts.raised == 0 && report.device.sampling.is_none()
        })
    {
        reasons.push("perf has samples that the device did not take".to_owned());
    }
    Ok(Trial {
        reasons,
        advice,
        cut_short,
        output,
        time: start.elapsed(),
    })
}

/// The first line of the kernel's own account, which `vpmu run` prints after a heading.
fn crash(output: &str) -> &str {
    let mut lines = output
        .lines()
        .skip_while(|line| !line.starts_with("vpmu: the guest kernel"));
    lines
        .find(|line| !line.starts_with("vpmu:") && !line.contains("cut here"))
        .unwrap_or_default()
}
