//! QEMU's emulator, with the device as a plugin.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, kill_process};

use super::{Backend, Launch, Machine, kernel_command_line, tsc};
use crate::check::{Finding, Report};
use crate::cli::cache::Cache;
use crate::cli::deterministic;
use crate::cli::image::kernel::Kernel;
use crate::cli::image::new_root::UNPACKED;
use crate::cli::image::qemu::Qemu;
use crate::cli::image::{Image, Images};
use crate::cli::options::RunOptions;
use crate::cli::root::{self, Root};
use crate::cli::scratch::{self, Scratch};
use crate::cli::target::Target;
use crate::cli::transport::Transport;
use crate::profile::{Arch, Kind};

const PLUGIN: &[u8] = include_bytes!(env!("VPMU_PLUGIN"));
/// How long QEMU gets to write the report and exit.
const GRACE: Duration = Duration::from_secs(20);

/// What differs between the architectures' machines.
pub struct Board {
    /// QEMU's arguments for the machine.
    pub qemu: &'static [&'static str],
    /// The kernel's arguments for it.
    pub kernel: &'static str,
    /// The last part of the names of its virtio devices.
    bus: &'static str,
}

impl Board {
    /// The machine for `arch`.
    pub fn of(arch: Arch) -> Self {
        match arch {
            Arch::X86_64 => Self {
                qemu: &[
                    "-machine",
                    "pc,smm=off",
                    "-bios",
                    "qboot.rom",
                    "-global",
                    "PIIX4_PM.acpi-root-pci-hotplug=off",
                    "-global",
                    "PIIX4_PM.acpi-pci-hotplug-with-bridge-support=off",
                ],
                // Meltdown cannot reach an emulated processor, which Intel's profiles would
                // otherwise have flush its TLB twice in each system call.
                kernel: "console=ttyS0 no_timer_check noreplace-smp tsc=reliable pti=off",
                bus: "pci",
            },
            Arch::Aarch64 => Self {
                qemu: &["-machine", "virt,gic-version=3"],
                kernel: "console=ttyAMA0",
                bus: "pci",
            },
            Arch::S390x => Self {
                qemu: &["-machine", "s390-ccw-virtio"],
                kernel: "console=ttysclp0",
                bus: "ccw",
            },
        }
    }
}

/// The arguments that give a QEMU guest `target`'s CPU and PMU. `extra` has more of the plugin's
/// options, each with its comma.
pub fn pmu_arguments(target: &Target, extra: &OsStr) -> Result<Vec<OsString>> {
    let mut arguments = Vec::from(
        [
            "-accel",
            "tcg",
            "-cpu",
            &target.profile.qemu_cpu(target.arch),
        ]
        .map(OsString::from),
    );
    if target.profile.kind != Kind::None {
        let cache = Cache::locate()?;
        let mut plugin = option("file=", &cache.file("so", PLUGIN)?);
        plugin.push(option(
            ",profile=",
            &cache.file("toml", target.profile.to_toml().as_bytes())?,
        ));
        plugin.push(extra);
        for setting in &target.faults.settings {
            plugin.push(format!(",fault={setting}"));
        }
        if !target.faults.settings.is_empty() {
            plugin.push(format!(",seed={}", target.faults.seed));
        }
        if target.deterministic {
            plugin.push(",deterministic=on");
        }
        arguments.extend(["-plugin".into(), plugin]);
    }
    if target.deterministic {
        arguments.extend(deterministic::qemu_arguments(target.faults.seed).map(OsString::from));
    }
    Ok(arguments)
}

/// `key`, then `path` as QEMU's option lists need it: with its commas doubled.
fn option(key: &str, path: &Path) -> OsString {
    let pieces: Vec<_> = path
        .as_os_str()
        .as_bytes()
        .split(|&byte| byte == b',')
        .collect();
    OsString::from_vec([key.as_bytes(), &pieces.join(&b",,"[..])].concat())
}

/// The TCG back end.
pub struct Tcg {
    arch: Arch,
    /// The emulator that it runs.
    pub qemu: Qemu,
    /// With `--root`, the userland that is served beside it.
    userland: Option<PathBuf>,
}

impl Tcg {
    /// Finds or fetches a QEMU for `arch`.
    pub fn new(arch: Arch, options: &RunOptions, images: &mut Images) -> Result<Self> {
        let qemu = options
            .qemu
            .as_deref()
            .map_or_else(|| images.qemu(arch), Qemu::at)?;
        let userland = options.root.as_ref().map(|_| images.userland(arch, &[]));
        let userland = userland
            .transpose()?
            .map(|image| image.folder.join(UNPACKED));
        Ok(Self {
            arch,
            qemu,
            userland,
        })
    }
}

impl Backend for Tcg {
    fn transport(&self, kernel: &Kernel) -> Transport {
        // A bare file comes without modules, and nearly every x86 kernel has the 8250 driver built in.
        if self.arch == Arch::X86_64 && kernel.image.is_none() {
            Transport::Uart
        } else {
            Transport::Virtio
        }
    }

    fn images(&self) -> Vec<&Image> {
        self.qemu.image.iter().collect()
    }

    fn start(&self, launch: Launch) -> Result<Box<dyn Machine>> {
        let Launch {
            target,
            options,
            kernel,
            initramfs,
            memory,
            ports,
            trace,
        } = launch;
        let board = Board::of(self.arch);
        let rate = tsc::kernel_argument(target, options);
        let arguments = rate.map_or(board.kernel.into(), |rate| {
            format!("{} {rate}", board.kernel)
        });
        let report = Scratch::with(&[])?;
        let mut qemu = Command::new(&self.qemu.program);
        let mut plugin = option(",report=", &report.path());
        plugin.extend(trace.map(|path| option(",trace=", &path)));
        if let Some(port) = options.debug.gdb {
            qemu.args(["-gdb", &format!("tcp:127.0.0.1:{port}")]);
        }
        let mut commands = None;
        if let Some(rule) = options.debug.break_rule(&target.profile)? {
            // Opened by its path, either end of a pipe is the end that was asked for.
            let pipe = scratch::path_of(&commands.insert(io::pipe()?).0);
            plugin.push(option(&format!(",break-on={rule},monitor="), &pipe));
            qemu.arg("-chardev")
                .arg(option("file,id=commands,path=/dev/null,input-path=", &pipe))
                .args(["-mon", "commands"]);
        }
        qemu.args([
            "-nodefaults",
            "-no-user-config",
            "-display",
            "none",
            "-nic",
            "none",
            "-no-reboot",
        ])
        .args(["-run-with", "exit-with-parent=on"])
        .args(board.qemu)
        .args(pmu_arguments(target, &plugin)?)
        .args([
            "-smp",
            &options.cpus.to_string(),
            "-m",
            &format!("{}M", memory >> 20),
        ])
        .args([OsStr::new("-kernel"), kernel.quickest().as_ref()])
        .args([OsStr::new("-initrd"), initramfs.as_ref()])
        .args([
            "-append",
            &kernel_command_line(options, self.arch, &arguments),
        ]);

        let transport = self.transport(kernel);
        if transport == Transport::Virtio {
            let mut device = format!("virtio-serial-{},max_ports={}", board.bus, ports.len());
            if target.deterministic {
                // Otherwise another thread serves the guest, in its own time.
                device.push_str(",ioeventfd=off");
            }
            qemu.args(["-device", &device]);
        }
        for (number, port) in ports.iter().enumerate() {
            fcntl_setfd(port, FdFlags::empty())?;
            qemu.args([
                "-chardev",
                &format!("socket,id=port{number},fd={}", port.as_raw_fd()),
            ]);
            if number == 0 || transport == Transport::Uart {
                qemu.args(["-serial", &format!("chardev:port{number}")]);
            } else {
                qemu.args([
                    "-device",
                    &format!("virtserialport,nr={number},chardev=port{number}"),
                ]);
            }
        }

        let files = Root::of(options)?.zip(self.userland.as_ref());
        let files = files
            .map(|(root, userland)| root.serve(userland))
            .transpose()?;
        if let Some(socket) = &files {
            fcntl_setfd(socket, FdFlags::empty())?;
            let (tag, size) = (root::TAG, root::QUEUE_SIZE);
            qemu.args([
                "-object",
                &format!("memory-backend-memfd,id=memory,size={memory},share=on"),
                "-machine",
                "memory-backend=memory",
                "-chardev",
                &format!("socket,id=root,fd={}", socket.as_raw_fd()),
                "-device",
                &format!(
                    "vhost-user-fs-{},chardev=root,tag={tag},queue-size={size}",
                    board.bus
                ),
            ]);
        }

        let _monitor = (target.deterministic)
            .then(|| deterministic::stall_on_output(&mut qemu, &ports))
            .transpose()?;

        let (messages, sink) = io::pipe()?;
        qemu.args(&options.qemu_arg)
            .stdin(Stdio::null())
            .stdout(sink.try_clone()?)
            .stderr(sink);
        let child = qemu
            .spawn()
            .with_context(|| format!("cannot run {}", self.qemu.program.display()))?;
        let report = (target.profile.kind != Kind::None).then_some(report);
        Ok(Box::new(Process {
            child,
            silent: relay(messages),
            report,
            _commands: commands,
        }))
    }
}

/// Passes QEMU's messages on to the user. The result hears when QEMU has closed its output.
fn relay(messages: PipeReader) -> Receiver<()> {
    let (done, silent) = mpsc::channel();
    thread::spawn(move || {
        for line in BufReader::new(messages).split(b'\n').map_while(Result::ok) {
            // Every run ends with a signal, so that is no news.
            if memchr::memmem::find(&line, b": terminating on signal ").is_none() {
                let _ = io::stderr().write_all(&[&line[..], b"\n"].concat());
            }
        }
        done.send(())
    });
    silent
}

struct Process {
    child: Child,
    silent: Receiver<()>,
    report: Option<Scratch>,
    /// The pipe from the plugin to QEMU's monitor.
    _commands: Option<(PipeReader, PipeWriter)>,
}

impl Process {
    fn report(&self) -> Result<Report> {
        let Some(report) = &self.report else {
            return Ok(Report::default());
        };
        serde_json::from_slice(&fs::read(report.path())?).context("the plugin wrote no report")
    }
}

impl Machine for Process {
    fn findings(&self) -> Vec<Finding> {
        // The plugin writes its report early only if it has found something.
        self.report().unwrap_or_default().findings
    }

    fn stop(mut self: Box<Self>) -> Result<Report> {
        kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        if self.silent.recv_timeout(GRACE).is_err() {
            self.child.kill()?;
        }
        let status = self.child.wait()?;
        ensure!(status.success(), "QEMU failed ({status})");
        self.report()
    }
}
