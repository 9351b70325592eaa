//! What all devices use to be saved and restored.
//!
//! A device is saved as the registers that its guest would read, and restored by writing them as
//! its guest would. So a snapshot can put it in no state that a guest could not, and the register
//! models need no second set of checks.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde::de::value::{Error as NameError, StrDeserializer};

use super::report::MAX_EVENTS;
use super::{
    Event, EventMap, EventUse, Interrupts, Outcome, Provenance, Report, Selection, Source,
};
use crate::snapshot::hardware::Code;
use crate::snapshot::{self, Error, Register, Snapshot};

/// Longer than the name of any event or raw code.
const MAX_NAME: usize = 40;

/// A source that defers no overflow. No register shows the events that wait beyond a deferred one,
/// so they would not be saved.
pub(super) struct Prompt<'a>(pub &'a mut dyn Source);

impl Source for Prompt<'_> {
    fn provenance(&self, event: Event) -> Provenance {
        self.0.provenance(event)
    }

    fn total(&mut self, selection: Selection) -> u64 {
        self.0.total(selection)
    }
}

/// Those of the registers with these `numbers` that the device has.
pub(super) fn collect(
    numbers: impl Iterator<Item = u32>,
    mut read: impl FnMut(u32) -> Outcome<u64>,
) -> Vec<Register> {
    let register = |number| match read(number) {
        Outcome::Done(value) => Some(Register { number, value }),
        _ => None,
    };
    numbers.filter_map(register).collect()
}

/// Writes `registers` to a `device` in its reset state. It must take them all, and then hold them.
pub(super) fn replay<D>(
    registers: &[Register],
    device: &mut D,
    write: impl Fn(&mut D, u32, u64) -> Outcome<()>,
    read: impl Fn(&mut D, u32) -> Outcome<u64>,
) -> Result<(), Error> {
    let refused = |r: &&Register| write(device, r.number, r.value) != Outcome::Done(());
    let refused = registers.iter().find(refused);
    let altered = |r: &&Register| read(device, r.number) != Outcome::Done(r.value);
    match refused.or_else(|| registers.iter().find(altered)) {
        None => Ok(()),
        Some(Register { number, value }) => Err(Error::invalid(format!(
            "its PMU has no register {number:#x} that can hold {value:#x}"
        ))),
    }
}

/// How a profile spells a variant of an enum.
pub(crate) fn name(variant: impl Serialize) -> String {
    match toml::Value::try_from(variant) {
        Ok(toml::Value::String(name)) => name,
        _ => unreachable!("a unit variant is a string"),
    }
}

/// The variant that a profile spells so.
pub(crate) fn named<T: DeserializeOwned>(name: &str) -> Result<T, Error> {
    T::deserialize(StrDeserializer::<NameError>::new(name)).map_err(|_| {
        let name: String = name.chars().take(MAX_NAME).collect();
        Error::invalid(format!("the name {name:?} is unknown"))
    })
}

/// A saved number, in the type of its live field.
pub(super) fn narrow<T: TryFrom<u32>>(what: &str, number: u32) -> Result<T, Error> {
    let narrowed = number.try_into();
    narrowed.map_err(|_| Error::invalid(format!("`{what}` cannot be {number}")))
}

/// What a profile's check found in the saved hardware.
pub(super) fn flaw((key, message): (&str, impl Display)) -> Error {
    Error::invalid(format!("`{key}` {message}"))
}

impl<E: Copy + Serialize + DeserializeOwned> EventMap<E> {
    pub(super) fn save(&self) -> Vec<Code> {
        let code = |(code, event)| Code {
            code,
            event: name(event),
        };
        self.iter().map(code).collect()
    }

    pub(super) fn restore(codes: &[Code]) -> Result<Self, Error> {
        let entry = |saved: &Code| Ok((saved.code, named(&saved.event)?));
        codes.iter().map(entry).collect()
    }
}

impl Report {
    /// A snapshot that holds this account, and nothing else yet.
    pub fn save(&self) -> Snapshot {
        let event = |used: &EventUse| snapshot::EventUse {
            name: used.name.clone(),
            provenance: name(used.provenance),
        };
        Snapshot {
            events: self.events.iter().map(event).collect(),
            interrupts_raised: self.interrupts.raised,
            interrupts_delivered: self.interrupts.delivered,
            ..Snapshot::default()
        }
    }

    /// The account in `saved`.
    pub fn restore(saved: &Snapshot) -> Result<Self, Error> {
        let plain = |name: &str| {
            let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_/".contains(&byte);
            name.len() <= MAX_NAME && name.bytes().all(allowed)
        };
        if saved.events.len() > MAX_EVENTS || !saved.events.iter().all(|used| plain(&used.name)) {
            return Err(Error::invalid("its list of events is no report's"));
        }
        let event = |used: &snapshot::EventUse| {
            Ok(EventUse {
                name: used.name.clone(),
                provenance: named(&used.provenance)?,
            })
        };
        Ok(Self {
            events: saved.events.iter().map(event).collect::<Result<_, _>>()?,
            interrupts: Interrupts {
                raised: saved.interrupts_raised,
                delivered: saved.interrupts_delivered,
            },
            ..Self::default()
        })
    }
}
