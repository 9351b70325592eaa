//! A TCG guest that is fitted out as a cloud's host, for the scripts of `guest-tests/broker/`.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Failed;
use serde_json::Value;

use crate::harness::{Boot, VPMU};

/// A host with KVM and a small L3, and with `vpmu` and all that it needs to boot a guest.
pub fn host() -> Result<Boot, Failed> {
    let paths = Command::new(VPMU)
        .args(["fetch", "--json", "--pmu=amd-zen4"])
        .output()?;
    let paths: Value = serde_json::from_slice(&paths.stdout)?;
    let path = |key: &str| {
        paths[key]
            .as_str()
            .ok_or(format!("vpmu fetch gave no {key}"))
    };
    let userland = Path::new(path("userland")?).parent().ok_or("no folder")?;
    Ok(Boot::new("x86_64", "amd-zen4").cpus(2).options([
        "--module=kvm_amd",
        "--memory=3G",
        "--append=mitigations=off",
        "--set=cache.l2.kib=256",
        "--set=cache.l3.kib=8192",
        "--set=x86.rdt.rmids=32",
        &format!("--copy={VPMU}:/usr/bin/vpmu"),
        &format!("--copy={}:/vmlinux", path("vmlinux")?),
        &format!("--copy={}:/cache/images/", userland.display()),
    ]))
}
