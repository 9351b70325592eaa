//! A 16550 tied to a descriptor, with back-pressure both ways so that no byte is lost.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;
use vmm_sys_util::timerfd::TimerFd;

use super::format::{SavedUart, structure};
use super::{Context, Error};

const IER: u8 = 1;
const IIR: u8 = 2;
const LCR: u8 = 3;
const MCR: u8 = 4;
const LSR: u8 = 5;

const IER_RECEIVE: u8 = 0x01;
const IIR_RECEIVED: u8 = 0xc4;
const LCR_DIVISOR_LATCH: u8 = 0x80;
const MCR_REQUEST_TO_SEND: u8 = 0x02;
const LSR_DATA_READY: u8 = 0x01;
const LSR_TRANSMITTER_EMPTY: u8 = 0x60;

/// With this much output waiting, the transmitter reads as busy.
const OUTPUT_BUSY: usize = 32 << 10;
/// With this much, a guest that sends regardless has to wait.
const OUTPUT_FULL: usize = 64 << 10;
const INPUT_CHUNK: usize = 4 << 10;
/// Bytes gather for this long, so that the descriptor is not written one byte at a time.
const GATHER: Duration = Duration::from_millis(2);

struct Interrupt(EventFd);

impl Trigger for Interrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

/// One serial port. vCPU threads access its registers, and the event loop its descriptor.
pub struct Uart {
    serial: Serial<Interrupt, NoEvents, VecDeque<u8>>,
    peer: File,
    input: VecDeque<u8>,
    /// The guest's last write to IER, which cannot be read back while the divisor latch is open.
    ier: u8,
    timer: TimerFd,
    timer_armed: bool,
    /// Whether the machine is being paused, or is.
    held: bool,
}

impl Uart {
    /// Ties a port to `peer`, which becomes non-blocking. The port raises `interrupt`.
    pub fn new(peer: OwnedFd, interrupt: EventFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&peer, true)?;
        Ok(Self {
            serial: Serial::new(Interrupt(interrupt), VecDeque::new()),
            peer: peer.into(),
            input: VecDeque::new(),
            ier: 0,
            timer: TimerFd::new()?,
            timer_armed: false,
            held: false,
        })
    }

    /// While it is `held`, the port takes no input from its peer, which a snapshot would miss. Nor
    /// does it keep a vCPU waiting, which must finish its instruction.
    pub fn hold(&mut self, held: bool) {
        self.held = held;
        self.transfer_soon();
    }

    /// The state of a port that is held.
    pub fn save(&self) -> SavedUart {
        let mut state = self.serial.state();
        SavedUart {
            registers: registers(&mut state).map(|register| *register).into(),
            fifo: state.in_buffer,
            input: self.input.iter().copied().collect(),
        }
    }

    /// Has a new port take on a saved state, and raise any interrupt that was on its way.
    pub fn restore(&mut self, saved: &SavedUart) -> Result<(), Error> {
        let mut state = SerialState {
            in_buffer: saved.fifo.clone(),
            ..SerialState::default()
        };
        let values: [u8; 9] = structure(&saved.registers)?;
        for (register, value) in registers(&mut state).into_iter().zip(values) {
            *register = value;
        }
        let interrupt = Interrupt(self.serial.interrupt_evt().0.try_clone().context("dup")?);
        let serial = Serial::from_state(&state, interrupt, NoEvents, VecDeque::new());
        let serial = serial.map_err(io::Error::other);
        self.serial = serial.context("restoring a serial port")?;
        (self.input, self.ier) = (saved.input.clone().into(), state.interrupt_enable);
        // The transmitter may have read as busy.
        self.raise_again();
        Ok(())
    }

    /// The guest reads a register.
    pub fn read(&mut self, register: u8) -> u8 {
        let mut value = self.serial.read(register);
        if register == LSR && self.busy() {
            value &= !LSR_TRANSMITTER_EMPTY;
        }
        // The model forgets the receive interrupt at the first byte read. It is really a level.
        if register == IIR && self.ier & IER_RECEIVE != 0 && self.data_ready() {
            value = IIR_RECEIVED;
            self.raise_again();
        }
        self.receive();
        value
    }

    /// The guest writes a register. Returns false, with nothing done, if it must wait for the peer.
    pub fn write(&mut self, register: u8, value: u8) -> bool {
        if self.serial.writer().len() >= OUTPUT_FULL && !self.held {
            return false;
        }
        if register == IER && !self.divisor_latch_open() {
            self.ier = value;
        }
        let was_empty = self.serial.writer().is_empty();
        // Only the interrupt can fail, when it is already pending 2^64 times.
        let _ = self.serial.write(register, value);
        if was_empty && !self.serial.writer().is_empty() {
            self.transfer_soon();
        }
        self.receive();
        true
    }

    /// Sends what output the peer takes now, and tells whether that was all.
    pub fn flush(&mut self) -> bool {
        let was_busy = self.busy();
        let output = self.serial.writer_mut();
        while !output.is_empty() {
            match self.peer.write(output.as_slices().0) {
                Ok(sent) => drop(output.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                // Nobody listens any more, as with an unplugged cable.
                Err(_) => output.clear(),
            }
        }
        if was_busy && !self.busy() {
            self.raise_again();
        }
        self.serial.writer().is_empty()
    }

    fn busy(&self) -> bool {
        self.serial.writer().len() >= OUTPUT_BUSY
    }

    fn data_ready(&mut self) -> bool {
        self.serial.read(LSR) & LSR_DATA_READY != 0
    }

    fn divisor_latch_open(&mut self) -> bool {
        self.serial.read(LCR) & LCR_DIVISOR_LATCH != 0
    }

    /// Has the model raise whichever enabled interrupts have their condition met.
    fn raise_again(&mut self) {
        if !self.divisor_latch_open() {
            let _ = self.serial.write(IER, self.ier);
        }
    }

    /// Refills the FIFO once the driver listens. Until then it would throw the bytes away.
    fn receive(&mut self) {
        if self.input.is_empty()
            || self.data_ready()
            || self.ier & IER_RECEIVE == 0
            || self.serial.read(MCR) & MCR_REQUEST_TO_SEND == 0
        {
            return;
        }
        let taken = self.serial.enqueue_raw_bytes(self.input.as_slices().0);
        self.input.drain(..taken.unwrap_or(0));
        if self.input.is_empty() {
            self.transfer_soon();
        }
    }

    fn transfer_soon(&mut self) {
        if !self.timer_armed {
            self.timer_armed = self.timer.reset(GATHER, None).is_ok();
        }
    }

    fn fetch(&mut self) {
        if self.input.is_empty() && !self.held {
            let mut chunk = [0; INPUT_CHUNK];
            let length = self.peer.read(&mut chunk).unwrap_or(0);
            self.input.extend(&chunk[..length]);
            self.receive();
        }
    }
}

fn registers(state: &mut SerialState) -> [&mut u8; 9] {
    [
        &mut state.baud_divisor_low,
        &mut state.baud_divisor_high,
        &mut state.interrupt_enable,
        &mut state.interrupt_identification,
        &mut state.line_control,
        &mut state.line_status,
        &mut state.modem_control,
        &mut state.modem_status,
        &mut state.scratch,
    ]
}

impl MutEventSubscriber for Uart {
    fn init(&mut self, ops: &mut EventOps) {
        let edge = EventSet::IN | EventSet::EDGE_TRIGGERED;
        // epoll refuses a regular file, which never has to be waited for.
        let _ = ops.add(Events::new(&self.peer, edge | EventSet::OUT));
        ops.add(Events::new(&self.timer, edge))
            .expect("a new timer can be polled");
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        self.timer_armed = false;
        self.flush();
        self.fetch();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    const DATA: u8 = 0;

    fn uart() -> (Uart, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let interrupt = EventFd::new(0).unwrap();
        (Uart::new(ours.into(), interrupt).unwrap(), theirs)
    }

    #[test]
    fn input_waits_until_the_driver_listens_and_all_of_it_arrives() {
        let (mut uart, mut peer) = uart();
        let sent: Vec<u8> = (0..=255).cycle().take(1000).collect();
        peer.write_all(&sent).unwrap();
        uart.fetch();
        uart.write(IER, IER_RECEIVE);
        assert_eq!(uart.read(LSR) & LSR_DATA_READY, 0);

        uart.write(MCR, MCR_REQUEST_TO_SEND);
        let mut received = Vec::new();
        while uart.read(IIR) == IIR_RECEIVED {
            received.push(uart.read(DATA));
        }
        assert_eq!(received, sent);
    }

    #[test]
    fn input_that_was_taken_goes_with_the_snapshot_and_later_input_stays_with_the_peer() {
        let (mut old, mut peer) = uart();
        let sent: Vec<u8> = (0..200).collect();
        peer.write_all(&sent).unwrap();
        old.write(IER, IER_RECEIVE);
        old.write(MCR, MCR_REQUEST_TO_SEND);
        old.fetch();
        let mut received = vec![old.read(DATA)];
        old.hold(true);

        let (mut new, _peer) = uart();
        new.restore(&old.save()).unwrap();
        assert!(new.serial.interrupt_evt().0.read().unwrap() > 0);
        while new.read(IIR) == IIR_RECEIVED {
            received.push(new.read(DATA));
        }
        assert_eq!(received, sent);

        peer.write_all(b"later").unwrap();
        old.input.clear();
        old.fetch();
        assert!(old.input.is_empty());
    }

    #[test]
    fn a_stalled_peer_makes_the_transmitter_busy_and_loses_nothing() {
        let (mut uart, mut peer) = uart();
        let mut sent = Vec::new();
        for byte in (0..=250).cycle() {
            if uart.read(LSR) & LSR_TRANSMITTER_EMPTY == 0 {
                uart.flush();
                if uart.busy() {
                    break;
                }
            }
            assert!(uart.write(DATA, byte));
            sent.push(byte);
        }

        let reader = std::thread::spawn(move || {
            let mut received = Vec::new();
            peer.read_to_end(&mut received).unwrap();
            received
        });
        while !uart.flush() {
            std::thread::yield_now();
        }
        assert_ne!(uart.read(LSR) & LSR_TRANSMITTER_EMPTY, 0);
        drop(uart);
        assert_eq!(reader.join().unwrap(), sent);
    }
}
