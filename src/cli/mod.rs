//! The command line. `docs/cli.md` is its manual.

mod backend;
mod cache;
mod console;
mod cross;
mod debian;
mod debug;
mod deterministic;
mod doctor;
mod fetch;
mod fragments;
mod host;
mod html;
mod image;
mod list;
mod manual;
mod measure;
mod options;
mod outbox;
mod output;
mod report;
mod root;
mod run;
mod scratch;
mod serve;
mod session;
mod status;
mod stored;
mod symbols;
mod target;
mod test;
mod timeline;
mod tool;
mod trace;
mod transport;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use output::{note, print};
use status::FAILED;

/// Run stock Linux and perf on a virtual PMU.
#[derive(Parser)]
#[command(name = "vpmu", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Boot a guest and run COMMAND in it, or else a shell.
    Run(options::RunOptions),
    /// Count COMMAND's instructions and other events in a guest, and hold them to a baseline.
    Stat(measure::stat::StatOptions),
    /// Profile COMMAND in a guest, into a flame graph, folded stacks or perf.data.
    Record(measure::record::RecordOptions),
    /// Test a kernel's PMU drivers, with and without faults.
    Test(test::TestOptions),
    /// Print the config fragment that a kernel needs to run here.
    Kconfig(fragments::Kconfig),
    /// Download what `run` would need with the same options, and pin it with --lock.
    Fetch(fetch::Fetch),
    /// List the built-in profiles, a profile's events, the faults or the rules.
    List(list::List),
    /// Print what to add to your own QEMU command line.
    QemuArgs(options::PmuOptions),
    /// Run the broker, which gives jailed VMMs the host's counters and cache monitoring.
    Serve(serve::Serve),
    /// Say what this host can do, and how to get what it lacks.
    Doctor,
    /// Print a script that completes vpmu's arguments in a shell.
    Completions(manual::Completions),
    /// Print the manual page, for `man -l -`.
    Man,
    /// Be the first process of the machine that `--accel nested-kvm` boots.
    #[command(hide = true)]
    NestedRig,
}

/// Runs the `vpmu` command with this process's arguments.
pub fn main() -> ExitCode {
    let parse = |matches| Ok((Cli::from_arg_matches(&matches)?, matches));
    let (cli, matches) = match Cli::command().try_get_matches().and_then(parse) {
        Ok(parsed) => parsed,
        Err(error) => {
            let _ = error.print();
            // Clap's own status, 2, could be the guest command's.
            return ExitCode::from(if error.use_stderr() { FAILED } else { 0 });
        }
    };
    let result = match cli.command {
        Command::Run(options) => run::run(&options),
        Command::Test(options) => test::run(
            &options,
            matches.subcommand_matches("test").unwrap_or(&matches),
        ),
        Command::Stat(options) => measure::stat::run(&options),
        Command::Record(options) => measure::record::run(&options),
        Command::Kconfig(kconfig) => kconfig.text().and_then(print),
        Command::Fetch(fetch) => fetch.text().and_then(print),
        Command::List(list) => list.text().and_then(print),
        Command::QemuArgs(options) => fragments::qemu_args(&options).and_then(print),
        Command::Serve(options) => options.run(),
        Command::NestedRig => crate::rig::main(),
        Command::Doctor => doctor::text().and_then(print),
        Command::Completions(completions) => completions.text(Cli::command()).and_then(print),
        Command::Man => manual::page(Cli::command()).and_then(print),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        note(format_args!("{error:#}"));
        FAILED
    }))
}
