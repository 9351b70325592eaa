//! Bad input exits 125, with a message that names the cause.

use std::fs;

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::{fake_qemu, fetched, refuses, vpmu};

#[test]
fn an_unknown_profile_gets_the_nearest_name() {
    refuses(
        &mut vpmu(&["run", "--pmu", "amd-zn4", "true"]),
        &["amd-zn4", "did you mean amd-zen4"],
    );
}

#[test]
fn a_bad_profile_file_gets_its_line_and_key() {
    let folder = tempfile::tempdir().unwrap();
    for (last_line, key) in [
        ("counters = 99", "counters"),
        ("countres = 4", "countres"),
        ("counters = ", ""),
    ] {
        let profile = format!("extends = \"amd-zen4\"\n[x86.amd_core]\n{last_line}\n");
        fs::write(folder.path().join("mine.toml"), profile).unwrap();
        refuses(
            vpmu(&["run", "--pmu", "mine.toml", "true"]).current_dir(&folder),
            &["mine.toml", "line 3", key],
        );
    }
}

#[test]
fn a_file_that_is_no_kernel_is_named() {
    for file in [file!(), "/dev/null", env!("CARGO_BIN_EXE_vpmu")] {
        refuses(
            &mut vpmu(&["run", "--kernel", file, "true"]),
            &[file, "not a Linux kernel"],
        );
    }
    refuses(
        &mut vpmu(&["run", "--kernel", "5.4", "true"]),
        &["5.4", "6.1, 6.12"],
    );
}

#[test]
fn a_kernel_for_another_architecture_names_both() {
    for (built, key, guest) in [
        ("x86_64", "kernel", "aarch64"),
        ("x86_64", "vmlinux", "s390x"),
        ("aarch64", "kernel", "x86_64"),
        ("s390x", "kernel", "x86_64"),
    ] {
        let mut run = vpmu(&[
            "run",
            "--pmu",
            "none",
            "--arch",
            guest,
            "--kernel",
            &fetched(built, key),
            "true",
        ]);
        refuses(&mut run, &[&format!("a kernel for {built}"), guest]);
    }
}

#[test]
fn a_qemu_that_is_too_old_names_both_versions() {
    let folder = tempfile::tempdir().unwrap();
    refuses(
        vpmu(&["run", "--qemu"]).arg(fake_qemu(folder.path(), "10.2.1")),
        &["QEMU 10.2", "too old", "11.1"],
    );
}

#[test]
fn bad_options_are_named() {
    for (options, word) in [
        (&["--cpus", "0"][..], "--cpus"),
        (&["--memory", "lots"], "--memory"),
        (&["--memory", "64m"], "too small"),
        (&["--memory", "536870912"], "up to 512G"),
        (&["--cpus", "65"], "--cpus"),
        (&["--timeout", "0"], "--timeout"),
        (&["--env", "A B=c"], "NAME=VALUE"),
        (&["--copy", "/nonexistent:/x"], "no such file"),
        (&["--initrd", "/nonexistent"], "--initrd"),
        (&["--initrd", file!()], "could not unpack"),
        (&["--report", "/nonexistent/report.json"], "--report"),
        (&["--package", "../x"], "--package"),
        (&["--module", "nonesuch"], "no module"),
        (&["--append", &"x".repeat(2000)], "--append"),
        (&["--pmu", "amd-zen4", "--arch", "s390x"], "--arch"),
        (&["--pmu", "host", "--accel", "tcg"], "needs KVM"),
        (&["--qemu-arg", "-nonesuch"], "-nonesuch: invalid option"),
    ] {
        refuses(vpmu(&["run"]).args(options).arg("true"), &[word]);
    }
}

#[test]
fn a_file_that_is_endless_huge_or_utf_16_is_refused_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    mkfifoat(CWD, path("fifo"), Mode::RWXU).unwrap();
    let huge = fs::File::create(path("huge")).unwrap();
    huge.set_len(1 << 32).unwrap();
    fs::write(path("wide"), b"\xff\xfe{\0}\0").unwrap();
    for (line, if_huge, if_wide) in [
        ("run --pmu FILE true", "limit of 1 MiB", "UTF-16"),
        ("run --lock FILE true", "limit of 16 MiB", "UTF-16"),
        ("stat --baseline FILE true", "limit of 16 MiB", "UTF-16"),
        ("test --expect FILE", "limit of 1 MiB", "UTF-16"),
        ("test --script FILE", "limit of 16 MiB", "byte-order mark"),
        ("run --perf FILE true", "limit of 1024 MiB", "compiled"),
        ("run --initrd FILE true", "limit of 1024 MiB", ""),
        ("run --copy FILE true", "at most 1 GiB", ""),
        ("run --kernel FILE true", "not a Linux kernel", ""),
    ] {
        let files = [
            ("/dev/zero", "file"),
            ("./fifo", "fifo"),
            ("./huge", if_huge),
            ("./wide", if_wide),
        ];
        for (file, words) in files.into_iter().filter(|(_, words)| !words.is_empty()) {
            let line = line.replace("FILE", file);
            let line: Vec<_> = line.split(' ').collect();
            refuses(vpmu(&line).current_dir(&folder), &[file, words]);
        }
    }
}

#[test]
fn names_in_another_letter_case_get_as_far_as_the_usual_ones() {
    let cache = tempfile::tempdir().unwrap();
    for line in [
        "run --pmu AMD-Zen4 --arch X86_64 --accel TCG --kernel Latest --memory 512m",
        "run --fault Lost-PMI --break-on X86.Reserved-Bits --gdb 1 --package XZ-Utils",
        "stat -e Instructions:U,l1-dcache-LOADS,RC0,Page-Faults",
        "record -e CYCLES --call-graph DWARF -o a.SVG",
    ] {
        let mut command = vpmu(&line.split(' ').collect::<Vec<_>>());
        command.args(["--offline", "true"]).current_dir(&cache);
        refuses(
            command.env("VPMU_CACHE_DIR", cache.path()),
            &["--offline forbids"],
        );
    }
}

#[test]
fn a_rule_that_is_unknown_or_does_not_fit_gets_the_profiles_rules() {
    for (rule, problem) in [
        ("s390.bad", "unknown rule"),
        ("x86.reserved-bits", "does not fit"),
    ] {
        refuses(
            &mut vpmu(&["run", "--pmu=s390-z15", "--break-on", rule, "true"]),
            &[
                rule,
                problem,
                "s390.partial-sdb-reset, s390.interval-out-of-range, s390.bad-sdbt",
            ],
        );
    }
    refuses(
        &mut vpmu(&["run", "--pmu=s390-z15", "--break-on=s390.bad-sdbt", "true"]),
        &["needs --gdb"],
    );
}

#[test]
fn a_back_end_refuses_the_debugging_options_that_it_cannot_honour() {
    for (option, name) in [("--gdb=1234", "--gdb"), ("--trace=/dev/null", "--trace")] {
        refuses(
            &mut vpmu(&["run", "--accel=nested-kvm", option, "true"]),
            &[name],
        );
    }
}

#[test]
fn stat_and_record_refuse_what_they_cannot_measure_before_a_boot() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("folder.svg")).unwrap();
    fs::write(folder.path().join("report.json"), r#"{"version": "0.1.0"}"#).unwrap();
    for (line, words) in [
        ("stat", "COMMAND"),
        ("stat -e instrucions true", "did you mean instructions"),
        ("stat -e cycles:x true", "unknown event"),
        ("stat -e r1234 true", "no event r1234"),
        ("stat --limit 1 true", "--baseline"),
        ("stat --baseline report.json --limit NaN true", "--limit"),
        ("stat --baseline report.json true", "vpmu-stat/1"),
        ("record -o a.png true", ".svg, .folded or .data"),
        ("record -o none/a.svg true", "does not exist"),
        ("record -o folder.svg true", "no regular file"),
        ("record -o a.svg -c 0 true", "--count"),
        ("record -o a.svg -e nonesuch true", "unknown event"),
        ("record -o a.svg -e branch-misses true", "unavailable"),
        ("record -o a.svg --pmu none true", "unavailable"),
        ("record -o a.svg --call-graph lbr true", "expected dwarf"),
        (
            "record -o a.svg --pmu s390-z15 --call-graph fp true",
            "no call stacks",
        ),
    ] {
        let line: Vec<_> = line.split(' ').collect();
        refuses(vpmu(&line).current_dir(&folder), &[words]);
    }
}
