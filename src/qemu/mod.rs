//! The plugin that gives stock QEMU's TCG a PMU: `-plugin FILE,profile=PROFILE[,report=FILE]`.
//!
//! A shared core counts blocks and keeps deadlines. A [`Target`] for each architecture decodes
//! instructions, passes accesses to the device and delivers its interrupt.

mod arm64;
mod block;
mod cpu;
mod findings;
mod memory;
mod s390;
mod switch;
mod sys;
mod target;
mod translate;
mod vcpu;
mod x86;

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::check::{Monitor, Rule};
use crate::device::Tally;
use crate::device::x86::Package;
use crate::fault::{Injector, Plan};
use crate::profile::{Arch, Kind, Profile};
use cpu::Cpu;
use memory::Caches;
use switch::Switch;
use target::Target;
use translate::Translator;
use vcpu::Vcpus;

/// What all vCPUs share.
struct Plugin {
    id: sys::Id,
    arch: Arch,
    profile: Profile,
    report: Option<PathBuf>,
    tally: Arc<Tally>,
    monitor: Arc<Monitor>,
    faults: Injector,
    /// Nothing that the guest can notice may depend on the host's clock.
    deterministic: bool,
    caches: Caches,
    package: Arc<Package>,
    switch: Switch,
    translator: Translator,
    vcpus: Vcpus,
}

static PLUGIN: OnceLock<Plugin> = OnceLock::new();

fn plugin() -> &'static Plugin {
    PLUGIN
        .get()
        .expect("callbacks are registered after the plugin is set up")
}

impl Plugin {
    fn new(id: sys::Id, target: &str, vcpus: usize, arguments: &[&[u8]]) -> Result<Self, String> {
        let (mut profile, mut report) = (None, None);
        let (mut faults, mut seed, mut deterministic) = (Vec::new(), 0, false);
        let (mut trace, mut break_on, mut commands) = (None, None, None);
        for argument in arguments {
            let value = |key: &[u8]| argument.strip_prefix(key).map(OsStr::from_bytes);
            if let Some(name) = value(b"profile=") {
                profile = Some(Profile::load(name, &[]).map_err(|error| error.to_string())?);
            } else if let Some(path) = value(b"report=") {
                report = Some(PathBuf::from(path));
            } else if let Some(path) = value(b"trace=") {
                trace = Some(Path::new(path));
            } else if let Some(id) = value(b"break-on=") {
                let rule: Result<Rule, _> = id.to_string_lossy().parse();
                break_on = Some(rule.map_err(|_| format!("unknown rule {id:?}"))?);
            } else if let Some(path) = value(b"monitor=") {
                commands = Some(PathBuf::from(path));
            } else if argument == b"deterministic=on" {
                deterministic = true;
            } else if let Some(fault) = value(b"fault=") {
                faults.push(fault.to_string_lossy().into_owned());
            } else if let Some(number) = value(b"seed=") {
                seed = (number.to_string_lossy().parse()).map_err(|_| "seed= takes a number")?;
            } else {
                return Err(format!(
                    "unknown plugin argument {:?}",
                    OsStr::from_bytes(argument)
                ));
            }
        }
        let mut profile: Profile =
            profile.ok_or("the plugin needs profile=NAME or profile=FILE")?;
        let arch: Arch = target
            .parse()
            .ok()
            .filter(|arch| profile.kind == Kind::Described && profile.arch == Some(*arch))
            .ok_or_else(|| format!("the profile describes no PMU for {target}"))?;
        let plan = Plan::new(&faults, seed, &profile).map_err(|error| error.to_string())?;
        if break_on.is_some() != commands.is_some() {
            return Err("break-on= and monitor= go together".to_owned());
        }
        let (caches, tally) = (Caches::new(&profile.cache, vcpus), Arc::default());
        Ok(Self {
            id,
            arch,
            package: x86::package(&mut profile, vcpus, &caches, &tally),
            faults: Injector::new(plan, &profile),
            monitor: Arc::new(findings::monitor(trace, break_on.zip(commands))?),
            deterministic,
            caches,
            profile,
            report,
            tally,
            switch: Switch::new(vcpus, || sys::qemu_plugin_reset(plugin().id, on_reset, 0)),
            translator: Translator::new(),
            vcpus: Vcpus::new(vcpus),
        })
    }

    /// The architecture's glue for the current vCPU.
    fn target(&'static self, index: usize, cpu: &mut Cpu) -> Result<Box<dyn Target>, String> {
        match self.arch {
            Arch::Aarch64 => Ok(Box::new(arm64::Arm64::new(
                &self.profile.arm64,
                &self.tally,
                index,
                cpu,
            )?)),
            Arch::X86_64 => Ok(Box::new(x86::X86::new(
                &self.profile.x86,
                &self.tally,
                &self.package,
                index,
                cpu,
            )?)),
            Arch::S390x => Ok(Box::new(s390::S390::new(
                &self.profile.s390,
                &self.tally,
                index,
                cpu,
            )?)),
        }
    }

    fn register_callbacks(&self) {
        sys::qemu_plugin_register_atexit_cb(self.id, on_exit, 0);
        sys::qemu_plugin_register_flush_cb(self.id, translate::on_flush, 0);
        sys::qemu_plugin_register_vcpu_tb_trans_cb(self.id, translate::on_translate, 0);
        sys::qemu_plugin_register_vcpu_init_cb(self.id, vcpu::on_init, 0);
        let kinds: c_int = sys::DISCON_INTERRUPT | sys::DISCON_EXCEPTION;
        sys::qemu_plugin_register_vcpu_discon_cb(self.id, kinds, vcpu::on_discontinuity, 0);
    }
}

/// A reset is the only way to have code translated again, and it drops every callback.
extern "C" fn on_reset(_: sys::Data) {
    plugin().switch.commit();
    plugin().register_callbacks();
}

extern "C" fn on_exit(_: sys::Data) {
    findings::conclude();
}

#[unsafe(export_name = "qemu_plugin_version")]
static VERSION: c_int = sys::VERSION;

/// # Safety
///
/// The arguments are as QEMU's plugin interface describes them.
#[unsafe(no_mangle)]
unsafe extern "C" fn qemu_plugin_install(
    id: sys::Id,
    info: &sys::Info,
    argc: c_int,
    argv: *const *const c_char,
) -> c_int {
    // SAFETY: QEMU passes C strings, `argc` of them in `argv`.
    let (target, arguments): (&CStr, Vec<&[u8]>) = unsafe {
        let arguments =
            (0..argc as isize).map(|index| CStr::from_ptr(*argv.offset(index)).to_bytes());
        (CStr::from_ptr(info.target_name), arguments.collect())
    };
    let plugin = if info.system_emulation {
        Plugin::new(
            id,
            &target.to_string_lossy(),
            info.max_vcpus.unsigned_abs() as usize,
            &arguments,
        )
    } else {
        Err("the plugin needs a qemu-system emulator".to_owned())
    };
    match plugin.and_then(|plugin| {
        PLUGIN
            .set(plugin)
            .map_err(|_| "the plugin is loaded twice".to_owned())
    }) {
        Ok(()) => {
            self::plugin().register_callbacks();
            0
        }
        Err(message) => {
            eprintln!("vpmu: {message}");
            1
        }
    }
}
