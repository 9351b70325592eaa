//! The `vpmu` command.

#[cfg(feature = "cli")]
fn main() -> std::process::ExitCode {
    vpmu::cli::main()
}

/// Without the command line, it is only the nested rig's first process.
#[cfg(not(feature = "cli"))]
fn main() -> anyhow::Result<std::process::ExitCode> {
    vpmu::rig::main().map(Into::into)
}
