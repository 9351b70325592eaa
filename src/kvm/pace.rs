//! When a vCPU may have its next interrupt.
//!
//! A ceiling on the rate protects the host. It cannot promise the guest any progress, because a
//! handler whose every access is an exit may outlast the gap. So each interrupt is also followed
//! by a quiet time, which is in proportion to how long its handler took.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

/// How many interrupts may come early, after a time with none.
const BURST: u32 = 16;
/// How many accesses after an interrupt can be its handler's.
const HANDLER_ACCESSES: u8 = 32;
/// A handler that seems to take longer than this allows was descheduled by the host.
const MAX_QUIET: Duration = Duration::from_millis(20);

/// One vCPU's interrupt budget.
#[derive(Debug)]
pub struct Pace {
    interval: Duration,
    /// When the interrupts so far would have ended, had they been `interval` apart.
    paid_until: Instant,
    delivered_at: Instant,
    quiet_until: Instant,
    handler_accesses: u8,
}

impl Pace {
    /// A budget of `rate` interrupts a second.
    pub fn new(rate: NonZeroU32, now: Instant) -> Self {
        Self {
            interval: Duration::from_secs(1) / rate.get(),
            paid_until: now,
            delivered_at: now,
            quiet_until: now,
            handler_accesses: HANDLER_ACCESSES,
        }
    }

    /// The earliest time for the next interrupt.
    pub fn next(&self) -> Instant {
        let ceiling = self.paid_until.checked_sub(BURST * self.interval);
        ceiling.map_or(self.quiet_until, |ceiling| ceiling.max(self.quiet_until))
    }

    /// The guest was interrupted.
    pub fn delivered(&mut self, now: Instant) {
        self.paid_until = self.paid_until.max(now) + self.interval;
        self.delivered_at = now;
        self.quiet_until = now + self.interval;
        self.handler_accesses = 0;
    }

    /// The guest accessed the PMU.
    pub fn accessed(&mut self, now: Instant) {
        let in_handler = self.handler_accesses == 0 || now < self.quiet_until;
        if in_handler && self.handler_accesses < HANDLER_ACCESSES {
            self.handler_accesses += 1;
            let quiet = (2 * (now - self.delivered_at)).min(MAX_QUIET);
            self.quiet_until = self.quiet_until.max(now + quiet);
        }
    }

    /// Ends the quiet time, though not the ceiling.
    pub fn hurry(&mut self, now: Instant) {
        self.quiet_until = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const US: Duration = Duration::from_micros(1);

    fn pace() -> (Pace, Instant) {
        let now = Instant::now();
        (Pace::new(NonZeroU32::new(10_000).unwrap(), now), now)
    }

    #[test]
    fn hurrying_cannot_beat_the_ceiling() {
        let (mut pace, start) = pace();
        let mut delivered = 0;
        for now in (0..100_000).map(|tick| start + tick * US) {
            pace.hurry(now);
            if now >= pace.next() {
                pace.delivered(now);
                delivered += 1;
            }
        }
        assert_eq!(delivered, 1000 + BURST);
    }

    #[test]
    fn a_slow_handler_is_followed_by_twice_its_time_in_quiet() {
        let (mut pace, start) = pace();
        pace.delivered(start);
        for access in 1..=6 {
            pace.accessed(start + access * 300 * US);
        }
        assert_eq!(pace.next(), start + 3 * 1800 * US);
    }

    #[test]
    fn endless_accesses_do_not_hold_off_interrupts() {
        let (mut pace, start) = pace();
        pace.delivered(start);
        for access in 1..=1000 {
            pace.accessed(start + access * 5 * US);
        }
        assert!(pace.next() < start + 500 * US);
    }
}
