//! Small bare-metal guests that test the KVM adapter on this machine's own `/dev/kvm`.

#[cfg(target_arch = "x86_64")]
mod x86;

use libtest_mimic::{Arguments, Trial};

fn main() {
    let mut trials: Vec<Trial> = Vec::new();
    #[cfg(target_arch = "x86_64")]
    trials.extend(x86::trials());

    if let Err(error) = kvm_ioctls::Kvm::new() {
        let reason = format!("cannot open /dev/kvm: {error}");
        let ignore = |trial: Trial| trial.with_kind(&reason).with_ignored_flag(true);
        trials = trials.into_iter().map(ignore).collect();
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
