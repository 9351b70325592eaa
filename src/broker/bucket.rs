//! A ration of so many a second, of which one second's can be saved up.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

const DEPTH: Duration = Duration::from_secs(1);

/// A token bucket.
#[derive(Debug)]
pub struct Bucket {
    interval: Duration,
    full_at: Instant,
}

impl Bucket {
    /// A full bucket of `rate` tokens.
    pub fn new(rate: NonZeroU32, now: Instant) -> Self {
        Self {
            interval: DEPTH / rate.get(),
            full_at: now,
        }
    }

    /// How long it is until there is a token.
    fn wait(&self, now: Instant) -> Duration {
        (self.full_at + self.interval).saturating_duration_since(now + DEPTH)
    }

    /// Takes a token, if there is one.
    pub fn take(&mut self, now: Instant) -> bool {
        let taken = self.wait(now).is_zero();
        if taken {
            self.full_at = self.full_at.max(now) + self.interval;
        }
        taken
    }

    /// Takes a token, and sleeps until there is one.
    pub fn await_token(&mut self) {
        while !self.take(Instant::now()) {
            std::thread::sleep(self.wait(Instant::now()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_its_rate_and_saves_up_no_more_than_a_second_of_it() {
        let start = Instant::now();
        let mut bucket = Bucket::new(NonZeroU32::new(10).unwrap(), start);
        let mut drain = |ms| {
            let now = start + Duration::from_millis(ms);
            (0..100).filter(|_| bucket.take(now)).count()
        };
        assert_eq!([0, 99, 300, 60_000].map(&mut drain), [10, 0, 3, 10]);
    }
}
