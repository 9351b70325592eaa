//! What a program of this host's is linked to.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The name and host path of each library of `program`, and of its loader, whose name is absolute.
pub fn files(program: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    // The loader then prints `NAME => PATH (ADDRESS)` for each library and `PATH (ADDRESS)` for
    // itself, instead of running the program. A static program prints its version.
    let listing = Command::new(program)
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .arg("--version")
        .output()?;
    let listing = String::from_utf8_lossy(&listing.stdout);
    let entries = listing.lines().filter_map(|line| {
        let (entry, _) = line.trim_start().rsplit_once(" (")?;
        let (name, path) = entry.split_once(" => ").unwrap_or((entry, entry));
        path.starts_with('/')
            .then(|| (name.to_owned(), path.into()))
    });
    Ok(entries.collect())
}
