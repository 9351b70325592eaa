//! Runs a script of `guest-tests/` in a guest, through the command line as a user would.

#![allow(dead_code, reason = "the tests and the benchmarks each use a part")]

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

use libtest_mimic::{Failed, Trial};
use serde_json::Value;

pub const VPMU: &str = env!("CARGO_BIN_EXE_vpmu");
pub const KERNELS: [&str; 3] = ["6.1", "6.12", "latest"];

/// Fails the trial with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+).into());
        }
    };
}
#[allow(unused_imports)]
pub(crate) use ensure;

/// Prints `text` if `--nocapture` was given.
pub fn show(text: &str) {
    if env::args().any(|argument| argument == "--nocapture") {
        println!("\n{text}");
    }
}

/// Whether the whole matrix was asked for.
pub fn full() -> bool {
    env::var_os("VPMU_FULL").is_some_and(|value| value == "1")
}

/// A trial for each `usual` pair of a kernel and a number of vCPUs. The whole matrix adds the rest
/// of `kernels`, on two vCPUs and one in turn, but on no fewer than `boot` has.
pub fn matrix(
    name: &str,
    boot: &Boot,
    kernels: &[&'static str],
    usual: &[(&'static str, u32)],
    test: impl Fn(Boot) -> Result<(), Failed> + Clone + Send + 'static,
) -> Vec<Trial> {
    let mut cells = usual.to_vec();
    for &kernel in kernels {
        if full() && usual.iter().all(|cell| cell.0 != kernel) {
            let turn = cells.last().map_or(2, |last| 3 - last.1);
            cells.push((kernel, turn.max(boot.cpus)));
        }
    }
    cells
        .into_iter()
        .map(|(kernel, cpus)| {
            let (boot, test) = (boot.clone().kernel(kernel).cpus(cpus), test.clone());
            Trial::test(format!("{name}::linux-{kernel}::{cpus}-vcpu"), move || {
                test(boot)
            })
        })
        .collect()
}

pub fn guest_tests() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("guest-tests")
}

/// The workload program, compiled for `arch`.
pub fn workload(arch: &str) -> Result<PathBuf, Failed> {
    static BUILT: LazyLock<Mutex<HashMap<String, PathBuf>>> = LazyLock::new(Mutex::default);
    let mut built = BUILT.lock().unwrap();
    if let Some(path) = built.get(arch) {
        return Ok(path.clone());
    }
    let sources = fs::read_dir(guest_tests().join("workload"))?.map(|entry| entry.unwrap().path());
    let output = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))?.into_temp_path();
    let compiler = format!("{arch}-linux-gnu-gcc");
    let status = Command::new(&compiler)
        .arg(format!(
            "@{}",
            guest_tests().join("workload/options").display()
        ))
        .args(["-Wall", "-Wextra", "-Werror", "-o"])
        .arg(&output)
        .args(sources.filter(|path| path.extension().is_some_and(|extension| extension == "c")))
        .status()
        .map_err(|error| format!("{compiler}: {error}; scripts/test installs it"))?;
    ensure!(status.success(), "{compiler} failed");
    let path = output.with_file_name(format!("workload-{arch}"));
    output.persist(&path)?;
    built.insert(arch.to_owned(), path.clone());
    Ok(path)
}

/// How to boot a guest.
#[derive(Clone)]
pub struct Boot {
    pub arch: &'static str,
    pub pmu: &'static str,
    pub kernel: String,
    pub cpus: u32,
    options: Vec<String>,
    wrapper: Vec<String>,
}

impl Boot {
    pub fn new(arch: &'static str, pmu: &'static str) -> Self {
        Self {
            arch,
            pmu,
            kernel: String::new(),
            cpus: 1,
            options: Vec::new(),
            wrapper: Vec::new(),
        }
    }

    pub fn kernel(self, kernel: &str) -> Self {
        Self {
            kernel: kernel.to_owned(),
            ..self
        }
    }

    pub fn cpus(self, cpus: u32) -> Self {
        Self { cpus, ..self }
    }

    /// Adds options of `vpmu run`.
    pub fn options<T: ToString>(mut self, options: impl IntoIterator<Item = T>) -> Self {
        self.options
            .extend(options.into_iter().map(|option| option.to_string()));
        self
    }

    /// Has `vpmu` started by a command that takes it as its last arguments.
    pub fn under<const N: usize>(self, command: [&str; N]) -> Self {
        let wrapper = command.map(String::from).into();
        Self { wrapper, ..self }
    }

    /// The command that runs a script, named from `guest-tests/`.
    pub fn command(
        &self,
        script: &str,
        arguments: &[impl AsRef<OsStr>],
    ) -> Result<Command, Failed> {
        let mut words = self.wrapper.iter().map(String::as_str).chain([VPMU]);
        let mut command = Command::new(words.next().unwrap_or(VPMU));
        command
            .args(words)
            .args([
                "run",
                "--arch",
                self.arch,
                "--pmu",
                self.pmu,
                "--cpus",
                &self.cpus.to_string(),
            ])
            .args([
                "--copy",
                &format!("{}:/guest-tests", guest_tests().display()),
            ])
            .args([
                "--copy",
                &format!("{}:/usr/bin/workload", workload(self.arch)?.display()),
            ])
            .args(&self.options);
        if !self.kernel.is_empty() {
            command.args(["--kernel", &self.kernel]);
        }
        if !self.options.iter().any(|option| option == "--timeout") {
            command.args(["--timeout", "900"]);
        }
        command
            .args(["--", "sh", &format!("/guest-tests/{script}")])
            .args(arguments)
            .stdin(Stdio::null());
        Ok(command)
    }

    /// Runs a script, whatever comes of it.
    pub fn attempt(&self, script: &str, arguments: &[&str]) -> Result<Run, Failed> {
        let report = tempfile::Builder::new().suffix(".json").tempfile()?;
        let boot = self
            .clone()
            .options([format!("--report={}", report.path().display())]);
        let output = boot.command(script, arguments)?.output()?;
        let mut run = Run {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
            report: serde_json::from_slice(&fs::read(report.path())?).unwrap_or_default(),
        };
        // The list is long, and would bury the rest in a failure's message.
        run.report
            .as_object_mut()
            .and_then(|report| report.remove("packages"));
        show(&format!("{}{}{}", run.stdout, run.stderr, run.report));
        Ok(run)
    }

    /// Runs a script, all of whose checks must pass, and which breaks no rule but those that it names.
    pub fn run(&self, script: &str, arguments: &[&str]) -> Result<Run, Failed> {
        let run = self.attempt(script, arguments)?;
        let passed = run.status == Some(0) && run.stdout.lines().any(|line| line == "finished");
        ensure!(
            passed,
            "exit status {:?}\n{}{}",
            run.status,
            run.stdout,
            run.stderr
        );
        let findings = run.report["findings"].as_array().into_iter().flatten();
        for finding in findings.filter(|finding| finding["severity"] == "error") {
            let mut named = run
                .stdout
                .lines()
                .filter_map(|line| line.strip_prefix("breaks "));
            ensure!(
                named.any(|rule| finding["rule"] == rule),
                "unexpected finding {finding}"
            );
        }
        Ok(run)
    }
}

/// What came of a boot.
pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub report: Value,
}

impl Run {
    /// Each number that the guest stated under `key`.
    pub fn facts(&self, key: &str) -> Vec<u64> {
        let prefix = format!("fact {key} ");
        self.stdout
            .lines()
            .filter_map(|line| line.strip_prefix(&prefix)?.trim().parse().ok())
            .collect()
    }

    /// The sum of [`Run::facts`].
    pub fn fact(&self, key: &str) -> u64 {
        self.facts(key).iter().sum()
    }

    /// The number at a JSON pointer in the report.
    pub fn reported(&self, pointer: &str) -> Result<u64, Failed> {
        let number = self.report.pointer(pointer).and_then(Value::as_u64);
        number.ok_or_else(|| format!("no {pointer} in {}", self.report).into())
    }

    /// The report gives `event` that provenance.
    pub fn expect_provenance(&self, event: &str, provenance: &str) -> Result<(), Failed> {
        let mut events = self.report["events"].as_array().into_iter().flatten();
        let listed = events.any(|used| used["name"] == event && used["provenance"] == provenance);
        ensure!(listed, "{event} is not {provenance} in {}", self.report);
        Ok(())
    }

    /// Each sample came from an interrupt of the device's, and few interrupts gave none.
    pub fn expect_interrupt_per_sample(&self) -> Result<(), Failed> {
        let (samples, delivered) = (
            self.fact("samples"),
            self.reported("/interrupts/delivered")?,
        );
        let accounted = samples > 0 && (samples..=samples + samples / 20 + 20).contains(&delivered);
        ensure!(accounted, "{samples} samples from {delivered} interrupts");
        Ok(())
    }
}

/// The sampling check must notice when `perf` has no hardware to sample with.
pub fn sampling_fails_without_a_pmu(arch: &'static str, event: &'static str) -> Trial {
    Trial::test(
        format!("{arch}::sampling_check_fails_without_a_pmu"),
        move || {
            let run = Boot::new(arch, "none").attempt("sample.sh", &[event])?;
            ensure!(
                run.status == Some(1) && run.stdout.contains("FAIL split-event"),
                "{}{}",
                run.stdout,
                run.stderr
            );
            ensure!(
                run.expect_interrupt_per_sample().is_err(),
                "no device, yet {}",
                run.report
            );
            Ok(())
        },
    )
}
