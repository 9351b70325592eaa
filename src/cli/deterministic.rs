//! `--deterministic`: keeps the host's clock, entropy and pace from reaching the guest.

use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::io::{FdFlags, fcntl_setfd};

use super::options::RunOptions;
use super::output::note;

/// The most standard input that a run takes. It travels in the initramfs.
const INPUT_LIMIT: u64 = 256 << 20;
/// How long input may take before the user is told what the wait is for.
const PATIENCE: Duration = Duration::from_secs(3);

/// QEMU's arguments for a machine whose time is its instruction count, at one a nanosecond, and
/// whose entropy comes from `seed`.
pub fn qemu_arguments(seed: u64) -> [String; 6] {
    [
        "-icount",
        "shift=0,sleep=off",
        "-rtc",
        "clock=vm,base=2025-01-01T00:00:00",
        "-seed",
        &seed.to_string(),
    ]
    .map(String::from)
}

/// Checks the options of a run, and reads all of its standard input if it is deterministic.
pub fn input(options: &RunOptions) -> Result<Option<Vec<u8>>> {
    if !options.hardware.deterministic {
        return Ok(None);
    }
    ensure!(options.cpus == 1, "--deterministic needs --cpus 1");
    if io::stdin().is_terminal() {
        ensure!(
            !options.command.is_empty(),
            "--deterministic cannot run an interactive shell; give it a command"
        );
        return Ok(Some(Vec::new()));
    }
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let read = io::stdin().take(INPUT_LIMIT + 1).read_to_end(&mut bytes);
        sender.send(read.map(|_| bytes))
    });
    let read = receiver.recv_timeout(PATIENCE).or_else(|_| {
        note("--deterministic waits for the end of standard input; use </dev/null for none");
        receiver.recv_timeout(options.timeout.unwrap_or(Duration::MAX))
    });
    let bytes = (read.context("standard input did not end within --timeout")?)
        .context("cannot read standard input")?;
    ensure!(
        bytes.len() as u64 <= INPUT_LIMIT,
        "--deterministic takes at most {} MiB of standard input",
        INPUT_LIMIT >> 20
    );
    Ok(Some(bytes))
}

/// Makes a full port stall `qemu`, and the guest's time with it, where the guest would otherwise see
/// a busy device. Returns a socket to keep open until QEMU has been spawned.
///
/// QEMU makes its ports non-blocking as it starts, so it is held while that is undone.
pub fn stall_on_output(qemu: &mut Command, ports: &[UnixStream]) -> io::Result<UnixStream> {
    let (mut monitor, theirs) = UnixStream::pair()?;
    fcntl_setfd(&theirs, FdFlags::empty())?;
    qemu.args(["-preconfig", "-qmp", "chardev:hold", "-chardev"])
        .arg(format!("socket,id=hold,fd={}", theirs.as_raw_fd()));
    let ports = ports.iter().map(UnixStream::try_clone);
    let ports: Vec<_> = ports.collect::<io::Result<_>>()?;
    // An error here means that QEMU has ended, which the session reports.
    thread::spawn(move || -> io::Result<u64> {
        BufReader::new(&monitor).skip_until(b'\n')?;
        for port in ports {
            port.set_nonblocking(false)?;
        }
        monitor.write_all(br#"{"execute":"qmp_capabilities"}{"execute":"x-exit-preconfig"}"#)?;
        io::copy(&mut monitor, &mut io::sink())
    });
    Ok(theirs)
}
