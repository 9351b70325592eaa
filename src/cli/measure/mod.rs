//! `vpmu stat` and `vpmu record`, which run the guest's own `perf` through `images/measure`.
//! `docs/profiling.md` is their manual.

mod baseline;
mod events;
mod perf_data;
pub mod record;
pub mod results;
mod stacks;
pub mod stat;

use std::ffi::OsString;
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;

use super::options::{RunOptions, Target};
use super::run::{self, Outcome};
use results::Results;

const KERNEL_ARGUMENTS: &str = concat!(
    // The same addresses in every run give the same counts.
    "norandmaps ",
    // Interrupts are slow in an emulator, so the kernel would throttle sampling, which skews a profile.
    "sysctl.kernel.perf_cpu_time_max_percent=0 ",
    // The program runs as root and alone, and neither tool traces. Without these, it starts sooner.
    "mitigations=off initcall_blacklist=ftrace_check_for_weak_functions,param_sysfs_builtin_init,",
    "trace_eval_init,tracer_init_tracefs",
);

/// A function of `images/measure`, under which the command runs.
pub struct Tool {
    /// Its name and first arguments.
    pub words: Vec<OsString>,
    /// What it sends back.
    pub results: Arc<Results>,
}

impl Tool {
    fn new(words: &[&str]) -> Self {
        Self {
            words: words.iter().map(OsString::from).collect(),
            results: Arc::default(),
        }
    }

    /// Runs the command. If there is nothing to show, the user has been told why, and this breaks
    /// with the exit status.
    fn run(&self, target: &Target, options: &RunOptions) -> Result<ControlFlow<u8, Outcome>> {
        let mut options = options.clone();
        options.append.insert(0, KERNEL_ARGUMENTS.to_owned());
        let outcome = run::run_with(target, &options, Some(self))?;
        if !outcome.finished || self.results.take("refused").is_some() {
            return Ok(ControlFlow::Break(outcome.status));
        }
        Ok(ControlFlow::Continue(outcome))
    }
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
