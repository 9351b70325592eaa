//! The plugin's end of the rules: the report, the trace and stopping for a debugger.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use super::plugin;
use crate::check::{Finding, JsonLines, Monitor, Report, Rule};
use crate::device::Provenance;

/// A plugin cannot stop the machine, nor learn that QEMU is about to. It asks QEMU's monitor, and
/// holds the vCPU for this long so that it gets no further than the end of its block.
const STOP_LATENCY: Duration = Duration::from_secs(1);

/// The machine's monitor. `break_on` is a rule, and a pipe to QEMU's own monitor.
pub fn monitor(trace: Option<&Path>, break_on: Option<(Rule, PathBuf)>) -> Result<Monitor, String> {
    let mut monitor = Monitor::default();
    if let Some(path) = trace {
        let lines = JsonLines::create(path);
        monitor
            .trace_to(lines.map_err(|error| format!("cannot write the trace {path:?}: {error}"))?);
    }
    monitor.on_finding(move |finding| {
        // The command line looks up symbols while the guest still runs.
        write_report();
        if let Some((_, commands)) = break_on.as_ref().filter(|(rule, _)| *rule == finding.rule) {
            stop(commands, finding);
        }
    });
    Ok(monitor)
}

fn stop(commands: &Path, finding: &Finding) {
    match fs::write(commands, "stop\n") {
        Ok(()) => {
            let thread: usize = finding.vcpu + 1;
            eprintln!("vpmu: {finding}\nvpmu: stopped for gdb, where this vCPU is thread {thread}");
            std::thread::sleep(STOP_LATENCY);
        }
        Err(error) => eprintln!("vpmu: cannot stop the guest through {commands:?}: {error}"),
    }
}

fn report() -> Report {
    let mut device = plugin().tally.report();
    device.faults = plugin().faults.strikes();
    plugin().monitor.report(device)
}

/// Writes the report so far, if one was asked for.
fn write_report() {
    static WRITING: Mutex<()> = Mutex::new(());
    if let Some(path) = &plugin().report {
        let _writing = WRITING.lock();
        let json: Vec<u8> = serde_json::to_vec(&report()).expect("a report is plain data");
        if let Err(error) = fs::write(path, json) {
            eprintln!("vpmu: cannot write the report {path:?}: {error}");
        }
    }
}

/// Writes the report, or else prints what the user must know of it.
pub fn conclude() {
    if plugin().report.is_some() {
        return write_report();
    }
    let Report { device, findings } = report();
    for event in device.events {
        if event.provenance == Provenance::Unavailable {
            eprintln!(
                "vpmu: the guest asked for {}, which is unavailable",
                event.name
            );
        }
    }
    for finding in findings {
        eprintln!("vpmu: {finding}");
    }
}
