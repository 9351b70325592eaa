//! Real guests under TCG: what goes in, what comes out, and how runs end.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tar::EntryType;

use crate::{PATIENCE, exits, fetched, refuses, signal, text, vpmu, wait_until};

/// `vpmu run` without a PMU, for `arch`.
fn run(arch: &str) -> Command {
    vpmu(&[
        "run",
        "--pmu",
        "none",
        "--arch",
        arch,
        "--timeout",
        &PATIENCE.as_secs().to_string(),
    ])
}

/// An x86-64 guest whose streams are UARTs, as they are for any kernel file.
fn run_on_uarts() -> Command {
    let mut command = run("x86_64");
    command.args(["--kernel", &fetched("x86_64", "vmlinux")]);
    command
}

/// Every byte value, in an order that does not repeat soon.
fn binary(size: u32) -> Vec<u8> {
    (0..size)
        .map(|index| index.wrapping_mul(0x9e37_79b1).to_be_bytes()[0])
        .collect()
}

fn assert_streams_are_exact(command: &mut Command, size: u32) {
    let (data, input) = (binary(size), tempfile::NamedTempFile::new().unwrap());
    fs::write(&input, &data).unwrap();
    // The job in the background keeps the outputs open, and must not hold the run up.
    command.args(["--", "sh", "-c", "sleep 9999 & tee /dev/stderr; exit 7"]);
    let output = exits(7, command.stdin(File::open(&input).unwrap()));
    assert!(output.stdout == data, "standard output differs");
    assert!(output.stderr == data, "standard error differs");
}

#[test]
fn binary_data_survives_virtio_on_every_architecture() {
    for arch in ["x86_64", "aarch64", "s390x"] {
        assert_streams_are_exact(&mut run(arch), 3_000_000);
    }
}

#[test]
fn binary_data_survives_virtio_from_modules() {
    assert_streams_are_exact(
        run("x86_64").args(["--kernel", "6.1", "--cpus", "2"]),
        100_000,
    );
}

#[test]
fn binary_data_survives_uarts() {
    assert_streams_are_exact(&mut run_on_uarts(), 100_000);
}

#[test]
fn arguments_and_variables_arrive_unchanged() {
    let every_byte: Vec<u8> = (1..=255).collect();
    let words = [
        "a b",
        "a,b",
        "it's \"so\"",
        "é ñ 日本",
        "",
        "$HOME `id` \\ *",
        "two\nlines",
        "--cpus",
    ];
    let words = [&words.map(str::as_bytes)[..], &[&every_byte]].concat();
    let mut command = run("x86_64");
    command.args([
        "--env",
        "name=x 'y', é=$z",
        "--",
        "sh",
        "-c",
        r#"printf '%s\0' "$@" "$name""#,
        "sh",
    ]);
    let output = exits(
        0,
        command.args(words.iter().map(|word| OsStr::from_bytes(word))),
    );
    assert_eq!(
        output.stdout,
        [&words.join(&0)[..], "\0x 'y', é=$z\0".as_bytes()].concat()
    );
    assert_eq!(text(&output.stderr), "");
}

#[test]
fn awkward_paths_work_in_every_option() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path().join("a b,c 'd' \"é\":x");
    fs::create_dir_all(folder.join("tree/sub, é")).unwrap();
    fs::write(folder.join("tree/sub, é/f 'g'"), binary(5000)).unwrap();
    fs::write(folder.join("one: é"), "one").unwrap();
    fs::write(folder.join("profile.toml"), "extends = \"amd-zen2\"\n").unwrap();
    symlink(fetched("x86_64", "vmlinux"), folder.join("kernel")).unwrap();

    let mut command = vpmu(&["run", "--timeout", &PATIENCE.as_secs().to_string()]);
    for (option, name) in [
        ("--pmu", "profile.toml"),
        ("--kernel", "kernel"),
        ("--copy", "tree"),
        ("--copy", "one: é:/bin/deep er/"),
        ("--out", "out"),
        ("--console", "console"),
        ("--report", "report.json"),
    ] {
        command.arg(option).arg(folder.join(name));
    }
    let script = "cp -r tree '/usr/bin/deep er/one: é' /out && perf stat -e instructions,r1ff true";
    let output = exits(
        0,
        command.args(["--append", "marker=é", "--", "sh", "-c", script]),
    );

    assert_eq!(
        fs::read(folder.join("out/tree/sub, é/f 'g'")).unwrap(),
        binary(5000)
    );
    assert_eq!(fs::read(folder.join("out/one: é")).unwrap(), b"one");
    let console = text(&fs::read(folder.join("console")).unwrap());
    assert!(
        console.contains("Linux version") && console.contains("marker=é"),
        "{console}"
    );
    let report: Value =
        serde_json::from_slice(&fs::read(folder.join("report.json")).unwrap()).unwrap();
    let lists = |key: &str, name: &str| {
        report[key]
            .as_array()
            .unwrap()
            .iter()
            .any(|row| row["name"] == name)
    };
    assert!(
        lists("packages", "linux-perf") && lists("events", "instructions"),
        "{report}"
    );
    assert_eq!(report["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(report["findings"], Value::Array(Vec::new()));
    assert_eq!(
        text(&output.stderr).matches("stood still: r").count(),
        1,
        "{}",
        text(&output.stderr)
    );
}

#[test]
fn packages_modules_and_an_initrd_add_to_the_guest() {
    // Like a distribution's, this archive has a real /lib, and its length is no multiple of four.
    let member = |name, mode, data: &'static [u8]| {
        (
            cpio::NewcBuilder::new(name).mode(mode),
            std::io::Cursor::new(data),
        )
    };
    let members = [
        member("lib", 0o040_755, b""),
        member("lib/extra", 0o100_644, b"from the initrd\n"),
    ];
    let mut initrd = tempfile::NamedTempFile::new().unwrap();
    cpio::write_cpio(members.into_iter(), &mut initrd).unwrap();
    initrd.write_all(&[0]).unwrap();

    let mut command = run("x86_64");
    command
        .args(["--package", "xz-utils", "--module", "kvm-amd", "--initrd"])
        .arg(initrd.path());
    let script = "xz --version && modprobe msr && ls /dev/kvm /dev/cpu/0/msr && cat /lib/extra";
    let output = text(&exits(0, command.args(["--", "sh", "-c", script])).stdout);
    assert!(
        output.contains("XZ Utils") && output.contains("from the initrd"),
        "{output}"
    );
}

/// A tar member whose name and link target are taken as they are.
fn tar_member(kind: EntryType, name: &str, target: &str) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o4755);
    header.set_size(0);
    header.set_cksum();
    header.as_bytes().to_vec()
}

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| text(entry.unwrap().file_name().as_bytes()))
        .collect();
    names.sort();
    names
}

#[test]
fn a_hostile_archive_cannot_leave_the_out_folder() {
    let folder = tempfile::tempdir().unwrap();
    let (out, outside) = (folder.path().join("out"), folder.path().join("outside"));
    fs::create_dir_all(&out).unwrap();
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("victim"), "untouched").unwrap();
    symlink(&outside, out.join("old-folder-link")).unwrap();
    symlink(outside.join("victim"), out.join("old-file-link")).unwrap();

    let absolute = outside.to_str().unwrap();
    let members = [
        (EntryType::Regular, "../outside/dots", ""),
        (EntryType::Regular, &format!("{absolute}/absolute"), ""),
        (EntryType::Directory, "../outside/folder", ""),
        (EntryType::Symlink, "up", "../outside"),
        (EntryType::Regular, "up/through", ""),
        (EntryType::Symlink, "root", absolute),
        (EntryType::Link, "hard", "../outside/victim"),
        (EntryType::Link, "hard", "old-file-link"),
        (EntryType::Link, "hard", "old-folder-link/victim"),
        (EntryType::Regular, "old-folder-link/victim", ""),
        (EntryType::Regular, "old-file-link", ""),
        (EntryType::Fifo, "fifo", ""),
        (EntryType::Regular, "good", ""),
        (EntryType::Symlink, "good-link", "good"),
        (EntryType::Link, "good-twin", "good"),
    ];
    let archive = members
        .map(|(kind, name, target)| tar_member(kind, name, target))
        .concat();
    fs::write(
        folder.path().join("evil"),
        [b"exit 0\n", &archive[..], &[0; 1024]].concat(),
    )
    .unwrap();

    // Once its input has ended, the guest speaks on the control port itself.
    let mut command = run_on_uarts();
    command.current_dir(&folder).args([
        "--copy",
        "evil",
        "--out",
        "out",
        "--",
        "sh",
        "-c",
        "cat; cat evil >/dev/ttyS3",
    ]);
    let notes = text(&exits(0, &mut command).stderr);

    assert!(notes.contains("../outside/dots"), "{notes}");
    assert_eq!(names(folder.path()), ["evil", "out", "outside"]);
    assert_eq!(names(&outside), ["victim"]);
    assert_eq!(fs::read(outside.join("victim")).unwrap(), b"untouched");
    assert_eq!(
        names(&out),
        [
            "good",
            "good-link",
            "good-twin",
            "old-file-link",
            "old-folder-link",
            "up"
        ]
    );
    assert!(!out.join("up").is_symlink());
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&out.join("good").metadata().unwrap()) & 0o7000,
        0
    );
}

#[test]
fn a_hang_exits_124() {
    let output = exits(
        124,
        &mut vpmu(&["run", "--timeout", "4", "--", "sleep", "9999"]),
    );
    assert!(text(&output.stderr).contains("--timeout"));
}

#[test]
fn a_panic_exits_123_and_is_shown_on_every_architecture() {
    for arch in ["x86_64", "aarch64", "s390x"] {
        let output = exits(
            123,
            run(arch).args(["--", "sh", "-c", "echo c >/proc/sysrq-trigger"]),
        );
        assert!(
            text(&output.stderr).contains("Kernel panic - not syncing: sysrq"),
            "{arch}"
        );
    }
}

#[test]
fn a_warning_is_shown_escaped_and_leaves_the_status_alone() {
    let script = r"printf '<4>WARNING: \033[2J here\n' >/dev/kmsg; exec nonesuch";
    let notes = text(&exits(127, run("aarch64").args(["--", "sh", "-c", script])).stderr);
    assert!(
        notes.contains(r"WARNING: \u{1b}[2J here") && !notes.contains('\x1b'),
        "{notes}"
    );
}

#[test]
fn a_guest_that_powers_off_early_exits_125() {
    refuses(
        run("aarch64").args(["--", "poweroff", "-f"]),
        &["stopped before the command ended"],
    );
}

/// Starts a guest in a process group of its own, and returns once its command runs.
fn start_chatty_guest() -> (Child, impl Read) {
    let mut command = run("aarch64");
    command.args(["--", "sh", "-c", "while echo running; do sleep 0.1; done"]);
    let mut child = command
        .process_group(0)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    let mut line = String::new();
    output.read_line(&mut line).unwrap();
    assert_eq!(line, "running\n");
    assert_eq!(group_size(&child), 2, "vpmu and QEMU");
    (child, output)
}

/// How many live processes are in the group that `leader` started.
fn group_size(leader: &Child) -> usize {
    let stats = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| fs::read_to_string(entry.ok()?.path().join("stat")).ok());
    let in_group = |stat: &String| {
        let fields: Vec<_> = stat.rsplit(") ").next().unwrap().split(' ').collect();
        fields[0] != "Z" && fields.get(2) == Some(&&*leader.id().to_string())
    };
    stats.filter(in_group).count()
}

#[test]
fn ctrl_c_leaves_no_process() {
    let (mut child, _output) = start_chatty_guest();
    kill_process_group(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::INT.as_raw()));
    assert_eq!(group_size(&child), 0);
}

#[test]
fn qemu_does_not_outlive_a_killed_vpmu() {
    let (mut child, _output) = start_chatty_guest();
    signal(&child, Signal::KILL);
    child.wait().unwrap();
    wait_until("QEMU has gone", || group_size(&child) == 0);
}

#[test]
fn a_closed_output_ends_the_run() {
    let (mut child, output) = start_chatty_guest();
    drop(output);
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::PIPE.as_raw()));
    assert_eq!(group_size(&child), 0);
}

#[test]
fn a_terminal_without_a_command_gets_a_shell() {
    let line = format!("\"$VPMU\" run --pmu none --timeout {}", PATIENCE.as_secs());
    let mut terminal = Command::new("script");
    terminal
        .args(["--quiet", "--return", "--command", &line, "/dev/null"])
        .env("VPMU", env!("CARGO_BIN_EXE_vpmu"));
    let mut terminal = terminal
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut keys, mut screen) = (
        terminal.stdin.take().unwrap(),
        BufReader::new(terminal.stdout.take().unwrap()),
    );
    let mut shown = Vec::new();
    while !shown.ends_with(b"/work #") {
        assert_ne!(
            screen.read_until(b'#', &mut shown).unwrap(),
            0,
            "no prompt in: {}",
            text(&shown)
        );
    }
    keys.write_all(b"test -t 0 && echo >/dev/tty && exit $((6 * 7))\n")
        .unwrap();
    assert_eq!(terminal.wait().unwrap().code(), Some(42));
}
