//! Long runs, after which the host holds no more than it did and the books balance. They exist only
//! under `scripts/soak`, which sets `VPMU_SOAK` to `MINUTES PROFILE [ACCEL]...`.

use std::collections::BTreeSet;
use std::{env, fs};

use libtest_mimic::{Failed, Trial};
use vpmu::profile::{Arch, Profile};

use crate::harness::{Boot, Run, ensure, guest_tests};
use crate::{cloud, s390};

const GUEST_MIB: u64 = 512;
/// That of [`cloud::host`].
const RIG_MIB: u64 = 3 << 10;
/// `perf record`'s rates. An exit is slow in the nested rig.
const RATES: [&str; 3] = ["-c100003", "-F1000", "-c400009"];
const NESTED_RATES: [&str; 2] = ["-c400009", "-c1000003"];
/// The guest rests every sixteenth round, and each third of the run needs a rest.
const FEWEST_ROUNDS: usize = 48;
/// What an allocator's peak may drift by, or else a twentieth.
const SLACK_KIB: u64 = 512;

/// Has `boot`, of that many `mib`, watched for a run of about that many `seconds`.
fn watched(boot: Boot, mib: u64, seconds: u64) -> Boot {
    let script = guest_tests().join("soak/watch.sh").display().to_string();
    boot.options(["--timeout".to_owned(), (2 * seconds + 900).to_string()])
        .under(["sh", &script, "host", &(mib << 10).to_string()])
}

fn soak(pmu: &'static str, arch: Arch, accel: &str, seconds: u64) -> Result<(), Failed> {
    let length = seconds.to_string();
    let run = if accel == "nested-kvm" {
        // `--accel nested-kvm` has no shell beside its VMM, from which to watch that.
        ensure!(arch == Arch::X86_64, "only x86-64 has a KVM host to watch");
        let out = tempfile::tempdir()?;
        let host = cloud::host()?.options([format!("--out={}", out.path().display())]);
        let arguments = [&[pmu, &length][..], &NESTED_RATES].concat();
        let run = watched(host, RIG_MIB, seconds).run("soak/host.sh", &arguments)?;
        let report = serde_json::from_slice(&fs::read(out.path().join("report.json"))?)?;
        Run { report, ..run }
    } else {
        let boot = Boot::new(arch.to_string().leak(), pmu).cpus(2);
        let boot = boot.options([format!("--accel={accel}"), format!("--memory={GUEST_MIB}M")]);
        let arguments = [&[&*length][..], &RATES].concat();
        watched(boot, GUEST_MIB, seconds).run("soak/guest.sh", &arguments)?
    };

    let (rounds, samples) = (run.facts("samples").len(), run.fact("samples"));
    let (interrupts, sampling) = (&run.report["interrupts"], run.report.get("sampling"));
    println!("\n{rounds} rounds, {samples} samples, interrupts {interrupts}");
    sampling.inspect(|books| println!("sampling {books}"));
    let flat = expect_flat(&run, rounds);
    match arch {
        Arch::S390x => s390::books(&run).map(|_| ())?,
        _ => run.expect_interrupt_per_sample()?,
    }
    flat
}

/// The first third of the rounds warms up. The last has no higher peak than the two before it.
fn expect_flat(run: &Run, rounds: usize) -> Result<(), Failed> {
    let keys = run.stdout.lines().filter_map(|line| {
        let (key, _) = line.strip_prefix("fact ")?.split_once(' ')?;
        key.contains('/').then_some(key)
    });
    let keys: BTreeSet<&str> = keys.collect();
    ensure!(!keys.is_empty(), "no process was watched");
    println!("{:36}peak in each third", "");
    let mut grown = Vec::new();
    for key in keys {
        let figures = run.facts(key);
        ensure!(figures.len() == rounds, "{key} is not of every round");
        let [first, second, last] = [0, 1, 2].map(|third| {
            let figures = &figures[third * rounds / 3..(third + 1) * rounds / 3];
            figures.iter().copied().max().unwrap_or(0)
        });
        println!("{key:36}{first:>8}{second:>8}{last:>8}");
        let slack = u64::from(key.starts_with("kib/")) * SLACK_KIB.max(second / 20);
        grown.extend((last > first.max(second) + slack).then_some(key));
    }
    ensure!(
        rounds >= FEWEST_ROUNDS,
        "{rounds} rounds are too few to judge by"
    );
    ensure!(grown.is_empty(), "still growing: {}", grown.join(", "));
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let Ok(request) = env::var("VPMU_SOAK") else {
        return Vec::new();
    };
    plan(request.leak()).unwrap_or_else(|error| vec![Trial::test("soak::plan", || Err(error))])
}

fn plan(request: &'static str) -> Result<Vec<Trial>, Failed> {
    let words: Vec<&str> = request.split_whitespace().collect();
    let [minutes, pmu, ref accels @ ..] = words[..] else {
        return Err("VPMU_SOAK is MINUTES PROFILE [ACCEL]...".into());
    };
    let seconds = 60 * minutes.parse::<u64>()?;
    let arch = match Profile::load(pmu, &[])?.arch {
        Some(arch) => arch,
        None => env::consts::ARCH.parse()?,
    };
    let accels = match (accels, arch) {
        ([], Arch::X86_64) => &["tcg", "nested-kvm"][..],
        ([], _) => &["tcg"],
        _ => accels,
    };
    let trial = |&accel: &&'static str| {
        let name = format!("soak::{pmu}::{accel}");
        Trial::test(name, move || soak(pmu, arch, accel, seconds))
    };
    Ok(accels.iter().map(trial).collect())
}
