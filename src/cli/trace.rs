//! Receiving a machine's trace, in constant memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, PipeReader, PipeWriter, Write};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};

use super::scratch;
use super::timeline::Timeline;

/// A pipe that takes a machine's trace to `--trace`, to a timeline, or to both.
pub struct Tracer {
    input: PipeWriter,
    thread: JoinHandle<io::Result<Option<Timeline>>>,
}

impl Tracer {
    /// Starts to listen, unless the trace is wanted for neither.
    pub fn start(path: Option<&Path>, timeline: bool) -> Result<Option<Self>> {
        if path.is_none() && !timeline {
            return Ok(None);
        }
        let create = |path: &Path| {
            File::create(path).with_context(|| format!("cannot write --trace {}", path.display()))
        };
        let file = path.map(create).transpose()?;
        let (output, input) = io::pipe()?;
        let thread = thread::spawn(move || {
            let result = receive(&output, file, timeline.then(Timeline::default));
            // A full disk must not stall the guest.
            io::copy(&mut &output, &mut io::sink())?;
            result
        });
        Ok(Some(Self { input, thread }))
    }

    /// Where the machine writes.
    pub fn path(&self) -> PathBuf {
        scratch::path_of(&self.input)
    }

    /// Waits for the last of a stopped machine's trace.
    pub fn finish(self) -> Result<Option<Timeline>> {
        drop(self.input);
        let result = self
            .thread
            .join()
            .map_err(|_| anyhow!("cannot read the trace"))?;
        result.context("cannot write --trace")
    }
}

fn receive(
    pipe: &PipeReader,
    file: Option<File>,
    mut timeline: Option<Timeline>,
) -> io::Result<Option<Timeline>> {
    let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
    let mut file = file.map(BufWriter::new);
    // A machine that is killed may leave half a line.
    while pipe.read_until(b'\n', &mut line)? != 0 && line.ends_with(b"\n") {
        file.iter_mut().try_for_each(|file| file.write_all(&line))?;
        if let Some(timeline) = &mut timeline {
            timeline.push(serde_json::from_slice(&line)?);
        }
        line.clear();
    }
    file.iter_mut().try_for_each(BufWriter::flush)?;
    Ok(timeline)
}
