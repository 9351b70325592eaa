//! Each fault against a stock driver, judged by the fault's own declaration, and `--deterministic`.

use std::collections::HashSet;
use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use libtest_mimic::{Failed, Trial};
use vpmu::fault::{Case, FAULTS};
use vpmu::profile::Profile;

use crate::harness::{Boot, VPMU, ensure, full, show};

const GUESTS: [(&str, &str, &str); 10] = [
    ("x86_64", "amd-zen2", "6.1"),
    ("x86_64", "amd-zen4", "6.12"),
    ("x86_64", "amd-zen4", "latest"),
    ("x86_64", "intel-arch", "6.1"),
    ("x86_64", "intel-arch", "6.12"),
    ("aarch64", "arm-pmuv3", "6.12"),
    ("aarch64", "arm-pmuv3", "latest"),
    ("aarch64", "apple-m1", "6.12"),
    ("s390x", "s390-z15", "6.1"),
    ("s390x", "s390-z15", "6.12"),
];

/// The trials that run by default, on 6.12: one for each architecture.
const USUAL: [(&str, &str); 3] = [
    ("amd-zen4", "reserved-status"),
    ("arm-pmuv3", "spurious-pmi"),
    ("s390-z15", "sample-loss"),
];

/// The MD5 digest of "input".
const INPUT_DIGEST: &str = "a43c1b0aa53a0c908810c06ab1ff3967";

fn declared(boot: Boot, case: &Case) -> Boot {
    let variables = case.environment().into_iter();
    boot.options(variables.map(|variable| format!("--env={variable}")))
}

fn driver_copes(boot: Boot, fault: &str, case: &Case) -> Result<(), Failed> {
    let run = declared(boot.options(["--fault", fault]), case).run(case.script, &[])?;
    let strikes = run.reported(&format!("/faults/{fault}"))?;
    ensure!(strikes > 0, "the fault never struck");
    let findings = run.report["findings"].as_array().into_iter().flatten();
    for finding in findings.filter(|finding| finding["severity"] == "error") {
        let expected = case.findings.iter().any(|rule| finding["rule"] == *rule);
        ensure!(expected, "undeclared finding {finding}");
    }
    Ok(())
}

/// All that a deterministic run under `fault` prints and reports. Its input and the reading of its
/// output both wait for `delay`.
fn transcript(boot: &Boot, fault: &str, seed: u64, delay: Duration) -> Result<String, Failed> {
    let report = tempfile::Builder::new().suffix(".json").tempfile()?;
    let boot = boot.clone().options([
        "--deterministic".to_owned(),
        format!("--fault={fault}"),
        format!("--seed={seed}"),
        format!("--report={}", report.path().display()),
    ]);
    let mut child = (boot.command("faults/deterministic.sh", &[""; 0])?)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut stdin = child.stdin.take().expect("it is piped");
    thread::sleep(delay / 10);
    stdin.write_all(b"input")?;
    drop(stdin);
    thread::sleep(delay);
    let output = child.wait_with_output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "{}", text.trim_start());
    ensure!(text.contains(INPUT_DIGEST), "the input did not arrive");
    Ok(text.into_owned() + &fs::read_to_string(report.path())?)
}

fn the_seed_decides_the_run(boot: &Boot, fault: &str) -> Result<(), Failed> {
    let first = transcript(boot, fault, 1, Duration::ZERO)?;
    show(first.split_once("finished").unwrap_or_default().1);
    let has_finding = boot.arch != "x86_64" || first.contains("x86.reserved-bits");
    ensure!(has_finding, "the report has no finding to repeat");
    for run in 1..if full() { 10 } else { 2 } {
        let again = transcript(
            boot,
            fault,
            1,
            Duration::from_secs(u64::from(run == 1) * 10),
        )?;
        let difference = first.lines().zip(again.lines()).find(|(a, b)| a != b);
        ensure!(again == first, "run {run} differs: {difference:?}");
    }
    if full() {
        let other = transcript(boot, fault, 2, Duration::ZERO)?;
        for key in ["entropy ", "counts "] {
            let [a, b] = [&first, &other].map(|text| text.lines().find(|l| l.starts_with(key)));
            ensure!(a != b, "another seed also gives {a:?}");
        }
    }
    Ok(())
}

/// A script that passed without its fault would show nothing of the driver's path.
fn script_needs_the_fault(boot: Boot, case: &Case) -> Result<(), Failed> {
    let run = declared(boot, case).attempt(case.script, &[])?;
    ensure!(run.stdout.contains("FAIL "), "{}{}", run.stdout, run.stderr);
    Ok(())
}

/// Linux 6.1 sets its window for late NMIs only if the processor has the extended counters.
fn late_pmi_finds_the_missing_nmi_window() -> Result<(), Failed> {
    let fault = FAULTS.iter().find(|fault| fault.name == "late-pmi");
    let case = &fault.ok_or("no such fault")?.cases[0];
    let options = ["--set=x86.amd_core.counters=4", "--fault=late-pmi"];
    let boot = declared(Boot::new("x86_64", "amd-zen2").options(options), case);
    let old = boot.clone().kernel("6.1").attempt(case.script, &[])?;
    let caught = old.stdout.contains("FAIL strays-are-claimed");
    ensure!(caught, "{}{}", old.stdout, old.stderr);
    boot.kernel("6.12").run(case.script, &[]).map(drop)
}

fn what_cannot_be_honoured_exits_125() -> Result<(), Failed> {
    for (options, reason) in [
        ("--pmu amd-zen4 --fault late", "fit are late-pmi, spurious"),
        ("--pmu s390-z15 --fault skid", "fit are late-alert, sample"),
        ("--pmu amd-zen4 --fault skid=x", "must be a number from 1"),
        ("--pmu amd-zen4 --accel kvm --fault skid", "--accel tcg"),
        ("--accel nested-kvm --deterministic", "--accel tcg"),
        ("--deterministic --cpus 2", "--cpus 1"),
    ] {
        let arguments = format!("run {options} -- true");
        let output = Command::new(VPMU).args(arguments.split(' ')).output()?;
        let message = String::from_utf8_lossy(&output.stderr);
        let refused = output.status.code() == Some(125) && message.contains(reason);
        ensure!(refused, "{options}: {message}");
    }
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![Trial::test(
        "faults::what_cannot_be_honoured_exits_125",
        what_cannot_be_honoured_exits_125,
    )];
    let mut controlled = HashSet::new();
    for (arch, pmu, kernel) in GUESTS {
        let profile = Profile::load(pmu, &[]).expect("it is built in");
        let boot = move || Boot::new(arch, pmu).kernel(kernel);
        for fault in FAULTS {
            if !(full() || kernel == "6.12" && USUAL.contains(&(pmu, fault.name))) {
                continue;
            }
            for case in fault.cases_for(&profile) {
                let name = format!("{pmu}::linux-{kernel}::{}::{}", fault.name, case.script);
                trials.push(Trial::test(format!("faults::{name}"), move || {
                    driver_copes(boot(), fault.name, case)
                }));
                if full() && controlled.insert(fault.name) {
                    trials.push(Trial::test(format!("faults::without::{name}"), move || {
                        script_needs_the_fault(boot(), case)
                    }));
                }
            }
        }
    }
    let deterministic = [
        ("aarch64", "arm-pmuv3", "skid"),
        ("x86_64", "amd-zen4", "skid"),
        ("s390x", "s390-z15", "invalid-entry=80"),
    ];
    for (arch, pmu, fault) in deterministic.into_iter().take(if full() { 3 } else { 1 }) {
        trials.push(Trial::test(format!("deterministic::{pmu}"), move || {
            the_seed_decides_the_run(&Boot::new(arch, pmu), fault)
        }));
    }
    trials.extend(full().then(|| {
        Trial::test(
            "faults::late_pmi_finds_the_missing_nmi_window",
            late_pmi_finds_the_missing_nmi_window,
        )
    }));
    trials
}
