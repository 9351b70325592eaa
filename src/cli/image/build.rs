//! Builds a kernel from Debian's unedited source, for a driver that Debian's kernels leave out.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, slice, thread};

use anyhow::{Context, Result, ensure};
use liblzma::read::XzDecoder;

use super::config::Config;
use super::kernel::{self, Kernel};
use super::{Images, Wanted, kconfig, modules};
use crate::cli::debian::{Archive, Package};
use crate::cli::host;
use crate::cli::output::note;
use crate::cli::target::Target;
use crate::profile::Arch;

/// With every other option off, these keep the build short.
const SMALL: [&str; 2] = ["CONFIG_EXPERT=y", "CONFIG_CC_OPTIMIZE_FOR_SIZE=y"];
/// Leads to a suite's newest source package, whose name starts the same way.
const SOURCE_PACKAGE: &str = "linux-source";
/// How many of its last lines a failed build shows.
const LOG_LINES: usize = 25;

impl Images<'_> {
    /// Like [`Images::kernel`], but a series is built from source if `target`'s driver needs that.
    pub fn kernel_for(&mut self, target: &Target, choice: Option<&OsStr>) -> Result<Kernel> {
        let found = kernel::packaged(target.arch, choice);
        let (Some((series, package)), Some(_)) = (found, &target.profile.arm64.apple) else {
            return self.kernel(target.arch, choice);
        };
        let (_, suite) = package.split_once('/').context("a kernel names no suite")?;
        let source = format!("{SOURCE_PACKAGE}/{suite}");
        let fragment: Vec<String> = kconfig::fragment(target, self.for_root);
        let options: Vec<&str> = fragment.iter().map(String::as_str).chain(SMALL).collect();
        let kind = format!("linux-{series}-apple");
        let wanted: Wanted = (slice::from_ref(&source), &|name| {
            name.starts_with(SOURCE_PACKAGE)
        });
        let recipe = (&source, &options);
        let image = self.image(&kind, target.arch, &recipe, [wanted], |archive, [packages], folder| {
            build(archive, packages, &options, folder).with_context(|| {
                format!("cannot build Linux {series} with Apple's PMU driver (--kernel FILE takes your own build)")
            })
        })?;
        Ok(Kernel {
            file: image.folder.join("vmlinuz"),
            vmlinux: None,
            build: None,
            image: Some(image),
        })
    }
}

/// Fills `folder` like the image of a packaged kernel.
fn build(archive: &Archive, packages: &[Package], options: &[&str], folder: &Path) -> Result<()> {
    check_tools()?;
    if io::stderr().is_terminal() {
        note(
            "no Debian kernel has Apple's PMU driver, so building one; this takes a few minutes, once",
        );
    }
    // Kbuild cannot work under a path that has spaces or make's own punctuation.
    let is_plain = |c: char| c.is_alphanumeric() || "/._-".contains(c);
    let work = match folder.to_str() {
        Some(path) if path.chars().all(is_plain) => tempfile::tempdir_in(folder)?,
        _ => tempfile::tempdir()?,
    };
    let mut tree = None;
    archive.unpack("Linux's source", packages, |member| {
        let path = member.path()?.into_owned();
        let name = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
        if let Some(top) = name
            .strip_suffix(".tar.xz")
            .filter(|top| top.starts_with(SOURCE_PACKAGE))
        {
            tar::Archive::new(XzDecoder::new(member)).unpack(work.path())?;
            tree = Some(work.path().join(top));
        }
        Ok(())
    })?;
    let tree = tree.context("the packages have no source")?;

    fs::write(tree.join("wanted.config"), options.join("\n") + "\n")?;
    make(&tree, &["KCONFIG_ALLCONFIG=wanted.config", "allnoconfig"])?;
    let config = Config::read(&tree.join(".config"))?;
    for option in options {
        ensure!(config.has(option), "its Kconfig does not accept {option}");
    }
    make(&tree, &["Image"])?;

    fs::create_dir(folder.join(modules::FOLDER))?;
    for (built, kept) in [
        ("arch/arm64/boot/Image", "vmlinuz"),
        (".config", "config"),
        (modules::BUILT_IN, modules::BUILT_IN),
    ] {
        fs::copy(tree.join(built), folder.join(kept))?;
    }
    Ok(())
}

/// Says what this host lacks to build the kernel.
pub fn check_tools() -> Result<()> {
    let plain = ["bc", "bison", "flex", "gcc", "make"].map(|name| (name.into(), name.into()));
    let cross = Some(host::compiler(Arch::Aarch64)).filter(|it| !plain.contains(it));
    host::require(plain.into_iter().chain(cross))
}

fn make(tree: &Path, arguments: &[&str]) -> Result<()> {
    let log_path = tree.join("make.log");
    let log = File::create(&log_path)?;
    let jobs = thread::available_parallelism().map_or(1, usize::from);
    let status = Command::new("make")
        .args([
            "-s",
            &format!("-j{jobs}"),
            "ARCH=arm64",
            &format!("CROSS_COMPILE={}", host::cross_prefix(Arch::Aarch64)),
        ])
        .args(arguments)
        .current_dir(tree)
        // A kernel developer's own settings, such as KBUILD_OUTPUT, must not reach this build.
        .env_clear()
        .envs(env::var_os("PATH").map(|path| ("PATH", path)))
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .status()
        .context("cannot run make")?;
    let log = String::from_utf8_lossy(&fs::read(log_path)?).into_owned();
    let lines: Vec<&str> = log.lines().collect();
    ensure!(
        status.success(),
        "make failed ({status}):\n{}",
        lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
    );
    Ok(())
}
