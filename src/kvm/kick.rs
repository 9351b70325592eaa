//! Getting a vCPU out of `KVM_RUN`: by a timer, a host event's overflow or another thread.
//!
//! Each sends the signal that the VMM chose. One that arrives just before `KVM_RUN` would be lost,
//! so its handler also sets `immediate_exit` in the vCPU's run page.

use std::io;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, Ordering::SeqCst};
use std::time::{Duration, Instant};

use kvm_ioctls::{KvmRunWrapper, VcpuFd};
use libc::{c_int, pid_t};

use super::error::{During, Error};
use crate::source::perf::this_thread;

/// Our bit of `immediate_exit`. KVM takes any, and VMMs set the lowest for kicks of their own.
const EXIT_BIT: u8 = 0x80;
/// How long the timer may stay armed with no deadline. A guest that stops a counter usually starts
/// one again at once.
const LINGER: Duration = Duration::from_millis(100);

thread_local! {
    // Neither is built lazily or dropped, so the signal handler may use them.
    static IMMEDIATE_EXIT: AtomicPtr<AtomicU8> = const { AtomicPtr::new(null_mut()) };
    static KICKED: AtomicBool = const { AtomicBool::new(false) };
}

extern "C" fn on_signal(_: c_int) {
    KICKED.with(|kicked| kicked.store(true, SeqCst));
    with_immediate_exit(|byte| byte.fetch_or(EXIT_BIT, SeqCst));
}

fn with_immediate_exit(change: impl FnOnce(&AtomicU8) -> u8) {
    let byte = IMMEDIATE_EXIT.with(|byte| byte.load(SeqCst));
    // SAFETY: the pointer is null, or into the page that this thread's `Kick` keeps mapped.
    if let Some(byte) = unsafe { byte.as_ref() } {
        change(byte);
    }
}

fn check(call: &'static str, result: c_int) -> Result<(), Error> {
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()).during(call),
    }
}

/// Makes `signal` the kick, for the whole process.
pub fn install(signal: c_int) -> Result<(), Error> {
    // SAFETY: all zeros is a valid `sigaction`, and the handler only touches atomics.
    check("sigaction", unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_signal as *const () as usize;
        // KVM_RUN is never restarted, and the VMM's other calls should not notice a kick.
        action.sa_flags = libc::SA_RESTART;
        libc::sigaction(signal, &action, null_mut())
    })
}

/// A vCPU's thread, as others kick it.
#[derive(Clone, Copy, Debug)]
pub struct Thread {
    id: pid_t,
    signal: c_int,
}

impl Thread {
    /// The calling thread, which is kicked by `signal`.
    pub fn current(signal: c_int) -> Self {
        let id = this_thread();
        Self { id, signal }
    }

    /// Sends the kick. A thread that has ended needs none.
    pub fn kick(self) {
        // SAFETY: the call takes integers, and reaches only a thread of this process.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), self.id, self.signal) };
    }
}

/// The receiving end of one vCPU's kicks. It cannot leave its thread.
#[derive(Debug)]
pub struct Kick {
    /// A mapping of the run page for the signal handler alone.
    _page: KvmRunWrapper,
    timer: libc::timer_t,
    armed_for: Option<Instant>,
}

impl Kick {
    /// Ties the calling `thread` to `vcpu`.
    pub fn new(vcpu: &VcpuFd, thread: Thread) -> Result<Self, Error> {
        let size = size_of::<kvm_bindings::kvm_run>();
        let mut page = KvmRunWrapper::mmap_from_fd(vcpu, size).during("mmap")?;
        let mut timer = null_mut();
        // SAFETY: all zeros is a valid `sigevent`, and both pointers are to locals.
        check("timer_create", unsafe {
            let mut event: libc::sigevent = std::mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_notify_thread_id = thread.id;
            event.sigev_signo = thread.signal;
            // A timer on the thread's CPU time would fire only at the host's tick.
            libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer)
        })?;
        let byte = &raw mut page.as_mut_ref().immediate_exit;
        IMMEDIATE_EXIT.with(|current| current.store(byte.cast(), SeqCst));
        Ok(Self {
            _page: page,
            timer,
            armed_for: None,
        })
    }

    /// Whether a kick came since the last call.
    pub fn take(&mut self) -> bool {
        with_immediate_exit(|byte| byte.fetch_and(!EXIT_BIT, SeqCst));
        KICKED.with(|kicked| kicked.swap(false, SeqCst))
    }

    /// Makes sure of a kick by `deadline`, or else that the timer stops within [`LINGER`].
    pub fn schedule(&mut self, deadline: Option<Instant>, now: Instant) -> Result<(), Error> {
        let Some(deadline) = rearm(self.armed_for, deadline, now) else {
            return Ok(());
        };
        let wait = (deadline - now).max(Duration::from_nanos(1));
        self.armed_for = Some(deadline);
        // SAFETY: all zeros is a valid `itimerspec`, and the timer lives as long as `self`.
        check("timer_settime", unsafe {
            let mut setting: libc::itimerspec = std::mem::zeroed();
            setting.it_value.tv_sec = wait.as_secs().cast_signed();
            setting.it_value.tv_nsec = wait.subsec_nanos().into();
            libc::timer_settime(self.timer, 0, &setting, null_mut())
        })
    }
}

/// The new time for a timer that is `armed_for` one, if it needs any. An earlier kick does no harm,
/// so a deadline that moves later, or comes and goes, costs only a few system calls a second: those
/// that put off a kick which is near, and no longer needed soon.
fn rearm(armed_for: Option<Instant>, deadline: Option<Instant>, now: Instant) -> Option<Instant> {
    let Some(armed_for) = armed_for.filter(|&time| time > now) else {
        return deadline;
    };
    let soon = now + LINGER / 2;
    let put_off = armed_for < soon && deadline.is_some_and(|time| time >= soon);
    Some(deadline.unwrap_or(now + LINGER)).filter(|&time| put_off || time < armed_for)
}

impl Drop for Kick {
    fn drop(&mut self) {
        IMMEDIATE_EXIT.with(|current| current.store(null_mut(), SeqCst));
        // SAFETY: the timer is ours, and is not used again.
        unsafe { libc::timer_delete(self.timer) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_deadline_that_comes_and_goes_costs_no_kick_and_few_calls() {
        let (start, mut armed_for, mut calls) = (Instant::now(), None, 0);
        for step in 0..1000 {
            let now = start + step * MS;
            assert!(armed_for.is_none_or(|time| time > now));
            let new = rearm(armed_for, (step % 2 == 0).then_some(now + LINGER), now);
            (armed_for, calls) = (new.or(armed_for), calls + u32::from(new.is_some()));
        }
        assert_eq!(calls, 20);
    }

    #[test]
    fn a_timer_is_never_late_and_is_not_started_without_a_deadline() {
        let now = Instant::now();
        let [near, far] = [1, 2].map(|count| Some(now + count * MS));
        assert_eq!(rearm(far, near, now), near);
        assert_eq!(rearm(near, far, now), None);
        assert_eq!(rearm(near, None, now), None);
        assert_eq!(rearm(near, None, now + MS), None);
    }
}
