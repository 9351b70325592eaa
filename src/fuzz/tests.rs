//! Each driver, on seeded scripts.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::*;
use crate::device::testing::seeded;

/// Runs that many scripts of `length` bytes. A tenth at least must get to the heart of the subject.
fn holds(driver: fn(&[u8]) -> u64, cases: u32, length: usize) {
    let deep = Cell::new(0);
    let script = prop::collection::vec(any::<u8>(), length);
    let result = TestRunner::new(ProptestConfig { cases, ..seeded() }).run(&script, |script| {
        deep.set(deep.get() + u32::from(driver(&script) > 0));
        Ok(())
    });
    result.unwrap();
    assert!(deep.get() >= cases / 10, "{deep:?} of {cases} got deep");
}

#[test]
fn amd_keeps_its_contract_and_survives_any_snapshot() {
    holds(amd, 128, 2048);
}

#[test]
fn intel_keeps_its_contract_and_survives_any_snapshot() {
    holds(intel, 128, 2048);
}

#[test]
fn pmuv3_keeps_its_contract_and_survives_any_snapshot() {
    holds(pmuv3, 128, 2048);
}

#[test]
fn apple_keeps_its_contract_and_survives_any_snapshot() {
    holds(apple, 128, 2048);
}

#[test]
fn s390_takes_bounded_work_writes_only_named_storage_and_balances_its_books() {
    holds(s390, 256, 1024);
}

#[test]
fn a_forged_snapshot_is_refused_or_gives_a_device_that_works() {
    holds(snapshot, 512, 512);
}

#[cfg(feature = "kvm")]
#[test]
fn any_image_is_refused_or_changed_only_at_accesses_and_in_padding() {
    holds(kernel_image, 64, 512);
}

#[cfg(feature = "broker")]
#[test]
fn a_client_of_the_broker_reaches_only_what_is_its_own() {
    holds(broker, 128, 256);
}
