//! The host's end of `images/measure`. Like all that a guest sends, its results may be hostile.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};

/// The files that it makes.
const NAMES: [&str; 8] = [
    "counts",
    "finished",
    "kallsyms",
    "perf.data",
    "refused",
    "stacks",
    "tier0-off",
    "tier1-off",
];
/// How much of the end of standard error is kept: more than a line with a path.
const TAIL: usize = 8192;
const TAR_BLOCK: usize = 512;

/// A function of `images/measure`, under which the command runs.
pub struct Tool {
    /// Its name and first arguments.
    pub words: Vec<OsString>,
    /// What it sends back.
    pub results: Arc<Results>,
}

impl Tool {
    /// The function that `words` call.
    pub fn new(words: &[&str]) -> Self {
        Self {
            words: words.iter().map(OsString::from).collect(),
            results: Arc::default(),
        }
    }
}

/// The results of one run.
#[derive(Default)]
pub struct Results {
    files: Mutex<HashMap<&'static str, File>>,
    last_words: Mutex<Vec<u8>>,
}

impl Results {
    /// Reads a tar archive of at most `limit` bytes, and no more than that archive.
    pub fn receive(&self, port: impl Read, limit: u64) -> Result<()> {
        let mut archive = tar::Archive::new(port.take(limit));
        let receive = || {
            for member in archive.entries()? {
                let mut member = member?;
                let path = member.path()?.into_owned();
                if let Some(name) = NAMES.into_iter().find(|name| path.ends_with(name)) {
                    // The holes of a sparse file would not count towards the limit.
                    let is_file = member.header().entry_type().is_file();
                    ensure!(is_file, "{name} is not a file");
                    let mut file = tempfile::tempfile()?;
                    io::copy(&mut member, &mut file)?;
                    file.rewind()?;
                    lock(&self.files).insert(name, file);
                }
            }
            // Two empty blocks end an archive, and the reader stops at the first.
            Ok(archive.into_inner().read_exact(&mut [0; TAR_BLOCK])?)
        };
        receive().context("cannot receive perf's results")
    }

    /// The file `name`, if it came.
    pub fn take(&self, name: &str) -> Option<File> {
        lock(&self.files).remove(name)
    }

    /// The end of what the command and `perf` wrote.
    pub fn last_words(&self) -> Vec<u8> {
        lock(&self.last_words).clone()
    }
}

/// Standard error, which keeps its end among the results.
pub struct Overheard(pub Arc<Results>);

impl Write for Overheard {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = io::stderr().write(bytes)?;
        let mut kept = lock(&self.0.last_words);
        kept.extend(&bytes[written.saturating_sub(TAIL)..written]);
        let excess = kept.len().saturating_sub(TAIL);
        kept.drain(..excess);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it is held")
}
