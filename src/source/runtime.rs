//! Cycles modelled from the time that a vCPU runs, for hosts that have no counters to offer.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::device::{Demand, Event, Modes, Provenance, Selection, Source};

/// How many runs are timed at the start, counter or not, to learn what an exit costs.
const CALIBRATION_RUNS: u8 = 255;
/// No exit is taken to cost more than this.
const MAX_EXIT_COST: Duration = Duration::from_micros(500);
/// Run time between looks at the privilege level. It shares no factor with a guest's tick.
const LOOK_INTERVAL: Duration = Duration::from_micros(997);
/// The longest that a halted vCPU is left alone while a deadline is near.
const MAX_NAP: Duration = Duration::from_millis(16);
/// A thread is taken to have kept its processor through any shorter time.
const BRIEF: Duration = Duration::from_micros(20);

/// What a vCPU was doing when it was interrupted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Running one of the guest's programs.
    User,
    /// Running the guest's kernel.
    Kernel,
    /// Waiting for an interrupt.
    Halted,
}

/// How a run of the vCPU ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The guest did something that needs the VMM.
    Exit,
    /// The host interrupted it: a fair sample of what the guest does, if anyone looked.
    Interrupted(Option<Activity>),
}

/// The calling thread's CPU time. Asking for that is a system call, and two of those would add a
/// third to an exit, so between close readings it goes by the monotonic clock.
#[derive(Debug, Default)]
struct ThreadClock {
    read_at: Option<Instant>,
    time: Duration,
    /// Whether the last interval was long, and so may have been shortened.
    asked: bool,
}

impl ThreadClock {
    /// The time at `now`, given a way to `ask` for it. What a brief sleep adds, the next long
    /// interval gives back.
    fn read(&mut self, now: Instant, ask: impl FnOnce() -> Duration) -> Duration {
        (self.time, self.asked) = match self.read_at.replace(now).map(|before| now - before) {
            Some(passed) if passed < BRIEF => (self.time + passed, false),
            _ => (ask().max(self.time), true),
        };
        self.time
    }

    fn now(&mut self) -> Duration {
        self.read(Instant::now(), thread_time)
    }
}

/// One vCPU's run time as cycles. It belongs to that vCPU's thread.
///
/// Only the thread's CPU time inside the hypervisor's run call counts, less the cost of the exit
/// itself. Each run goes to the privilege level at which the guest was last interrupted.
#[derive(Debug)]
pub struct RunTime {
    khz: u32,
    /// The shortest run seen, which is all entry and exit.
    exit_cost: Duration,
    calibration_runs: u8,
    counting: bool,
    /// Whether some counter tells user from kernel.
    splitting: bool,
    clock: ThreadClock,
    entered: Option<Duration>,
    in_user: bool,
    user: Duration,
    kernel: Duration,
    until_look: Duration,
    nap: Duration,
}

impl RunTime {
    /// A source whose cycles pass at `khz`.
    pub fn new(khz: u32) -> Self {
        Self {
            khz: khz.max(1),
            exit_cost: MAX_EXIT_COST,
            calibration_runs: CALIBRATION_RUNS,
            counting: false,
            splitting: false,
            clock: ThreadClock::default(),
            entered: None,
            in_user: false,
            user: Duration::ZERO,
            kernel: Duration::ZERO,
            until_look: Duration::ZERO,
            nap: Duration::ZERO,
        }
    }

    /// Takes on `demands`, and returns how long the vCPU may run before it must be interrupted.
    pub fn meet(&mut self, demands: impl Iterator<Item = Demand>) -> Option<Duration> {
        (self.counting, self.splitting) = (false, false);
        let mut cycles = u64::MAX;
        for Demand { selection, due } in demands {
            let modes = selection.modes & (Modes::USER | Modes::KERNEL);
            if !modes.is_empty() {
                self.counting = true;
                self.splitting |= modes != Modes::USER | Modes::KERNEL;
                let total = self.total(selection);
                cycles = cycles.min(due.map_or(u64::MAX, |due| due.saturating_sub(total)));
            }
        }
        let until_due = (cycles != u64::MAX)
            .then(|| Duration::from_nanos(cycles.saturating_mul(1_000_000) / u64::from(self.khz)));
        let until_look = self.splitting.then_some(self.until_look);
        let run_time = until_due.into_iter().chain(until_look).min()?;
        // Run time lags the clock, and a kick that comes early is wasted.
        Some((run_time + run_time / 64 + 2 * self.exit_cost).max(self.nap))
    }

    /// Whether a look at the guest's [`Activity`] would be used.
    pub fn counting(&self) -> bool {
        self.counting
    }

    /// The vCPU is about to run.
    pub fn enter(&mut self) {
        if self.counting || self.calibration_runs > 0 {
            self.calibration_runs = self.calibration_runs.saturating_sub(1);
            self.entered = Some(self.clock.now());
        }
    }

    /// The vCPU has stopped. Returns how long it ran, to be passed to [`RunTime::account`].
    pub fn leave(&mut self) -> Option<Duration> {
        let entered = self.entered.take()?;
        Some(self.clock.now().saturating_sub(entered))
    }

    /// Counts a run that took `spent`.
    pub fn account(&mut self, spent: Duration, stop: Stop) {
        if stop == Stop::Exit {
            let least = if self.clock.asked {
                BRIEF
            } else {
                Duration::ZERO
            };
            self.exit_cost = self.exit_cost.min(spent.max(least));
        }
        let ran = spent.saturating_sub(self.exit_cost);
        self.until_look = self.until_look.saturating_sub(ran);
        match stop {
            Stop::Interrupted(Some(Activity::Halted)) => {
                self.nap = (2 * self.nap).clamp(LOOK_INTERVAL, MAX_NAP);
            }
            // A kick that came before the guest ran found it wherever it had last exited.
            Stop::Interrupted(Some(activity)) if !ran.is_zero() => {
                self.in_user = activity == Activity::User;
                self.until_look = LOOK_INTERVAL.max(16 * self.exit_cost);
                self.nap = Duration::ZERO;
            }
            Stop::Interrupted(_) => {}
            Stop::Exit => self.nap = Duration::ZERO,
        }
        if self.in_user {
            self.user += ran;
        } else {
            self.kernel += ran;
        }
    }
}

impl Source for RunTime {
    fn provenance(&self, event: Event) -> Provenance {
        provenance(event)
    }

    fn total(&mut self, selection: Selection) -> u64 {
        let nanos: u128 = [(Modes::USER, self.user), (Modes::KERNEL, self.kernel)]
            .iter()
            .filter(|(mode, _)| selection.modes.contains(*mode))
            .map(|(_, time)| time.as_nanos())
            .sum();
        u64::try_from(nanos * u128::from(self.khz) / 1_000_000).unwrap_or(u64::MAX)
    }
}

/// How `event` is obtained from run time.
pub fn provenance(event: Event) -> Provenance {
    match event {
        Event::Cycles | Event::RefCycles => Provenance::Modelled,
        _ => Provenance::Unavailable,
    }
}

fn thread_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GHZ: u32 = 1_000_000;
    const EXIT: Duration = Duration::from_micros(5);
    const MS: Duration = Duration::from_millis(1);

    fn cycles(modes: Modes) -> Selection {
        Selection {
            event: Event::Cycles,
            modes,
        }
    }

    fn calibrated() -> RunTime {
        let mut source = RunTime::new(GHZ);
        source.account(EXIT, Stop::Exit);
        source
    }

    fn wait(source: &mut RunTime, modes: Modes, due: Option<u64>) -> Option<Duration> {
        let selection = cycles(modes);
        source.meet([Demand { selection, due }].into_iter())
    }

    #[test]
    fn a_run_goes_to_the_level_last_seen_less_the_cost_of_its_exit() {
        let mut source = calibrated();
        source.account(3 * MS + EXIT, Stop::Interrupted(Some(Activity::User)));
        source.account(MS + EXIT, Stop::Exit);
        source.account(2 * MS + EXIT, Stop::Interrupted(Some(Activity::Kernel)));
        assert_eq!(source.total(cycles(Modes::USER)), 4_000_000);
        assert_eq!(source.total(cycles(Modes::KERNEL)), 2_000_000);
        assert_eq!(source.total(cycles(Modes::all())), 6_000_000);
    }

    #[test]
    fn the_clock_asks_only_after_a_long_interval_and_never_runs_backwards() {
        let (mut clock, start) = (ThreadClock::default(), Instant::now());
        assert_eq!(clock.read(start, || MS), MS);
        assert_eq!(clock.read(start + EXIT, || unreachable!()), MS + EXIT);
        assert_eq!(clock.read(start + MS, || MS), MS + EXIT);
        assert_eq!(clock.read(start + 9 * MS, || 2 * MS), 2 * MS);
    }

    #[test]
    fn only_a_deadline_or_a_privilege_filter_needs_kicks() {
        let mut source = calibrated();
        assert_eq!(wait(&mut source, Modes::all(), None), None);
        assert_eq!(wait(&mut source, Modes::NESTED_USER, Some(1)), None);
        assert!(wait(&mut source, Modes::USER, None).unwrap() < 2 * MS);
        let until_due = wait(&mut source, Modes::all(), Some(50_000_000)).unwrap();
        assert!((50 * MS..52 * MS).contains(&until_due), "{until_due:?}");
    }

    #[test]
    fn a_halted_vcpu_is_kicked_ever_more_rarely() {
        let mut source = calibrated();
        for _ in 0..10 {
            source.account(EXIT, Stop::Interrupted(Some(Activity::Halted)));
        }
        assert_eq!(wait(&mut source, Modes::all(), Some(1)), Some(MAX_NAP));
    }
}
