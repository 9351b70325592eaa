//! Checking Debian's signature on a release file.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::cli::scratch::Scratch;
use crate::profile::input;

const KEYRING_LIMIT_MIB: u64 = 64;
const ARCHIVE_KEYS: &str = include_str!("../../../images/debian-archive-keys.asc");

/// The text that `signed` carries, if a trusted key signed it.
pub fn verify(signed: &[u8]) -> Result<String> {
    let keyring = Scratch::with(&match env::var_os("VPMU_KEYRING") {
        Some(file) => read_keyring(file.as_ref())
            .with_context(|| format!("cannot use VPMU_KEYRING {}", file.display()))?,
        None => dearmor(ARCHIVE_KEYS)?,
    })?;
    let input = Scratch::with(signed)?;
    let output = Command::new("gpgv")
        .args([
            "--status-fd",
            "2",
            "--log-file",
            "/dev/null",
            "--output",
            "-",
            "--keyring",
        ])
        .args([keyring.path(), input.path()])
        .output()
        .context("cannot run gpgv; install the package gpgv or gnupg")?;
    // Debian signs with more keys than these, and gpgv fails for any that it lacks. So its status
    // lines decide, as they do for apt.
    let log = String::from_utf8_lossy(&output.stderr);
    let says = |word| {
        log.lines().any(|line| {
            line.strip_prefix("[GNUPG:] ")
                .is_some_and(|rest| rest.starts_with(word))
        })
    };
    ensure!(
        says("GOODSIG ") && !says("BADSIG ") && !says("ERROR "),
        "it has no good signature by a trusted archive key"
    );
    Ok(String::from_utf8(output.stdout)?)
}

fn read_keyring(path: &Path) -> Result<Vec<u8>> {
    let keyring = input::bytes(path, KEYRING_LIMIT_MIB)?;
    ensure!(
        memchr::memmem::find(&keyring, b"-----BEGIN PGP").is_none(),
        "it is armoured text; `gpg --dearmor` makes a keyring of it"
    );
    Ok(keyring)
}

/// gpgv reads only binary keyrings. The armour's lines start with `-`, and its checksum with `=`.
fn dearmor(text: &str) -> Result<Vec<u8>> {
    let body: String = text
        .lines()
        .filter(|line| !line.starts_with(['-', '=']))
        .collect();
    Ok(BASE64_STANDARD.decode(body)?)
}
