//! Chooses what translated code does. It starts by doing nothing, is translated again when a vCPU
//! needs more, and goes back once no vCPU has needed that for a while.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::source::tcg::ledger::{Events, Needs};

/// Guests stop their counters at every context switch, and between one `perf` and the next.
/// Stepping down and up again costs Linux nearly two seconds, as does counting for about this long.
const LINGER: Duration = Duration::from_secs(5);

/// QEMU ignores a request to retranslate while another vCPU's is under way, and offers no way to
/// wait for that one. This lets it stop all vCPUs before ours runs on uncounted.
const LET_OTHER_VCPU_FINISH: Duration = Duration::from_millis(20);

/// What one vCPU needs, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Claim {
    now: AtomicU64,
    lately: AtomicU64,
}

struct Plan {
    /// What the next translation will do.
    wanted: u64,
    /// The vCPU whose request is under way.
    requester: Option<usize>,
    reviewed: Instant,
}

pub struct Switch {
    /// What code is being translated to do. It changes only while all vCPUs are stopped.
    translated: AtomicU64,
    /// The part of that which a vCPU can rely on without taking the lock.
    assured: AtomicU64,
    claims: Box<[Claim]>,
    plan: Mutex<Plan>,
    /// Has all vCPUs stopped, all translations dropped and [`Switch::commit`] called.
    retranslate: fn(),
}

fn pack(needs: Needs) -> u64 {
    u64::from(needs.checked.0) << 32 | u64::from(needs.counted.0)
}

impl Switch {
    pub fn new(vcpus: usize, retranslate: fn()) -> Self {
        Self {
            translated: AtomicU64::new(0),
            assured: AtomicU64::new(0),
            claims: (0..vcpus).map(|_| Claim::default()).collect(),
            plan: Mutex::new(Plan {
                wanted: 0,
                requester: None,
                reviewed: Instant::now(),
            }),
            retranslate,
        }
    }

    /// What a block that is translated now must do.
    pub fn current(&self) -> Needs {
        let bits = self.translated.load(SeqCst);
        Needs {
            counted: Events((bits & 0xffff_ffff) as u32),
            checked: Events((bits >> 32) as u32),
        }
    }

    /// Makes sure that the next block that `vcpu` runs meets `needs`.
    pub fn claim(&self, vcpu: usize, needs: Needs) {
        let (claim, needs) = (&self.claims[vcpu], pack(needs));
        if claim.now.load(SeqCst) == needs {
            return;
        }
        claim.now.store(needs, SeqCst);
        claim.lately.fetch_or(needs, SeqCst);
        if needs & !self.assured.load(SeqCst) != 0 && self.extend(vcpu, needs) {
            std::thread::sleep(LET_OTHER_VCPU_FINISH);
        }
    }

    /// Drops what no vCPU has needed since the last review.
    pub fn review(&self, vcpu: usize) {
        let Ok(mut plan) = self.plan.try_lock() else {
            return;
        };
        if plan.requester.is_some() || plan.reviewed.elapsed() < LINGER {
            return;
        }
        // Withdrawn first, so that a claim that this scan misses has to take the lock.
        let before = self.assured.swap(0, SeqCst);
        let claims = self
            .claims
            .iter()
            .map(|claim| claim.lately.swap(0, SeqCst) | claim.now.load(SeqCst));
        plan.wanted = claims.fold(0, |all, claim| all | claim) & before;
        plan.reviewed = Instant::now();
        self.assured.store(plan.wanted, SeqCst);
        if plan.wanted != before {
            plan.requester = Some(vcpu);
            (self.retranslate)();
        }
    }

    /// Puts the plan into effect. All vCPUs are stopped.
    pub fn commit(&self) {
        let mut plan = self.plan.lock().expect("a panic aborts");
        (plan.requester, plan.reviewed) = (None, Instant::now());
        self.translated.store(plan.wanted, SeqCst);
        self.assured.store(plan.wanted, SeqCst);
    }

    /// Adds `needs` to the plan. Returns whether they wait on another vCPU's request.
    fn extend(&self, vcpu: usize, needs: u64) -> bool {
        let mut plan = self.plan.lock().expect("a panic aborts");
        plan.wanted |= needs;
        if needs & !self.translated.load(SeqCst) == 0 {
            return false;
        }
        if plan.requester.is_none() {
            plan.requester = Some(vcpu);
            (self.retranslate)();
        }
        plan.requester != Some(vcpu)
    }
}
