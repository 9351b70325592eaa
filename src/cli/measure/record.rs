//! `vpmu record`.

use std::io::{self, BufReader};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::events::{Choice, Meaning};
use super::stacks::Stacks;
use super::{command_words, grouped, measure, perf_data, require_command, unstarted};
use crate::cli::options::RunOptions;
use crate::cli::output::note;
use crate::cli::stored;
use crate::cli::target::Target;
use crate::cli::tool::{Results, Tool};
use crate::device::{Event, Provenance};
use crate::profile::Arch;

/// How many bytes of its stack a sample takes along for `dwarf`.
const STACK_BYTES: u32 = 16384;
/// The most that `perf` takes.
const STACK_LIMIT: u32 = 65528;
/// A short run needs a short period, and a long one cannot keep the stacks of so many samples. So by
/// default `perf` samples with each of these at once, `images/measure` turns off the shorter ones as
/// their samples pile up, and the profile is from the shortest that lasted. They are primes, so that
/// no loop keeps step with them.
const TIERS: [u64; 3] = [250_007, 2_000_003, 16_000_057];
/// With fewer samples, a profile says little.
const FEW: u64 = 100;

/// The options of `vpmu record`.
#[derive(Args)]
#[command(mut_arg("command", require_command))]
pub struct RecordOptions {
    /// The event to sample; :u samples user mode only.
    #[arg(short, long, value_name = "EVENT", default_value = "cycles")]
    event: String,
    /// Take a sample each time that this many events have passed [default: 250007 cycles, or more
    /// for a long run's flame graph, and fewer of a rarer event].
    #[arg(short = 'c', long = "count", value_name = "PERIOD", value_parser = clap::value_parser!(u64).range(1..1 << 47))]
    period: Option<u64>,
    /// How to find callers: dwarf[,BYTES] works for any program, and fp sooner for one with frame
    /// pointers; none gives a flat profile [default: dwarf where the program allows it, or
    /// else fp; none on s390x].
    #[arg(long, value_name = "MODE", value_parser = call_graph)]
    call_graph: Option<String>,
    /// The file to write: a flame graph (.svg), folded stacks (.folded) or perf's own data (.data).
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten, next_help_heading = "The guest")]
    run: RunOptions,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    FlameGraph,
    Folded,
    PerfData,
}

impl Format {
    fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        Ok(match extension.as_encoded_bytes() {
            b"svg" => Self::FlameGraph,
            b"folded" => Self::Folded,
            b"data" => Self::PerfData,
            _ => bail!("-o {} must end in .svg, .folded or .data", path.display()),
        })
    }
}

fn call_graph(text: &str) -> Result<String, String> {
    let text = &*text.to_ascii_lowercase();
    let bytes = text.strip_prefix("dwarf,").map(str::parse);
    match (text, bytes) {
        ("dwarf", _) => Ok(format!("dwarf,{STACK_BYTES}")),
        ("fp" | "none", _) | (_, Some(Ok(1..=STACK_LIMIT))) => Ok(text.to_owned()),
        _ => Err(format!(
            "expected dwarf, fp, none, or dwarf,BYTES with up to {STACK_LIMIT} bytes"
        )),
    }
}

/// How to sample.
struct Plan {
    event: Choice,
    /// `None` for the tiers.
    period: Option<u64>,
    call_graph: Option<String>,
    format: Format,
}

impl Plan {
    fn new(options: &RecordOptions, target: &Target) -> Result<Self> {
        let format = Format::of(&options.output)?;
        let event = Choice::new(&options.event, target)?;
        let name = &event.name;
        ensure!(
            event.may_count(target),
            "{name} is unavailable on this profile, so it gives no samples; see `vpmu list events`"
        );
        let usual = match event.meaning {
            Meaning::Device(Event::Cycles | Event::RefCycles | Event::Instructions) => TIERS[0],
            Meaning::Device(
                Event::Branches | Event::Loads | Event::Stores | Event::L1dAccesses,
            ) => 50_021,
            Meaning::Device(_) | Meaning::SomeCacheEvent => 10_007,
            Meaning::Software => 11,
        };
        let mut call_graph = options.call_graph.clone();
        if target.arch == Arch::S390x {
            ensure!(
                event.meaning == Meaning::Device(Event::Cycles),
                "the s390 sampling facility samples cycles, not {name}"
            );
            ensure!(
                call_graph.as_deref().is_none_or(|mode| mode == "none"),
                "the s390 sampling facility stores no call stacks, so --call-graph cannot work there; \
                 without it, the profile is flat"
            );
        } else {
            call_graph.get_or_insert(format!("auto,{STACK_BYTES}"));
        }
        // Every PMU can count cycles three times over, and only a copy of the stack is large.
        let has_tiers = event.meaning == Meaning::Device(Event::Cycles)
            && format != Format::PerfData
            && call_graph.as_ref().is_some_and(|mode| mode.contains(','));
        Ok(Self {
            event,
            period: options.period.or((!has_tiers).then_some(usual)),
            call_graph: call_graph.filter(|mode| mode != "none"),
            format,
        })
    }

    fn tool(&self) -> Tool {
        let call_graph = self.call_graph.iter();
        let mut words: Vec<_> = call_graph.map(|it| format!("--call-graph={it}")).collect();
        let event = &self.event.for_perf;
        let (name, modes) = event.split_once(':').unwrap_or((event, ""));
        match self.period {
            Some(period) => words.push(format!("-e {event} -c {period}")),
            None => words.extend(TIERS.iter().enumerate().map(|(tier, period)| {
                format!("-e {name}/period={period},name=tier{tier}/{modes}")
            })),
        }
        let (wanted, build_ids) = match self.format {
            // By these ids the host's perf tells the guest's files from others of the same name.
            Format::PerfData => ("data", "--buildid-mmap"),
            _ => ("stacks", "-B"),
        };
        words.push(build_ids.to_owned());
        Tool::new(&["sample", wanted, &words.join(" ")])
    }

    /// `perf`'s name for the samples that cover the whole run, and their period.
    fn whole(&self, results: &Results) -> (String, u64) {
        if let Some(period) = self.period {
            return (self.event.for_perf.clone(), period);
        }
        let is_off = |tier: &usize| results.take(&format!("tier{tier}-off")).is_some();
        let tier = (0..TIERS.len() - 1).take_while(is_off).count();
        (format!("tier{tier}"), TIERS[tier])
    }
}

/// Carries out `vpmu record`, and returns its exit status.
pub fn run(options: &RecordOptions) -> Result<u8> {
    let (path, target) = (&options.output, options.run.target()?);
    let plan = Plan::new(options, &target)?;
    stored::check("-o", path)?;

    let (tool, format) = (plan.tool(), plan.format);
    let outcome = match measure(&tool, &target, &options.run)? {
        ControlFlow::Continue(outcome) => outcome,
        ControlFlow::Break(status) => return Ok(status),
    };
    let (recorded_as, period) = plan.whole(&tool.results);
    let (name, period, status) = (&plan.event.name, grouped(period), outcome.status);
    let result = |name| tool.results.take(name).context("perf left no results");
    ensure!(result("finished").is_ok(), unstarted(&options.run));
    if status != 0 && path.exists() {
        note(format_args!(
            "the command failed with status {status}, so {} is as it was",
            path.display()
        ));
        return Ok(status);
    }

    let device = &outcome.report.device;
    let provenance = match device.sampling {
        Some(_) => Provenance::Modelled,
        None => plan.event.provenance(device.interrupts.delivered, device),
    };
    // Where it cannot have the hardware's cycles, perf samples a clock without a word.
    ensure!(
        provenance != Provenance::Unavailable,
        "the guest's perf could not sample {name} with a period of {period}"
    );
    let about = |samples| {
        let samples = grouped(samples);
        format!("{samples} samples, one in {period} {name} ({provenance})")
    };
    let too_short =
        || format!("the command ended before its first sample; use a -c below {period}");
    let (samples, lost) = if format == Format::PerfData {
        let data = perf_data::Recording::open(result("perf.data")?)?;
        ensure!(data.samples > 0, too_short());
        let (mut symbols, beside) = (result("kallsyms")?, path.with_added_extension("kallsyms"));
        stored::replace(&beside, |out| Ok(io::copy(&mut symbols, out).map(drop)?))?;
        stored::replace(path, |out| data.write(out))?;
        (data.samples, data.lost)
    } else {
        let stacks = Stacks::read(BufReader::new(result("stacks")?), &recorded_as)?;
        ensure!(stacks.samples > 0, too_short());
        let title = command_words(&options.run).join(" ");
        stored::replace(path, |out| match format {
            Format::FlameGraph => stacks.draw(&title, about(stacks.samples), out),
            _ => Ok(stacks.lines().try_for_each(|it| writeln!(out, "{it}"))?),
        })?;
        (stacks.samples, stacks.lost)
    };

    note(format_args!("wrote {}: {}", path.display(), about(samples)));
    if lost > 0 {
        note(format_args!(
            "perf lost {lost} more; a larger -c avoids that"
        ));
    } else if samples < FEW {
        note("that is few; a smaller -c gives more");
    }
    if status != 0 {
        note(format_args!("the command failed with status {status}"));
    }
    Ok(status)
}
