//! The events that `-e` takes, and how far each count can be trusted.

use anyhow::{Context, Result, bail, ensure};
use strum::VariantArray;

use crate::cli::options::Accel;
use crate::cli::target::Target;
use crate::device::{Event, Provenance, Report};
use crate::profile::{Arch, Kind};
use crate::source::cache::is_cache_event;
use crate::source::tcg;

/// The guest's kernel counts every one of these itself.
const SOFTWARE: [&str; 5] = [
    "context-switches",
    "cpu-migrations",
    "major-faults",
    "minor-faults",
    "page-faults",
];
/// `perf` has these names of its own for events.
const GENERIC: [(&str, Event); 8] = [
    ("branch-instructions", Event::Branches),
    ("branch-misses", Event::BranchMisses),
    ("branches", Event::Branches),
    ("cpu-cycles", Event::Cycles),
    ("cycles", Event::Cycles),
    ("instructions", Event::Instructions),
    ("ref-cycles", Event::RefCycles),
    ("stalled-cycles-frontend", Event::StalledCyclesFrontend),
];
/// And these for whichever cache event the guest's driver picks.
const CACHE: [&str; 8] = [
    "L1-dcache-load-misses",
    "L1-dcache-loads",
    "L1-dcache-store-misses",
    "L1-dcache-stores",
    "LLC-load-misses",
    "LLC-loads",
    "cache-misses",
    "cache-references",
];

/// What stands behind a name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    Software,
    Device(Event),
    SomeCacheEvent,
}

/// An event that the user asked for.
#[derive(Debug)]
pub struct Choice {
    /// The name that the user gave, in its usual letter case.
    pub name: String,
    /// As `perf` takes it.
    pub for_perf: String,
    pub meaning: Meaning,
}

impl Choice {
    /// `name` is an event or a raw code of `target`'s profile, then perhaps `:u` or `:k`.
    pub fn new(name: &str, target: &Target) -> Result<Self> {
        let lower = name.trim().to_ascii_lowercase();
        let (event, modes) = lower.split_at(lower.find(':').unwrap_or(lower.len()));
        let mut capitalised = CACHE.into_iter();
        let event = (capitalised.find(|it| it.eq_ignore_ascii_case(event))).unwrap_or(event);
        ensure!(
            ["", ":u", ":k", ":uk", ":ku"].contains(&modes),
            "unknown event {name:?}: only :u or :k may follow an event's name"
        );
        let codes = target.profile.events();
        let own = Event::VARIANTS.iter().find(|it| it.to_string() == event);
        let raw = (event.strip_prefix('r')).and_then(|code| u64::from_str_radix(code, 16).ok());
        let (spelling, meaning) = if SOFTWARE.contains(&event) {
            (event.to_owned(), Meaning::Software)
        } else if CACHE.contains(&event) {
            (event.to_owned(), Meaning::SomeCacheEvent)
        } else if let Some((_, generic)) = GENERIC.iter().find(|(it, _)| *it == event) {
            (event.to_owned(), Meaning::Device(*generic))
        } else if own.is_some() || raw.is_some() {
            let mut codes = codes.iter();
            let found = codes.find(|(code, it)| Some(it) == own || Some(*code) == raw);
            let (code, found) = found.with_context(|| {
                format!(
                    "this profile has no event {event}; `vpmu list events` has its names and codes"
                )
            })?;
            (format!("r{code:x}"), Meaning::Device(*found))
        } else if event.ends_with("-clock") {
            bail!("{event} would time the guest's machine, not the program; use cycles");
        } else {
            let names = (GENERIC
                .iter()
                .map(|(name, _)| *name)
                .chain(CACHE)
                .chain(SOFTWARE))
            .map(str::to_owned)
            .chain(codes.iter().map(|(_, event)| event.to_string()));
            let nearest = names.min_by_key(|known| strsim::damerau_levenshtein(known, event));
            bail!(
                "unknown event {name:?}; did you mean {}? `vpmu list events` has the profile's",
                nearest.unwrap_or_default()
            );
        };
        Ok(Self {
            name: match raw {
                Some(_) => name.trim().to_owned(),
                None => format!("{event}{modes}"),
            },
            for_perf: spelling + modes,
            meaning,
        })
    }

    /// Whether it may count on `target`. Only a run can tell for certain.
    pub fn may_count(&self, target: &Target) -> bool {
        let counts = |event| {
            let is_emulated = target.accel == Accel::Tcg;
            !is_emulated || tcg::provenance(target.arch, event) != Provenance::Unavailable
        };
        let has = |wanted: &dyn Fn(Event) -> bool| {
            let mut events = target.profile.events().into_iter();
            target.profile.kind == Kind::Host || events.any(|(_, it)| wanted(it) && counts(it))
        };
        match self.meaning {
            Meaning::Software => true,
            Meaning::Device(event) => has(&|it| it == event),
            Meaning::SomeCacheEvent => has(&is_cache_event),
        }
    }

    /// Where `count` came from, by the device's own `report`.
    pub fn provenance(&self, count: u64, report: &Report) -> Provenance {
        let reported = |event: Event| {
            let mut used = report.events.iter();
            Some(used.find(|it| it.name == event.to_string())?.provenance)
        };
        let is_unavailable = |provenance| provenance == Provenance::Unavailable;
        let any_stood_still = (report.events.iter()).any(|it| is_unavailable(it.provenance));
        let found = match self.meaning {
            Meaning::Software => Some(Provenance::Exact),
            Meaning::Device(event) => reported(event),
            // The driver may have picked a code that counts nothing.
            Meaning::SomeCacheEvent if count == 0 && any_stood_still => None,
            Meaning::SomeCacheEvent => (Event::VARIANTS.iter().copied())
                .filter(|&event| is_cache_event(event))
                .filter_map(reported)
                .find(|&provenance| !is_unavailable(provenance)),
        };
        found.unwrap_or(Provenance::Unavailable)
    }
}

/// The events that `stat` counts unless it is told.
pub fn defaults(target: &Target) -> Vec<String> {
    let names: &[&str] = match target.arch {
        // Its counters are for all states or for the problem state, and none is for branches.
        Arch::S390x => &["instructions:u", "instructions", "cycles", "page-faults"],
        _ => &[
            "instructions:u",
            "instructions:k",
            "branches:u",
            "cycles",
            "page-faults",
        ],
    };
    names.iter().map(|&name| name.to_owned()).collect()
}
