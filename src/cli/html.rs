//! The report as one page of HTML, with no script and no outside resource.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::report::Report;
use super::symbols::Symbols;
use super::timeline::{Lane, Timeline, Track};
use crate::check::{Entry, Finding, Hex, Record, Severity};

/// The height of a track's highest bar, in the drawing's units.
const HEIGHT: u128 = 100;

/// The page for `report`. All text in it is escaped.
pub fn page(report: &Report, timeline: &Timeline) -> String {
    let count = |severity| {
        report
            .findings
            .iter()
            .filter(|it| it.severity == severity)
            .count()
    };
    let interrupts = report.device.interrupts;
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "vpmu report" }
                style { (PreEscaped(include_str!("html.css"))) }
            }
            body {
                h1 { "vpmu report" }
                p {
                    "Errors: " b { (count(Severity::Error)) } ". Advice: " b { (count(Severity::Advice)) }
                    ". Interrupts: " (interrupts.raised) " raised, " (interrupts.delivered) " delivered."
                    @if let Some(sampling) = report.device.sampling {
                        " Samples: " (sampling.samples_written) " written, " (sampling.samples_lost)
                        " lost, in a ring of " (sampling.ring_blocks) " blocks."
                    }
                }
                h2 { "Findings" }
                @if report.findings.is_empty() { p { "The driver broke no rule." } }
                @for each in &report.findings { (finding(each, timeline, &report.symbols)) }
                h2 { "Timeline" }
                p.quiet {
                    "Each bar is " (timeline.span() as f64 / 1e6) " ms of the host's time. A counter's events "
                    "show when the driver reads them. A coloured line marks a finding's first occurrence."
                }
                @for (vcpu, each) in &timeline.lanes { (lane(*vcpu, each, timeline)) }
                h2 { "Events" }
                @if report.device.events.is_empty() { p { "The guest counted nothing." } }
                table {
                    @for event in &report.device.events { tr { td { (event.name) } td.quiet { (event.provenance) } } }
                }
                h2 { "Versions" }
                details {
                    summary { "vpmu " (report.version) " and " (report.packages.len()) " Debian packages" }
                    table { @for package in &report.packages { tr { td { (package.name) } td { (package.version) } } } }
                }
            }
        }
    }
    .into_string()
}

fn finding(finding: &Finding, timeline: &Timeline, symbols: &Symbols) -> Markup {
    let (rule, mut incidents) = (finding.rule, timeline.incidents.iter());
    html! {
        article.(finding.severity) {
            h3 { span { (finding.severity) } " " (rule) }
            p { (rule.summary()) ": " (finding.detail) "." }
            dl {
                dt { "Where" } dd { code { (finding.place()) } }
                dt { "Why" } dd { (rule.reason()) }
                dt { "Hint" } dd { (rule.hint()) }
            }
            @if let Some(incident) = incidents.find(|it| it.key == (rule, finding.pc)) {
                details open {
                    summary { "The accesses that led to it" }
                    div.scroll {
                        table.accesses {
                            tr { @for title in ["seconds", "where", "access", "value", "fields"] { th { (title) } } }
                            @for (index, record) in incident.history.iter().enumerate() {
                                tr.culprit[Some(index) == incident.culprit()] { (access(record, symbols)) }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn access(record: &Record, symbols: &Symbols) -> Markup {
    let verb = if matches!(record.entry, Entry::Write(_)) {
        "write "
    } else {
        "read "
    };
    html! {
        td { (format!("{:.6}", seconds(record.ns))) }
        @if let Entry::Read(it) | Entry::Write(it) = &record.entry {
            td { (symbols.name(it.pc.0).unwrap_or_else(|| it.pc.to_string())) }
            td { (verb) (it.register) }
            td { @if let Some(value) = it.value { (value) } }
            td {
                @for (name, value) in &it.fields { (name) "=" @if *value < 10 { (value) } @else { (Hex(*value)) } " " }
                @if let Some(Hex(number)) = it.value.filter(|_| it.counter.is_some() || it.register.ends_with("interval")) { (number) " " }
                @if let Some(counter) = &it.counter { "(" (counter) ") " }
                @if let Some(address) = it.address { span.quiet { "at " (address) " " } }
                @if let Some(exception) = &it.exception { b { (exception) " " } }
                @if it.injected { b { "injected" } }
            }
        } @else {
            td {} td colspan="3" { b { "interrupt" } }
        }
    }
}

fn lane(vcpu: usize, lane: &Lane, timeline: &Timeline) -> Markup {
    let shown = timeline.shown();
    let (first, width) = (shown.start, shown.len());
    html! {
        h3 { "vCPU " (vcpu) }
        @if lane.tracks.is_empty() { p.quiet { "No counts and no interrupts." } }
        @for (track, spans) in &lane.tracks {
            @let whole = spans.iter().fold(0, |whole, span| track.merge(whole, *span));
            @let (title, caption) = match track {
                Track::Counter(name) => (name.as_str(), format!("events: {whole}")),
                Track::Interrupts => ("interrupts", format!("raised: {whole}")),
                Track::RingFill => ("ring fill", format!("most full blocks: {whole}")),
            };
            div.track {
                div { (title) small.quiet { (caption) } }
                svg viewBox={ "0 0 " (width) " " (HEIGHT) } preserveAspectRatio="none" role="img" aria-label=(title) {
                    path d=(bars(&spans[shown.clone()])) {}
                    @for incident in timeline.incidents.iter().filter(|it| it.vcpu == vcpu) {
                        @let (rule, x) = (incident.key.0, incident.ns as f64 / timeline.span() as f64 - first as f64);
                        line.(rule.severity()) x1=(x) x2=(x) y1="0" y2=(HEIGHT) { title { (rule) } }
                    }
                }
            }
        }
        div.track {
            small.axis.quiet {
                @for quarter in 0..=4 {
                    span { (format!("{:.2} s", seconds(timeline.span() * (4 * first + width * quarter) as u64 / 4))) }
                }
            }
        }
    }
}

/// An SVG path of a bar for each span. The smallest is still seen.
fn bars(spans: &[u64]) -> String {
    let highest = spans.iter().copied().max().unwrap_or(0);
    let bar = |(x, figure): (usize, &u64)| {
        let height = (u128::from(*figure) * HEIGHT / u128::from(highest)).max(3);
        format!("M{x} {HEIGHT}v-{height}h1v{height}z")
    };
    let filled = spans.iter().enumerate().filter(|(_, figure)| **figure != 0);
    filled.map(bar).collect()
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_hostile_symbol_stays_text() {
        let report = json!({
            "version": "1", "packages": [], "events": [], "interrupts": {"raised": 0, "delivered": 0},
            "findings": [{
                "rule": "s390.bad-sdbt", "severity": "error", "vcpu": 0, "pc": "0x10", "count": 1,
                "symbol": "</code><script>alert(1)</script>", "detail": "<img src=x>",
            }],
        });
        let page = page(
            &serde_json::from_value(report).unwrap(),
            &Timeline::default(),
        );
        assert!(
            page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("<img")
        );
    }
}
