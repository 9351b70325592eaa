//! A running machine: a thread for each vCPU, and one for the event loop.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use kvm_ioctls::{VcpuFd, VmFd};
use libc::{c_int, c_void, siginfo_t};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};
use vmm_sys_util::signal::{Killable, register_signal_handler};

use super::pause::Brake;
use super::{Built, Context, Error, Memory, Uart, arch, stop_signal};
use crate::check::Monitor;
use crate::kvm::{Metrics, VmPmu};
use crate::lock::lock;

/// How long a thread waits before it looks again whether it should go on.
pub(super) const RETRY: Duration = Duration::from_millis(2);

/// How a machine stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// The guest turned it off.
    PowerOff,
    /// The guest reset it, or crashed a vCPU.
    Reset,
    /// [`Stopper::stop`] was called.
    Stopped,
}

/// Tells a machine's threads to stop.
struct Switch {
    /// Whether the vCPUs must stop.
    off: AtomicBool,
    /// Whether output that nobody takes is given up.
    abandoned: AtomicBool,
    wake: EventFd,
}

impl Switch {
    fn turn_off(&self) {
        self.off.store(true, SeqCst);
        // It fails only when it is about to overflow, and so is readable already.
        let _ = self.wake.write(1);
    }
}

/// Wakes the event loop when the switch is turned off.
struct Wake(Arc<Switch>);

impl MutEventSubscriber for Wake {
    fn init(&mut self, ops: &mut EventOps) {
        ops.add(Events::new(&self.0.wake, EventSet::IN))
            .expect("a new eventfd can be polled");
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {}
}

/// Turns the switch off however a thread ends.
impl Drop for Wake {
    fn drop(&mut self) {
        self.0.turn_off();
    }
}

/// All that the vCPUs share.
pub(super) struct Board {
    pub cpus: usize,
    pub uarts: Vec<Arc<Mutex<Uart>>>,
    pub pmu: VmPmu,
    pub platform: arch::Platform,
    pub brake: Brake,
    switch: Arc<Switch>,
    /// The vCPUs' threads, until they are joined.
    threads: Mutex<Vec<VcpuThread>>,
    pub vm: VmFd,
    pub memory: Memory,
}

impl Board {
    pub fn is_off(&self) -> bool {
        self.switch.off.load(SeqCst)
    }

    pub fn turn_off(&self) {
        self.switch.turn_off();
    }

    /// Ends `KVM_RUN` for each vCPU that is in it. Returns whether any thread still runs.
    pub fn interrupt_vcpus(&self) -> bool {
        let threads = lock(&self.threads);
        let mut running = false;
        for thread in threads.iter().filter(|thread| !thread.is_finished()) {
            let _ = thread.kill(stop_signal());
            running = true;
        }
        running
    }

    /// The guest reads a register of the serial port `index`, if there is that port.
    pub fn read_uart(&self, index: usize, register: u8) -> Option<u8> {
        Some(lock(self.uarts.get(index)?).read(register))
    }

    /// The guest writes one. If it has sent far more than the port was ready for, it waits.
    pub fn write_uart(&self, index: usize, register: u8, value: u8) {
        let Some(uart) = self.uarts.get(index) else {
            return;
        };
        while !lock(uart).write(register, value) && !self.is_off() {
            thread::sleep(RETRY);
        }
    }

    fn run_vcpu(&self, index: u32, mut vcpu: VcpuFd) -> Result<(End, Metrics), Error> {
        let _turns_off = Wake(Arc::clone(&self.switch));
        let mut pmu = arch::attach(&self.pmu, &vcpu, index)?;
        super::jail::vcpu(&self.pmu)?;
        while !self.is_off() {
            let parking = self.brake.applied();
            if parking {
                // KVM then completes the instruction of the last exit, and runs no other.
                vcpu.set_kvm_immediate_exit(1);
            }
            pmu.before_run()?;
            let exit = vcpu.run();
            if pmu.after_run(exit.is_ok())? {
                continue;
            }
            match exit.map_err(io::Error::from) {
                Ok(exit) => {
                    if let Some(end) = arch::handle_exit(self, exit)? {
                        return Ok((end, pmu.metrics()));
                    }
                }
                Err(error) if parking && error.kind() == ErrorKind::Interrupted => {
                    vcpu.set_kvm_immediate_exit(0);
                    self.brake.park(index, || {
                        pmu.pause()?;
                        self.platform.save_vcpu(&vcpu)
                    });
                    arch::resume(&vcpu);
                }
                // A signal, or the start-up message of a vCPU that was waiting for it.
                Err(e) if matches!(e.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
                Err(error) => return Err(error).context("KVM_RUN"),
            }
        }
        Ok((End::Stopped, pmu.metrics()))
    }

    fn run_events(&self) -> Result<(), event_manager::Error> {
        let mut events = EventManager::<Box<dyn MutEventSubscriber>>::new()?;
        events.add_subscriber(Box::new(Wake(Arc::clone(&self.switch))));
        for uart in &self.uarts {
            events.add_subscriber(Box::new(Arc::clone(uart)));
        }
        while !self.is_off() {
            events.run()?;
        }
        Ok(())
    }

    /// Runs the machine to its end, and then hands over the last of its output.
    fn run(self: Arc<Self>, vcpus: Vec<VcpuFd>) -> Finished {
        let started = (0..).zip(vcpus).try_for_each(|(index, vcpu)| {
            let board = Arc::clone(&self);
            let thread = spawn(format!("vcpu{index}"), move || board.run_vcpu(index, vcpu));
            thread.map(|thread| lock(&self.threads).push(thread))
        });
        let run_events = |()| self.run_events().map_err(io::Error::other).context("epoll");
        let events = started
            .and_then(|()| super::jail::events())
            .and_then(run_events);
        self.turn_off();

        // A signal that comes just before KVM_RUN is lost, so it is repeated.
        while self.interrupt_vcpus() {
            thread::sleep(RETRY);
        }
        let threads = std::mem::take(&mut *lock(&self.threads));
        let ends: Vec<_> = threads.into_iter().map(join).collect();
        let flushed = || self.uarts.iter().filter(|uart| !lock(uart).flush()).count() == 0;
        while !flushed() && !self.switch.abandoned.load(SeqCst) {
            thread::sleep(RETRY);
        }

        events?;
        let (ends, metrics): (Vec<_>, _) = ends.into_iter().collect::<Result<_, _>>()?;
        let end = ends.into_iter().find(|end| *end != End::Stopped);
        Ok((end.unwrap_or(End::Stopped), metrics))
    }
}

type VcpuThread = JoinHandle<Result<(End, Metrics), Error>>;
type Finished = Result<(End, Vec<Metrics>), Error>;

/// A machine that has been started. Dropping it stops it.
pub struct Vmm {
    pmu: VmPmu,
    /// It is gone once the machine has stopped, which closes the serial ports.
    pub(super) board: Weak<Board>,
    switch: Wake,
    thread: JoinHandle<Finished>,
}

impl Vmm {
    pub(super) fn run(
        vm: VmFd,
        memory: Memory,
        uarts: Vec<Arc<Mutex<Uart>>>,
        built: Built,
        monitor: Option<Arc<Monitor>>,
    ) -> Result<Self, Error> {
        extern "C" fn interrupt(_: c_int, _: *mut siginfo_t, _: *mut c_void) {}

        register_signal_handler(stop_signal(), interrupt).context("sigaction")?;
        if let Some(monitor) = monitor {
            built.pmu.observe(monitor);
        }
        let switch = Arc::new(Switch {
            off: AtomicBool::new(false),
            abandoned: AtomicBool::new(false),
            wake: EventFd::new(EFD_CLOEXEC).context("eventfd")?,
        });
        let board = Arc::new(Board {
            cpus: built.vcpus.len(),
            uarts,
            pmu: built.pmu.clone(),
            platform: built.platform,
            brake: Brake::default(),
            switch: Arc::clone(&switch),
            threads: Mutex::default(),
            vm,
            memory,
        });
        Ok(Self {
            pmu: built.pmu,
            board: Arc::downgrade(&board),
            switch: Wake(switch),
            thread: spawn("vmm".into(), move || board.run(built.vcpus))?,
        })
    }

    /// The machine's PMU, for its report.
    pub fn pmu(&self) -> &VmPmu {
        &self.pmu
    }

    /// Whether the machine has yet to stop.
    pub fn is_running(&self) -> bool {
        !self.switch.0.off.load(SeqCst)
    }

    /// A handle by which any thread can stop the machine.
    pub fn stopper(&self) -> Stopper {
        Stopper(Arc::clone(&self.switch.0))
    }

    /// Waits until the machine has stopped. Returns how, and what the PMU cost each vCPU.
    pub fn wait(self) -> Result<(End, Vec<Metrics>), Error> {
        join(self.thread)
    }
}

/// Stops a machine.
#[derive(Clone)]
pub struct Stopper(Arc<Switch>);

impl Stopper {
    /// Stops the machine, even if some of its output has not been taken.
    pub fn stop(&self) {
        self.0.abandoned.store(true, SeqCst);
        self.0.turn_off();
    }
}

fn spawn<T: Send + 'static>(
    name: String,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    let thread = thread::Builder::new().name(name).spawn(work);
    thread.context("starting a thread")
}

fn join<T>(thread: JoinHandle<T>) -> T {
    let result = thread.join();
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
