//! `vpmu stat` and `vpmu record`, which run the guest's own `perf` through `images/measure`.
//! `docs/profiling.md` is their manual.

mod baseline;
mod events;
mod perf_data;
pub mod record;
mod stacks;
pub mod stat;

use std::ops::ControlFlow;

use anyhow::Result;

use super::backend::LEAN;
use super::options::RunOptions;
use super::run::{self, Outcome};
use super::target::Target;
use super::tool::Tool;

/// Runs the command under `tool`. If there is nothing to show, the user has been told why, and this
/// breaks with the exit status.
fn measure(tool: &Tool, target: &Target, options: &RunOptions) -> Result<ControlFlow<u8, Outcome>> {
    let mut options = options.clone();
    // The same addresses in every run give the same counts.
    options.append.insert(0, format!("norandmaps {LEAN}"));
    let outcome = run::run_with(target, &options, Some(tool))?;
    if !outcome.finished || tool.results.take("refused").is_some() {
        return Ok(ControlFlow::Break(outcome.status));
    }
    Ok(ControlFlow::Continue(outcome))
}

/// Makes the command, which `vpmu run` can do without, a required argument.
fn require_command(command: clap::Arg) -> clap::Arg {
    command.required(true)
}

/// The words of the command, for a title.
fn command_words(options: &RunOptions) -> Vec<String> {
    let words = options.command.iter();
    words.map(|word| word.to_string_lossy().into()).collect()
}

/// Why a program that is there may still not start.
fn unstarted(options: &RunOptions) -> String {
    format!(
        "perf could not start {:?}. The guest may lack its interpreter or its dynamic loader",
        options.command[0]
    )
}

/// `number` with its thousands apart.
fn grouped(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().collect();
    String::from_utf8_lossy(&groups.join(&b',')).into()
}
