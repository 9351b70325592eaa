use super::*;
use crate::device::x86::rdt::{PQR_ASSOC, QM_CTR, QM_EVTSEL};
use crate::snapshot::{self, Snapshot};

impl Rig {
    fn save(&mut self) -> Snapshot {
        let x86 = snapshot::X86 {
            packages: vec![self.package.save(0)],
            ..self.config.save(self.package.topology())
        };
        Snapshot {
            x86: Some(x86),
            vcpus: vec![self.pmu.save(&mut self.work)],
            ..Snapshot::default()
        }
    }

    /// A copy, on sources whose totals have other origins.
    fn moved(&mut self) -> Self {
        let saved = Snapshot::from_bytes(&self.save().to_bytes().unwrap()).unwrap();
        let (config, topology) = Config::restore(&saved).unwrap();
        assert_eq!(
            (&config, &topology),
            (&self.config, self.package.topology())
        );
        let l3 = Arc::new(L3::new(topology.cache.l3, VCPUS.into()));
        let mut rig = Self::over(config, topology.cache, l3.clone(), l3);
        rig.touch(0, 1 << 20..(1 << 20) + 48);
        (rig.work, rig.fresh) = (self.work.clone(), self.fresh);
        rig.work.run(Modes::all(), 4000);

        let package = &saved.x86.as_ref().unwrap().packages[0];
        rig.package.restore(package).unwrap();
        rig.pmu = rig.pmu.restored(&saved.vcpus[0], &mut rig.work).unwrap();
        rig
    }
}

#[test]
fn a_deferred_overflow_is_saved_with_its_pmi_and_the_events_beyond_it() {
    for (profile, select, counter) in [
        ("amd-zen2", 0xc001_0200, 0xc001_0201),
        ("intel-arch", 0x186, 0x4c1),
    ] {
        let mut old = Rig::new(profile, &SMALL_CACHES);
        old.write(counter, (1 << 48) - 10);
        old.write(select, INSTRUCTIONS | USR | INT | EN);
        old.work.defers = true;
        assert!(!old.run_and_take_pmi(25));
        let mut new = old.moved();
        for rig in [&mut old, &mut new] {
            assert_eq!((rig.pmu.take_pmi(), rig.read(counter)), (true, 15));
            assert!(!rig.run_and_take_pmi(5));
            assert_eq!(rig.read(counter), 20);
        }
    }
}

#[test]
fn bandwidth_counts_on_under_the_same_rmid_through_two_moves() {
    let mut rig = Rig::new("amd-zen4", &SMALL_CACHES);
    rig.write(PQR_ASSOC, 5);
    rig.write(QM_EVTSEL, 5 << 32 | 2);
    assert_eq!(rig.read(QM_CTR), 0);
    for moves in 1..=2 {
        rig.stream(0, 1000);
        rig = rig.moved();
        assert_eq!(rig.shared_demands(), [Event::L3Misses]);
        assert_eq!(rig.read(QM_CTR), 1000 * moves);
    }
}
