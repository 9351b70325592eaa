//! The system calls and ioctls that the adapter and the reference VMM make once a guest runs, as
//! rules for `seccompiler`. `docs/seccomp/` has them as files, and `docs/threat-model.md` says how
//! a VMM uses them.

mod rules;

use std::io;

use seccompiler::TargetArch;
use serde_json::{Value, json};
use strum::{Display, VariantArray};

use crate::profile::{KvmSettings, SourceChoice};

/// A share of what some thread needs. A thread's filter is the union of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Part {
    /// What any Rust thread needs: memory, locks, the time, and ending.
    Runtime,
    /// The adapter on a vCPU's thread, after `attach`.
    Vcpu,
    /// What that needs besides to open the host's counters, if no broker does.
    OwnCounters,
    /// The adapter's own thread that talks to the broker, which confines itself.
    BrokerLink,
    /// The reference VMM's own work on a vCPU's thread.
    ReferenceVcpu,
    /// The reference VMM's event loop.
    ReferenceEvents,
}

impl Part {
    /// What the adapter needs on a vCPU's thread under these `settings`.
    pub fn for_vcpu(settings: &KvmSettings) -> &'static [Self] {
        match (settings.source, &settings.broker) {
            (SourceChoice::Runtime, _) | (_, Some(_)) => &[Self::Runtime, Self::Vcpu],
            (_, None) => &[Self::Runtime, Self::Vcpu, Self::OwnCounters],
        }
    }
}

/// One filter in seccompiler's JSON, which allows what `parts` need on `arch`.
///
/// Any other call fails with `EPERM`. Ending the process instead would punish a C library or an
/// allocator for a look at some file that it can do without.
pub fn filter(arch: TargetArch, parts: &[Part]) -> Value {
    let rules: Vec<_> = (parts.iter().flat_map(|part| rules::of(*part, arch))).collect();
    json!({ "mismatch_action": { "errno": libc::EPERM }, "match_action": "allow", "filter": rules })
}

/// Confines the calling thread, and any that it starts, to `parts` for good.
pub fn confine(parts: &[Part]) -> io::Result<()> {
    let arch = std::env::consts::ARCH.try_into();
    let arch = arch.map_err(io::Error::other)?;
    let text = json!({ "thread": filter(arch, parts) }).to_string();
    let programs = seccompiler::compile_from_json(text.as_bytes(), arch);
    seccompiler::apply_filter(&programs.map_err(io::Error::other)?["thread"])
        .map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::PermissionDenied;
    use std::os::unix::net::UnixStream;
    use std::path::Path;
    use std::process::Command;
    use std::{env, fs, thread};

    use super::*;
    use crate::device::{Event, Modes, Selection};
    use crate::source::perf;

    /// A filter for each part, with a line for each rule.
    fn published(arch: TargetArch) -> String {
        let text = |part: &Part| {
            let mut filter = filter(arch, &[*part]);
            let rules = filter["filter"].take();
            let lines = rules
                .as_array()
                .unwrap()
                .iter()
                .map(|rule| format!("  {rule}"));
            let list = format!("[\n{}\n]", lines.collect::<Vec<_>>().join(",\n"));
            format!("\"{part}\": {}", filter.to_string().replace("null", &list))
        };
        let filters: Vec<_> = Part::VARIANTS.iter().map(text).collect();
        format!("{{\n{}\n}}\n", filters.join(",\n"))
    }

    #[test]
    fn the_published_files_are_these_rules_and_compile() {
        for arch in [TargetArch::x86_64, TargetArch::aarch64] {
            let path = format!("docs/seccomp/{arch:?}.json");
            let (file, text) = (
                Path::new(env!("CARGO_MANIFEST_DIR")).join(&path),
                published(arch),
            );
            if env::var_os("VPMU_BLESS").is_some() {
                fs::write(&file, &text).unwrap();
            }
            let current = fs::read_to_string(&file).unwrap() == text;
            assert!(current, "{path} is out of date; VPMU_BLESS=1 rewrites it");
            let programs = seccompiler::compile_from_json(text.as_bytes(), arch).unwrap();
            assert_eq!(programs.len(), Part::VARIANTS.len());
        }
    }

    #[test]
    fn a_confined_vcpu_thread_opens_no_event_file_socket_or_program() {
        let attempts = || {
            confine(&[Part::Runtime, Part::Vcpu, Part::ReferenceVcpu]).unwrap();
            let cycles = Selection {
                event: Event::Cycles,
                modes: Modes::USER,
            };
            [
                perf::open(cycles, 0).err(),
                fs::File::open(env!("CARGO_MANIFEST_DIR")).err(),
                UnixStream::pair().err(),
                Command::new("true").status().err(),
            ]
        };
        for error in thread::spawn(attempts).join().unwrap() {
            assert_eq!(error.map(|error| error.kind()), Some(PermissionDenied));
        }
    }
}
