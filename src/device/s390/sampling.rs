//! The CPU-measurement sampling facility.

use bitfield_struct::bitfield;
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use super::port::Port;
use super::ring::{EntrySizes, Ring, TRAILER};
use super::{Alerts, Flaw, Item};
use crate::device::{Demand, Event, Exception, Modes, Selection, Tap};

const BASIC_ENTRY_SIZE: u16 = 32;
const BASIC_FORMAT: u16 = 0x0001;
/// The lowest code of the model-dependent formats.
const DIAGNOSTIC_FORMAT: u16 = 0x8001;
const LOGICAL_PARTITION: u8 = 1;
/// The shortest interval that a profile may allow, which caps the rate of alerts.
const SHORTEST_INTERVAL: u32 = 100;
/// How many overdue samples one late poll makes up for. Older ones are lost.
pub(super) const MOST_OVERDUE: u64 = 1024;

pub(crate) const BASIC: u8 = 0b10;
const DIAGNOSTIC: u8 = 0b01;

const CYCLES: Selection = Selection {
    event: Event::Cycles,
    modes: Modes::all(),
};

/// The first doubleword of QSI's block.
#[bitfield(u64, order = Msb)]
struct Information {
    #[bits(14)]
    __: u16,
    #[bits(2)]
    authorized: u8,
    #[bits(6)]
    __: u8,
    #[bits(2)]
    enabled: u8,
    #[bits(6)]
    __: u8,
    #[bits(2)]
    active: u8,
    bsdes: u16,
    dsdes: u16,
}

/// The first doubleword of LSCTL's block. Each pair of bits is [`BASIC`] and [`DIAGNOSTIC`].
#[bitfield(u64, order = Msb)]
pub(crate) struct Controls {
    /// Asks for blocks of 1 MiB, which this model lacks.
    maximum_buffer: bool,
    #[bits(53)]
    __: u64,
    #[bits(2)]
    pub enabled: u8,
    #[bits(6)]
    __: u8,
    #[bits(2)]
    pub active: u8,
}

/// The first doubleword of a basic-sampling data entry.
#[bitfield(u64, order = Msb)]
struct BasicEntry {
    format: u16,
    #[bits(4)]
    __: u8,
    #[bits(4)]
    unique_instructions: u8,
    #[bits(2)]
    __: u8,
    dat: bool,
    wait: bool,
    problem_state: bool,
    #[bits(2)]
    address_space: u8,
    __: bool,
    #[bits(2)]
    configuration_level: u8,
    #[bits(14)]
    __: u16,
    primary_asn: u16,
}

/// The sampling facility that a profile has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SamplingConfig {
    /// Whether basic sampling is authorized.
    pub basic: bool,
    /// Whether diagnostic sampling is authorized.
    pub diagnostic: bool,
    /// The size of a diagnostic entry, in bytes.
    pub diagnostic_entry_size: u16,
    /// The shortest sampling interval, in cycles.
    pub min_interval: u32,
    /// The longest.
    pub max_interval: u32,
    /// Cycles in a microsecond, by which the guest turns a frequency into an interval.
    pub cpu_speed: u32,
}

impl SamplingConfig {
    pub(super) fn check(&self) -> Result<(), Flaw> {
        let sizes = 4..=TRAILER - u64::from(BASIC_ENTRY_SIZE);
        Err(if !sizes.contains(&self.diagnostic_entry_size.into()) {
            (
                "s390.sampling.diagnostic_entry_size",
                "must be from 4 to 4000",
            )
        } else if self.min_interval < SHORTEST_INTERVAL {
            ("s390.sampling.min_interval", "must be at least 100")
        } else if self.max_interval < self.min_interval {
            (
                "s390.sampling.max_interval",
                "must be at least min_interval",
            )
        } else if self.cpu_speed == 0 {
            ("s390.sampling.cpu_speed", "must be at least 1")
        } else {
            return Ok(());
        })
    }
}

pub(super) struct Sampler {
    // Configuration.
    config: SamplingConfig,

    // Glue.
    cycles: Tap,
    /// Room for one sample.
    sample: Box<[u8]>,

    // Guest-visible state.
    authorized: u8,
    enabled: u8,
    active: u8,
    interval: u64,
    /// The cycles until the next sample. They outlast a stop, or a task that runs in slices shorter
    /// than the interval would never be sampled.
    remaining: u64,
    ring: Ring,
}

impl Sampler {
    pub fn new(config: &SamplingConfig) -> Self {
        let size = usize::from(BASIC_ENTRY_SIZE) + usize::from(config.diagnostic_entry_size);
        Self {
            config: config.clone(),
            cycles: Tap::default(),
            sample: vec![0; size].into(),
            authorized: functions(config.basic, config.diagnostic),
            enabled: 0,
            active: 0,
            interval: 0,
            remaining: 0,
            ring: Ring::default(),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled != 0
    }

    pub fn demand(&self) -> Option<Demand> {
        self.cycles.demand(Some(self.remaining))
    }

    pub fn qsi(&mut self, address: u64, port: &mut Port) -> Result<(), Exception> {
        let information = Information::new()
            .with_authorized(self.authorized)
            .with_enabled(self.enabled)
            .with_active(self.active)
            .with_bsdes(BASIC_ENTRY_SIZE)
            .with_dsdes(self.config.diagnostic_entry_size);
        let ring: Ring = if self.is_enabled() {
            self.ring
        } else {
            Ring::default()
        };
        let block: [u64; 8] = [
            information.into(),
            self.config.min_interval.into(),
            self.config.max_interval.into(),
            ring.tear,
            ring.dear,
            self.config.cpu_speed.into(),
            0,
            0,
        ];
        port.store(address, &mut block.map(U64::new), Item::SamplingInformation)
    }

    /// Returns the condition code.
    pub fn lsctl(&mut self, address: u64, port: &mut Port) -> Result<u8, Exception> {
        let [controls, interval, tear, dear] = port.fetch(address, Item::SamplingControls)?;
        let controls = Controls::from_bits(controls);
        let (enabled, active) = (controls.enabled(), controls.active());
        if active & !enabled != 0 || enabled & !self.authorized != 0 {
            return Ok(3);
        }
        // An active sampler keeps its registers: a driver first stops it, then asks where it was.
        if enabled != 0 && self.active == 0 {
            let shortest: u32 = self.config.min_interval.max(SHORTEST_INTERVAL);
            let intervals = u64::from(shortest)..=self.config.max_interval.into();
            if !intervals.contains(&interval) || controls.maximum_buffer() {
                return Ok(3);
            }
            if interval != self.interval {
                (self.interval, self.remaining) = (interval, interval);
            }
            let ring = Ring { tear, dear };
            if ring != self.ring || !self.is_enabled() {
                port.tally.ring_loaded(ring.measure(port.cpu).unwrap_or(0));
            }
            self.ring = ring;
        }
        self.set_state(enabled, active, port);
        Ok(0)
    }

    pub fn authorize(&mut self, basic: bool, diagnostic: bool, port: &mut Port) {
        let authorized: u8 = functions(basic, diagnostic);
        if authorized != self.authorized {
            self.authorized = authorized;
            self.set_state(self.enabled & authorized, self.active & authorized, port);
            port.alerts.insert(Alerts::SAMPLING_AUTHORIZATION_CHANGE);
        }
    }

    pub fn reset(&mut self, port: &mut Port) {
        self.set_state(0, 0, port);
    }

    /// Takes the samples that have come due.
    pub fn poll(&mut self, port: &mut Port) {
        if self.active == 0 {
            return;
        }
        let cycles: u64 = self.cycles.take(port.source);
        let Some(late) = cycles.checked_sub(self.remaining) else {
            self.remaining -= cycles;
            return port.tally.sampled(cycles, 0, 0, 0);
        };
        let (due, since_last) = (late / self.interval + 1, late % self.interval);
        self.remaining = self.interval - since_last;

        let (mut written, mut lost) = (0, due.saturating_sub(MOST_OVERDUE));
        if lost != 0 {
            port.alerts.insert(Alerts::LOSS_OF_SAMPLE_DATA);
        }
        for age in (0..due - lost).rev() {
            if self.active != 0 && self.take_sample(since_last + age * self.interval, port) {
                written += 1;
            } else {
                lost += 1;
            }
        }
        port.tally.sampled(cycles, due, written, lost);
    }

    /// Returns whether the sample was stored. A buffer that cannot be used stops the sampler.
    fn take_sample(&mut self, cycles_ago: u64, port: &mut Port) -> bool {
        let size = |function: u8, size: u16| if self.active & function != 0 { size } else { 0 };
        let sizes = EntrySizes {
            basic: size(BASIC, BASIC_ENTRY_SIZE),
            diagnostic: size(DIAGNOSTIC, self.config.diagnostic_entry_size),
        };
        let psw = port.cpu.psw(cycles_ago);
        let header = BasicEntry::new()
            .with_format(BASIC_FORMAT)
            .with_unique_instructions(1)
            .with_dat(psw.mask.dat())
            .with_wait(psw.mask.wait())
            .with_problem_state(psw.mask.problem_state())
            .with_address_space(psw.mask.address_space())
            .with_configuration_level(LOGICAL_PARTITION)
            .with_primary_asn(port.cpu.primary_asn());
        // The guest program parameter is for a virtual machine inside the partition.
        let basic = [header.into(), psw.address, 0, port.cpu.program_parameter()].map(U64::new);
        let (basic_part, diagnostic_part) = self.sample.split_at_mut(BASIC_ENTRY_SIZE.into());
        basic_part.copy_from_slice(basic.as_bytes());
        // The rest of a diagnostic entry is not architected, and stays zero.
        if let Some(format) = diagnostic_part.first_chunk_mut() {
            *format = DIAGNOSTIC_FORMAT.to_be_bytes();
        }
        let end = usize::from(BASIC_ENTRY_SIZE) + usize::from(sizes.diagnostic);
        let sample: &[u8] = &self.sample[(BASIC_ENTRY_SIZE - sizes.basic).into()..end];

        let stored = self.ring.store(sample, port);
        if let Err(alert) = stored.and_then(|_| self.ring.advance(sizes, port)) {
            port.alerts.insert(alert);
            self.set_state(self.enabled, 0, port);
        }
        stored == Ok(true)
    }

    fn set_state(&mut self, enabled: u8, active: u8, port: &mut Port) {
        (self.enabled, self.active) = (enabled, active);
        let counts = active != 0
            && port
                .tally
                .admit(0, Some(CYCLES.event), port.source)
                .is_some();
        self.cycles.connect(counts.then_some(CYCLES), port.source);
    }
}

fn functions(basic: bool, diagnostic: bool) -> u8 {
    (u8::from(basic) * BASIC) | (u8::from(diagnostic) * DIAGNOSTIC)
}
