//! The facilities' way to the guest, through the seams.

use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use super::{Alerts, Item, Processor, Space};
use crate::device::{Exception, Outcome, Register, Seams, Source, Tally};

/// Everything outside a facility, during one call.
pub(super) struct Port<'a> {
    pub cpu: &'a mut dyn Processor,
    pub source: &'a mut dyn Source,
    pub seams: &'a mut Seams,
    pub tally: &'a Tally,
    /// The events that the call gave rise to.
    pub alerts: Alerts,
}

impl Port<'_> {
    /// What is read from `item`, which holds `value`.
    pub fn read(&mut self, item: Item, value: u64) -> u64 {
        read(self.seams, item, value)
    }

    /// What `item` receives when the guest writes `value`.
    pub fn write(&mut self, item: Item, value: u64) -> u64 {
        let mut received: u64 = value;
        let _ = self.seams.write(Register::S390(item), value, |value| {
            received = value;
            Outcome::Done(())
        });
        received
    }

    /// Fetches a storage operand, whose doublewords are written to those items.
    pub fn fetch<const N: usize>(
        &mut self,
        address: u64,
        item: impl Fn(usize) -> Item,
    ) -> Result<[u64; N], Exception> {
        let mut words = [U64::ZERO; N];
        if !self
            .cpu
            .read(Space::Logical, aligned(address)?, words.as_mut_bytes())
        {
            return Err(Exception::Addressing);
        }
        Ok(std::array::from_fn(|index| {
            self.write(item(index), words[index].get())
        }))
    }

    /// Stores a storage operand, whose doublewords are read from those items.
    pub fn store(
        &mut self,
        address: u64,
        words: &mut [U64],
        mut item: impl FnMut(usize) -> Item,
    ) -> Result<(), Exception> {
        for (index, word) in words.iter_mut().enumerate() {
            word.set(self.read(item(index), word.get()));
        }
        let address: u64 = aligned(address)?;
        if words.is_empty() || self.cpu.write(Space::Logical, address, words.as_bytes()) {
            Ok(())
        } else {
            Err(Exception::Addressing)
        }
    }
}

/// What is read through `seams` from `item`, which holds `value`.
pub(super) fn read(seams: &mut Seams, item: Item, value: u64) -> u64 {
    match seams.read(Register::S390(item), Outcome::Done(value)) {
        Outcome::Done(value) => value,
        _ => value,
    }
}

fn aligned(address: u64) -> Result<u64, Exception> {
    if address.is_multiple_of(8) {
        Ok(address)
    } else {
        Err(Exception::Specification)
    }
}
