//! Checking Debian's signature on a release file.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::cli::scratch::Scratch;

const ARCHIVE_KEYS: &str = include_str!("../../../images/debian-archive-keys.asc");

/// The text that `signed` carries, if a trusted key signed it.
pub fn verify(signed: &[u8]) -> Result<String> {
    let keyring = Scratch::with(&match env::var_os("VPMU_KEYRING") {
        Some(file) => fs::read(&file)
            .with_context(|| format!("cannot read VPMU_KEYRING {}", file.display()))?,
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

/// gpgv reads only binary keyrings. The armour's lines start with `-`, and its checksum with `=`.
fn dearmor(text: &str) -> Result<Vec<u8>> {
    let body: String = text
        .lines()
        .filter(|line| !line.starts_with(['-', '=']))
        .collect();
    Ok(BASE64_STANDARD.decode(body)?)
}
