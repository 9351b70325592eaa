use super::*;
use crate::snapshot::Snapshot;

impl Rig {
    /// A copy, on a source whose totals have other origins.
    fn moved(&mut self) -> Self {
        let saved = Snapshot {
            arm64: Some(self.config.save()),
            vcpus: vec![self.pmu.save(&mut self.work)],
            ..Snapshot::default()
        };
        let saved = Snapshot::from_bytes(&saved.to_bytes().unwrap()).unwrap();
        let (config, tally) = (Config::restore(&saved).unwrap(), Arc::<Tally>::default());
        assert_eq!(config, self.config);
        let mut work = self.work.clone();
        work.run(Modes::all(), 4000);
        let pmu = Pmu::new(&config, Arc::clone(&tally)).restored(&saved.vcpus[0], &mut work);
        Self {
            pmu: pmu.unwrap(),
            config,
            tally,
            work,
            level: self.level,
        }
    }
}

#[test]
fn an_interrupt_is_raised_once_whichever_side_of_a_snapshot_sees_it() {
    for seen_before in [false, true] {
        let mut old = pmuv3::interrupting_after(10);
        old.work.defers = !seen_before;
        assert_eq!(old.run(25), seen_before);
        let mut new = old.moved();
        assert!(new.pmu.interrupt_level());
        let raised = [old, new].map(|rig| rig.tally.report().interrupts.raised);
        assert_eq!(raised, [seen_before, !seen_before].map(u64::from));
    }
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn a_guest_cannot_tell_a_restored_pmu_from_the_one_that_was_saved(
        (profile, overrides) in prop::sample::select(vec![
            ("arm-pmuv3", &[][..]),
            ("arm-pmuv3", &["arm64.pmuv3.version=v3.0", "arm64.pmuv3.counters=31"]),
            ("apple-m1", &[]),
            ("apple-m2", &[]),
        ]),
        steps in prop::collection::vec((registers(), values(), 1..3u64, 0..2000u64), 0..200),
    ) {
        let run = |rig: &mut Rig, &(register, value, level, instructions): &(_, u64, u64, u64)| {
            rig.level = Level::from_pstate(level << 2);
            (rig.mrs(register), rig.msr(register, value), rig.run(instructions))
        };
        let all = |rig: &mut Rig| {
            rig.level = Level::El2;
            let encodings = (0..4).flat_map(|op1| [9, 14, 15].map(|crn| 3 << 14 | op1 << 11 | crn << 7));
            let registers = encodings.flat_map(|first| first..first + 128).map(SystemRegister);
            (rig.run(33), registers.map(|register| rig.mrs(register)).collect::<Vec<_>>())
        };
        let (before, after) = steps.split_at(steps.len() * 3 / 4);
        let mut old = Rig::new(profile, overrides);
        before.iter().for_each(|step| _ = run(&mut old, step));
        let mut new = old.moved();
        prop_assert_eq!(all(&mut old), all(&mut new));
        for step in after {
            prop_assert_eq!(run(&mut old, step), run(&mut new, step));
        }
    }
}
