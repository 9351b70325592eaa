//! `vpmu qemu-args` and `vpmu kconfig`: what to add to the user's own QEMU and kernel.

use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use clap::Args;

use super::backend::tcg;
use super::image::kconfig;
use super::options::{Accel, PmuOptions};
use super::output::quote;

/// `vpmu qemu-args`: one line, quoted for a shell where that is needed.
pub fn qemu_args(options: &PmuOptions) -> Result<String> {
    let arguments = tcg::pmu_arguments(&options.target(Accel::Tcg)?, "".as_ref())?;
    let words: Vec<_> = arguments
        .iter()
        .map(|argument| quote(argument.as_bytes()))
        .collect();
    Ok(String::from_utf8(words.join(&b' '))?)
}

/// `vpmu kconfig`.
#[derive(Args)]
pub struct Kconfig {
    #[command(flatten)]
    hardware: PmuOptions,
    /// Add what the kernel needs for `vpmu run --root`.
    #[arg(long)]
    root: bool,
}

impl Kconfig {
    /// The fragment.
    pub fn text(&self) -> Result<String> {
        Ok(kconfig::fragment(&self.hardware.target(Accel::Tcg)?, self.root).join("\n"))
    }
}
