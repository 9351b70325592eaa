//! The sampling buffer: sample-data blocks (SDBs), and the linked tables (SDBTs) that name them.
//!
//! All of it is the guest's, and may change at any time. So nothing is remembered but the two
//! registers, and each step checks what it reads.

use bitfield_struct::bitfield;
use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use super::port::Port;
use super::{Alerts, Item, Processor, Space};

/// The size of a block, and the boundary that no table crosses.
pub(crate) const PAGE: u64 = 4096;
const TABLE_ENTRY: u64 = 8;
/// Where a block's trailer starts.
pub(crate) const TRAILER: u64 = PAGE - 64;
const OVERFLOW_COUNT: u64 = TRAILER + 8;
const TIMESTAMP: u64 = TRAILER + 16;
/// The prefix areas are out of bounds, so a null pointer cannot have them overwritten.
const LOWEST_ADDRESS: u64 = 8192;
/// How many tables are followed to measure a ring: enough for 2 GiB of blocks.
const MOST_TABLES: usize = 1024;

const INVALID: Alerts = Alerts::INVALID_ENTRY_ADDRESS;
const INCORRECT: Alerts = Alerts::INCORRECT_TABLE_ENTRY;

/// The first doubleword of a trailer.
#[bitfield(u64, order = Msb)]
pub(crate) struct TrailerFlags {
    pub full: bool,
    alert_request: bool,
    /// The timestamp is in the format of STORE CLOCK EXTENDED.
    extended_timestamp: bool,
    #[bits(29)]
    __: u32,
    bsdes: u16,
    dsdes: u16,
}

enum TableEntry {
    Block(u64),
    Link(u64),
}

impl TableEntry {
    fn parse(entry: u64) -> Result<Self, Alerts> {
        match entry {
            _ if entry % 16 == 1 => Ok(Self::Link(entry - 1)),
            _ if entry.is_multiple_of(PAGE) => Ok(Self::Block(entry)),
            _ => Err(INCORRECT),
        }
    }

    fn read(address: u64, port: &mut Port) -> Result<Self, Alerts> {
        let entry: u64 = read_word(port.cpu, address)?;
        Self::parse(port.read(Item::TableEntry(address), entry))
    }
}

/// The sizes of a sample's two parts. That of an inactive function is zero.
#[derive(Clone, Copy)]
pub(super) struct EntrySizes {
    pub basic: u16,
    pub diagnostic: u16,
}

/// Where the next sample goes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Ring {
    /// The table-entry-address register: the entry that names the current block.
    pub tear: u64,
    /// The data-entry-address register: the free space in that block.
    pub dear: u64,
}

impl Ring {
    /// Stores one sample and returns true, or counts it in the trailer of a block that is still full.
    pub fn store(&mut self, sample: &[u8], port: &mut Port) -> Result<bool, Alerts> {
        let block: u64 = self.block();
        let named = TableEntry::read(self.tear, port)?;
        if !self.has_room(sample.len() as u64) {
            return Err(INVALID);
        }
        if !matches!(named, TableEntry::Block(named) if named == block) {
            return Err(INCORRECT);
        }
        if self.flags(port)?.full() {
            let lost = read_word(port.cpu, block + OVERFLOW_COUNT)?.wrapping_add(1);
            write(port.cpu, block + OVERFLOW_COUNT, &lost.to_be_bytes())?;
            return Ok(false);
        }
        write(port.cpu, self.dear, sample)?;
        self.dear += sample.len() as u64;
        Ok(true)
    }

    /// Closes the current block if it has no room for another sample, and moves to the next.
    pub fn advance(&mut self, sizes: EntrySizes, port: &mut Port) -> Result<(), Alerts> {
        if self.has_room(u64::from(sizes.basic) + u64::from(sizes.diagnostic)) {
            return Ok(());
        }
        let flags = self
            .flags(port)?
            .with_full(true)
            .with_extended_timestamp(true)
            .with_bsdes(sizes.basic)
            .with_dsdes(sizes.diagnostic);
        // The extended format has an epoch byte before the clock. The full bit publishes the rest.
        let timestamp: u128 = u128::from(port.cpu.tod()) << 56;
        write(port.cpu, self.block() + TIMESTAMP, &timestamp.to_be_bytes())?;
        write(port.cpu, self.block() + TRAILER, &flags.0.to_be_bytes())?;
        if flags.alert_request() {
            port.alerts.insert(Alerts::PROGRAM_REQUEST);
        }

        let mut tear: u64 = self.tear.wrapping_add(TABLE_ENTRY);
        if tear.is_multiple_of(PAGE) {
            return Err(INCORRECT);
        }
        let mut entry = TableEntry::read(tear, port)?;
        if let TableEntry::Link(table) = entry {
            (tear, entry) = (table, TableEntry::read(table, port)?);
        }
        let TableEntry::Block(dear) = entry else {
            return Err(INCORRECT);
        };
        *self = Self { tear, dear };
        Ok(())
    }

    /// How many blocks there are, if the tables lead back to the current one.
    pub fn measure(&self, cpu: &mut dyn Processor) -> Option<u64> {
        let mut page = [U64::ZERO; (PAGE / TABLE_ENTRY) as usize];
        let (mut table, mut blocks) = (self.tear, 0);
        for _ in 0..MOST_TABLES {
            let entries = &mut page[(table % PAGE / TABLE_ENTRY) as usize..];
            read(cpu, table, entries.as_mut_bytes()).ok()?;
            let mut next = None;
            for (index, entry) in (0..).zip(entries) {
                if blocks != 0 && table + index * TABLE_ENTRY == self.tear {
                    return Some(blocks);
                }
                match TableEntry::parse(entry.get()).ok()? {
                    TableEntry::Block(_) => blocks += 1,
                    TableEntry::Link(link) => {
                        next = (index != 0).then_some(link);
                        break;
                    }
                }
            }
            table = next?;
        }
        None
    }

    fn block(&self) -> u64 {
        self.dear & !(PAGE - 1)
    }

    fn has_room(&self, size: u64) -> bool {
        self.dear % PAGE + size <= TRAILER
    }

    fn flags(&self, port: &mut Port) -> Result<TrailerFlags, Alerts> {
        let flags: u64 = read_word(port.cpu, self.block() + TRAILER)?;
        Ok(port.read(Item::Trailer(self.block()), flags).into())
    }
}

fn read(cpu: &mut dyn Processor, address: u64, bytes: &mut [u8]) -> Result<(), Alerts> {
    let valid = address >= LOWEST_ADDRESS && address.is_multiple_of(8);
    (valid && cpu.read(Space::Absolute, address, bytes))
        .then_some(())
        .ok_or(INVALID)
}

fn read_word(cpu: &mut dyn Processor, address: u64) -> Result<u64, Alerts> {
    let mut word = U64::ZERO;
    read(cpu, address, word.as_mut_bytes())?;
    Ok(word.get())
}

fn write(cpu: &mut dyn Processor, address: u64, bytes: &[u8]) -> Result<(), Alerts> {
    cpu.write(Space::Absolute, address, bytes)
        .then_some(())
        .ok_or(INVALID)
}
