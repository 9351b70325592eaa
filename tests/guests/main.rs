//! Boots stock kernels and runs `guest-tests/` in them. `VPMU_FULL=1` selects the whole matrix of
//! profiles, kernels and back ends, and `--nocapture` shows every check's figure.

mod arm64;
mod arm64_kvm;
mod broker;
mod cache;
mod cachegrind;
mod cloud;
mod embedding;
mod faults;
mod harness;
mod intel;
mod kvm;
mod profiling;
mod resctrl;
mod rules;
mod s390;
mod soak;
mod uncore;
mod witnesses;
mod x86;

use libtest_mimic::Arguments;

fn main() {
    let arguments = Arguments::from_args();
    let trials = [
        arm64::trials(),
        arm64_kvm::trials(),
        broker::trials(),
        cache::trials(),
        embedding::trials(),
        faults::trials(),
        intel::trials(),
        kvm::trials(),
        profiling::trials(),
        resctrl::trials(),
        rules::trials(),
        s390::trials(),
        soak::trials(),
        uncore::trials(),
        witnesses::trials(),
        x86::trials(),
    ];
    libtest_mimic::run(&arguments, trials.into_iter().flatten().collect()).exit();
}
