//! The guests of `x86.s`, and what each must find.

use std::io::{Read, Write};
use std::num::NonZeroU8;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use libtest_mimic::Trial;
use vpmu::device::{Event, Provenance, Report};
use vpmu::kvm::{self, Metrics, Notice};
use vpmu::profile::Profile;
use vpmu::vmm::{self, Boot, Config, End, Vmm};

use crate::harness;

std::arch::global_asm!(include_str!("x86.s"), options(raw));

unsafe extern "C" {
    safe static GUESTS_START: u8;
    safe static GUESTS_END: u8;
    safe static REGISTERS: u8;
    safe static KERNEL_RDPMC: u8;
    safe static USER_RDPMC: u8;
    safe static MOVED_HANDLER: u8;
    safe static FOREIGN_HANDLER: u8;
    safe static SINGLE_STEP: u8;
    safe static NO_COUNTER: u8;
    safe static STOPPED_COUNTER: u8;
    safe static NMI_PMIS: u8;
    safe static VECTORED_PMIS: u8;
    safe static MASKED_PMI: u8;
    safe static PERIOD_OF_ONE: u8;
    safe static KNOWN_LOOP: u8;
    safe static SIX_EVENTS: u8;
    safe static HOSTILE: u8;
    safe static WILD_IDT: u8;
    pub safe static WATCHFUL: u8;
    pub safe static WATCHFUL_OF_INSTRUCTIONS: u8;
}

pub const PATCH: &str = "kvm.rdpmc=patch";
pub const BREAKPOINT: &str = "kvm.rdpmc=breakpoint";
const AUTO: &str = "kvm.source=auto";
pub const PERF: &str = "kvm.source=perf";
/// What the guests write to a counter that stands still.
pub const STILL: u64 = 0x1234_5678_9abc;
const USER_CS: u64 = 0x2b;

/// Makes a trial of each function, for each `setting`.
macro_rules! trials {
    ($settings:expr; $($test:ident),* $(,)?) => {
        $settings.into_iter().flat_map(|setting| [$(
            Trial::test(format!("{} ({setting})", stringify!($test)), move || {
                $test(setting);
                Ok(())
            })
        ),*])
    };
}
pub(crate) use trials as each;

pub fn trials() -> impl Iterator<Item = Trial> {
    let both = trials!([PATCH, BREAKPOINT];
        rdpmc_keeps_the_flags_and_real_faults_reach_the_guest,
        user_rdpmc_needs_cr4_pce_and_stays_in_ring_3,
        the_hook_follows_a_new_handler,
        the_guest_can_single_step,
    );
    let patch = trials!([PATCH];
        reserved_bits_are_ignored_and_a_missing_counter_faults,
        a_foreign_handler_is_never_patched,
        without_a_running_counter_there_are_no_exits_or_kicks,
        pmis_come_no_earlier_than_their_period,
        a_masked_pmi_is_not_delivered,
    );
    let breakpoint = trials!([BREAKPOINT]; a_foreign_handler_can_take_a_breakpoint);
    let limited = trials!(["kvm.max_interrupt_rate=500"];
        a_period_of_one_makes_progress_under_the_ceiling);
    both.chain(patch).chain(breakpoint).chain(limited)
}

/// A host with KVM and only four counters.
pub fn emulated_host() -> harness::Boot {
    harness::Boot::new("x86_64", "amd-zen4").options([
        "--module=kvm_amd",
        "--set=x86.amd_core.counters=4",
        "--append=mitigations=off",
    ])
}

/// What needs [`emulated_host`].
pub fn emulated_host_trials() -> impl Iterator<Item = Trial> {
    let auto = trials!([AUTO];
        host_offers_the_free_counters_and_they_are_measured,
        an_event_without_a_host_counter_is_reported,
        denied_counters_are_explained,
    );
    auto.chain(trials!([PERF, BREAKPOINT]; noise_harms_only_the_guest, a_wild_idt_is_an_error))
}

fn host_offers_the_free_counters_and_they_are_measured(setting: &str) {
    let run = boot(&KNOWN_LOOP, "host", setting).unwrap();
    assert_eq!(run.results[0], 4);
    assert!(
        (20_000_000..20_000_100).contains(&run.results[1]),
        "{run:?}"
    );
    assert_eq!(run.report.events[0].provenance, Provenance::Measured);
    assert_eq!((run.notices, run.metrics.kicks), (vec![], 0));
}

fn an_event_without_a_host_counter_is_reported(setting: &str) {
    let run = run(&SIX_EVENTS, setting);
    assert_eq!(run.results, [0]);
    assert!(
        run.notices.contains(&Notice::Starved(Event::Instructions)),
        "{run:?}"
    );
    assert_eq!(run.report.events[1].provenance, Provenance::Unavailable);
}

fn denied_counters_are_explained(setting: &str) {
    let run = run(&KNOWN_LOOP, setting);
    assert_eq!(run.notices, [Notice::CountersDenied]);
    assert_eq!(run.report.events[0].provenance, Provenance::Unavailable);
    let error = try_run(&KNOWN_LOOP, PERF).unwrap_err().to_string();
    assert!(error.contains("kernel.perf_event_paranoid=1"), "{error}");
}

fn noise_harms_only_the_guest(setting: &str) {
    let run = run(&HOSTILE, setting);
    assert!(matches!(run.results[..], [(1..), (1..)]), "{run:?}");
}

fn a_wild_idt_is_an_error(setting: &str) {
    let error = try_run(&WILD_IDT, setting).unwrap_err();
    assert!(
        matches!(error, vmm::Error::Pmu(kvm::Error::NoHandler)),
        "{error}"
    );
}

fn reserved_bits_are_ignored_and_a_missing_counter_faults(setting: &str) {
    let results = run(&REGISTERS, setting).results;
    assert_eq!(results, [(1 << 48) - 1, 0xc0, 0, 0, 2]);
}

fn rdpmc_keeps_the_flags_and_real_faults_reach_the_guest(setting: &str) {
    assert_eq!(run(&KERNEL_RDPMC, setting).results, [STILL, 1, 0, 2]);
}

fn user_rdpmc_needs_cr4_pce_and_stays_in_ring_3(setting: &str) {
    assert_eq!(run(&USER_RDPMC, setting).results, [1, STILL, USER_CS, 1]);
}

fn the_hook_follows_a_new_handler(setting: &str) {
    assert_eq!(run(&MOVED_HANDLER, setting).results, [STILL, 0]);
}

fn the_guest_can_single_step(setting: &str) {
    assert_eq!(run(&SINGLE_STEP, setting).results, [1]);
}

fn a_foreign_handler_is_never_patched(setting: &str) {
    let error = try_run(&FOREIGN_HANDLER, setting).unwrap_err();
    let refused = matches!(error, vmm::Error::Pmu(kvm::Error::UnknownHandler { .. }));
    assert!(refused, "{error}");
}

fn a_foreign_handler_can_take_a_breakpoint(setting: &str) {
    assert_eq!(run(&FOREIGN_HANDLER, setting).results, [STILL, 0]);
}

fn without_a_running_counter_there_are_no_exits_or_kicks(setting: &str) {
    assert_eq!(run(&NO_COUNTER, setting).metrics, Metrics::default());
    // While it runs, this counter has the vCPU kicked each millisecond.
    let Metrics { exits, kicks, .. } = run(&STOPPED_COUNTER, setting).metrics;
    assert!(exits == 2 && kicks < 20, "{exits} exits and {kicks} kicks");
}

fn pmis_come_no_earlier_than_their_period(setting: &str) {
    for guest in [&NMI_PMIS, &VECTORED_PMIS] {
        let Run {
            results, report, ..
        } = run(guest, setting);
        assert!(results[0] >= 5 * 10_000_000, "took {} cycles", results[0]);
        assert!(report.interrupts.delivered >= 5, "{report:?}");
        assert_eq!(report.events[0].name, "cycles");
        assert_eq!(report.events[0].provenance, Provenance::Modelled);
    }
}

fn a_masked_pmi_is_not_delivered(setting: &str) {
    let Run {
        results, report, ..
    } = run(&MASKED_PMI, setting);
    let interrupts = report.interrupts;
    assert_eq!(
        (results[0], interrupts.raised, interrupts.delivered),
        (0, 1, 0)
    );
}

fn a_period_of_one_makes_progress_under_the_ceiling(setting: &str) {
    let start = Instant::now();
    let run = run(&PERIOD_OF_ONE, setting);
    assert!(run.results[0] > 2000, "only {} rounds", run.results[0]);
    assert!(
        start.elapsed() > 199 * Duration::from_secs(1) / 500,
        "{run:?}"
    );
    assert!(run.metrics.throttled > 0, "{run:?}");
}

#[derive(Debug)]
pub struct Run {
    pub results: Vec<u64>,
    pub report: Report,
    notices: Vec<Notice>,
    metrics: Metrics,
}

fn run(entry: &u8, setting: &str) -> Run {
    try_run(entry, setting).unwrap()
}

fn try_run(entry: &u8, setting: &str) -> Result<Run, vmm::Error> {
    boot(entry, "amd-zen4", setting)
}

fn boot(entry: &u8, profile: &str, setting: &str) -> Result<Run, vmm::Error> {
    let (vmm, port) = start(entry, profile, setting)?;
    finish(vmm, port)
}

/// A profile with the source `runtime`, unless `setting` names another.
pub fn load(profile: &str, setting: &str) -> Profile {
    Profile::load(profile, &["kvm.source=runtime", setting].map(String::from)).unwrap()
}

/// The two ends of a serial port: the test's, and the machine's.
pub fn port() -> (UnixStream, Vec<OwnedFd>) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_read_timeout(Some(Duration::from_secs(300)))
        .unwrap();
    (ours, vec![theirs.into()])
}

pub fn start(entry: &u8, profile: &str, setting: &str) -> Result<(Vmm, UnixStream), vmm::Error> {
    let mut kernel = tempfile::tempfile().unwrap();
    kernel.write_all(&elf(entry)).unwrap();
    let (ours, serial) = port();
    let vmm = Vmm::start(Config {
        boot: Boot {
            kernel,
            initrd: None,
            command_line: String::new(),
        },
        cpus: NonZeroU8::MIN,
        memory: 2 << 20,
        serial,
        profile: load(profile, setting),
        cpuid_template: None,
        monitor: None,
    })?;
    Ok((vmm, ours))
}

/// Waits until the guest has turned its machine off.
pub fn finish(vmm: Vmm, mut port: UnixStream) -> Result<Run, vmm::Error> {
    let mut output = Vec::new();
    port.read_to_end(&mut output).expect("the guest hangs");
    let (report, notices) = (vmm.pmu().report(), vmm.pmu().notices());
    let (end, metrics) = vmm.wait()?;
    assert_eq!(end, End::PowerOff, "after {output:x?}");
    let results = output
        .as_chunks()
        .0
        .iter()
        .map(|word| u64::from_le_bytes(*word));
    Ok(Run {
        results: results.collect(),
        report,
        notices,
        metrics: metrics[0],
    })
}

/// An ELF file with all the guests in one segment, which starts at `entry`.
fn elf(entry: &u8) -> Vec<u8> {
    const LOAD: u64 = 1 << 20;
    const HEADERS: u64 = 64 + 56;

    let start = &raw const GUESTS_START;
    let offset = |symbol: *const u8| symbol.addr() - start.addr();
    // SAFETY: the two symbols enclose one read-only piece of this program.
    let code = unsafe { std::slice::from_raw_parts(start, offset(&GUESTS_END)) };
    let (entry, size) = (LOAD + offset(entry) as u64, code.len() as u64);
    let magic = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
    // An x86-64 executable, with one program header of 56 bytes after this header of 64.
    let file = [
        magic,
        0,
        1 << 32 | 62 << 16 | 2,
        entry,
        64,
        0,
        56 << 48 | 64 << 32,
        1,
    ];
    let segment = [7 << 32 | 1, HEADERS, LOAD, LOAD, size, size, 1];
    let headers = file.into_iter().chain(segment).flat_map(u64::to_le_bytes);
    headers.chain(code.iter().copied()).collect()
}
