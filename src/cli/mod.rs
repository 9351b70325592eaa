//! The command line. `docs/cli.md` is its manual.

mod backend;
mod cache;
mod console;
mod cross;
mod debian;
mod debug;
mod deterministic;
mod html;
mod image;
mod info;
mod manual;
mod measure;
mod options;
mod outbox;
mod root;
mod run;
mod scratch;
mod serve;
mod session;
mod stored;
mod symbols;
mod test;
mod timeline;
mod trace;
mod transport;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::profile::Arch;

/// The exit status when the guest kernel oopsed or panicked, or `--strict` objects.
const GUEST_CRASHED: u8 = 123;
/// The exit status when time ran out.
const TIMED_OUT: u8 = 124;
/// The exit status when `vpmu` could not do the job. `git bisect run` reads it as "skip".
const FAILED: u8 = 125;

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
    Kconfig(info::Kconfig),
    /// Download what `run` would need with the same options, and pin it with --lock.
    Fetch(info::Fetch),
    /// List the built-in profiles, a profile's events, the faults or the rules.
    List(info::List),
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
        Command::QemuArgs(options) => info::qemu_args(&options).and_then(print),
        Command::Serve(options) => options.run(),
        Command::NestedRig => crate::rig::main(),
        Command::Doctor => info::doctor().and_then(print),
        Command::Completions(completions) => completions.text(Cli::command()).and_then(print),
        Command::Man => manual::page(Cli::command()).and_then(print),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        note(format_args!("{error:#}"));
        FAILED
    }))
}

fn print(text: String) -> Result<u8> {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}

/// Tells the user something on standard error.
fn note(message: impl Display) {
    let _ = writeln!(io::stderr(), "vpmu: {}", printable(&message.to_string()));
}

/// `message` with its control characters escaped, so that a guest's text cannot drive the terminal.
fn printable(message: &str) -> String {
    let mut text = String::new();
    for c in message.chars() {
        match c {
            _ if c.is_control() && c != '\n' && c != '\t' => text.extend(c.escape_default()),
            _ => text.push(c),
        }
    }
    text
}

/// Finds out before a long run that the file for `option` has no folder to go in.
fn check_destination(option: &str, path: &Path) -> Result<()> {
    let has_folder = std::path::absolute(path)?
        .parent()
        .is_some_and(Path::is_dir);
    ensure!(
        has_folder,
        "the folder for {option} {} does not exist",
        path.display()
    );
    Ok(())
}

fn host_arch() -> Result<Arch> {
    let name = std::env::consts::ARCH;
    name.parse()
        .ok()
        .with_context(|| format!("{name} hosts are not supported"))
}

/// `word` as one shell word, whatever its bytes.
fn quote(word: &[u8]) -> Vec<u8> {
    if !word.is_empty()
        && word
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_./=,".contains(byte))
    {
        return word.to_vec();
    }
    let pieces: Vec<_> = word.split(|&byte| byte == b'\'').collect();
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}
