//! `vpmu run`.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::backend::{self, Launch};
use super::cache::Cache;
use super::console::Log;
use super::image::Images;
use super::image::initramfs::Overlay;
use super::image::qemu::Qemu;
use super::options::RunOptions;
use super::output::note;
use super::report::Report;
use super::session::{End, Session};
use super::status::{GUEST_CRASHED, TIMED_OUT};
use super::target::Target;
use super::tool::Tool;
use super::trace::Tracer;
use super::transport::Protocol;
use super::{debug, deterministic, html, stored};
use crate::check::{self, Severity};
use crate::device::Provenance;

/// The memory that a guest gets by default, beyond what its files need.
const FREE_MEMORY: u64 = 384 << 20;
/// The same for the user's own programs, with their files and samples.
const FREE_MEMORY_FOR_PROGRAMS: u64 = 1792 << 20;
/// The memory that a kernel needs for itself.
const KERNEL_MEMORY: u64 = 128 << 20;
/// The default memory is a multiple of this.
const MEMORY_STEP: u64 = 128 << 20;

/// Kernels silently cut their command line at 2048 bytes, and some of those are ours.
const APPEND_LIMIT: usize = 1536;

/// How a run went.
pub struct Outcome {
    /// The status that `vpmu` should exit with.
    pub status: u8,
    /// Whether the command ran to its end, on a kernel that did not crash.
    pub finished: bool,
    /// The report on it.
    pub report: Report,
}

/// Carries out `vpmu run`, and returns its exit status.
pub fn run(options: &RunOptions) -> Result<u8> {
    let outcome = run_with(&options.target()?, options, None)?;
    let events = (outcome.report.device.events.iter())
        .filter(|event| event.provenance == Provenance::Unavailable);
    let unavailable: Vec<_> = events.map(|event| event.name.as_str()).collect();
    if !unavailable.is_empty() {
        note(format_args!(
            "these events are unavailable here, so their counters stood still: {}",
            unavailable.join(", ")
        ));
    }
    Ok(outcome.status)
}

/// Runs the command, under `tool` if there is one, tells the findings and writes the report.
pub fn run_with(target: &Target, options: &RunOptions, tool: Option<&Tool>) -> Result<Outcome> {
    ensure!(
        options.append.join(" ").len() <= APPEND_LIMIT,
        "--append takes at most {APPEND_LIMIT} bytes in all"
    );
    if let Some(path) = &options.report {
        stored::check_folder("--report", path)?;
    }

    let outcome = execute(target, options, tool)?;
    let report = &outcome.report;
    debug::tell(&report.findings);
    if let Some(path) = &options.report {
        let text = match &report.timeline {
            Some(timeline) => html::page(report, timeline),
            None => serde_json::to_string_pretty(report)?,
        } + "\n";
        fs::write(path, text)
            .with_context(|| format!("cannot write --report {}", path.display()))?;
    }
    Ok(outcome)
}

/// Boots a guest and runs the command in it, on this process's standard streams.
fn execute(target: &Target, options: &RunOptions, tool: Option<&Tool>) -> Result<Outcome> {
    options.debug.break_rule(&target.profile)?;
    let cache = Cache::locate()?;
    let mut images = Images::new(&cache, options)?;
    // The user's own files come first, so that a mistake costs no download.
    let overlay = Overlay::new(options)?.with_input(deterministic::input(options)?);
    options.qemu.as_deref().map(Qemu::at).transpose()?;
    let kernel = images.kernel_for(target, options.kernel.as_deref())?;
    let backend = backend::select(target, options, &mut images)?;
    let userland = images.userland(target.arch, &options.package)?;

    let interactive = options.command.is_empty() && io::stdin().is_terminal();
    let protocol = Protocol::new(
        backend.transport(&kernel),
        interactive,
        options.out.is_some(),
    )
    .seeded(target.deterministic.then_some(target.faults.seed));
    let initramfs = overlay.finish(options, target.arch, &kernel, &userland, &protocol, tool)?;
    let memory = memory(options, tool, initramfs.footprint)?;

    let create = |path: &Path| {
        File::create(path).with_context(|| format!("cannot write --console {}", path.display()))
    };
    if let Some(folder) = &options.out {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create --out {}", folder.display()))?;
    }
    let session = Session {
        protocol,
        console: options.console.as_deref().map(create).transpose()?,
        out: options.out.clone(),
        results: tool.map(|tool| tool.results.clone()),
        limit: memory,
        timeout: options.timeout,
    };
    let tracer = Tracer::start(options.debug.trace.as_deref(), options.wants_html())?;
    let (end, log, symbols, device) = session.run(|ports| {
        backend.start(Launch {
            target,
            options,
            kernel: &kernel,
            initramfs: &initramfs.file.path(),
            memory,
            ports: ports.into(),
            trace: tracer.as_ref().map(Tracer::path),
        })
    })?;
    let finished = matches!(end, End::Exited(_)) && !log.crashed;
    let warned = !log.reports.is_empty();
    let (
        mut status,
        check::Report {
            device,
            mut findings,
        },
    ) = conclude(end, log, device)?;
    let timeline = tracer.map(Tracer::finish).transpose()?.flatten();
    findings
        .iter_mut()
        .for_each(|finding| symbols.annotate(finding));
    let erred = findings
        .iter()
        .any(|finding| finding.severity == Severity::Error);
    if options.debug.strict && finished && (warned || erred) {
        status = GUEST_CRASHED;
    }

    let mut packages = Vec::new();
    for image in kernel
        .image
        .iter()
        .chain([&userland])
        .chain(backend.images())
    {
        packages.extend(image.packages()?);
    }
    packages.sort();
    packages.dedup();
    let version = env!("CARGO_PKG_VERSION").to_owned();
    Ok(Outcome {
        status,
        finished,
        report: Report {
            version,
            packages,
            device,
            findings,
            symbols,
            timeline,
        },
    })
}

/// The guest's memory in bytes.
fn memory(options: &RunOptions, tool: Option<&Tool>, files: u64) -> Result<u64> {
    // The archive and its files are in memory together, and the files may fill only half of the rest.
    let least = KERNEL_MEMORY + 3 * files;
    let free = match options.root.is_some() || tool.is_some() {
        true => FREE_MEMORY_FOR_PROGRAMS,
        false => FREE_MEMORY,
    };
    let memory = (options.memory).unwrap_or((least + free).next_multiple_of(MEMORY_STEP));
    ensure!(
        memory >= least,
        "--memory is too small: this guest needs at least {}M",
        least.div_ceil(1 << 20)
    );
    Ok(memory)
}

/// Tells the user what went wrong, if anything, and picks the exit status.
fn conclude(end: End, mut log: Log, device: Result<check::Report>) -> Result<(u8, check::Report)> {
    if let End::Signal(signal) = end {
        signal_hook::low_level::emulate_default_handler(signal)?;
    }
    ensure!(
        !log.lacks_files,
        "the guest could not unpack all its files: --memory is too small, or --initrd is no cpio \
         archive that this kernel reads"
    );
    if !log.reports.is_empty() {
        let what = if log.crashed { "crashed" } else { "warned" };
        note(format_args!(
            "the guest kernel {what}:\n{}",
            log.reports.join("\n")
        ));
    }
    if log.out_of_memory {
        note("the guest ran out of memory and killed a process; --memory gives it more");
    }
    let status = match end {
        _ if log.crashed => GUEST_CRASHED,
        End::Exited(status) => status,
        End::TimedOut => {
            note("the guest was stopped because --timeout ran out");
            // A machine that is stopped while it starts has no report, and had nothing to report.
            return Ok((TIMED_OUT, device.unwrap_or_default()));
        }
        End::Failed(error) => return Err(error),
        End::Stopped | End::Signal(_) => {
            device?;
            let tail = log.tail.make_contiguous().join("\n");
            bail!("the guest stopped before the command ended. Its console ended with:\n{tail}");
        }
    };
    Ok((status, device?))
}
