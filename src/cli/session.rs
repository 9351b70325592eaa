//! Serving a machine's ports from boot until the command ends, the machine stops or time runs out.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::termios::{self, OptionalActions, Termios};
use signal_hook::consts::{SIGINT, SIGPIPE, SIGTERM};

use super::backend::Machine;
use super::console::{self, Log};
use super::outbox;
use super::output::note;
use super::symbols::Symbols;
use super::tool::{Overheard, Results};
use super::transport::{self, Ports, Protocol};
use crate::check::Report;

/// How often a waiting session looks for a signal and at the clock.
const TICK: Duration = Duration::from_millis(50);
/// How long output that is on its way may take, once a run has been cut short.
const DRAIN: Duration = Duration::from_secs(2);

/// Ctrl-], which leaves an interactive guest even if it hangs.
const ESCAPE: u8 = 0x1d;

/// Why a session ended.
pub enum End {
    /// The command exited with this status, and all that it wrote has arrived.
    Exited(u8),
    /// The machine stopped first.
    Stopped,
    /// Time ran out.
    TimedOut,
    /// The user interrupted it, or closed its output: `vpmu` should die of this signal.
    Signal(i32),
    /// Something failed on the host.
    Failed(anyhow::Error),
}

/// What the host does with a machine's ports.
pub struct Session {
    /// What the guest has been told.
    pub protocol: Protocol,
    /// Where the console goes.
    pub console: Option<File>,
    /// Where `/out` goes.
    pub out: Option<PathBuf>,
    /// Where a tool's results go.
    pub results: Option<Arc<Results>>,
    /// The most bytes that either may have.
    pub limit: u64,
    /// How long the machine may run.
    pub timeout: Option<Duration>,
}

/// What a port's thread has to say when it ends.
enum Done {
    Console(Log),
    Output,
    Control(Option<u8>),
}

/// The threads that have ended so far.
#[derive(Default)]
struct Progress {
    log: Option<Log>,
    outputs: usize,
    status: Option<Option<u8>>,
}

impl Progress {
    fn streams_done(&self) -> bool {
        self.outputs == 2 && self.status.is_some()
    }

    /// Takes in threads' news until `finished`, or returns why the wait was cut short.
    fn wait(
        &mut self,
        news: &Receiver<Result<Done>>,
        signal: &AtomicUsize,
        timeout: Option<Duration>,
        finished: impl Fn(&Self) -> bool,
    ) -> Option<End> {
        let start = Instant::now();
        loop {
            if let Ok(signal @ 1..) = signal.load(Relaxed).try_into() {
                return Some(End::Signal(signal));
            } else if finished(self) {
                return None;
            } else if timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
                return Some(End::TimedOut);
            }
            match news.recv_timeout(TICK) {
                Ok(Ok(Done::Console(log))) => self.log = Some(log),
                Ok(Ok(Done::Output)) => self.outputs += 1,
                Ok(Ok(Done::Control(status))) => self.status = Some(status),
                Ok(Err(error)) if is_broken_pipe(&error) => return Some(End::Signal(SIGPIPE)),
                Ok(Err(error)) => return Some(End::Failed(error)),
                Err(_) => {}
            }
        }
    }
}

impl Session {
    /// Starts a machine with `start`, serves it and stops it.
    pub fn run(
        self,
        start: impl FnOnce(Ports) -> Result<Box<dyn Machine>>,
    ) -> Result<(End, Log, Symbols, Result<Report>)> {
        let signal = Arc::new(AtomicUsize::new(0));
        for number in [SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(number, signal.clone(), number.try_into()?)?;
        }
        if self.protocol.interactive {
            note("starting a shell in the guest; `exit` or Ctrl-] ends it");
        }
        let _terminal = self
            .protocol
            .interactive
            .then(RawTerminal::enter)
            .transpose()?;
        let (ours, theirs) = transport::connect()?;
        let (sender, news) = mpsc::channel();
        let timeout = self.timeout;
        let control = ours[3].try_clone()?;
        self.serve(ours, &sender)?;
        let machine = start(theirs)?;

        let mut progress = Progress::default();
        let cut = progress.wait(&news, &signal, timeout, Progress::streams_done);
        let symbols = match (&cut, progress.status) {
            (None, Some(Some(_))) => Symbols::ask(&control, &machine.findings()),
            _ => Symbols::default(),
        };
        let report = machine.stop();
        let late = match cut {
            None => progress.wait(&news, &signal, None, |progress| progress.log.is_some()),
            Some(_) => progress.wait(&news, &signal, Some(DRAIN), |progress| {
                progress.log.is_some() && progress.streams_done()
            }),
        };
        let end = cut
            .or(late)
            .unwrap_or(progress.status.flatten().map_or(End::Stopped, End::Exited));
        Ok((end, progress.log.unwrap_or_default(), symbols, report))
    }

    /// Gives each stream a thread. They are not joined, because the user's streams may block for ever.
    fn serve(
        self,
        [console, stdio, stderr, control]: Ports,
        news: &Sender<Result<Done>>,
    ) -> Result<()> {
        let Self {
            protocol,
            console: console_file,
            out,
            results,
            limit,
            ..
        } = self;
        let spawn = |job: Box<dyn FnOnce() -> Result<Done> + Send>| {
            let news = news.clone();
            thread::spawn(move || news.send(job()));
        };

        let interactive = protocol.interactive;
        if interactive {
            let port = console.try_clone()?;
            thread::spawn(move || forward_keys(port));
        }
        spawn(Box::new(move || {
            console::watch(console, console_file, interactive).map(Done::Console)
        }));

        let (request, requests) = mpsc::sync_channel(1);
        let input: Box<dyn Read + Send> = if interactive || in_background() {
            Box::new(io::empty())
        } else {
            Box::new(io::stdin())
        };
        let input_port = stdio.try_clone()?;
        thread::spawn(move || transport::serve_input(input, input_port, requests));

        let outputs: [(_, Box<dyn Write + Send>); 2] = [
            (stdio, Box::new(io::stdout())),
            match results.clone() {
                Some(results) => (stderr, Box::new(Overheard(results))),
                None => (stderr, Box::new(io::stderr())),
            },
        ];
        for (port, sink) in outputs {
            let mark = protocol.end_mark();
            spawn(Box::new(move || {
                transport::copy_output(port, sink, &mark)
                    .context("cannot write the command's output")?;
                Ok(Done::Output)
            }));
        }

        spawn(Box::new(move || {
            let mut control = BufReader::new(control);
            // A guest has one request open at a time. More are dropped, so that they cannot pile up.
            let status =
                transport::await_status(&mut control, |limit| _ = request.try_send(limit))?;
            if let (Some(_), Some(results)) = (status, results) {
                results.receive(&mut control, limit)?;
            }
            if let (Some(_), Some(folder)) = (status, out) {
                outbox::unpack(control, &folder, limit)?;
            }
            Ok(Done::Control(status))
        }));
        Ok(())
    }
}

fn forward_keys(mut port: UnixStream) -> io::Result<()> {
    for key in io::stdin().lock().bytes() {
        match key? {
            ESCAPE => signal_hook::low_level::raise(SIGINT)?,
            key => port.write_all(&[key])?,
        }
    }
    Ok(())
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// The guest asks for input whether or not the command reads it, and reading the terminal would
/// suspend a background job.
fn in_background() -> bool {
    io::stdin().is_terminal()
        && termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

/// Keeps the user's terminal raw, so that the guest's does the editing and gets Ctrl-C.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> io::Result<Self> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(saved))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
