//! The trace: a record of each access, interrupt and new finding.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::decode::Decoded;
use super::{Hex, Rule};
use crate::device::{Access, Outcome};

/// Where a trace goes. Every vCPU's thread calls it.
pub trait Trace: Send + Sync {
    /// Takes what has just happened on `vcpu`.
    fn record(&self, vcpu: usize, entry: Entry);

    /// Passes on whatever it holds back.
    fn flush(&self);
}

/// A line of a trace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The host's nanoseconds since the trace began.
    pub ns: u64,
    /// The vCPU's index.
    pub vcpu: usize,
    /// What happened.
    #[serde(flatten)]
    pub entry: Entry,
}

/// Something that happened on a vCPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Entry {
    /// The guest read a register, or the s390 sampler read its ring.
    Read(Transfer),
    /// The guest wrote one.
    Write(Transfer),
    /// The device raised its interrupt.
    Interrupt,
    /// A rule was broken at a new place.
    Finding {
        /// The rule.
        rule: Rule,
        /// The place.
        pc: Hex,
        /// What happened.
        detail: String,
    },
}

/// A decoded access.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    /// Where the vCPU was.
    pub pc: Hex,
    /// The manual's name for what it accessed.
    pub register: String,
    /// The MSR's number, or the address of a part of the s390 ring.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<Hex>,
    /// The value, which a read that raised an exception lacks.
    pub value: Option<Hex>,
    /// Its fields that are not zero.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub fields: BTreeMap<Cow<'static, str>, u64>,
    /// If the value is a count, whose: one name for all ways to reach that counter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counter: Option<String>,
    /// The exception that it raised.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exception: Option<String>,
    /// Whether an injected fault altered it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub injected: bool,
}

impl Entry {
    pub(super) fn of(access: &Access, decoded: Decoded, pc: u64, injected: bool) -> Self {
        let (value, exception) = match access.outcome {
            Outcome::Done(value) => (Some(value), None),
            Outcome::Raise(exception) => (access.written, Some(format!("{exception:?}"))),
            Outcome::NotOurs => (access.written, None),
        };
        let fields = decoded.fields(value.unwrap_or(0));
        let transfer = Transfer {
            pc: Hex(pc),
            fields: fields.map(|(name, value)| (name.into(), value)).collect(),
            register: decoded.name,
            address: decoded.address.map(Hex),
            value: value.map(Hex),
            counter: decoded.counter,
            exception,
            injected,
        };
        match access.written {
            Some(_) => Self::Write(transfer),
            None => Self::Read(transfer),
        }
    }
}

#[cfg(any(feature = "cli", feature = "qemu-plugin"))]
pub use json::JsonLines;

#[cfg(any(feature = "cli", feature = "qemu-plugin"))]
mod json {
    use std::fs::File;
    use std::io::{self, BufWriter, Write};
    use std::path::Path;
    use std::sync::Mutex;
    use std::time::Instant;

    use super::{Entry, Record, Trace};
    use crate::lock::lock;

    /// Streams a trace to a file, as one JSON object a line. After an error it says so, and stops.
    pub struct JsonLines {
        start: Instant,
        file: Mutex<Option<BufWriter<File>>>,
    }

    impl JsonLines {
        /// Starts a trace at `path`.
        pub fn create(path: &Path) -> io::Result<Self> {
            Ok(Self {
                start: Instant::now(),
                file: Mutex::new(Some(BufWriter::with_capacity(1 << 16, File::create(path)?))),
            })
        }

        fn write(&self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) {
            let mut file = lock(&self.file);
            if let Some(Err(error)) = file.as_mut().map(write) {
                eprintln!("vpmu: cannot write the trace: {error}");
                *file = None;
            }
        }
    }

    impl Trace for JsonLines {
        fn record(&self, vcpu: usize, entry: Entry) {
            self.write(|file| {
                // Read under the lock, so that the lines are in the order of their times.
                let ns = (self.start.elapsed().as_nanos().try_into()).unwrap_or(u64::MAX);
                serde_json::to_writer(&mut *file, &Record { ns, vcpu, entry })?;
                file.write_all(b"\n")
            });
        }

        fn flush(&self) {
            self.write(BufWriter::flush);
        }
    }
}
