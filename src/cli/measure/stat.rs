//! `vpmu stat`.

use std::fmt::Write;
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use memchr::memmem;

use super::baseline::{self, Count, Counts, Gate, Machine};
use super::events::{self, Choice};
use super::{command_words, grouped, measure, require_command, unstarted};
use crate::cli::options::RunOptions;
use crate::cli::output::{note, print, printable};
use crate::cli::tool::Tool;
use crate::device::Provenance;

/// The exit status when a count is past the limit.
const PAST_LIMIT: u8 = 1;
/// More than any PMU has counters, with all of the kernel's own events.
const MOST_EVENTS: usize = 100;
/// More than `perf` writes for any list of events that fits a PMU.
const OUTPUT_LIMIT: u64 = 1 << 20;
/// The signals that can end a program, by the C library's words for them.
const SIGNALS: [(u8, &str); 23] = [
    (1, "Hangup"),
    (2, "Interrupt"),
    (3, "Quit"),
    (4, "Illegal instruction"),
    (5, "Trace/breakpoint trap"),
    (6, "Aborted"),
    (7, "Bus error"),
    (8, "Floating point exception"),
    (9, "Killed"),
    (10, "User defined signal 1"),
    (11, "Segmentation fault"),
    (12, "User defined signal 2"),
    (13, "Broken pipe"),
    (14, "Alarm clock"),
    (15, "Terminated"),
    (16, "Stack fault"),
    (24, "CPU time limit exceeded"),
    (25, "File size limit exceeded"),
    (26, "Virtual timer expired"),
    (27, "Profiling timer expired"),
    (29, "I/O possible"),
    (30, "Power failure"),
    (31, "Bad system call"),
];

/// The options of `vpmu stat`.
#[derive(Args)]
#[command(mut_arg("command", require_command))]
pub struct StatOptions {
    /// The events to count, with commas between; :u counts user mode only [default: the baseline's,
    /// or else instructions, branches, cycles and page faults].
    #[arg(short, long = "event", value_name = "EVENTS", value_delimiter = ',')]
    events: Vec<String>,
    /// Print JSON, which can serve as a baseline.
    #[arg(long)]
    json: bool,
    /// Show what has moved since this output of --json.
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Exit 1 if a count has risen by more than this. Without -e, only :u counts are held to it.
    #[arg(long, value_name = "PERCENT", requires = "baseline", value_parser = baseline::percent)]
    limit: Option<f64>,
    #[command(flatten, next_help_heading = "The guest")]
    run: RunOptions,
}

/// Carries out `vpmu stat`, and returns its exit status.
pub fn run(options: &StatOptions) -> Result<u8> {
    let target = options.run.target()?;
    let machine = Machine::of(&options.run, &target)?;
    let gate = (options.baseline.as_deref())
        .map(|path| Gate::new(path, &machine, &options.events, options.limit))
        .transpose()?;
    let names = match &gate {
        _ if !options.events.is_empty() => options.events.clone(),
        Some(gate) => gate.events(),
        None => events::defaults(&target),
    };
    ensure!(
        names.len() <= MOST_EVENTS,
        "one run counts at most {MOST_EVENTS} events"
    );
    let choices = names.iter().map(|name| Choice::new(name, &target));
    let choices: Vec<Choice> = choices.collect::<Result<_>>()?;

    let list: Vec<&str> = choices.iter().map(|it| it.for_perf.as_str()).collect();
    let tool = Tool::new(&["count", &list.join(",")]);
    let outcome = match measure(&tool, &target, &options.run)? {
        ControlFlow::Continue(outcome) => outcome,
        ControlFlow::Break(status) => return Ok(status),
    };
    let output = tool.results.take("counts").context("perf did not run")?;
    let numbers = parse(&io::read_to_string(output.take(OUTPUT_LIMIT))?)?;
    ensure!(numbers.len() == choices.len(), unstarted(&options.run));

    let events = choices.into_iter().zip(numbers).map(|(choice, number)| {
        let provenance = number.map_or(Provenance::Unavailable, |count| {
            choice.provenance(count, &outcome.report.device)
        });
        let count = number.filter(|_| provenance != Provenance::Unavailable);
        Count::new(choice.name, count, provenance)
    });
    let program = options.run.command[0].as_bytes();
    let status = match outcome.status {
        0 => fatal_signal(program, &tool.results.last_words()).map_or(0, |signal| 128 + signal),
        status => status,
    };
    let mut counts = Counts::new(
        command_words(&options.run),
        status,
        machine,
        events.collect(),
    );
    counts.packages = outcome.report.packages;
    let gate = gate.filter(|_| status == 0);
    let breaches = gate.map(|gate| gate.judge(&mut counts)).transpose()?;

    print(match options.json {
        true => serde_json::to_string_pretty(&counts)?,
        false => table(&counts),
    })?;
    if status != 0 {
        note(format_args!("the command failed with status {status}"));
    }
    let breaches = breaches.unwrap_or_default();
    breaches.iter().for_each(note);
    Ok(if breaches.is_empty() {
        status
    } else {
        PAST_LIMIT
    })
}

/// The counts in the output of `perf stat -x ';'`. One that is not supported is `None`.
fn parse(output: &str) -> Result<Vec<Option<u64>>> {
    let rows = output.lines().map(|it| it.split(';').collect::<Vec<_>>());
    let counts = rows.filter_map(|row| match row[..] {
        ["<not supported>", ..] => Some(Ok(None)),
        // A metric has a row of its own, with no count.
        ["", ..] => None,
        [count, _, event, _, share, ..] => Some(whole(count, event, share).map(Some)),
        _ => None,
    });
    counts.collect()
}

/// An event that takes turns on a counter has only an estimate.
fn whole(count: &str, event: &str, share: &str) -> Result<u64> {
    match count.parse() {
        Ok(count) if share.starts_with("100") => Ok(count),
        _ => bail!("{event} had no counter for part of the run; name fewer events in one run"),
    }
}

/// `perf stat` exits 0 when a signal kills its command, and only says `PROGRAM: Killed`.
fn fatal_signal(program: &[u8], last_words: &[u8]) -> Option<u8> {
    let start = [program, b": "].concat();
    memmem::rfind_iter(last_words, &start).find_map(|at| {
        let rest = &last_words[at + start.len()..];
        let words = str::from_utf8(&rest[..memchr::memchr(b'\n', rest)?]).ok()?;
        let named = SIGNALS.iter().find(|(_, known)| *known == words);
        let numbered = || words.strip_prefix("Unknown signal ")?.parse().ok();
        let signal = named.map(|(signal, _)| *signal).or_else(numbered);
        signal.filter(|&signal| signal < 128)
    })
}

fn table(counts: &Counts) -> String {
    let command = printable(&counts.command.join(" "));
    let mut text = format!(
        "\n Performance counter stats for '{command}' on {}:\n\n",
        counts.machine
    );
    let width = counts.events.iter().map(|event| event.name.len()).max();
    for event in &counts.events {
        let count = event.count.map_or("<not supported>".to_owned(), grouped);
        let (name, width) = (&event.name, width.unwrap_or(0));
        let mut line = format!(
            "{count:>18}      {name:width$}   {:11}",
            event.provenance.to_string()
        );
        if let (Some(change), Some(baseline)) = (event.change(), event.baseline) {
            let verdict = match event.within_limit {
                Some(true) => "ok",
                Some(false) => "PAST THE LIMIT",
                None => "",
            };
            let _ = write!(
                line,
                " {change:>+9.3}% from {:<18} {verdict}",
                grouped(baseline)
            );
        }
        let _ = writeln!(text, "{}", line.trim_end());
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_counts_of_the_whole_run_are_taken() {
        let output =
            "# started\n\n12;;cycles;9;100,00;;\n;;;;;1.0;GHz\n<not supported>;;r1;0;100.00;;\n";
        assert_eq!(parse(output).unwrap(), [Some(12), None]);
        assert!(parse("12;;cycles;9;99.99;;\n").is_err());
        assert!(parse("<not counted>;;cycles;0;100.00;;\n").is_err());
    }

    #[test]
    fn a_fatal_signal_is_told_from_a_programs_own_words() {
        let signal = |words: &str| fatal_signal(b"./app", words.as_bytes());
        assert_eq!(signal("half a line./app: Segmentation fault\n"), Some(11));
        assert_eq!(signal("./app: Killed\n./app: a child goes on\n"), Some(9));
        assert_eq!(signal("./app: Unknown signal 40\n"), Some(40));
        assert_eq!(signal("./app: Killed 3 workers\nother: Aborted\n"), None);
    }
}
