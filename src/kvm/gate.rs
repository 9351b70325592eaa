//! Keeping all of a machine's vCPUs out of the guest for a moment, so that its code can change.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::Error;
use super::kick::Thread;
use crate::lock::lock;

const PATIENCE: Duration = Duration::from_secs(30);

/// What every vCPU passes on its way into the guest. Passing takes no lock while it is open.
#[derive(Debug, Default)]
pub struct Gate {
    closed: AtomicBool,
    /// Locked for as long as the gate is closed.
    passes: Mutex<Vec<Weak<Pass>>>,
}

/// One vCPU's place at the [`Gate`].
#[derive(Debug)]
pub struct Pass {
    thread: Thread,
    inside: AtomicBool,
}

impl Gate {
    /// Adds the vCPU that `thread` runs.
    pub fn join(&self, thread: Thread) -> Arc<Pass> {
        let inside = AtomicBool::new(false);
        let pass = Arc::new(Pass { thread, inside });
        let mut passes = lock(&self.passes);
        if passes.len() == passes.capacity() {
            passes.retain(|pass| pass.strong_count() > 0);
        }
        passes.push(Arc::downgrade(&pass));
        pass
    }

    /// Waits until the gate is open, and notes that the vCPU is in the guest.
    pub fn enter(&self, pass: &Pass) {
        pass.inside.store(true, SeqCst);
        while self.closed.load(SeqCst) {
            pass.leave();
            drop(lock(&self.passes));
            pass.inside.store(true, SeqCst);
        }
    }

    /// Runs `work` while no vCPU is in the guest.
    #[cfg_attr(
        target_arch = "aarch64",
        expect(dead_code, reason = "arm64 patches before any vCPU runs")
    )]
    pub fn stopped<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        let passes = lock(&self.passes);
        self.closed.store(true, SeqCst);
        let inside = || {
            let live = passes.iter().filter_map(Weak::upgrade);
            live.filter(|pass| pass.inside.load(SeqCst))
        };
        inside().for_each(|pass| pass.thread.kick());
        let start = Instant::now();
        let result = loop {
            if inside().next().is_none() {
                break Ok(work());
            }
            if start.elapsed() > PATIENCE {
                break Err(Error::VcpuDidNotStop);
            }
            std::thread::sleep(Duration::from_micros(50));
        };
        self.closed.store(false, SeqCst);
        result
    }
}

impl Pass {
    /// Notes that the vCPU is out of the guest.
    pub fn leave(&self) {
        self.inside.store(false, SeqCst);
    }
}
