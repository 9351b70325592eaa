//! The host's end of the protocol that carries a command's streams. `images/init` is the guest's.
//!
//! A machine has four byte ports, which need no driver but a serial one:
//!
//! | Port | To the host | To the guest |
//! |---|---|---|
//! | 0 | The console | Keys for an interactive shell |
//! | 1 | Standard output, then the end mark | Standard input: a line with a size, then that many bytes |
//! | 2 | Standard error, then the end mark | |
//! | 3 | Lines `read LIMIT`, then `exit STATUS`, then tar archives of the results of `images/measure` and of `/out`, if they are wanted | At the end, if there are findings: `grep`'s patterns for `/proc/kallsyms`, which the guest answers between an empty line and a line `end` |
//!
//! A UART has neither flow control nor an end of file. So the guest asks for each piece of input,
//! where size 0 is the end, and a mark that is new for each run ends the outputs.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail};
use memchr::memmem;

/// One end of each of a machine's ports, in the order of the table above.
pub type Ports = [UnixStream; 4];

/// The end mark's first byte. No UTF-8 text has it, so text is never held back as a possible mark.
const MARK_START: u8 = 0xfe;
/// Longer than any line on port 3.
const LINE_LIMIT: u8 = 32;
/// The most that is read at once.
const BUFFER: usize = 1 << 20;

/// The devices behind ports 1 to 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Ports 1 to 3 of a virtio-serial device.
    Virtio,
    /// The 16550 UARTs `ttyS1` to `ttyS3`.
    Uart,
}

/// What host and guest agree on for one run.
pub struct Protocol {
    /// The devices in use.
    pub transport: Transport,
    /// Whether the user's terminal is joined to a shell on the console.
    pub interactive: bool,
    send_out: bool,
    nonce: String,
}

impl Protocol {
    /// A protocol with a new end mark. With `send_out`, the guest sends `/out` back.
    pub fn new(transport: Transport, interactive: bool, send_out: bool) -> Self {
        Self {
            transport,
            interactive,
            send_out,
            nonce: nonce(&RandomState::new(), 0),
        }
    }

    /// Makes the end mark follow from `seed`, if there is one, since the guest can read it.
    #[must_use]
    pub fn seeded(mut self, seed: Option<u64>) -> Self {
        if let Some(seed) = seed {
            self.nonce = nonce(&BuildHasherDefault::<DefaultHasher>::default(), seed);
        }
        self
    }

    /// The shell assignments that tell `images/init` about it.
    pub fn settings(&self) -> String {
        // A terminal driver drops what its buffer of 64 KiB, with a flag for each byte, cannot hold.
        let (transport, chunk) = match self.transport {
            Transport::Virtio => ("virtio", BUFFER),
            Transport::Uart => ("uart", 1 << 14),
        };
        let send_out = if self.send_out { "yes" } else { "" };
        // Spelt with an escape, so that a command that prints the settings does not end its output.
        let mark = format!(r"\{MARK_START:o}{}", self.nonce);
        format!("transport={transport} chunk={chunk} send_out={send_out} end_mark='{mark}'\n")
    }

    /// The bytes that end an output.
    pub fn end_mark(&self) -> Vec<u8> {
        [&[MARK_START], self.nonce.as_bytes()].concat()
    }
}

fn nonce(hasher: &impl BuildHasher, seed: u64) -> String {
    let [high, low] = [0, 1].map(|half| hasher.hash_one((seed, half)));
    format!("{high:016x}{low:016x}")
}

/// Connected ports: the host's ends, then the machine's.
pub fn connect() -> io::Result<(Ports, Ports)> {
    let [a, b, c, d] = [
        UnixStream::pair()?,
        UnixStream::pair()?,
        UnixStream::pair()?,
        UnixStream::pair()?,
    ];
    Ok(([a.0, b.0, c.0, d.0], [a.1, b.1, c.1, d.1]))
}

/// Reads from a port. A machine that stops with input unread resets the connection, which is an end too.
pub fn read_port(mut port: impl Read, buffer: &mut [u8]) -> usize {
    loop {
        match port.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result.unwrap_or(0),
        }
    }
}

/// Copies an output from `port` to `sink`, up to `mark` or until the machine stops.
pub fn copy_output(mut port: impl Read, mut sink: impl Write, mark: &[u8]) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    let mut held = 0;
    loop {
        let count = read_port(&mut port, &mut buffer[held..]);
        let data = &buffer[..held + count];
        let end = if count == 0 {
            Some(held)
        } else {
            memmem::find(data, mark)
        };
        let partial =
            || memchr::memrchr(MARK_START, data).filter(|&start| mark.starts_with(&data[start..]));
        let ready = end.or_else(partial).unwrap_or(data.len());
        sink.write_all(&data[..ready])?;
        sink.flush()?;
        if end.is_some() {
            return Ok(());
        }
        held = data.len() - ready;
        buffer.copy_within(ready..ready + held, 0);
    }
}

/// Answers each of the guest's `requests` with a piece of `input`.
pub fn serve_input(
    mut input: impl Read,
    mut port: impl Write,
    requests: impl IntoIterator<Item = usize>,
) -> io::Result<()> {
    for limit in requests {
        let mut buffer = vec![0; limit];
        let size = read_port(&mut input, &mut buffer);
        port.write_all(&[format!("{size}\n").as_bytes(), &buffer[..size]].concat())?;
    }
    Ok(())
}

/// Reads port 3 up to the command's exit status, passing each request for input to `request`.
/// Returns `None` if the machine stops first.
pub fn await_status(port: &mut impl BufRead, mut request: impl FnMut(usize)) -> Result<Option<u8>> {
    loop {
        let mut line = Vec::new();
        let _ = port.take(LINE_LIMIT.into()).read_until(b'\n', &mut line);
        if !line.ends_with(b"\n") && line.len() < LINE_LIMIT.into() {
            return Ok(None);
        }
        let line = String::from_utf8_lossy(&line);
        match line
            .trim_end()
            .split_once(' ')
            .map(|(word, number)| (word, number.parse::<usize>()))
        {
            Some(("read", Ok(limit @ 1..=BUFFER))) => request(limit),
            Some(("exit", Ok(status @ ..=255))) => return Ok(u8::try_from(status).ok()),
            _ => bail!("the guest sent {line:?} on vpmu's control port"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_ends_at_the_mark_wherever_reads_split_it() {
        let mark = Protocol::new(Transport::Uart, false, false).end_mark();
        let data = [b"a\xfe", &mark[..9], b"b\xfe"].concat();
        let sent = [&data, &mark, &b"later"[..]].concat();
        for split in 0..sent.len() {
            let mut output = Vec::new();
            copy_output(sent[..split].chain(&sent[split..]), &mut output, &mark).unwrap();
            assert_eq!(output, data);
        }
    }

    #[test]
    fn the_control_port_takes_only_its_own_lines() {
        let status = |mut text: &[u8]| await_status(&mut text, |limit| assert_eq!(limit, 5));
        assert_eq!(status(b"read 5\nexit 7\n").unwrap(), Some(7));
        assert_eq!(status(b"read 5\nexi").unwrap(), None);
        for hostile in [&b"read 99999999999\n"[..], b"exit 256\n", &[b'x'; 100]] {
            assert!(status(hostile).is_err());
        }
    }
}
