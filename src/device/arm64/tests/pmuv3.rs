use super::*;
use crate::device::Exception::{SystemRegisterTrap, Undefined};

const fn el0(crm: u16, op2: u16) -> SystemRegister {
    SystemRegister::new(3, 3, 9, crm, op2)
}

const fn pmevcntr(n: u16) -> SystemRegister {
    SystemRegister::new(3, 3, 14, 8 + n / 8, n % 8)
}

const fn pmevtyper(n: u16) -> SystemRegister {
    SystemRegister::new(3, 3, 14, 12 + n / 8, n % 8)
}

const PMCR: SystemRegister = el0(12, 0);
const PMCNTENSET: SystemRegister = el0(12, 1);
const PMCNTENCLR: SystemRegister = el0(12, 2);
const PMOVSCLR: SystemRegister = el0(12, 3);
const PMSWINC: SystemRegister = el0(12, 4);
const PMSELR: SystemRegister = el0(12, 5);
const PMCEID0: SystemRegister = el0(12, 6);
const PMCEID1: SystemRegister = el0(12, 7);
const PMCCNTR: SystemRegister = el0(13, 0);
const PMXEVTYPER: SystemRegister = el0(13, 1);
const PMXEVCNTR: SystemRegister = el0(13, 2);
const PMUSERENR: SystemRegister = el0(14, 0);
const PMOVSSET: SystemRegister = el0(14, 3);
const PMINTENSET: SystemRegister = SystemRegister::new(3, 0, 9, 14, 1);
const PMINTENCLR: SystemRegister = SystemRegister::new(3, 0, 9, 14, 2);
const PMMIR: SystemRegister = SystemRegister::new(3, 0, 9, 14, 6);
const PMCCFILTR: SystemRegister = pmevtyper(31);

const E: u64 = 1 << 0;
const P: u64 = 1 << 1;
const C: u64 = 1 << 2;
const D: u64 = 1 << 3;
const LC: u64 = 1 << 6;
const LP: u64 = 1 << 7;
const CYCLE: u64 = 1 << 31;

const INST_RETIRED: u64 = 0x08;
const CHAIN: u64 = 0x1e;
const NSH: u64 = 1 << 27;
const NOT_EL0: u64 = 1 << 30;
const NOT_EL1: u64 = 1 << 31;

const V3_0: &[&str] = &["arm64.pmuv3.version=v3.0"];

/// A PMU whose first counters run, with these types.
fn running(overrides: &[&str], types: &[u64]) -> Rig {
    let mut rig = Rig::new("arm-pmuv3", overrides);
    for (n, event) in (0..).zip(types) {
        rig.write(pmevtyper(n), *event);
        rig.write(PMCNTENSET, 1 << n);
    }
    rig.write(PMCR, E);
    rig
}

pub fn interrupting_after(instructions: u64) -> Rig {
    let mut rig = running(&[], &[INST_RETIRED]);
    rig.write(pmevcntr(0), (1 << 32) - instructions);
    rig.write(PMINTENSET, 1);
    rig
}

#[test]
fn registers_keep_only_their_defined_bits() {
    for (overrides, pmcr, event_type, count) in [
        (&[][..], 0x30e9, 0xc800_ffff, u64::MAX),
        (V3_0, 0x3069, 0xc800_03ff, 0xffff_ffff),
    ] {
        let mut rig = Rig::new("arm-pmuv3", overrides);
        assert_eq!((rig.read(PMCR), rig.pmu.demands().count()), (6 << 11, 0));
        for (register, kept) in [
            (PMCR, pmcr),
            (pmevtyper(5), event_type),
            (pmevcntr(5), count),
            (PMCCNTR, u64::MAX),
            (PMCCFILTR, 0xc800_0000),
            (PMSELR, 31),
            (PMUSERENR, 15),
            (PMCNTENSET, CYCLE | 0x3f),
            (PMINTENSET, CYCLE | 0x3f),
            (PMOVSSET, CYCLE | 0x3f),
            (PMCNTENCLR, 0),
            (PMINTENCLR, 0),
            (PMOVSCLR, 0),
        ] {
            rig.write(register, u64::MAX);
            assert_eq!(rig.read(register), kept, "{register}");
        }
    }
}

#[test]
fn counting_needs_both_enables_and_p_and_c_reset_it() {
    let mut rig = running(&[], &[INST_RETIRED]);
    let mut step = |register: SystemRegister, value: u64| {
        rig.write(register, value);
        rig.run(10);
        [rig.read(pmevcntr(0)), rig.read(PMCCNTR)]
    };
    assert_eq!(step(PMCNTENSET, CYCLE), [10, 20]);
    assert_eq!(step(PMCR, 0), [10, 20]);
    assert_eq!(step(PMCR, E | C), [20, 20]);
    assert_eq!(step(PMCR, E | P), [10, 40]);
    assert_eq!(step(PMCNTENCLR, 1), [10, 60]);
}

#[test]
fn filters_choose_the_levels() {
    let filters = [0, NOT_EL0, NOT_EL1, NSH, NOT_EL0 | NOT_EL1 | NSH];
    let mut rig = running(&[], &filters.map(|filter| filter | INST_RETIRED));
    for (level, instructions) in [(Level::El0, 1), (Level::El1, 10), (Level::El2, 100)] {
        rig.level = level;
        rig.run(instructions);
    }
    assert_eq!(
        [0, 1, 2, 3, 4].map(|n| rig.read(pmevcntr(n))),
        [11, 10, 1, 111, 100]
    );
}

#[test]
fn interrupt_is_a_level_of_status_and_both_enables() {
    let mut rig = interrupting_after(100);
    rig.assert_interrupts_after(100);
    for (register, value, level) in [
        (PMINTENCLR, 1, false),
        (PMINTENSET, 1, true),
        (PMCR, 0, false),
        (PMCR, E, true),
        (PMOVSCLR, 2, true),
        (PMOVSCLR, 1, false),
        (PMOVSSET, 1, true),
    ] {
        rig.write(register, value);
        assert_eq!(rig.run(5), level, "{register}");
    }
    assert_eq!(rig.tally.report().interrupts.raised, 4);
}

#[test]
fn overflow_without_an_interrupt_needs_no_deadline_and_still_sets_status() {
    let mut rig = interrupting_after(100);
    rig.write(PMINTENCLR, 1);
    assert!(rig.pmu.demands().all(|demand| demand.due.is_none()));
    assert!(!rig.run(100));
    assert_eq!(rig.read(PMOVSCLR), 1);
}

#[test]
fn lp_and_lc_move_the_overflow_to_bit_63() {
    for (count, bit, long, instructions) in [(pmevcntr(0), 1, LP, 10), (PMCCNTR, CYCLE, LC, 5)] {
        let mut rig = running(&[], &[INST_RETIRED]);
        rig.write(PMCNTENSET, bit);
        rig.write(PMINTENSET, bit);
        rig.write(count, (5 << 32) - 10);
        rig.assert_interrupts_after(instructions);
        assert_eq!(rig.read(count), 5 << 32);

        rig.write(PMOVSCLR, bit);
        rig.write(PMCR, E | long);
        assert!(!rig.run(1 << 33));
        rig.write(count, 10u64.wrapping_neg());
        rig.assert_interrupts_after(instructions);
    }
}

#[test]
fn divider_counts_every_64th_cycle_unless_the_counter_is_long() {
    let mut rig = running(&[], &[]);
    rig.write(PMCR, E | D);
    rig.write(PMCNTENSET, CYCLE);
    rig.write(PMINTENSET, CYCLE);
    rig.write(PMCCNTR, (1 << 32) - 3);
    rig.assert_interrupts_after(3 * 32);
    rig.write(PMCR, E | C | D | LC);
    rig.run(5);
    assert_eq!(rig.read(PMCCNTR), 10);
}

#[test]
fn odd_counter_counts_the_overflows_of_the_even_one() {
    let mut rig = running(V3_0, &[INST_RETIRED, CHAIN, CHAIN]);
    rig.write(pmevcntr(1), 0xffff_fffd);
    rig.write(PMINTENSET, 2);
    rig.run(1 << 32);
    assert_eq!(rig.read(pmevcntr(1)), 0xffff_fffe);
    rig.assert_interrupts_after(2 << 32);
    assert_eq!([rig.read(PMOVSCLR), rig.read(pmevcntr(2))], [3, 0]);
}

#[test]
fn chain_counts_no_overflow_at_a_level_that_its_filter_excludes() {
    let even = INST_RETIRED | NOT_EL0;
    let mut rig = running(V3_0, &[even, CHAIN | NOT_EL1, even, CHAIN | NOT_EL0]);
    rig.run(1 << 32);
    assert_eq!([1, 3].map(|n| rig.read(pmevcntr(n))), [0, 1]);
}

#[test]
fn limit_on_interrupts_holds_back_no_counter_that_cannot_raise_one() {
    for (enable, count, status) in [
        (PMINTENCLR, (1 << 32) + 5, 1),
        (PMINTENSET, (1 << 32) - 1, 0),
    ] {
        let mut rig = interrupting_after(100);
        rig.write(enable, 1);
        rig.work.defers = true;
        assert!(!rig.run(105));
        assert_eq!([rig.read(pmevcntr(0)), rig.read(PMOVSSET)], [count, status]);
    }
}

#[test]
fn long_counters_do_not_chain() {
    let mut rig = running(&[], &[INST_RETIRED, CHAIN]);
    rig.write(PMCR, E | LP);
    rig.write(pmevcntr(0), u64::MAX);
    rig.run(1);
    assert_eq!([rig.read(PMOVSCLR), rig.read(pmevcntr(1))], [1, 0]);
}

#[test]
fn software_increment_obeys_event_filter_and_enable() {
    let mut rig = running(V3_0, &[0, CHAIN, NOT_EL1, INST_RETIRED]);
    rig.write(pmevcntr(0), 0xffff_ffff);
    rig.write(PMINTENSET, 1);
    rig.write(PMSWINC, u64::MAX);
    assert!(rig.run(0));
    assert_eq!(
        [0, 1, 2, 3, 4].map(|n| rig.read(pmevcntr(n))),
        [0, 1, 0, 0, 0]
    );
}

#[test]
fn pmselr_reaches_counters_and_the_cycle_filter() {
    let mut rig = running(&[], &[]);
    for selected in [2, 6, 31] {
        rig.write(PMSELR, selected);
        rig.write(PMXEVTYPER, NOT_EL0 | INST_RETIRED);
        rig.write(PMXEVCNTR, 7);
        assert_eq!(rig.read(PMXEVCNTR), if selected == 2 { 7 } else { 0 });
    }
    let direct = [pmevtyper(2), pmevcntr(2), PMCCFILTR, PMCCNTR].map(|register| rig.read(register));
    assert_eq!(direct, [NOT_EL0 | INST_RETIRED, 7, NOT_EL0, 0]);
}

#[test]
fn pmceid_lists_what_the_source_supplies_and_the_rest_stays_still() {
    let mut rig = running(&["arm64.pmuv3.events.0x4021=cycles"], &[0x06, 0x77]);
    assert_eq!(
        rig.read(PMCEID0),
        1 | 1 << INST_RETIRED | 1 << 0x0c | 1 << 0x11 | 1 << CHAIN
    );
    assert_eq!(rig.read(PMCEID1), 1 << 1 | 1 << 33);
    rig.run(100);
    assert_eq!([0, 1].map(|n| rig.read(pmevcntr(n))), [0, 0]);
    let events = rig.tally.report().events;
    let used: Vec<String> = events
        .iter()
        .map(|used| format!("{} {}", used.name, used.provenance))
        .collect();
    assert_eq!(used, ["loads unavailable", "r77 unavailable"]);
}

#[test]
fn missing_counters_and_registers_are_undefined() {
    let mut rig = Rig::new("arm-pmuv3", V3_0);
    for register in [pmevcntr(6), pmevtyper(30), PMMIR, PMSWINC] {
        assert_eq!(rig.mrs(register), Outcome::Raise(Undefined), "{register}");
    }
    for register in [pmevcntr(6), PMCEID0, PMMIR] {
        assert_eq!(
            rig.msr(register, 0),
            Outcome::Raise(Undefined),
            "{register}"
        );
    }
    assert_eq!(Rig::new("arm-pmuv3", &[]).read(PMMIR), 0);
}

#[test]
fn pmuserenr_decides_what_el0_may_do() {
    const EN: u64 = 1;
    const SW: u64 = 2;
    const CR: u64 = 4;
    const ER: u64 = 8;
    let mut rig = Rig::new("arm-pmuv3", &[]);
    for enables in 0..16 {
        rig.level = Level::El1;
        rig.write(PMUSERENR, enables);
        rig.level = Level::El0;
        let expected = |needs: u64| match enables & (needs | EN) {
            0 => Outcome::Raise(SystemRegisterTrap),
            _ => Outcome::Done(()),
        };
        for (register, to_read, to_write) in [
            (PMCR, EN, EN),
            (PMCCNTR, CR, EN),
            (pmevcntr(0), ER, EN),
            (PMXEVCNTR, ER, EN),
            (PMSELR, ER, ER),
            (pmevtyper(0), EN, EN),
            (PMOVSCLR, EN, EN),
        ] {
            assert_eq!(rig.mrs(register).map(drop), expected(to_read), "{register}");
            assert_eq!(rig.msr(register, 0), expected(to_write), "{register}");
        }
        assert_eq!(rig.msr(PMSWINC, 0), expected(SW));
        assert_eq!(rig.read(PMUSERENR), enables);
        assert_eq!(rig.msr(PMUSERENR, 0), Outcome::Raise(Undefined));
        assert_eq!(
            [PMINTENSET, PMMIR].map(|register| rig.mrs(register)),
            [Outcome::Raise(Undefined); 2]
        );
    }
}
