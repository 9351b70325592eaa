//! Small bare-metal guests that test the KVM adapter.
//!
//! Well-behaved ones run on this machine's own `/dev/kvm`. Then this program runs again inside a
//! TCG guest, which has KVM and a PMU wherever the tests run, and where hostile guests do no harm.

#[cfg(target_arch = "x86_64")]
#[path = "x86.rs"]
mod arch;
#[path = "../guests/harness.rs"]
mod harness;
#[cfg(target_arch = "x86_64")]
mod plain;
#[cfg(target_arch = "x86_64")]
mod snapshots;

use std::env;

use libtest_mimic::{Arguments, Failed, Trial};

fn on_an_emulated_host() -> Result<(), Failed> {
    let copy = format!("{}:/usr/bin/kvm-tests", env::current_exe()?.display());
    let boot = arch::emulated_host().options(["--copy", &copy]);
    boot.run("kvm/bare.sh", &[]).map(drop)
}

fn main() {
    let mut trials: Vec<_> = arch::trials().chain(snapshots::trials()).collect();
    if let Err(error) = kvm_ioctls::Kvm::new() {
        let reason = format!("cannot open /dev/kvm: {error}");
        let ignore = |trial: Trial| trial.with_kind(&reason).with_ignored_flag(true);
        trials = trials.into_iter().map(ignore).collect();
    }
    if env::var_os("VPMU_EMULATED_HOST").is_some() {
        trials.extend(arch::emulated_host_trials().chain(snapshots::emulated_host_trials()));
    } else {
        trials.push(Trial::test("on_an_emulated_host", on_an_emulated_host));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
