//! How the tests' results are told: a line for each, and JUnit.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::boot::Trial;
use super::expect::Expectations;
use crate::cli::output::printable;

/// The most reasons that a line gives.
const REASONS_SHOWN: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Passed,
    Failed,
    Known,
    Skipped,
}

#[derive(Default)]
pub struct Results(Vec<(Verdict, TestCase)>);

fn say(line: &str) {
    // Whoever closed the output still gets the exit status.
    let _ = writeln!(io::stdout(), "{}", printable(line));
}

impl Results {
    pub fn skip(&mut self, name: &str, reason: &str) {
        say(&format!("skip  {name}: {reason}"));
        let mut status = TestCaseStatus::skipped();
        status.set_message(reason);
        self.0.push((Verdict::Skipped, TestCase::new(name, status)));
    }

    /// Notes a trial of `test`, shown as `name`, which `command` reproduces.
    pub fn record(
        &mut self,
        test: &str,
        name: &str,
        trial: &Trial,
        known: &Expectations,
        command: &str,
    ) {
        let mut lines = trial.output.lines();
        let excuse = lines.find_map(|line| line.strip_prefix("skip "));
        if let Some(reason) = excuse.filter(|_| trial.reasons.is_empty()) {
            return self.skip(name, reason);
        }
        let (old, new): (Vec<&str>, Vec<&str>) = trial
            .reasons
            .iter()
            .map(String::as_str)
            .partition(|reason| known.cover(test, reason));
        let list = |reasons: &[&str]| reasons[..reasons.len().min(REASONS_SHOWN)].join("; ");
        let (verdict, mut status) = if !new.is_empty() {
            say(&format!(
                "FAIL  {name}: {}\n      reproduce: {command}",
                list(&new)
            ));
            (
                Verdict::Failed,
                TestCaseStatus::non_success(NonSuccessKind::Failure),
            )
        } else if !old.is_empty() {
            say(&format!("known {name}: {}", list(&old)));
            (Verdict::Known, TestCaseStatus::skipped())
        } else {
            let surprise = if known.name(test) {
                ", although expected to fail"
            } else {
                ""
            };
            say(&format!(
                "ok    {name} ({:.1} s){surprise}",
                trial.time.as_secs_f64()
            ));
            (Verdict::Passed, TestCaseStatus::success())
        };
        trial
            .advice
            .iter()
            .for_each(|advice| say(&format!("      advice: {advice}")));
        status
            .set_message(list(&[new, old].concat()))
            .set_description(command);
        let mut case = TestCase::new(name, status);
        case.set_time(trial.time).set_system_out(&trial.output);
        self.0.push((verdict, case));
    }

    /// Prints the totals, and returns whether nothing failed. It is an error if no test could run.
    pub fn conclude(self, junit: Option<&Path>) -> Result<bool> {
        let count = |wanted: Verdict| {
            self.0
                .iter()
                .filter(|(verdict, _)| *verdict == wanted)
                .count()
        };
        let [passed, failed, known, skipped] = [
            Verdict::Passed,
            Verdict::Failed,
            Verdict::Known,
            Verdict::Skipped,
        ]
        .map(count);
        say(&format!(
            "{passed} passed, {failed} failed, {known} known to fail, {skipped} skipped"
        ));
        if let Some(path) = junit {
            let (mut report, mut suite) = (Report::new("vpmu"), TestSuite::new("vpmu"));
            suite.add_test_cases(self.0.into_iter().map(|(_, case)| case));
            report.add_test_suite(suite);
            std::fs::write(path, report.to_string()?)
                .with_context(|| format!("cannot write --junit {}", path.display()))?;
        }
        ensure!(
            passed + failed + known > 0,
            "this kernel can run none of the tests"
        );
        Ok(failed == 0)
    }
}
