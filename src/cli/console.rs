//! Watching the guest's console for a kernel in trouble.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};

use super::transport;

/// How much of a line is kept.
const LINE_LIMIT: usize = 512;
/// How many lines of reports are kept, for all reports together.
const REPORT_LIMIT: usize = 300;
/// Where a report that has no closing line is cut off.
const REPORT_LINES: usize = 100;
/// How many of the last lines are kept.
const TAIL: usize = 15;

/// How the kernel starts a report that it survives.
const WARNINGS: [&str; 6] = [
    "------------[ cut here ]",
    "WARNING: ",
    "BUG: ",
    "Unable to handle kernel ",
    "watchdog: BUG: ",
    "unchecked MSR access error",
];

/// What a console has shown, in bounded space.
#[derive(Default)]
pub struct Log {
    /// Whether the kernel oopsed or panicked.
    pub crashed: bool,
    /// Whether it killed a process for want of memory.
    pub out_of_memory: bool,
    /// Whether it gave up on its initramfs, and so lacks files.
    pub lacks_files: bool,
    /// The lines of its warnings, oopses and panics.
    pub reports: Vec<String>,
    /// The last lines of any kind.
    pub tail: VecDeque<String>,
    line: Vec<u8>,
    report_lines_left: usize,
}

impl Log {
    /// Takes in more of the console's output.
    pub fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            match byte {
                b'\n' => self.end_line(),
                b'\r' => {}
                _ if self.line.len() < LINE_LIMIT => self.line.push(byte),
                _ => {}
            }
        }
    }

    fn end_line(&mut self) {
        let line = String::from_utf8_lossy(&self.line).into_owned();
        self.line.clear();
        let message = message(&line);
        let crash = message.starts_with("Kernel panic - not syncing") || is_oops(message);
        self.crashed |= crash;
        self.out_of_memory |= message.starts_with("Out of memory: Killed");
        self.lacks_files |= message.starts_with("Initramfs unpacking failed");
        if crash || WARNINGS.iter().any(|start| message.starts_with(start)) {
            self.report_lines_left = REPORT_LINES;
        }
        if self.report_lines_left > 0 && self.reports.len() < REPORT_LIMIT {
            self.reports.push(line.clone());
            self.report_lines_left = if message.starts_with("---[ end ") {
                0
            } else {
                self.report_lines_left - 1
            };
        }
        if self.tail.len() == TAIL {
            self.tail.pop_front();
        }
        self.tail.push_back(line);
    }
}

/// Reads a console to its end. It is copied to `file`, and with `show` to standard output.
pub fn watch(port: UnixStream, mut file: Option<File>, show: bool) -> Result<Log> {
    let mut log = Log::default();
    let mut buffer = [0; 4096];
    loop {
        let count = transport::read_port(&port, &mut buffer);
        let text = &buffer[..count];
        if text.is_empty() {
            return Ok(log);
        }
        log.push(text);
        if let Some(file) = &mut file {
            let lines: Vec<_> = text.iter().copied().filter(|&byte| byte != b'\r').collect();
            file.write_all(&lines).context("cannot write --console")?;
        }
        if show {
            io::stdout().write_all(text)?;
            io::stdout().flush()?;
        }
    }
}

/// `line` without its time stamp and caller id.
fn message(line: &str) -> &str {
    line.strip_prefix('[')
        .and_then(|rest| rest.split_once("] "))
        .map_or(line, |(_, message)| message)
}

/// Every architecture's `die` prints a title, a colon, a code and then the count of oopses as `[#1]`.
fn is_oops(message: &str) -> bool {
    let count = message
        .split_once(" [#")
        .filter(|(title, _)| title.contains(": "))
        .and_then(|(_, rest)| rest.split_once(']'));
    count.is_some_and(|(count, _)| count.parse::<u32>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log(text: &str) -> Log {
        let mut log = Log::default();
        log.push(text.as_bytes());
        log
    }

    #[test]
    fn an_oops_on_any_architecture_is_a_crash() {
        for title in [
            "Oops: general protection fault, maybe for address 0x0: 0000 [#1] PREEMPT SMP NOPTI",
            "Internal error: Oops - Undefined instruction: 0000000002000000 [#1] SMP",
            "illegal operation: 0001 ilc:2 [#1]SMP",
        ] {
            assert!(
                log(&format!("[    1.5][    T1] {title}\r\n")).crashed,
                "{title}"
            );
        }
    }

    #[test]
    fn a_warning_is_kept_from_start_to_end_and_is_no_crash() {
        let log = log(
            "[ 1.0] RETBleed: WARNING: harmless\n[ 1.1] WARNING: CPU: 0\n[ 1.2] ---[ end trace 0 ]---\n[ 1.3] later\n",
        );
        assert_eq!(
            log.reports,
            ["[ 1.1] WARNING: CPU: 0", "[ 1.2] ---[ end trace 0 ]---"]
        );
        assert!(!log.crashed);
    }

    #[test]
    fn a_flood_takes_bounded_space() {
        let log = log(&format!("BUG: {}\n", "x".repeat(1000)).repeat(1000));
        assert_eq!(log.reports.concat().len(), REPORT_LIMIT * LINE_LIMIT);
    }
}
