//! Which scripts of `guest-tests/` test a profile's drivers.

use crate::fault::{Case, Device, FAULTS};
use crate::profile::Profile;

/// One boot, and the script that it runs.
#[derive(Clone, Default)]
pub struct Test {
    pub name: String,
    /// The profile's table for the device whose driver is under test.
    pub device: Option<&'static str>,
    /// The script's path in the guest, and its arguments.
    pub command: Vec<String>,
    /// The Debian packages that it needs.
    pub packages: Vec<String>,
    /// Further options of `vpmu run`.
    pub options: Vec<String>,
    /// What the test's own fault declares.
    pub fault: Option<&'static Case>,
}

impl Test {
    fn new(name: &str, device: &'static str, command: &str) -> Self {
        Self {
            name: name.to_owned(),
            device: Some(device),
            command: format!("/guest-tests/{command}")
                .split(' ')
                .map(str::to_owned)
                .collect(),
            ..Self::default()
        }
    }

    fn with(mut self, option: &str) -> Self {
        self.options.push(option.to_owned());
        self
    }
}

/// The tests of each driver, and then one for each fault.
pub fn of(profile: &Profile) -> Vec<Test> {
    let mut tests: Vec<Test> = [x86(profile), arm64(profile), s390(profile)].concat();
    for fault in FAULTS {
        for case in fault.cases_for(profile) {
            let device = case
                .devices
                .iter()
                .find(|device| device.is_in(profile))
                .map(|device| table(*device));
            let name = case.script.trim_end_matches(".sh");
            let mut test = Test::new(
                name,
                device.expect("the case holds for the profile"),
                case.script,
            );
            test.options.push(format!("--fault={}", fault.name));
            test.options.extend(
                case.environment()
                    .iter()
                    .map(|variable| format!("--env={variable}")),
            );
            tests.push(Test {
                fault: Some(case),
                ..test
            });
        }
    }
    tests
}

fn table(device: Device) -> &'static str {
    match device {
        Device::AmdCore | Device::AmdCoreV2 => "x86.amd_core",
        Device::AmdUmc => "x86.amd_uncore",
        Device::IntelCore => "x86.intel_core",
        Device::Rdt => "x86.rdt",
        Device::Pmuv3 => "arm64.pmuv3",
        Device::Apple => "arm64.apple",
        Device::S390Sampling => "s390.sampling",
    }
}

fn x86(profile: &Profile) -> Vec<Test> {
    let (config, mut tests) = (&profile.x86, Vec::new());
    if let Some(core) = &config.amd_core {
        let version = if core.perfmon_v2 { 2 } else { 0 };
        tests.push(Test::new(
            "amd_core",
            "x86.amd_core",
            &format!("amd_core/exact.sh {version}"),
        ));
    }
    if config.intel_core.is_some() {
        tests.push(Test::new(
            "intel_core",
            "x86.intel_core",
            "intel_core/exact.sh",
        ));
    }
    if let (Some(_), Some(cpu)) = (&config.amd_uncore, config.cpu) {
        let command = format!(
            "amd_uncore/counters.sh {:x}h {}",
            cpu.family,
            1 + u8::from(config.smt)
        );
        tests.push(Test::new("amd_uncore/counters", "x86.amd_uncore", &command));
        tests.push(Test::new(
            "amd_uncore/whole",
            "x86.amd_uncore",
            "amd_uncore/whole.sh",
        ));
    }
    if let Some(rdt) = &config.rdt {
        let command = format!("resctrl/model.sh {} {} 4", rdt.rmids, rdt.classes);
        tests.push(Test::new("resctrl", "x86.rdt", &command));
    }
    tests
}

fn arm64(profile: &Profile) -> Vec<Test> {
    let pmuv3 = profile
        .arm64
        .pmuv3
        .iter()
        .map(|_| Test::new("armv8_pmuv3", "arm64.pmuv3", "armv8_pmuv3/exact.sh"));
    let apple = profile.arm64.apple.iter().map(|apple| {
        let core: String = format!("{:?}", apple.core).to_ascii_lowercase();
        Test::new(
            "apple_m1_cpu_pmu",
            "arm64.apple",
            &format!("apple_m1_cpu_pmu/exact.sh {core}"),
        )
    });
    pmuv3.chain(apple).collect()
}

fn s390(profile: &Profile) -> Vec<Test> {
    let mut tests = Vec::new();
    if profile.s390.counters.is_some() {
        tests.push(Test {
            packages: vec!["s390-tools".to_owned()],
            ..Test::new("cpum_cf", "s390.counters", "cpum_cf/counters.sh")
        });
    }
    if let Some(sampling) = &profile.s390.sampling {
        let test = |name: &str, arguments: &str| {
            Test::new(
                &format!("cpum_sf/{name}"),
                "s390.sampling",
                &format!("cpum_sf/{name}.sh{arguments}"),
            )
        };
        tests.push(test("stress", ""));
        tests.push(test("profile", " rB0000:-c50021: cycles:-F4000:-a"));
        tests.push(test("throttle", "").with("--set=s390.sampling.max_interval=10000"));
        tests.extend(sampling.diagnostic.then(|| test("diagnostic", "")));
    }
    tests
}
