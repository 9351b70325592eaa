//! How long `vpmu test` takes.

use std::process::Command;

use libtest_mimic::Failed;

use crate::harness::VPMU;
use crate::timing::{row, seconds};

pub fn section() -> Result<(), Failed> {
    // Debian's 6.12 fails the s390 suite, and so does its 6.1.
    for pmu in ["amd-zen4", "intel-arch", "arm-pmuv3"] {
        let vpmu = |command| {
            let mut vpmu = Command::new(VPMU);
            vpmu.args([command, "--pmu", pmu]);
            vpmu
        };
        seconds(&mut vpmu("fetch"))?;
        let took = seconds(&mut vpmu("test"))?;
        row(&format!("vpmu test --pmu {pmu}, s"), took, ..60.0, "");
    }
    Ok(())
}
