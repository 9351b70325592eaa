//! `vpmu fetch`.

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::backend::tcg::{Board, Tcg};
use super::backend::{self, kernel_command_line};
use super::cache::Cache;
use super::debian::lock::Lock;
use super::image::{Images, userland};
use super::options::{Accel, RunOptions};
use super::output::table;

/// `vpmu fetch`.
#[derive(Args)]
pub struct Fetch {
    /// Print JSON, which also has the arguments that boot the kernel on bare QEMU.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: RunOptions,
}

impl Fetch {
    /// Fetches, and says where things are.
    pub fn text(&self) -> Result<String> {
        let options = &self.options;
        let target = options.target()?;
        let cache = Cache::locate()?;
        let lock = options.lock.as_deref().map(Lock::extend).transpose()?;
        let mut images = Images::with_lock(&cache, options, lock);
        let kernel = images.kernel_for(&target, options.kernel.as_deref())?;
        let userland = images.userland(target.arch, &options.package)?;
        if target.accel == Accel::NestedKvm {
            backend::select(&target, options, &mut images)?;
        }
        let tcg = (target.accel != Accel::Kvm)
            .then(|| Tcg::new(target.arch, options, &mut images))
            .transpose()?;
        images.lock.as_ref().map(Lock::save).transpose()?;
        let paths = [
            ("kernel", Some(kernel.file)),
            ("vmlinux", kernel.vmlinux),
            ("userland", Some(userland.folder.join(userland::ARCHIVE))),
            ("qemu", tcg.map(|tcg| tcg.qemu.program)),
        ];
        let paths = paths
            .into_iter()
            .filter_map(|(key, path)| Some((key, path?.display().to_string())));
        if !self.json {
            return Ok(table(paths.map(|(key, path)| [key.to_owned(), path])));
        }
        let board = Board::of(target.arch);
        let mut json: Value = paths.collect();
        json["machine"] =
            json!([board.qemu, &["-cpu", &target.profile.qemu_cpu(target.arch)]].concat());
        json["append"] = json!(kernel_command_line(options, target.arch, board.kernel));
        Ok(serde_json::to_string_pretty(&json)?)
    }
}
