//! `--root`: the guest sees the tree, and can do nothing to it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use sha2::{Digest, Sha256};

use crate::{exits, refuses, text, vpmu};

const SCRIPT: &str = r#"#!/bin/sh
set -e
echo "$PWD $HOME ${SECRET:-unset}"
sha256sum <'big, é'
ls many | sort -u | wc -l
cat link/copied link/kept
perf stat -o /dev/null -e page-faults sh -c 'echo "${PATH##*/.vpmu/bin:}"; echo "$PATH" | grep /.vpmu/usr; true'
echo changed >real/kept; mv many moved; rm 'big, é'; touch new /out/result

# The guest's root can mount the device itself, for writing.
mkdir /direct; mount -t virtiofs root /direct; mount -o remount,rw /direct
cd "/direct$PWD"
for attempt in 'echo x >>real/kept' ': >real/kept' 'touch new' 'rm real/kept' 'chmod 0 real' 'mv real x' 'mkdir x'; do
    if (eval "$attempt") 2>/dev/null; then echo "could $attempt"; fi
done
find /direct/proc /direct/sys -mindepth 1
"#;

#[test]
fn the_hosts_files_are_the_guests_to_read_and_change_but_stay_as_they_were() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = fs::canonicalize(&temporary).unwrap().join("a b,'c'");
    for name in ["many", "real"] {
        fs::create_dir_all(folder.join(name)).unwrap();
    }
    for number in 0..500 {
        fs::write(folder.join(format!("many/{number:060}")), "").unwrap();
    }
    let big: Vec<u8> = (0..750_000_u32).flat_map(u32::to_le_bytes).collect();
    fs::write(folder.join("big, é"), &big).unwrap();
    fs::write(folder.join("real/kept"), "kept\n").unwrap();
    fs::write(folder.join("extra"), "copied\n").unwrap();
    symlink(folder.join("real"), folder.join("link")).unwrap();
    fs::write(folder.join("script"), SCRIPT).unwrap();
    fs::set_permissions(folder.join("script"), fs::Permissions::from_mode(0o755)).unwrap();

    let mut run = vpmu(&["run", "--root=host", "--timeout=300", "--out=out"]);
    run.args(["--copy=extra:link/copied", "./script"]);
    let output = exits(0, run.current_dir(&folder).env("SECRET", "leaked"));
    let here = folder.display();
    let [home, path] = ["HOME", "PATH"].map(|name| std::env::var(name).unwrap());
    let sum = Sha256::digest(&big);
    assert_eq!(
        text(&output.stdout),
        format!("{here} {home} unset\n{sum:x}  -\n500\ncopied\nkept\n{path}\n")
    );
    assert_eq!(fs::read(folder.join("real/kept")).unwrap(), b"kept\n");
    for (name, exists) in [
        ("many", true),
        ("big, é", true),
        ("out/result", true),
        ("new", false),
        ("real/copied", false),
    ] {
        assert_eq!(folder.join(name).exists(), exists, "{name}");
    }
}

#[test]
fn a_root_that_cannot_be_served_is_refused() {
    for (options, word) in [
        (&["--root=/nonexistent"][..], "--root /nonexistent"),
        (&["--root=/dev/null"], "not a folder"),
        (&["--root=/proc/self"], "kernel's own"),
        (&["--root=host", "--accel=nested-kvm"], "--accel tcg"),
        (&["--root=host", "--deterministic"], "--deterministic"),
        (&["--root=host", "--package=xz-utils"], "--package"),
    ] {
        refuses(vpmu(&["run"]).args(options).arg("true"), &[word]);
    }
}

#[test]
fn a_kernel_without_virtiofs_is_told_what_it_lacks() {
    let build = tempfile::tempdir().unwrap();
    let boot = build.path().join("arch/x86/boot");
    fs::create_dir_all(&boot).unwrap();
    symlink(crate::fetched("x86_64", "kernel"), boot.join("bzImage")).unwrap();
    let fragment = text(&exits(0, &mut vpmu(&["kconfig", "--root"])).stdout);
    let config = fragment.replace("CONFIG_VIRTIO_FS=y", "CONFIG_X86_64=y");
    fs::write(build.path().join(".config"), config).unwrap();
    refuses(
        vpmu(&["run", "--root=host", "--kernel"]).arg(build.path()),
        &["a kernel with CONFIG_VIRTIO_FS;"],
    );
}
