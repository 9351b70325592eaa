//! `perf.data`, as `tools/perf/Documentation/perf.data-file-format.txt` gives it.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use object::{Endian, Endianness};

const ATTR_SIZE: u64 = 16;
const ATTRS: u64 = 24;
const DATA: u64 = 40;
const RECORD_HEADER: usize = 8;
const RECORD_LOST: u32 = 2;
const RECORD_SAMPLE: u32 = 9;
/// `PERF_ATTR_SIZE_VER7`, of Linux 5.13 to 6.2. A `perf` refuses attributes longer than its own.
const PORTABLE_ATTR: usize = 128;
/// An offset and a size.
const SECTION: usize = 16;
/// More than the attributes of a few events take.
const ATTRS_LIMIT: u64 = 1 << 16;

/// A file that the guest's `perf record` wrote.
pub struct Recording {
    file: File,
    order: Endianness,
    /// How many samples it has.
    pub samples: u64,
    /// How many more `perf` had no room for.
    pub lost: u64,
}

impl Recording {
    pub fn open(file: File) -> Result<Self> {
        let open = || {
            let mut magic = [0; 8];
            file.read_exact_at(&mut magic, 0)?;
            let order = match &magic {
                b"PERFILE2" => Endianness::Little,
                b"2ELIFREP" => Endianness::Big,
                _ => bail!("it has no header"),
            };
            let mut recording = Self {
                file,
                order,
                samples: 0,
                lost: 0,
            };
            recording.count()?;
            recording.shorten_attributes()?;
            Ok(recording)
        };
        open().context("the guest's perf.data is damaged")
    }

    pub fn write(&self, out: &mut dyn Write) -> Result<()> {
        (&self.file).rewind()?;
        io::copy(&mut &self.file, out)?;
        Ok(())
    }

    fn word(&self, offset: u64) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(self.order.read_u64_bytes(bytes))
    }

    fn count(&mut self) -> Result<()> {
        (&self.file).seek(SeekFrom::Start(self.word(DATA)?))?;
        let mut data = BufReader::new(&self.file).take(self.word(DATA + 8)?);
        let (mut header, mut body) = ([0; RECORD_HEADER], Vec::new());
        while data.limit() > 0 {
            data.read_exact(&mut header)?;
            let [a, b, c, d, _, _, e, f] = header;
            let size = usize::from(self.order.read_u16_bytes([e, f]));
            body.resize(
                size.checked_sub(RECORD_HEADER)
                    .context("a record has no size")?,
                0,
            );
            data.read_exact(&mut body)?;
            match (self.order.read_u32_bytes([a, b, c, d]), body.as_chunks().0) {
                (RECORD_SAMPLE, _) => self.samples += 1,
                (RECORD_LOST, [_, lost, ..]) => {
                    self.lost = self.lost.saturating_add(self.order.read_u64_bytes(*lost));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Drops the newer fields from the events' attributes, unless they are in use, so that an older
    /// `perf` than the guest's opens the file.
    fn shorten_attributes(&self) -> Result<()> {
        let (stride, start, size) = (
            self.word(ATTR_SIZE)?,
            self.word(ATTRS)?,
            self.word(ATTRS + 8)?,
        );
        ensure!(stride <= size && size <= ATTRS_LIMIT, "it has no events");
        let (mut old, mut new) = (vec![0; size.try_into()?], Vec::new());
        self.file.read_exact_at(&mut old, start)?;
        let (stride, portable) = (usize::try_from(stride)?, PORTABLE_ATTR + SECTION);
        if stride <= portable {
            return Ok(());
        }
        for entry in old.chunks_exact(stride) {
            let (attribute, ids) = entry.split_at(stride - SECTION);
            let (kept, dropped) = attribute.split_at(PORTABLE_ATTR);
            if dropped.iter().any(|&byte| byte != 0) {
                return Ok(());
            }
            let size = self.order.write_u32_bytes(PORTABLE_ATTR.try_into()?);
            new.extend([&kept[..4], &size, &kept[8..], ids].concat());
        }
        self.file.write_all_at(&new, start)?;
        for (offset, value) in [(ATTR_SIZE, portable), (ATTRS + 8, new.len())] {
            let bytes = self.order.write_u64_bytes(value as u64);
            self.file.write_all_at(&bytes, offset)?;
        }
        Ok(())
    }
}
