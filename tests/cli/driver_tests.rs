//! `vpmu test`, `vpmu kconfig`, and the options for a kernel developer's own builds.

use std::fs;

use crate::{exits, fetched, refuses, text, vpmu};

#[test]
fn a_failing_script_is_told_with_its_command_and_may_be_expected() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, contents: &str| fs::write(folder.path().join(name), contents).unwrap();
    write(
        "my test",
        "workload loop 9 && printf 'FAIL <odd> \\033[2J\\n'\n",
    );
    write("known", "\u{feff}# note\r\nscript <odd>\r\n");
    let test = |status, more: &str| {
        let mut command = vpmu(&["test", "--pmu=amd-zen2", "--script", "my test", more]);
        text(&exits(status, command.current_dir(&folder)).stdout)
    };

    let output = test(1, "--junit=out.xml");
    assert!(
        output.starts_with("FAIL  script: <odd> \\u{1b}[2J\n"),
        "{output}"
    );
    assert!(
        output.contains("reproduce: vpmu test '--script=my test' --pmu=amd-zen2\n"),
        "{output}"
    );
    let junit = fs::read_to_string(folder.path().join("out.xml")).unwrap();
    assert!(
        junit.contains("<failure message=\"&lt;odd&gt;") && !junit.contains('\x1b'),
        "{junit}"
    );
    assert!(test(0, "--expect=known").starts_with("known script"));
}

#[test]
fn a_stock_kernels_bug_fails_with_the_rules_name() {
    let output = exits(
        1,
        &mut vpmu(&["test", "throttle", "--pmu=s390-z15", "--kernel=6.1"]),
    );
    let output = text(&output.stdout);
    let named =
        |line: &str| line.starts_with("FAIL") && line.contains("s390.interval-out-of-range");
    assert!(output.lines().any(named), "{output}");
}

#[test]
fn a_kernel_that_cannot_be_tested_exits_125() {
    let folder = tempfile::tempdir().unwrap();
    let test = || {
        vpmu(&[
            "test",
            "amd_core",
            "--pmu=amd-zen4",
            "--kernel",
            folder.path().to_str().unwrap(),
        ])
    };
    refuses(&mut test(), &["not a kernel's build folder"]);
    fs::write(
        folder.path().join(".config"),
        "CONFIG_X86_64=y\n# CONFIG_CPU_SUP_AMD is not set\n",
    )
    .unwrap();
    refuses(&mut test(), &["not built yet"]);
    fs::create_dir_all(folder.path().join("arch/x86/boot")).unwrap();
    fs::copy(
        fetched("x86_64", "kernel"),
        folder.path().join("arch/x86/boot/bzImage"),
    )
    .unwrap();
    refuses(&mut test(), &["lacks the driver"]);
    refuses(
        &mut vpmu(&[
            "test",
            "amd_core",
            "--pmu=amd-zen4",
            "--append=rdinit=/nothing",
        ]),
        &["--pmu none too"],
    );
    refuses(
        &mut vpmu(&["test", "nonsense", "--pmu=amd-zen4"]),
        &["nonsense", "amd_core"],
    );
}

#[test]
fn a_test_whose_driver_the_kernel_predates_is_skipped() {
    let arguments = ["test", "near-saturation", "--pmu=amd-zen4", "--kernel=6.1"];
    let output = text(&exits(125, &mut vpmu(&arguments)).stdout);
    assert!(
        output.starts_with("skip  faults/near-saturation"),
        "{output}"
    );
}

#[test]
fn kconfig_has_the_profiles_drivers_and_no_others() {
    let fragment = text(&exits(0, &mut vpmu(&["kconfig", "--pmu=amd-zen2"])).stdout);
    assert!(fragment.contains("CONFIG_PERF_EVENTS_AMD_UNCORE=y\n") && !fragment.contains("INTEL"));
}

#[test]
fn the_users_own_perf_runs_with_this_hosts_libraries() {
    let output = exits(
        0,
        &mut vpmu(&[
            "run",
            "--perf",
            env!("CARGO_BIN_EXE_vpmu"),
            "perf",
            "--version",
        ]),
    );
    assert!(text(&output.stdout).starts_with("vpmu "));
}

#[test]
fn perf_uses_its_usual_file_although_the_streams_are_pipes() {
    let script = "perf record -q -B -N -e cycles true && perf evlist && perf record -q -B -N true | head -c 8";
    let output = text(&exits(0, &mut vpmu(&["run", "sh", "-c", script])).stdout);
    assert!(
        output.starts_with("cycles\n") && output.ends_with("PERFILE2"),
        "{output}"
    );
}
