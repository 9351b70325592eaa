//! Tells an x86-64 guest under TCG the rate of its time-stamp counter.
//!
//! Linux would time it against the PIT. If a busy host holds the vCPU back meanwhile, the result is
//! too low, and the guest's clock runs fast from then on: by as much as 25 times.

use std::thread;
use std::time::{Duration, Instant};

use crate::cli::options::RunOptions;
use crate::cli::target::Target;
use crate::profile::Arch;

/// Long enough for one part in ten thousand.
const INTERVAL: Duration = Duration::from_millis(2);
/// So many readings in a row are not all interrupted.
const READINGS: usize = 8;

/// The kernel's argument with the rate, if the guest's counter is this host's.
pub fn kernel_argument(target: &Target, options: &RunOptions) -> Option<String> {
    // With `-icount` it goes by instructions, whatever the host does.
    let icount =
        (options.qemu_arg.iter()).any(|argument| argument.to_string_lossy().ends_with("-icount"));
    if target.arch != Arch::X86_64 || target.deterministic || icount {
        return None;
    }
    Some(format!("tsc_early_khz={}", khz(host_counter)?))
}

fn host_counter() -> Option<u64> {
    cfg_select! {
        // SAFETY: every x86-64 processor has the instruction, by which QEMU too reads the counter.
        target_arch = "x86_64" => Some(unsafe { std::arch::x86_64::_rdtsc() }),
        _ => None,
    }
}

/// The rate of `counter`, even if this thread loses its processor meanwhile.
fn khz(mut counter: impl FnMut() -> Option<u64>) -> Option<u128> {
    let mut read = || {
        let readings = (0..READINGS).map(|_| {
            let (time, count) = (Instant::now(), counter());
            (time.elapsed(), time, count)
        });
        let (_, time, count) = readings.min()?;
        Some((time, count?))
    };
    let (start, first) = read()?;
    thread::sleep(INTERVAL);
    let (end, last) = read()?;
    (u128::from(last.checked_sub(first)?) * 1_000_000).checked_div((end - start).as_nanos())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_that_was_held_back_does_not_skew_the_rate() {
        let (start, mut calls) = (Instant::now(), 0);
        let three_gigahertz = || {
            if calls == 0 {
                thread::sleep(5 * INTERVAL);
            }
            calls += 1;
            u64::try_from(3 * start.elapsed().as_nanos()).ok()
        };
        let rate = khz(three_gigahertz).unwrap();
        assert!(rate.abs_diff(3_000_000) < 30_000, "{rate}");
    }
}
