//! Naming kernel addresses. The guest itself lists the symbols, so they are right under KASLR, in
//! modules, and for any kernel file.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::check::Finding;

/// Symbols are asked for by the 64 KiB, which is more than any function takes.
const WINDOW_BITS: u32 = 16;
/// How long the guest may take to show that it has heard the request.
const SIGN_OF_LIFE: Duration = Duration::from_secs(10);
/// How long it may then take over it.
const PATIENCE: Duration = Duration::from_secs(60);
/// The most that it may send.
const REPLY_LIMIT: u64 = 16 << 20;
/// The most characters of a name that are kept.
const NAME_LIMIT: usize = 128;

/// The functions around some addresses.
#[derive(Default)]
pub struct Symbols {
    windows: BTreeSet<u64>,
    functions: BTreeMap<u64, String>,
}

impl Symbols {
    /// Asks a guest whose command has ended for the functions around `findings`. One that does not
    /// answer leaves them without names.
    pub fn ask(control: &UnixStream, findings: &[Finding]) -> Self {
        let addresses = (findings.iter()).flat_map(|it| it.stack_top.into_iter().chain([it.pc]));
        let windows = addresses.map(|address| address.0 >> WINDOW_BITS);
        let mut symbols = Self {
            windows: windows.flat_map(|it| [it.saturating_sub(1), it]).collect(),
            ..Self::default()
        };
        if !findings.is_empty() {
            let _ = symbols.exchange(control);
        }
        symbols
    }

    fn exchange(&mut self, mut control: &UnixStream) -> io::Result<()> {
        let prefixes = self
            .windows
            .iter()
            .map(|window| format!("-e {window:012x} "));
        control.write_all((prefixes.collect::<String>() + "\n").as_bytes())?;
        // It starts with an empty line, which may be behind the padding of the archive of `/out`.
        let mut reply = BufReader::new(Until(control, Instant::now() + SIGN_OF_LIFE));
        reply.skip_until(b'\n')?;
        reply.get_mut().1 = Instant::now() + PATIENCE;
        self.read(reply)
    }

    /// Reads lines of `/proc/kallsyms`, up to the line `end`.
    fn read(&mut self, reply: impl BufRead) -> io::Result<()> {
        for line in reply.take(REPLY_LIMIT).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["end"] => break,
                [address, "t" | "T" | "w" | "W", name, ..] => {
                    if let Ok(address) = u64::from_str_radix(address, 16) {
                        (self.functions).insert(address, name.chars().take(NAME_LIMIT).collect());
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// `address` as `function+0x1c`, if that is known.
    pub fn name(&self, address: u64) -> Option<String> {
        let (start, name) = self.functions.range(..=address).next_back()?;
        let mut between = start >> WINDOW_BITS..=address >> WINDOW_BITS;
        let certain = between.all(|window| self.windows.contains(&window));
        certain.then(|| format!("{name}+{:#x}", address - start))
    }

    /// Fills in the names of `finding`.
    pub fn annotate(&self, finding: &mut Finding) {
        finding.symbol = self.name(finding.pc.0);
        // A kernel with paravirtual operations has one WRMSR and one RDMSR for all its drivers.
        let is_accessor = |name: &String| name.starts_with("native_") && name.contains("_msr");
        let stack_top = finding.stack_top.take();
        let caller = stack_top.filter(|_| finding.symbol.as_ref().is_some_and(is_accessor));
        finding.caller = caller.and_then(|address| self.name(address.0));
    }
}

/// A port that can be read until a deadline.
struct Until<'a>(&'a UnixStream, Instant);

impl Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A time-out of zero is an error, which is what is wanted.
        let left = self.1.saturating_duration_since(Instant::now());
        self.0.set_read_timeout(Some(left))?;
        self.0.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn symbols(reply: &str) -> Symbols {
        let mut symbols = Symbols {
            windows: [1, 2].into(),
            ..Symbols::default()
        };
        symbols.read(reply.as_bytes()).unwrap();
        symbols
    }

    #[test]
    fn an_address_is_named_only_where_the_guest_listed_the_functions() {
        let symbols =
            symbols("1fff0 t first\t[module]\n20100 T second\n20200 d data\nend\n20300 t late\n");
        assert_eq!(symbols.name(0x20004).unwrap(), "first+0x14");
        assert_eq!(symbols.name(0x20300).unwrap(), "second+0x200");
        assert_eq!(symbols.name(0x1ffef), None);
        assert_eq!(symbols.name(0x30000), None);
    }

    #[test]
    fn a_hostile_name_is_cut_short() {
        let symbols = symbols(&format!("junk\nzz t bad\n10000 t {}\n", "x".repeat(10_000)));
        assert_eq!(
            symbols.name(0x10000).unwrap().len(),
            NAME_LIMIT + "+0x0".len()
        );
    }
}
