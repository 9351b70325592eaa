//! The faults against the devices, and the catalogue against itself.

use std::path::Path;

use super::*;
use crate::device::testing::Work;
use crate::device::x86::Pmu;
use crate::device::{Modes, Outcome};

const PERF_EVT_SEL: u32 = 0xc001_0200;
const PERF_CTR: u32 = 0xc001_0201;
const GLOBAL_STATUS: u32 = 0xc000_0300;
const PERIOD: u64 = 1000;

fn plan(pmu: &str, faults: &[&str], seed: u64) -> Result<Injector, Error> {
    let profile = Profile::load(pmu, &[]).unwrap();
    let faults: Vec<String> = faults.iter().map(|fault| fault.to_string()).collect();
    Ok(Injector::new(Plan::new(&faults, seed, &profile)?, &profile))
}

fn zen4(faults: &[&str], seed: u64) -> Pmu {
    let injector = plan("amd-zen4", faults, seed).unwrap();
    Pmu::new(&injector.profile.x86, Arc::default()).perturbed(injector.perturbation(0))
}

/// Has a counter overflow at the end of each of 100 periods of instructions, polling only on
/// demand. Returns the instructions at which PMIs came.
fn pmis(faults: &[&str], seed: u64) -> Vec<u64> {
    let (mut pmu, mut work) = (zen4(faults, seed), Work::default());
    let _ = pmu.wrmsr(PERF_EVT_SEL, 0x53_00c0, &mut work);
    let mut times = Vec::new();
    for done in 0..101 * PERIOD - 1 {
        if done % PERIOD == 0 {
            let _ = pmu.wrmsr(PERF_CTR, PERIOD.wrapping_neg(), &mut work);
        }
        work.run(Modes::USER, 1);
        let is_due = |demand: Demand| demand.due <= Some(work.total(demand.selection));
        if pmu.demands().any(is_due) {
            pmu.poll(&mut work);
            times.extend(pmu.take_pmi().then_some(done + 1));
        }
    }
    times
}

fn off_time(times: &[u64]) -> Vec<u64> {
    let delays = times.iter().map(|time| time % PERIOD);
    delays.filter(|delay| *delay != 0).collect()
}

#[test]
fn skid_delays_every_pmi_by_half_its_value_to_all_of_it() {
    let delays = off_time(&pmis(&["skid=400"], 0));
    // An instruction takes two cycles, and the timer starts at the poll after the overflow.
    assert_eq!(delays.len(), 100);
    assert!(delays.iter().all(|delay| (101..=201).contains(delay)));
}

#[test]
fn late_pmi_delays_some_and_loses_none() {
    let times = pmis(&["late-pmi=400"], 0);
    assert_eq!(times.len(), 100);
    assert!((14..=40).contains(&off_time(&times).len()));
}

#[test]
fn spurious_pmi_adds_some_and_moves_none() {
    let times = pmis(&["spurious-pmi=400"], 0);
    assert!(times.len() >= 114);
    assert_eq!(times.len() - off_time(&times).len(), 100);
}

#[test]
fn lost_pmi_drops_one_in_n() {
    assert_eq!(pmis(&["lost-pmi=1"], 0), [0; 0]);
    assert!((40..=60).contains(&pmis(&["lost-pmi=2"], 0).len()));
}

#[test]
fn the_seed_decides_when_faults_strike() {
    let run = |seed| pmis(&["lost-pmi", "skid"], seed);
    assert_eq!(run(7), run(7));
    assert_ne!(run(7), run(8));
}

#[test]
fn reserved_status_shows_only_beside_an_overflow() {
    let status = |faults| zen4(faults, 0).rdmsr(GLOBAL_STATUS, &mut Work::default());
    assert_eq!(status(&["reserved-status"]), Outcome::Done(0));
    assert_eq!(
        status(&["dirty-reset", "reserved-status=8"]),
        Outcome::Done(0x13f)
    );
}

#[test]
fn dirty_reset_starts_no_counter_and_raises_nothing() {
    let mut pmu = zen4(&["dirty-reset"], 0);
    assert_eq!((pmu.demands().count(), pmu.take_pmi()), (0, false));
}

#[test]
fn dirty_reset_leaves_arm_overflows_that_interrupt_once_enabled() {
    use crate::device::arm64::{Level, Pmu, SystemRegister};

    let injector = plan("arm-pmuv3", &["dirty-reset"], 0).unwrap();
    let mut pmu =
        Pmu::new(&injector.profile.arm64, Arc::default()).perturbed(injector.perturbation(0));
    assert_eq!((pmu.demands().count(), pmu.interrupt_level()), (0, false));
    let _ = pmu.msr(
        SystemRegister::PMCR_EL0,
        1,
        Level::El1,
        &mut Work::default(),
    );
    assert!(pmu.interrupt_level());
}

#[test]
fn an_unavailable_counter_restarts_for_every_vcpu() {
    let (select, counter) = (Register::Msr(0xc8d), Register::Msr(0xc8e));
    let injector = plan("intel-arch", &["rmid-unavailable=1000"], 0).unwrap();
    let [mut first, mut second] = [0, 1].map(|vcpu| injector.perturbation(vcpu).unwrap());
    first.write(select, 5 << 32 | 2);
    while first.read(counter, 700) == 700 {}
    second.write(select, 5 << 32 | 2);
    assert_eq!(second.read(counter, 750), 50);
    second.write(select, 6 << 32 | 2);
    assert_eq!(second.read(counter, 750), 750);
    assert_eq!(injector.strikes()["rmid-unavailable"], 1);
}

#[test]
fn a_bad_choice_is_refused_with_the_reason() {
    let refusal = |pmu, faults| plan(pmu, faults, 0).err().unwrap().to_string();
    let choices = "those that fit are late-alert, sample-loss, invalid-entry, auth-change";
    assert!(refusal("s390-z15", &["late"]).ends_with(choices));
    assert!(refusal("s390-z15", &["skid"]).ends_with(choices));
    assert!(refusal("none", &["skid"]).ends_with("no device that takes a fault"));
    assert!(refusal("amd-zen2", &["reserved-status"]).contains("does not fit"));
    assert!(refusal("amd-zen4", &["reserved-status=64"]).ends_with("from 6 to 57"));
    assert!(refusal("amd-zen4", &["lost-pmi=0"]).contains("from 1 to"));
    assert!(refusal("amd-zen4", &["skid=1,report=x"]).contains("must be a number"));
    assert!(refusal("amd-zen4", &["dirty-reset=1"]).ends_with("takes no value"));
    assert!(refusal("amd-zen4", &["skid", "skid=5"]).ends_with("given twice"));
}

#[test]
fn every_fault_has_a_default_in_range_a_script_and_a_row_in_the_manual() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manual = include_str!("../../docs/faults.md");
    for Fault {
        name, value, cases, ..
    } in FAULTS
    {
        let in_range = |value: &Parameter| value.range.contains(&value.default);
        assert!(value.iter().all(in_range), "{name}");
        let exists = |case: &Case| root.join("guest-tests").join(case.script).is_file();
        assert!(cases.iter().all(exists), "{name}");
        assert!(manual.contains(&format!("| `{name}")), "{name}");
    }
}
