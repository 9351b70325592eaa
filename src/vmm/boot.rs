//! What a machine boots.

use std::fs::File;
use std::ops::Range;

use vm_memory::{GuestAddress, GuestMemoryBackend, ReadVolatile};

use super::{Context, Error, Memory};

/// A Linux kernel, and what it is handed.
#[derive(Debug)]
pub struct Boot {
    /// The kernel. On x86-64 it is a `bzImage`, or any ELF file, which is entered in long mode.
    /// On arm64 it is an uncompressed `Image`.
    pub kernel: File,
    /// Its initramfs.
    pub initrd: Option<File>,
    /// Its command line.
    pub command_line: String,
}

impl Boot {
    /// Loads any initramfs at the top of `free`, and returns its address and size.
    pub(super) fn load_initrd(
        &mut self,
        memory: &Memory,
        free: Range<u64>,
    ) -> Result<(u64, u64), Error> {
        const READING: &str = "reading the initramfs";

        let Some(initrd) = &mut self.initrd else {
            return Ok((0, 0));
        };
        let size = initrd.metadata().context(READING)?.len();
        let start = free.end.checked_sub(size).map(|start| start & !0xffff);
        let (Some(start), Ok(length)) = (start.filter(|s| *s >= free.start), size.try_into())
        else {
            return Err(Error::TooLittleMemory);
        };
        let mut place = memory.get_slice(GuestAddress(start), length)?;
        let read = initrd.read_exact_volatile(&mut place);
        read.map_err(std::io::Error::other).context(READING)?;
        Ok((start, size))
    }
}
