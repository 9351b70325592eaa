//! Pausing a machine: each vCPU's thread parks between two instructions, and there answers requests
//! for its state.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use super::run::{Board, RETRY};
use super::{Error, Vmm, arch};
use crate::lock::lock;

/// Asks a parked vCPU for its state, by saying where to send it.
type Request = Sender<Result<arch::SavedVcpu, Error>>;

/// Holds a machine's vCPUs.
#[derive(Default)]
pub(super) struct Brake {
    applied: AtomicBool,
    /// While it is applied, the vCPUs that have parked. Each leaves when its sender is dropped.
    parked: Mutex<Option<BTreeMap<u32, Sender<Request>>>>,
}

impl Brake {
    /// Whether a vCPU must finish its instruction and park.
    pub fn applied(&self) -> bool {
        self.applied.load(SeqCst)
    }

    /// Holds the calling thread, which runs the vCPU `index`, until the brake is released.
    pub fn park(&self, index: u32, mut save: impl FnMut() -> Result<arch::SavedVcpu, Error>) {
        let (sender, requests) = mpsc::channel();
        match &mut *lock(&self.parked) {
            Some(parked) => parked.insert(index, sender),
            None => return,
        };
        for reply in requests {
            let _ = reply.send(save());
        }
    }

    fn set(&self, applied: bool) {
        let mut parked = lock(&self.parked);
        self.applied.store(applied, SeqCst);
        *parked = applied.then(BTreeMap::new);
    }
}

/// A machine that is paused. Dropping this lets it carry on.
pub struct Paused<'a> {
    pub(super) board: Arc<Board>,
    _vmm: PhantomData<&'a mut Vmm>,
}

impl Vmm {
    /// Stops every vCPU between two instructions, and takes no more input. The guest's clocks run on.
    pub fn pause(&mut self) -> Result<Paused<'_>, Error> {
        let paused = Paused {
            board: self.board.upgrade().ok_or(Error::Stopped)?,
            _vmm: PhantomData,
        };
        paused.hold(true);
        let board = &paused.board;
        while lock(&board.brake.parked).as_ref().map(BTreeMap::len) != Some(board.cpus) {
            if board.is_off() {
                return Err(Error::Stopped);
            }
            // A signal that comes just before KVM_RUN is lost, so it is repeated.
            board.interrupt_vcpus();
            thread::sleep(RETRY);
        }
        Ok(paused)
    }
}

impl Paused<'_> {
    /// Stops the machine without running it any further, as the source of a migration must. All
    /// that the guest has written is still handed over.
    pub fn stop(self) {
        self.board.turn_off();
    }

    /// The state of each vCPU, which has then handed in its PMU's too.
    pub(super) fn save_vcpus(&self) -> Result<Vec<arch::SavedVcpu>, Error> {
        let parked = lock(&self.board.brake.parked);
        let ask = |vcpu: &Sender<Request>| {
            let (request, reply) = mpsc::channel();
            let _ = vcpu.send(request);
            reply
        };
        let replies: Vec<_> = parked.iter().flat_map(BTreeMap::values).map(ask).collect();
        let states = replies.iter().map(|reply| reply.recv());
        states.map(|state| state.or(Err(Error::Stopped))?).collect()
    }

    fn hold(&self, held: bool) {
        for uart in &self.board.uarts {
            lock(uart).hold(held || self.board.is_off());
        }
        self.board.brake.set(held);
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.hold(false);
    }
}
