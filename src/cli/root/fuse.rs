//! The reading half of the FUSE protocol, version 7.31, as fuse(4) and `linux/fuse.h` give it.
//!
//! Messages are in the guest's byte order. Requests that would change something get `ENOSYS` like
//! any other that is unknown here.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use object::{Endian, Endianness};
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::files::Files;

/// The version that virtiofs came with. Earlier ones have shorter replies.
const VERSION: [u32; 2] = [7, 31];

const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const READLINK: u32 = 5;
const OPEN: u32 = 14;
const READ: u32 = 15;
const STATFS: u32 = 17;
const RELEASE: u32 = 18;
const INIT: u32 = 26;
const READDIR: u32 = 28;
const INTERRUPT: u32 = 36;
const DESTROY: u32 = 38;

const ASYNC_READ: u32 = 1 << 0;
const PARALLEL_DIROPS: u32 = 1 << 18;
const MAX_PAGES: u32 = 1 << 22;
const CACHE_SYMLINKS: u32 = 1 << 23;
const NO_OPENDIR_SUPPORT: u32 = 1 << 24;
const FOPEN_KEEP_CACHE: u32 = 1 << 1;
const O_ACCMODE: u32 = 3;

const IN_HEADER: usize = 40;
const OUT_HEADER: usize = 16;
const DIRENT: usize = 24;
const ENTRY: usize = 128;
const PAGE: u32 = 4096;
const PAGES_IN_READ: u16 = 256;
/// Enough for those pages if they have 64 KiB, as on some arm64 kernels.
const READ_LIMIT: u32 = 16 << 20;
/// Longer than any request that is served.
pub const REQUEST_LIMIT: u64 = 8192;
/// For how many seconds the guest may trust an answer: for the whole run.
const VALID: u64 = 1 << 24;

/// The fields of a request.
struct Request<'a>(&'a [u8], Endianness);

impl Request<'_> {
    fn bytes<const N: usize>(&self, offset: usize) -> io::Result<[u8; N]> {
        let bytes = self.0.get(offset..).and_then(<[u8]>::first_chunk);
        Ok(*bytes.ok_or(Errno::INVAL)?)
    }

    fn u32(&self, offset: usize) -> io::Result<u32> {
        Ok(self.1.read_u32_bytes(self.bytes(offset)?))
    }

    fn u64(&self, offset: usize) -> io::Result<u64> {
        Ok(self.1.read_u64_bytes(self.bytes(offset)?))
    }
}

/// The fields of a reply.
struct Reply(Vec<u8>, Endianness);

impl Reply {
    fn u16s(&mut self, values: &[u16]) -> &mut Self {
        (self.0).extend(values.iter().flat_map(|&it| self.1.write_u16_bytes(it)));
        self
    }

    fn u32s(&mut self, values: &[u32]) -> &mut Self {
        (self.0).extend(values.iter().flat_map(|&it| self.1.write_u32_bytes(it)));
        self
    }

    fn u64s(&mut self, values: &[u64]) -> &mut Self {
        (self.0).extend(values.iter().flat_map(|&it| self.1.write_u64_bytes(it)));
        self
    }

    /// A `fuse_attr`. The guest's root owns what the user does, as programs such as git require.
    fn attributes(&mut self, files: &Files, file: &Metadata) {
        let owner = |id, own| if id == own { 0 } else { id };
        let narrow = |value: u64| u32::try_from(value).unwrap_or_default();
        let seconds = [file.atime(), file.mtime(), file.ctime()];
        let nanoseconds = [file.atime_nsec(), file.mtime_nsec(), file.ctime_nsec()];
        self.u64s(&[files.inode(file.dev(), file.ino()), file.size()])
            .u64s(&[file.blocks()])
            .u64s(&seconds.map(i64::cast_unsigned))
            .u32s(&nanoseconds.map(i64::cast_unsigned).map(narrow))
            .u32s(&[file.mode(), narrow(file.nlink())])
            .u32s(&[owner(file.uid(), geteuid().as_raw())])
            .u32s(&[owner(file.gid(), getegid().as_raw())])
            .u32s(&[narrow(file.rdev()), PAGE, 0]);
    }
}

/// The reply to `request`, in at most `room` bytes. It is empty if none is due, or none fits.
pub fn answer(files: &mut Files, request: &[u8], room: usize) -> Vec<u8> {
    // Opcodes are small, so the first byte of one tells the order.
    let order = match request.get(4) {
        Some(0) => Endianness::Big,
        _ => Endianness::Little,
    };
    let header = Request(request, order);
    let (Ok(opcode), Ok(unique), Ok(node)) = (header.u32(4), header.u64(8), header.u64(16)) else {
        return Vec::new();
    };
    let body = Request(request.get(IN_HEADER..).unwrap_or_default(), order);
    if opcode == FORGET {
        files.forget(node, body.u64(0).unwrap_or_default());
    }
    if matches!(opcode, FORGET | INTERRUPT) || room < OUT_HEADER {
        return Vec::new();
    }

    let mut reply = Reply(vec![0; OUT_HEADER], order);
    let mut errno = 0;
    let outcome = match opcode {
        // The host reads nothing that the guest has no room for.
        READ | READDIR if !body.u32(16).is_ok_and(|size| fits(size, room)) => {
            Err(Errno::INVAL.into())
        }
        _ => carry_out(files, opcode, node, &body, &mut reply),
    };
    let too_long = (reply.0.len() > room).then(|| Errno::OVERFLOW.into());
    if let Some(error) = outcome.err().or(too_long) {
        reply.0.truncate(OUT_HEADER);
        errno = Errno::from_io_error(&error).map_or(Errno::IO.raw_os_error(), Errno::raw_os_error);
    }
    let length = u32::try_from(reply.0.len()).expect("reads are limited");
    let mut header = Reply(Vec::new(), order);
    header.u32s(&[length, (-errno).cast_unsigned()]);
    reply.0[..OUT_HEADER].copy_from_slice(&header.u64s(&[unique]).0);
    reply.0
}

fn fits(size: u32, room: usize) -> bool {
    size <= READ_LIMIT && OUT_HEADER + size as usize <= room
}

fn carry_out(
    files: &mut Files,
    opcode: u32,
    node: u64,
    body: &Request,
    reply: &mut Reply,
) -> io::Result<()> {
    match opcode {
        INIT if [body.u32(0)?, body.u32(4)?] < VERSION => return Err(Errno::PROTO.into()),
        INIT => {
            let wanted =
                ASYNC_READ | PARALLEL_DIROPS | MAX_PAGES | CACHE_SYMLINKS | NO_OPENDIR_SUPPORT;
            let (read_ahead, offered) = (body.u32(8)?, body.u32(12)?);
            let (largest_write, time_step) = (PAGE, 1);
            reply
                .u32s(&VERSION)
                .u32s(&[read_ahead, offered & wanted])
                .u16s(&[0, 0])
                .u32s(&[largest_write, time_step])
                .u16s(&[PAGES_IN_READ, 0])
                .u32s(&[0; 8]);
        }
        LOOKUP => {
            let name = body.0.split(|&byte| byte == 0).next().unwrap_or_default();
            match files.look_up(node, name) {
                Ok((node, file)) => {
                    reply.u64s(&[node, 0, VALID, VALID]).u32s(&[0, 0]);
                    reply.attributes(files, &file);
                }
                // Node 0 lets the guest remember that there is no such name.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    reply.u64s(&[0, 0, VALID]).0.resize(OUT_HEADER + ENTRY, 0);
                }
                Err(error) => return Err(error),
            }
        }
        GETATTR => {
            let file = files.metadata(node)?;
            reply.u64s(&[VALID]).u32s(&[0, 0]).attributes(files, &file);
        }
        READLINK => reply.0.extend(files.link_target(node)?),
        OPEN if body.u32(0)? & O_ACCMODE != 0 => return Err(Errno::ROFS.into()),
        OPEN => {
            files.regular(node)?;
            reply.u64s(&[0]).u32s(&[FOPEN_KEEP_CACHE, 0]);
        }
        READ => {
            let (offset, size) = (body.u64(8)?, body.u32(16)?);
            reply.0.reserve(size as usize);
            files.read(node, offset, size.into(), &mut reply.0)?;
        }
        READDIR => {
            let (offset, end) = (body.u64(8)?, OUT_HEADER + body.u32(16)? as usize);
            files.list(node, offset, |entry| {
                let padded = (reply.0.len() + DIRENT + entry.name.len()).next_multiple_of(8);
                if padded <= end {
                    let length = u32::try_from(entry.name.len()).expect("it fits a read");
                    let kind = match entry.kind {
                        FileType::Unknown => 0,
                        known => known.as_raw_mode() >> 12,
                    };
                    reply.u64s(&[entry.inode, entry.next]).u32s(&[length, kind]);
                    reply.0.extend(entry.name);
                    reply.0.resize(padded, 0);
                }
                padded <= end
            })?;
        }
        STATFS => {
            let longest_name = 255;
            reply.u64s(&[0; 5]).u32s(&[PAGE, longest_name, PAGE]);
            reply.u32s(&[0; 7]);
        }
        RELEASE | DESTROY => {}
        _ => return Err(Errno::NOSYS.into()),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::TestRunner;

    use super::super::files::tests::serving;
    use super::*;

    /// The length and the error of the reply to a request about `node`.
    fn ask(files: &mut Files, opcode: u32, node: u64, fields: &[u32], room: usize) -> [i32; 2] {
        let mut request = Reply(Vec::new(), Endianness::Little);
        request.u32s(&[0, opcode]).u64s(&[7, node, 0, 0]);
        let reply = answer(files, &request.u32s(fields).0, room);
        [0, 1].map(|field| i32::from_le_bytes(reply.as_chunks().0[field]))
    }

    #[test]
    fn a_reply_that_has_no_room_is_an_error_and_not_a_part() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("file"), [0; 100]).unwrap();
        let files = &mut serving(&folder);
        let (node, _) = files.look_up(1, b"file").unwrap();
        let read = [0, 0, 0, 0, 100];
        assert_eq!(ask(files, READ, node, &read, 116), [116, 0]);
        assert_eq!(ask(files, READ, node, &read, 115), [16, -libc::EINVAL]);
        assert_eq!(ask(files, GETATTR, node, &[], 119), [16, -libc::EOVERFLOW]);
    }

    #[test]
    fn a_version_with_other_replies_is_refused() {
        let files = &mut serving("/");
        assert_eq!(ask(files, INIT, 0, &[7, 8, 0, 0], 80), [16, -libc::EPROTO]);
        assert_eq!(ask(files, INIT, 0, &[7, 41, 0, 0], 80), [80, 0]);
    }

    #[test]
    fn no_request_panics_or_changes_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        fs::write(&path, "kept").unwrap();
        let changed = || [folder.path(), &path].map(|it| it.metadata().unwrap().ctime_nsec());
        let before = changed();
        let field = prop_oneof![0..4_u32, 0..5000_u32, any::<u32>()];
        let (room, fields) = (field.clone(), vec(field, 0..12));
        let request = (0..64_u32, 0..4_u64, any::<[bool; 2]>(), fields, room);
        let outcome = TestRunner::deterministic().run(&vec(request, 1..40), |requests| {
            let mut files = serving(&folder);
            files.look_up(1, b"file").unwrap();
            for (opcode, node, [big, named], fields, room) in requests {
                let mut request = Reply(Vec::new(), Endianness::from_big_endian(big).unwrap());
                request.u32s(&[0, opcode]).u64s(&[7, node, 0, 0]);
                request
                    .u32s(&fields)
                    .0
                    .extend(named.then_some(b"file\0").into_iter().flatten());
                let reply = answer(&mut files, &request.0, room as usize);
                prop_assert!(reply.len() <= (room as usize).min(OUT_HEADER + READ_LIMIT as usize));
            }
            Ok(())
        });
        outcome.unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"kept");
        assert_eq!(changed(), before);
    }
}
