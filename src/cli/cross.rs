//! Building the nested rig's first process for another architecture than the host's.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::profile::Arch;

/// It is in the checkout that this program was built from.
const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/cross-cargo");

/// One of cargo's JSON messages.
#[derive(Deserialize)]
struct Message {
    executable: Option<PathBuf>,
}

/// Has cargo bring the program for `arch` up to date, and returns its path.
pub fn build(arch: Arch) -> Result<PathBuf> {
    let needs = format!("--accel nested-kvm has to compile vpmu for {arch}");
    ensure!(
        Path::new(SCRIPT).is_file(),
        "{needs}, but {SCRIPT} is gone. Build vpmu from a checkout, and keep that"
    );
    let mut cargo = Command::new(SCRIPT);
    cargo.arg(arch.to_string());
    cargo.args(["build", "--message-format=json-render-diagnostics"]);
    if io::stderr().is_terminal() {
        cargo.stderr(Stdio::inherit());
    }
    let output = cargo.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {SCRIPT}"))?;
    ensure!(
        output.status.success(),
        "{needs}, which failed\n{}",
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Message>();
    let program = messages.flatten().find_map(|message| message.executable);
    program.with_context(|| format!("{needs}, but cargo named no program"))
}
