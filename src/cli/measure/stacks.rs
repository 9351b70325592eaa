//! From the text of `perf script` to folded stacks and flame graphs.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, Read, Write};

use anyhow::{Result, ensure};
use cpp_demangle::{DemangleOptions, Symbol};
use inferno::flamegraph::color::{MultiPalette, Palette};
use inferno::flamegraph::{self, TextTruncateDirection};

/// Longer than any line that a real symbol makes.
const LINE_LIMIT: u64 = 1 << 20;
/// The most characters of a name that are kept.
const NAME_LIMIT: usize = 400;
/// More than `perf` unwinds.
const DEPTH_LIMIT: usize = 1024;
/// The most memory for names and stacks.
const BUDGET: usize = 1 << 30;
/// About what one takes besides its text.
const OVERHEAD: usize = 100;
const UNKNOWN: &str = "[unknown]";

/// Samples, counted by their stacks.
#[derive(Default)]
pub struct Stacks {
    /// How many there are.
    pub samples: u64,
    /// How many more `perf` had no room for.
    pub lost: u64,
    /// By the thread's name and the frames from the outermost, with semicolons between.
    counts: BTreeMap<String, u64>,
    /// The name for each of `perf`'s frames, which is `None` if it has neither symbol nor file.
    names: HashMap<String, Option<String>>,
    spent: usize,
}

impl Stacks {
    /// Reads samples of `event` with the fields `comm,event,ip,sym,dso`. Each has a line, which
    /// either ends in its one frame, or is followed by a line for each frame that starts with a tab.
    pub fn read(mut script: impl BufRead, event: &str) -> Result<Self> {
        let (mut stacks, event) = (Self::default(), format!(" {event}: "));
        let mut sample: Option<(String, Vec<String>)> = None;
        let mut bytes = Vec::new();
        while script
            .by_ref()
            .take(LINE_LIMIT)
            .read_until(b'\n', &mut bytes)?
            > 0
        {
            let line = String::from_utf8_lossy(&bytes);
            if let Some(frame) = line.strip_prefix('\t') {
                if let Some((_, frames)) = sample.as_mut().filter(|it| it.1.len() < DEPTH_LIMIT) {
                    frames.extend(stacks.name(frame));
                }
            } else {
                stacks.add(sample.take());
                if let Some((thread, frame)) = line.split_once(&event) {
                    sample = Some((plain(thread), stacks.name(frame).into_iter().collect()));
                } else if let Some((_, lost)) = line.split_once("PERF_RECORD_LOST lost ") {
                    stacks.lost = stacks.lost.saturating_add(lost.trim().parse().unwrap_or(1));
                }
            }
            ensure!(
                stacks.spent <= BUDGET,
                "the stacks take more than 1 GiB; raise -c"
            );
            bytes.clear();
        }
        stacks.add(sample);
        Ok(stacks)
    }

    /// The name for a frame such as `ffff1234 symbol (file)`.
    fn name(&mut self, frame: &str) -> Option<String> {
        let (_, place) = frame.trim().split_once(' ')?;
        if !self.names.contains_key(place) {
            let name = describe(place);
            self.spent += OVERHEAD + place.len() + name.as_ref().map_or(0, String::len);
            self.names.insert(place.to_owned(), name);
        }
        self.names[place].clone()
    }

    fn add(&mut self, sample: Option<(String, Vec<String>)>) {
        let Some((thread, mut frames)) = sample else {
            return;
        };
        // A stripped file's frames cannot be told apart, so a tower of them would say nothing.
        frames.dedup_by(|one, other| one == other && one.starts_with('['));
        if frames.is_empty() {
            frames.push(UNKNOWN.to_owned());
        }
        frames.push(thread);
        frames.reverse();
        let stack = frames.join(";");
        let cost = OVERHEAD + stack.len();
        let count = self.counts.entry(stack).or_default();
        self.spent += if *count == 0 { cost } else { 0 };
        *count += 1;
        self.samples += 1;
    }

    /// The folded stacks, each with its count.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        (self.counts.iter()).map(|(stack, count)| format!("{stack} {count}"))
    }

    /// Writes a flame graph.
    pub fn draw(&self, title: &str, subtitle: String, out: &mut dyn Write) -> Result<()> {
        let mut options = flamegraph::Options::default();
        options.title = text(title).chars().take(100).collect();
        options.subtitle = Some(subtitle);
        // It has the kernel's frames in orange, names with `::` in yellow, and the rest in red.
        options.colors = Palette::Multi(MultiPalette::Java);
        options.deterministic = true;
        options.text_truncate_direction = TextTruncateDirection::Right;
        let lines: Vec<String> = self.lines().collect();
        let lines = lines.iter().map(String::as_str);
        Ok(flamegraph::from_lines(&mut options, lines, out)?)
    }
}

/// The name for `symbol (file)`: the symbol, or else the file. The kernel's end in `_[k]`.
fn describe(place: &str) -> Option<String> {
    let start = place.find(" (/").or_else(|| place.rfind(" ("))?;
    let (symbol, file) = (&place[..start], place[start + 2..].strip_suffix(')')?);
    let is_kernel =
        file.starts_with("[kernel") || file.ends_with("kallsyms") || file.ends_with(".ko");
    let name = match (symbol, file) {
        (UNKNOWN, UNKNOWN) => return None,
        (UNKNOWN, _) => format!("[{}]", file.rsplit('/').next()?.trim_matches(['[', ']'])),
        _ => demangle(symbol),
    };
    Some(plain(&name) + if is_kernel { "_[k]" } else { "" })
}

/// A Rust or C++ name without its hash or parameters, or any other without its version.
fn demangle(symbol: &str) -> String {
    let symbol = symbol.split_once("@@").map_or(symbol, |(name, _)| name);
    if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        return format!("{rust:#}");
    }
    let mut name = Bounded(String::new());
    let options = DemangleOptions::new().no_params().no_return_type();
    // A short name such as `f` would pass for a type's.
    if let Some(Ok(cpp)) = symbol.starts_with("_Z").then(|| Symbol::new(symbol)) {
        let is_whole = cpp.structured_demangle(&mut name, &options).is_ok();
        if is_whole || name.0.len() >= NAME_LIMIT {
            return name.0;
        }
    }
    symbol.to_owned()
}

/// Text that stops growing at the limit. A short C++ symbol can stand for gigabytes.
struct Bounded(String);

impl std::fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0.push_str(text);
        (self.0.len() < NAME_LIMIT)
            .then_some(())
            .ok_or(std::fmt::Error)
    }
}

/// `raw` without what a terminal would obey or XML forbids.
fn text(raw: &str) -> String {
    let is_odd = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    raw.trim().replace(is_odd, "\u{fffd}")
}

/// `name` as one frame of a folded stack.
fn plain(name: &str) -> String {
    let mut name: String = text(name)
        .replace(';', ":")
        .chars()
        .take(NAME_LIMIT)
        .collect();
    // Readers take `# ` at a line's start for a comment, and a number at its end for a second count.
    let last = name.rsplit_once(' ').map(|(_, last)| last);
    if name.starts_with("# ") || last.is_some_and(|last| last.parse::<f64>().is_ok()) {
        name = name.replace(' ', "_");
    }
    if name.is_empty() {
        UNKNOWN.to_owned()
    } else {
        name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(script: &str) -> Vec<String> {
        let stacks = Stacks::read(script.as_bytes(), "cycles").unwrap();
        stacks.lines().collect()
    }

    #[test]
    fn frames_fold_from_the_outermost_and_flat_samples_have_one() {
        let sample = "my app cycles: \n\tffff1 fault ([kernel.kallsyms])\n\t 10 [unknown] (/a (1)/libz.so)\n\
            \t 20 [unknown] (/a (1)/libz.so)\n\t 30 main (/app)\n\tffff [unknown] ([unknown])\n\n";
        let script =
            format!("{sample}{sample}     app cycles:     40 leaf (/app)\nx cpu-clock: 1 f (/x)\n");
        assert_eq!(
            folded(&script),
            ["app;leaf 1", "my app;main;[libz.so];fault_[k] 2"]
        );
    }

    #[test]
    fn rust_and_cpp_names_are_demangled() {
        for (symbol, name) in [
            ("_ZN3app5parse17h0123456789abcdefE", "app::parse"),
            ("_RNvCs1234_3app5parse", "app::parse"),
            ("_ZN5shape6CircleIiE4areaEd", "shape::Circle<int>::area"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("f", "f"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }

    #[test]
    fn any_name_stays_one_frame_and_text() {
        let script =
            "# x cycles: \n\t1 a;b\x1b 7 (/x)\n\t1 </title><script>evil()</script>]]>&\" (/x)\n";
        let stacks = Stacks::read(script.as_bytes(), "cycles").unwrap();
        let mut svg = Vec::new();
        stacks.draw("<evil/>\0", String::new(), &mut svg).unwrap();
        let svg = String::from_utf8(svg).unwrap();
        assert!(svg.contains("&lt;script&gt;evil()") && svg.contains("a:b\u{fffd}_7 (1 samples"));
        assert!(
            !svg.contains("<script>evil")
                && !svg.contains("<evil")
                && !svg.contains(['\0', '\x1b'])
        );
    }
}
