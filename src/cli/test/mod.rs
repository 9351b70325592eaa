//! `vpmu test`: a profile's driver tests, against any kernel. `docs/driver-testing.md` is its manual.

mod boot;
mod expect;
mod files;
mod results;
mod suite;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command};

use super::backend;
use super::cache::Cache;
use super::image::{Images, kconfig};
use super::options::{Accel, RunOptions};
use super::output::quote;
use super::stored;
use super::target::Target;
use crate::profile::input;
use expect::Expectations;
use results::Results;
use suite::Test;

/// How long a test may take, in seconds, unless the user says otherwise.
const TIMEOUT: u32 = 300;
const SCRIPT_LIMIT_MIB: u64 = 16;
/// The options that name one run's output, or stop it for a debugger.
const FOR_ONE_RUN: [&str; 5] = ["break-on", "console", "gdb", "out", "trace"];

/// The options of `vpmu test`.
#[derive(Args)]
#[command(mut_arg("command", |filter| {
    let help = "Run only the test of this name, or else those whose names contain it";
    filter.value_name("FILTER").help(help).trailing_var_arg(false).num_args(1)
}))]
#[command(mut_arg("report", |report| report.hide(true)))]
pub struct TestOptions {
    /// Write the results to this file as JUnit XML.
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Known failures: a test's name on each line, then optionally text from its reason.
    #[arg(long, value_name = "FILE")]
    expect: Option<PathBuf>,
    /// Run each test this many times, each with the next seed.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    repeat: u32,
    /// Run this script as the only test.
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    #[command(flatten)]
    run: RunOptions,
}

/// The options of `vpmu run` that the user gave, by their names.
struct Given(Vec<(String, OsString)>);

impl Given {
    fn new(matches: &ArgMatches) -> Self {
        let mut given = Vec::new();
        for option in RunOptions::augment_args(Command::new("run")).get_arguments() {
            let id = option.get_id().as_str();
            let Some(name) = option
                .get_long()
                .filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))
            else {
                continue;
            };
            for value in matches.get_raw(id).into_iter().flatten() {
                let takes_value = option.get_action().takes_values();
                let word = if takes_value {
                    joined(&format!("--{name}="), value)
                } else {
                    format!("--{name}").into()
                };
                given.push((name.to_owned(), word));
            }
        }
        Self(given)
    }

    fn without(&self, names: &[&str]) -> Vec<OsString> {
        let kept = self
            .0
            .iter()
            .filter(|(name, _)| !names.contains(&name.as_str()));
        kept.map(|(_, word)| word.clone()).collect()
    }
}

fn joined(start: &str, end: impl AsRef<OsStr>) -> OsString {
    OsString::from_iter([start.as_ref(), end.as_ref()])
}

/// One `vpmu test`.
struct Session<'a> {
    options: &'a TestOptions,
    given: Given,
    target: Target,
    /// What every boot gets besides the user's options.
    common: Vec<OsString>,
    known: Expectations,
    results: Mutex<Results>,
    /// Why the kernel cannot be tested at all, once that has been tried.
    unfit: OnceLock<Option<String>>,
}

/// Carries out `vpmu test`, and returns its exit status.
pub fn run(options: &TestOptions, matches: &ArgMatches) -> Result<u8> {
    let (run, given) = (&options.run, Given::new(matches));
    let files = [&options.script, &run.lock, &run.initrd].map(Option::as_deref);
    let profile = run.hardware.pmu.as_deref().map(Path::new);
    for path in files.into_iter().chain([profile]).flatten() {
        ensure!(
            !path.metadata().is_ok_and(|it| it.file_type().is_fifo()),
            "{} is a pipe, but each test has to read it again",
            path.display()
        );
    }
    let target = run.target()?;
    options
        .junit
        .iter()
        .try_for_each(|path| stored::check_folder("--junit", path))?;
    let known = options
        .expect
        .as_deref()
        .map(Expectations::read)
        .transpose()?
        .unwrap_or_default();
    ensure!(
        run.report.is_none(),
        "--report is for `vpmu run`; --junit has each test's findings and output"
    );
    let mut tests = select(options, &target)?;
    if let Some((name, _)) = given
        .0
        .iter()
        .find(|(name, _)| FOR_ONE_RUN.contains(&name.as_str()))
    {
        ensure!(
            tests.len() == 1 && options.repeat == 1,
            "--{name} is for one run: name one test"
        );
    }

    // Whatever is wrong with the options or the host shows here, and not as a test's failure.
    let cache = Cache::locate()?;
    let mut images = Images::new(&cache, run)?;
    let kernel = images.kernel_for(&target, run.kernel.as_deref())?;
    backend::select(&target, run, &mut images)?;
    images.userland(target.arch, &run.package)?;
    for test in tests.iter().filter(|test| !test.packages.is_empty()) {
        let (name, own) = (&test.name, test.packages.join(" --package "));
        images
            .userland(target.arch, &[&run.package[..], &test.packages].concat())
            .with_context(|| format!("the test {name} adds the option --package {own}"))?;
    }
    let mut common = vec![joined("--copy=", files::tree(&cache, target.arch)?)];
    common[0].push(":/.");
    common.extend(
        run.timeout
            .is_none()
            .then(|| format!("--timeout={TIMEOUT}").into()),
    );

    let (config, mut results) = (kernel.config()?, Results::default());
    if (config.as_ref()).is_some_and(|config| config.has("CONFIG_PERF_EVENTS_AMD_UNCORE=m"))
        && target.profile.x86.amd_uncore.is_some()
    {
        common.push("--module=amd-uncore".into());
    }
    tests.retain(|test| {
        let lacked = test
            .device
            .and_then(|device| kconfig::lacking(config.as_ref()?, device));
        lacked
            .inspect(|option| results.skip(&test.name, &format!("the kernel lacks {option}")))
            .is_none()
    });
    ensure!(
        !tests.is_empty(),
        "the kernel's config lacks the driver; `vpmu kconfig` prints what it needs"
    );

    let session = Session {
        options,
        given,
        target,
        common,
        known,
        results: Mutex::new(results),
        unfit: OnceLock::new(),
    };
    session.run_all(&tests)?;
    let results = session.results.into_inner().expect("no worker panicked");
    Ok(u8::from(!results.conclude(options.junit.as_deref())?))
}

/// The tests that the user asked for.
fn select(options: &TestOptions, target: &Target) -> Result<Vec<Test>> {
    if let Some(script) = &options.script {
        let text = input::bytes(script, SCRIPT_LIMIT_MIB)
            .with_context(|| format!("cannot read --script {}", script.display()))?;
        let marks: [&[u8]; 3] = ["\u{feff}".as_bytes(), b"\xff\xfe", b"\xfe\xff"];
        ensure!(
            !marks.iter().any(|mark| text.starts_with(mark))
                && memchr::memmem::find(&text, b"\r\n").is_none(),
            "{} has a byte-order mark or CRLF line ends, which a shell misreads",
            script.display()
        );
        ensure!(
            options.run.command.is_empty(),
            "--script is the only test, so it takes no FILTER"
        );
        let path = script
            .to_str()
            .context("the name of --script is not UTF-8")?;
        return Ok(vec![Test {
            name: "script".to_owned(),
            command: ["-c", "chmod +x /script && exec /script"]
                .map(str::to_owned)
                .into(),
            options: vec![format!("--copy={path}:/script")],
            ..Test::default()
        }]);
    }
    ensure!(
        target.accel == Accel::Tcg,
        "the built-in tests need the exact counts of --accel tcg; --script runs anywhere"
    );
    ensure!(
        options.run.hardware.fault.is_empty(),
        "the built-in tests bring their own faults; --fault is for --script"
    );
    ensure!(
        options.run.command.len() <= 1,
        "there can be only one FILTER"
    );
    let mut tests = suite::of(&target.profile);
    ensure!(!tests.is_empty(), "the profile has no device to test");
    let names: Vec<String> = tests.iter().map(|test| test.name.clone()).collect();
    if let Some(filter) = options.run.command.first() {
        let filter = filter.to_string_lossy().to_ascii_lowercase();
        let exact = names.contains(&filter);
        tests.retain(|test| {
            if exact {
                test.name == filter
            } else {
                test.name.contains(&filter)
            }
        });
        ensure!(
            !tests.is_empty(),
            "no test matches {filter:?}; this profile's are {}",
            names.join(", ")
        );
    }
    Ok(tests)
}

impl Session<'_> {
    /// Runs as many guests at once as the host has cores for.
    fn run_all(&self, tests: &[Test]) -> Result<()> {
        let rounds =
            (0..self.options.repeat).flat_map(|round| tests.iter().map(move |test| (round, test)));
        let queue = Mutex::new(Some(rounds));
        let next = || queue.lock().expect("no worker panicked").as_mut()?.next();
        let work = || -> Result<()> {
            let result =
                std::iter::from_fn(next).try_for_each(|(round, test)| self.run_one(test, round));
            result.inspect_err(|_| *queue.lock().expect("no worker panicked") = None)
        };
        let cores = thread::available_parallelism().map_or(1, usize::from);
        thread::scope(|scope| {
            let workers: Vec<_> = (0..(cores / usize::from(self.options.run.cpus)).max(1))
                .map(|_| scope.spawn(work))
                .collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().expect("no worker panicked"))
        })
    }

    fn run_one(&self, test: &Test, round: u32) -> Result<()> {
        let seed = self.options.run.hardware.seed.wrapping_add(round.into());
        let mut options = self.given.without(&["seed"]);
        options.extend((seed != 0).then(|| format!("--seed={seed}").into()));
        let report = tempfile::Builder::new().suffix(".json").tempfile()?;
        let arguments = [
            &options[..],
            &self.common,
            &[joined("--report=", report.path())],
        ]
        .concat();
        let trial = boot::attempt(test, &arguments, report.path())?;
        if trial.cut_short
            && let Some(reason) = self.unfit.get_or_init(|| self.fails_without_a_pmu())
        {
            return Err(anyhow!("this kernel fails under --pmu none too:\n{reason}"));
        }

        let choice = self.options.script.as_ref().map_or_else(
            || test.name.clone().into(),
            |path| joined("--script=", path),
        );
        let words: Vec<_> = [choice]
            .iter()
            .chain(&options)
            .map(|word| quote(word.as_bytes()))
            .collect();
        let command = format!("vpmu test {}", String::from_utf8_lossy(&words.join(&b' ')));
        let name = if self.options.repeat > 1 {
            format!("{} #{}", test.name, round + 1)
        } else {
            test.name.clone()
        };
        self.results.lock().expect("no worker panicked").record(
            &test.name,
            &name,
            &trial,
            &self.known,
            &command,
        );
        Ok(())
    }

    /// What a guest with no PMU printed, if it could not run a command.
    fn fails_without_a_pmu(&self) -> Option<String> {
        let others = ["pmu", "set", "arch", "accel", "fault"];
        let mut arguments = [
            self.given.without(&[&others[..], &FOR_ONE_RUN].concat()),
            self.common.clone(),
        ]
        .concat();
        arguments.extend(
            [
                "--pmu=none",
                &format!("--arch={}", self.target.arch),
                "--",
                "true",
            ]
            .map(OsString::from),
        );
        match boot::run(&arguments) {
            Ok((0, _)) => None,
            Ok((_, output)) => Some(output),
            Err(error) => Some(error.to_string()),
        }
    }
}
