//! Boots stock kernels and runs `guest-tests/` in them. `VPMU_FULL=1` selects the whole matrix of
//! kernels and vCPU counts, and `--nocapture` shows every check's figure.

mod arm64;
mod arm64_kvm;
mod cache;
mod cachegrind;
mod faults;
mod harness;
mod intel;
mod kvm;
mod resctrl;
mod rules;
mod s390;
mod uncore;
mod x86;

use libtest_mimic::Arguments;

fn main() {
    let mut arguments = Arguments::from_args();
    // A guest has up to two vCPUs, which are meant to run at the same time.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert(cores.div_ceil(2));
    let trials = [
        arm64::trials(),
        arm64_kvm::trials(),
        cache::trials(),
        faults::trials(),
        intel::trials(),
        kvm::trials(),
        resctrl::trials(),
        rules::trials(),
        s390::trials(),
        uncore::trials(),
        x86::trials(),
    ];
    libtest_mimic::run(&arguments, trials.into_iter().flatten().collect()).exit();
}
