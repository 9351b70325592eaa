//! Rules that a guest's driver must keep, and the trace of what it did. `docs/rules.md` is the
//! manual.
//!
//! A machine has one [`Monitor`], which makes an [`Observer`] for each vCPU's device.
//!
//! ```
//! use std::sync::Arc;
//! use vpmu::check::{Monitor, Rule};
//! use vpmu::device::arm64::{Level, Pmu, SystemRegister};
//! use vpmu::device::{Event, Provenance, Selection, Site, Source};
//! use vpmu::profile::Profile;
//!
//! # struct Idle;
//! # impl Source for Idle {
//! #     fn provenance(&self, _: Event) -> Provenance { Provenance::Unavailable }
//! #     fn total(&mut self, _: Selection) -> u64 { 0 }
//! # }
//! let config = Profile::load("arm-pmuv3", &[])?.arm64;
//! let monitor = Arc::new(Monitor::default());
//! let mut pmu = Pmu::new(&config, Default::default());
//! pmu.seams.observer = Some(monitor.arm64(0, &config));
//!
//! let pmevcntr7 = SystemRegister::new(3, 3, 14, 8, 7);
//! let _ = pmu.mrs(pmevcntr7, Level::El1, &mut Idle);
//! pmu.seams.locate(|| Site::at(0x8_0000));
//! assert_eq!(monitor.findings()[0].rule, Rule::UnimplementedCounter);
//! # Ok::<(), vpmu::profile::Error>(())
//! ```

mod arm64;
mod decode;
mod finding;
mod overflow;
mod rule;
mod s390;
#[cfg(test)]
mod tests;
mod trace;
mod x86;

use std::sync::{Arc, Mutex};

pub use finding::{Finding, Hex, Report};
pub use rule::{Rule, Severity};
#[cfg(any(feature = "cli", feature = "qemu-plugin"))]
pub use trace::JsonLines;
pub use trace::{Entry, Record, Trace, Transfer};

use crate::device::{self, Access, Observer, Site};
use crate::lock::lock;
use decode::Decoded;

/// How many places are listed for one rule. A guest cannot make the findings longer.
const MOST_SITES: usize = 8;

type Alarm = Box<dyn Fn(&Finding) + Send + Sync>;

/// Collects the findings of a machine's vCPUs, and passes on their trace.
#[derive(Default)]
pub struct Monitor {
    trace: Option<Box<dyn Trace>>,
    alarm: Option<Alarm>,
    findings: Mutex<Vec<Finding>>,
    bandwidth: x86::Readings,
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Monitor").finish_non_exhaustive()
    }
}

impl Monitor {
    /// Sends every access, interrupt and new finding to `trace`.
    pub fn trace_to(&mut self, trace: impl Trace + 'static) {
        self.trace = Some(Box::new(trace));
    }

    /// Calls `alarm` with each new finding, on its vCPU's thread and before that carries on.
    pub fn on_finding(&mut self, alarm: impl Fn(&Finding) + Send + Sync + 'static) {
        self.alarm = Some(Box::new(alarm));
    }

    /// The observer for an x86 vCPU in `package`.
    pub fn x86(
        self: &Arc<Self>,
        vcpu: usize,
        config: &device::x86::Config,
        package: &Arc<device::x86::Package>,
    ) -> Box<dyn Observer> {
        self.observer(vcpu, x86::X86::new(config, package, &self.bandwidth))
    }

    /// The observer for an arm64 vCPU.
    pub fn arm64(
        self: &Arc<Self>,
        vcpu: usize,
        config: &device::arm64::Config,
    ) -> Box<dyn Observer> {
        self.observer(vcpu, arm64::Arm64::new(config))
    }

    /// The observer for an s390 vCPU.
    pub fn s390(self: &Arc<Self>, vcpu: usize, config: &device::s390::Config) -> Box<dyn Observer> {
        self.observer(vcpu, s390::S390::new(config))
    }

    /// The findings so far, in the order in which they first occurred.
    pub fn findings(&self) -> Vec<Finding> {
        lock(&self.findings).clone()
    }

    /// Brings the trace up to date, and adds the findings to the devices' own account.
    pub fn report(&self, device: device::Report) -> Report {
        self.trace.iter().for_each(|trace| trace.flush());
        Report {
            device,
            findings: self.findings(),
        }
    }

    fn observer(self: &Arc<Self>, vcpu: usize, rules: impl Rules + 'static) -> Box<dyn Observer> {
        Box::new(Checker {
            monitor: Arc::clone(self),
            vcpu,
            rules,
            perturbed: false,
            pending: Vec::with_capacity(64),
        })
    }

    fn record(&self, vcpu: usize, entry: impl FnOnce() -> Entry) {
        if let Some(trace) = &self.trace {
            trace.record(vcpu, entry());
        }
    }

    fn found(&self, finding: Finding) {
        let mut findings = lock(&self.findings);
        let same_rule = findings.iter_mut().filter(|old| old.rule == finding.rule);
        let mut sites = same_rule.enumerate();
        if let Some((_, old)) = sites.find(|(n, old)| old.pc == finding.pc || n + 1 == MOST_SITES) {
            old.count = old.count.saturating_add(1);
            return;
        }
        findings.push(finding.clone());
        drop(findings);
        self.record(finding.vcpu, || Entry::Finding {
            rule: finding.rule,
            pc: finding.pc,
            detail: finding.detail.clone(),
        });
        self.alarm.iter().for_each(|alarm| alarm(&finding));
    }
}

/// One vCPU's state for the rules of an architecture.
trait Rules: Send {
    fn access(&mut self, access: &Access, scene: &mut Scene);

    fn interrupt(&mut self) {}

    fn decode(&self, access: &Access) -> Decoded;
}

/// The circumstances of an access.
struct Scene<'a> {
    monitor: &'a Monitor,
    vcpu: usize,
    /// Whether an injected fault altered it.
    perturbed: bool,
    site: &'a mut dyn FnMut() -> Site,
}

impl Scene<'_> {
    fn site(&mut self) -> Site {
        (self.site)()
    }

    /// This access broke `rule`.
    fn broke(&mut self, rule: Rule, detail: String) {
        let site: Site = self.site();
        self.broke_at(site, rule, detail);
    }

    /// This access shows that the code at `site` broke `rule`.
    fn broke_at(&self, site: Site, rule: Rule, detail: String) {
        if !site.user {
            (self.monitor).found(Finding::new(rule, self.vcpu, site, detail));
        }
    }
}

enum Seen {
    Access { access: Access, perturbed: bool },
    Interrupt,
}

/// Holds back what it sees until the back end says where the vCPU is.
struct Checker<R> {
    monitor: Arc<Monitor>,
    vcpu: usize,
    rules: R,
    perturbed: bool,
    pending: Vec<Seen>,
}

impl<R: Rules> Observer for Checker<R> {
    fn access(&mut self, access: &Access) {
        self.pending.push(Seen::Access {
            access: *access,
            perturbed: std::mem::take(&mut self.perturbed),
        });
    }

    fn interrupt(&mut self) {
        if self.pending.is_empty() {
            self.rules.interrupt();
            self.monitor.record(self.vcpu, || Entry::Interrupt);
        } else {
            self.pending.push(Seen::Interrupt);
        }
    }

    fn perturbed(&mut self) {
        self.perturbed = true;
    }

    fn locate(&mut self, find: &mut dyn FnMut() -> Site) {
        let mut found: Option<Site> = None;
        let mut site = || *found.get_or_insert_with(&mut *find);
        let mut pending = std::mem::take(&mut self.pending);
        for seen in pending.drain(..) {
            let Seen::Access { access, perturbed } = seen else {
                self.interrupt();
                continue;
            };
            let (monitor, vcpu) = (&*self.monitor, self.vcpu);
            monitor.record(vcpu, || {
                Entry::of(&access, self.rules.decode(&access), site().pc, perturbed)
            });
            let mut scene = Scene {
                monitor,
                vcpu,
                perturbed,
                site: &mut site,
            };
            self.rules.access(&access, &mut scene);
        }
        self.pending = pending;
    }
}
