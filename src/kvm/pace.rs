//! When a vCPU's counters may next overflow.
//!
//! It is the overflow that waits, not the interrupt: a driver that sees one without the other
//! spins for it, or later takes it for a stray.
//!
//! A ceiling on the rate protects the host. It cannot promise the guest any progress, because a
//! handler whose every access is an exit may outlast the gap. So after each interrupt there is also
//! a quiet time, which starts again at each access and is in proportion to what an exit costs. That
//! also keeps a deferred sample from landing in the driver, where the guest seems to spend so long.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

/// How many accesses after an interrupt are taken for its handler's.
const HANDLER_ACCESSES: u8 = 8;
/// How many accesses can put off one overflow.
const MAX_ACCESSES: u8 = 64;
/// The quiet time after each of the handler's accesses, in latencies: the guest's turn to work.
const HANDLER_QUIET: u32 = 8;
/// The quiet time after each later access, in latencies: enough to leave the driver.
const LATER_QUIET: u32 = 2;
const MAX_LATENCY: Duration = Duration::from_millis(1);

/// One vCPU's interrupt budget.
#[derive(Debug)]
pub struct Pace {
    interval: Duration,
    next: Instant,
    /// When the last interrupt was sent, until its handler's first access.
    unanswered: Option<Instant>,
    /// The time from an interrupt to that access, which is about one exit.
    latency: Duration,
    /// Accesses since the last interrupt.
    accesses: u8,
    deferring: bool,
}

impl Pace {
    /// A budget of `rate` interrupts a second.
    pub fn new(rate: NonZeroU32, now: Instant) -> Self {
        Self {
            interval: Duration::from_secs(1) / rate.get(),
            next: now,
            unanswered: None,
            latency: MAX_LATENCY,
            accesses: MAX_ACCESSES,
            deferring: false,
        }
    }

    /// The earliest time for the next overflow.
    pub fn next(&self) -> Instant {
        self.next
    }

    /// Whether an overflow waits for [`Pace::kicked`].
    pub fn deferring(&self) -> bool {
        self.deferring
    }

    /// Whether an overflow that is due must wait.
    pub fn defer(&mut self, now: Instant) -> bool {
        self.deferring |= now < self.next;
        self.deferring
    }

    /// The vCPU was kicked, and so is at a fair place for a sample.
    pub fn kicked(&mut self, now: Instant) {
        self.deferring &= now < self.next;
    }

    /// The guest was interrupted.
    pub fn interrupted(&mut self, now: Instant) {
        self.next = now + self.interval;
        self.unanswered = Some(now);
        self.accesses = 0;
    }

    /// The guest accessed the PMU.
    pub fn accessed(&mut self, now: Instant) {
        if let Some(sent) = self.unanswered.take() {
            // One that is much longer than the last was the host's doing.
            self.latency = (now - sent).min(2 * self.latency).min(MAX_LATENCY);
        }
        let latencies = match self.accesses {
            ..HANDLER_ACCESSES => HANDLER_QUIET,
            HANDLER_ACCESSES..MAX_ACCESSES => LATER_QUIET,
            _ => return,
        };
        self.accesses += 1;
        self.next = self.next.max(now + latencies * self.latency);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const US: Duration = Duration::from_micros(1);

    fn interrupted() -> (Pace, Instant) {
        let now = Instant::now();
        let mut pace = Pace::new(NonZeroU32::new(10_000).unwrap(), now);
        pace.interrupted(now);
        (pace, now)
    }

    #[test]
    fn an_overflow_within_the_interval_waits_for_a_kick_after_it() {
        let (mut pace, start) = interrupted();
        assert!(!pace.defer(start + 100 * US));
        assert!(pace.defer(start + 99 * US));
        pace.kicked(start + 99 * US);
        assert!(pace.defer(start + 200 * US));
        pace.kicked(start + 200 * US);
        assert!(!pace.defer(start + 200 * US));
    }

    #[test]
    fn a_slow_handler_is_followed_by_a_long_quiet_time() {
        let (mut pace, start) = interrupted();
        for access in 1..=6 {
            pace.accessed(start + access * 300 * US);
        }
        assert_eq!(pace.next(), start + (1800 + 8 * 300) * US);
    }

    #[test]
    fn endless_accesses_do_not_hold_off_interrupts() {
        let (mut pace, start) = interrupted();
        for access in 1..=1000 {
            pace.accessed(start + access * 5 * US);
        }
        assert_eq!(pace.next(), start + (64 + 2) * 5 * US);
    }
}
