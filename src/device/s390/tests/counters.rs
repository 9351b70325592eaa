use super::*;
use crate::device::Provenance;

const BASIC: u64 = 0x02;
const PROBLEM_STATE: u64 = 0x04;

impl Rig {
    #[track_caller]
    fn lcctl(&mut self, enabled: u64, active: u64) -> u8 {
        self.load(Instruction::Lcctl, &[enabled << 16 | active])
    }

    fn ecctr(&mut self, counter: u16) -> Option<u64> {
        let completion = self.complete(Instruction::Ecctr(counter));
        let code = if completion.result.is_some() { 0 } else { 3 };
        assert_eq!(completion.condition_code, Some(code));
        completion.result
    }

    fn scctr(&mut self, counter: u16, value: u64) -> Option<u8> {
        self.complete(Instruction::Scctr { counter, value })
            .condition_code
    }
}

#[test]
fn qctri_gives_versions_the_highest_cpu_address_and_the_state_of_each_set() {
    let mut rig = Rig::new(&[]);
    rig.pmu = rig.pmu.with_max_cpu_address(7);
    rig.lcctl(BASIC | PROBLEM_STATE, BASIC);
    let block = [0x0003_002f_0026_0022, 0x0007_0006 << 32, 0, 0, 0, 0, 0, 0];
    assert_eq!(rig.query(Instruction::Qctri), block);
}

#[test]
fn sets_count_only_while_active_and_in_their_states() {
    let (mut rig, both) = (Rig::new(&[]), BASIC | PROBLEM_STATE);
    for active in [0, both, 0] {
        assert_eq!(rig.lcctl(both, active), 0);
        assert_eq!(rig.pmu.demands().count(), if active == 0 { 0 } else { 4 });
        assert!(rig.pmu.demands().all(|demand| demand.due.is_none()));
        rig.run(Modes::USER, 100);
        rig.run(Modes::KERNEL, 20);
    }
    let contents = [0, 1, 32, 33].map(|counter| rig.ecctr(counter));
    assert_eq!(contents, [120, 60, 100, 50].map(Some));
}

#[test]
fn disabling_a_set_clears_it_alone() {
    let (mut rig, both) = (Rig::new(&[]), BASIC | PROBLEM_STATE);
    rig.lcctl(both, 0);
    rig.scctr(1, 7);
    rig.lcctl(both, both);
    rig.run(Modes::USER, 100);
    rig.lcctl(PROBLEM_STATE, 0);
    assert_eq!(rig.ecctr(1), None);
    rig.lcctl(both, 0);
    assert_eq!([rig.ecctr(1), rig.ecctr(33)], [Some(0), Some(50)]);
}

#[test]
fn lcctl_refuses_an_invalid_or_unauthorized_state_and_changes_nothing() {
    let mut rig = Rig::new(&["s390.counters.authorized=['basic']"]);
    rig.lcctl(BASIC, BASIC);
    let before = rig.query(Instruction::Qctri);
    for (enabled, active) in [(0, BASIC), (PROBLEM_STATE, 0), (0x8000, 0)] {
        assert_eq!(rig.lcctl(enabled, active), 3);
    }
    assert_eq!(rig.query(Instruction::Qctri), before);
}

#[test]
fn scctr_sets_an_inactive_counter_which_then_wraps() {
    let mut rig = Rig::new(&[]);
    assert_eq!(rig.scctr(1, 5), Some(3));
    rig.lcctl(BASIC, BASIC);
    rig.run(Modes::USER, 1000);
    assert_eq!(rig.scctr(1, 5), Some(2));
    rig.lcctl(BASIC, 0);
    assert_eq!(rig.scctr(1, u64::MAX), Some(0));
    assert_eq!([rig.scctr(6, 5), rig.scctr(448, 5)], [Some(3); 2]);
    rig.lcctl(BASIC, BASIC);
    rig.run(Modes::USER, 20);
    assert_eq!(rig.ecctr(1), Some(9));
}

#[test]
fn each_set_has_the_counters_of_a_z15() {
    let mut rig = Rig::new(&[]);
    rig.lcctl(0xf, 0xf);
    let installed = (0..=u16::MAX).filter(|counter| rig.ecctr(*counter).is_some());
    let expected = [0..6, 32..34, 64..84, 128..288, 448..496];
    assert!(installed.eq(expected.into_iter().flatten()));
}

#[test]
fn stcctm_sets_code_1_if_counters_are_left_and_2_if_they_run_out() {
    let mut rig = Rig::new(&[]);
    rig.lcctl(PROBLEM_STATE, PROBLEM_STATE);
    rig.run(Modes::USER, 10);
    for (set, count, code, stored) in [
        (2, 2, 0, [10, 5, 9]),
        (2, u64::MAX, 2, [10, 5, 9]),
        (2, 1, 1, [10, 9, 9]),
        (2, 0, 1, [9; 3]),
        (1, 6, 3, [9; 3]),
        (4, 2, 3, [9; 3]),
    ] {
        rig.put(OPERAND, &[9; 3]);
        let completion = rig.complete(Instruction::Stcctm {
            set,
            count,
            address: OPERAND,
        });
        assert_eq!(completion.condition_code, Some(code));
        assert_eq!(rig.words(OPERAND), stored);
    }
}

#[test]
fn counter_without_a_source_stays_still_and_is_reported() {
    let mut rig = Rig::new(&["s390.counters.events.0x3=branch-misses"]);
    rig.lcctl(BASIC, BASIC);
    rig.run(Modes::USER, 100);
    assert_eq!([rig.ecctr(2), rig.ecctr(3)], [Some(0); 2]);
    let events = rig.tally.report().events;
    let events: Vec<_> = events.iter().map(|e| (&*e.name, e.provenance)).collect();
    let expected = ["branch-misses", "r2"].map(|name| (name, Provenance::Unavailable));
    assert_eq!(events, expected);
}

#[test]
fn set_that_loses_its_authorization_is_disabled_with_an_alert() {
    let (mut rig, both) = (Rig::new(&[]), BASIC | PROBLEM_STATE);
    rig.lcctl(both, both);
    let sets = [CounterSet::Basic];
    rig.pmu
        .authorize(true, true, &sets, &mut rig.cpu, &mut rig.work);
    assert_eq!(rig.alert(), Some(Alerts::COUNTER_AUTHORIZATION_CHANGE));
    assert_eq!([rig.ecctr(1), rig.ecctr(33)], [Some(0), None]);
    rig.pmu.reset(&mut rig.cpu, &mut rig.work);
    assert_eq!((rig.ecctr(1), rig.pmu.demands().count()), (None, 0));
}
