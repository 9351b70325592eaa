//! The `vpmu` command, driven as a user would drive it.

mod cache;
mod driver_tests;
mod guest;
mod lock;
mod mirror;
mod refusals;
mod root;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Far more than any step needs, even on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(300);

/// `vpmu` with these arguments and no input.
fn vpmu(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_vpmu"));
    command.args(arguments).stdin(Stdio::null());
    command
}

/// Runs `command`, which must exit with `status`.
#[track_caller]
fn exits(status: i32, command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert_eq!(
        output.status.code(),
        Some(status),
        "{command:?}: {}",
        text(&output.stderr)
    );
    output
}

/// Runs `command`, which must exit 125 with a message that has all of `words`.
#[track_caller]
fn refuses(command: &mut Command, words: &[&str]) {
    let message = text(&exits(125, command).stderr);
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_slice(&exits(0, command).stdout).unwrap()
}

/// The path that `vpmu fetch` gives under `key` for the default guest of `arch`.
fn fetched(arch: &str, key: &str) -> String {
    let paths = json(&mut vpmu(&[
        "fetch", "--json", "--pmu", "none", "--arch", arch,
    ]));
    paths[key].as_str().unwrap().to_owned()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Writes a program into `folder` that claims to be this version of QEMU.
fn fake_qemu(folder: &Path, version: &str) -> PathBuf {
    let path = folder.join("qemu");
    fs::write(
        &path,
        format!("#!/bin/sh\necho QEMU emulator version {version}\n"),
    )
    .unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    // Another test's child may hold the file open for writing until it calls exec.
    wait_until("the script can run", || {
        Command::new(&path).output().is_ok()
    });
    path
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

#[track_caller]
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn list_gives_profiles_and_the_provenance_of_events() {
    let has = |list: Value, key: &str, value: &str| {
        list.as_array()
            .unwrap()
            .iter()
            .find(|row| row[key] == value)
            .cloned()
    };
    let profile = has(
        json(&mut vpmu(&["list", "profiles", "--json"])),
        "name",
        "amd-zen4",
    );
    assert_eq!(profile.unwrap()["arch"], "x86_64");
    let event = has(
        json(&mut vpmu(&[
            "list", "events", "--json", "--pmu", "amd-zen2",
        ])),
        "name",
        "instructions",
    );
    assert_eq!(event.unwrap()["provenance"], "exact");
}

#[test]
fn qemu_takes_what_qemu_args_prints_from_an_awkward_cache() {
    let folder = tempfile::tempdir().unwrap();
    let mut ask = vpmu(&["qemu-args", "--pmu", "amd-zen2"]);
    let arguments =
        text(&exits(0, ask.env("VPMU_CACHE_DIR", folder.path().join("a,b 'é'"))).stdout);
    assert!(arguments.contains("-plugin "), "{arguments}");
    let script =
        format!("echo quit | \"$0\" -nodefaults -display none -S -monitor stdio {arguments}");
    exits(
        0,
        Command::new("sh").args(["-c", &script, &fetched("x86_64", "qemu")]),
    );
}

#[test]
fn doctor_says_how_to_get_what_is_missing() {
    let report = text(&exits(0, vpmu(&["doctor"]).env("PATH", "/nonexistent")).stdout);
    for advice in [
        "install the package gpgv",
        "apt-get install gcc-s390x-linux-gnu",
        "apt-get install bc bison",
    ] {
        assert!(report.contains(advice), "{report}");
    }
}

#[test]
fn bash_completes_commands_and_options() {
    let script = text(&exits(0, &mut vpmu(&["completions", "bash"])).stdout);
    assert!(!script.contains("nested-rig"));
    for (before, start, word) in [("", "rec", "record"), ("stat", "--base", "--baseline")] {
        let ask = format!(
            "COMP_WORDS=(vpmu {before} {start}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _vpmu vpmu {start} {before}; echo ${{COMPREPLY[*]}}"
        );
        let mut file = tempfile::NamedTempFile::new().unwrap();
        std::io::Write::write_all(&mut file, [&script[..], &ask].concat().as_bytes()).unwrap();
        let output = exits(0, Command::new("bash").arg(file.path()));
        assert_eq!(text(&output.stdout).trim(), word);
    }
}

#[test]
fn the_manual_has_each_command_and_runs_options_once() {
    let page = text(&exits(0, &mut vpmu(&["man"])).stdout);
    for part in [
        r#".SH "vpmu record""#,
        r"\fB\-\-call\-graph",
        r"\fB\-\-offline",
    ] {
        assert_eq!(page.matches(part).count(), 1, "{part} in {page}");
    }
}
