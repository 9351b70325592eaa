//! A whole VMM on plain `kvm-ioctls` that gives its guest a PMU: one x86-64 vCPU and a console.
//!
//! ```sh
//! cargo run --example vmm -- BZIMAGE [INITRAMFS [COMMAND-LINE]]
//! ```
//!
//! The PMU is `pmu.rs`, and the lines of `machine.rs` that name it. The example shares no type of
//! rust-vmm's with `vpmu`, so it builds with other versions of those crates too.

#[cfg(target_arch = "x86_64")]
mod boot;
#[cfg(target_arch = "x86_64")]
mod machine;
#[cfg(target_arch = "x86_64")]
mod pmu;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> std::process::ExitCode {
    if let Err(error) = run() {
        eprintln!("vmm: {error}");
        return std::process::ExitCode::FAILURE;
    }
    std::process::ExitCode::SUCCESS
}

#[cfg(target_arch = "x86_64")]
fn run() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let read = |path: String| std::fs::read(&path).map_err(|error| format!("{path}: {error}"));
    let usage = "usage: vmm BZIMAGE [INITRAMFS [COMMAND-LINE]]";
    let kernel = read(arguments.next().ok_or(usage)?)?;
    let initramfs = arguments.next().map(read).transpose()?;
    let extra = arguments.next().unwrap_or_default();
    machine::run(&boot::Linux {
        kernel,
        initramfs: initramfs.unwrap_or_default(),
        command_line: format!("console=ttyS0 reboot=t panic=-1 pci=off {extra}"),
    })
}

#[cfg(not(target_arch = "x86_64"))]
fn run() -> Result<()> {
    Err("this example is for x86-64; src/vmm/arm64 shows the calls on arm64".into())
}
