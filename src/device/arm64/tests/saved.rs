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
