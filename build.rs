//! Builds this package again as the QEMU plugin, for the command line to embed: `cargo install`
//! copies no shared library.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const PLUGIN_INPUTS: [&str; 8] = [
    "Cargo.toml",
    "src/lib.rs",
    "src/check",
    "src/device",
    "src/fault",
    "src/profile",
    "src/qemu",
    "src/source",
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CLI").is_none() {
        return;
    }
    for input in PLUGIN_INPUTS {
        println!("cargo::rerun-if-changed={input}");
    }
    // A macro embeds this folder, and cargo would not notice a new file in it.
    println!("cargo::rerun-if-changed=guest-tests");
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let target: String = variable("TARGET");
    // OUT_DIR is PROFILE/build/PACKAGE/out. Beside PROFILE, all profiles and lints share one build.
    let out = PathBuf::from(variable("OUT_DIR"));
    let target_dir: PathBuf = out.ancestors().nth(4).unwrap_or(&out).join("qemu-plugin");

    let mut cargo = Command::new(variable("CARGO"));
    cargo
        .args([
            "rustc",
            "--quiet",
            "--lib",
            "--crate-type=cdylib",
            "--profile=plugin",
        ])
        .args([
            "--no-default-features",
            "--features=qemu-plugin",
            "--target",
            &target,
            "--target-dir",
        ])
        .arg(&target_dir)
        // The outer flags, such as +crt-static, do not suit a shared library.
        .env("CARGO_ENCODED_RUSTFLAGS", "")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CLIPPY_ARGS");
    for (name, _) in env::vars_os() {
        if ["CARGO_FEATURE_", "CARGO_CFG_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    assert!(
        cargo.status().expect("cargo runs").success(),
        "the QEMU plugin did not build"
    );
    let plugin: PathBuf = target_dir.join(target).join("plugin/libvpmu.so");
    println!("cargo::rustc-env=VPMU_PLUGIN={}", plugin.display());
}
