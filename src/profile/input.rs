//! Reading a file that a user names: a profile, or any other input of the command line.

use std::fs::File;
use std::io::{Error, Read, Result};
use std::path::Path;

/// The contents of the file at `path`, unless it has more than `mebibytes` or might never end.
pub fn bytes(path: &Path, mebibytes: u64) -> Result<Vec<u8>> {
    // A shell's `<(command)` has no real path, and a writer already. A named pipe may never get one.
    if path
        .canonicalize()
        .is_ok_and(|real| !real.is_file() && real != Path::new("/dev/null"))
    {
        return Err(Error::other("it is not a regular file"));
    }
    let (file, limit, mut bytes) = (File::open(path)?, mebibytes << 20, Vec::new());
    if file.metadata()?.len() > limit
        || file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit
    {
        return Err(Error::other(format!(
            "it is larger than the limit of {mebibytes} MiB"
        )));
    }
    Ok(bytes)
}

/// The same for UTF-8 text. It comes without a byte-order mark, and its lines end in LF.
pub fn text(path: &Path, mebibytes: u64) -> Result<String> {
    let bytes = bytes(path, mebibytes)?;
    if bytes.contains(&0) {
        return Err(Error::other("it is UTF-16 or binary; save it as UTF-8"));
    }
    let text = str::from_utf8(&bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n');
        Error::other(format!(
            "line {} is not UTF-8; save it as UTF-8",
            line.count()
        ))
    })?;
    let text = text.trim_start_matches('\u{feff}');
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
