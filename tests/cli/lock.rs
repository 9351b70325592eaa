//! `--lock` and `--offline`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::mirror::{KERNEL, KERNEL_DEB, Mirror};
use crate::{exits, json, refuses, vpmu};

fn locked(mut command: Command, lock: &Path) -> Command {
    command.arg("--lock").arg(lock);
    command
}

/// A mirror, and the lock file of a first fetch from it.
fn first_fetch() -> (Mirror, PathBuf) {
    let mirror = Mirror::start();
    let lock = mirror.cache().with_file_name("vpmu.lock");
    exits(0, &mut locked(mirror.fetch(), &lock));
    mirror.state.lock().unwrap().requests.clear();
    (mirror, lock)
}

#[test]
fn a_lock_however_it_was_saved_gets_its_packages_without_an_index() {
    let (mirror, lock) = first_fetch();
    let saved = format!("\u{feff}\n{}", fs::read_to_string(&lock).unwrap());
    let saved = saved.replace('\n', "\r\n\r\n");
    fs::write(&lock, &saved).unwrap();
    fs::remove_dir_all(mirror.cache()).unwrap();

    let paths = json(&mut locked(mirror.fetch(), &lock));
    assert_eq!(fs::read(paths["kernel"].as_str().unwrap()).unwrap(), KERNEL);
    let requests = &mirror.state.lock().unwrap().requests;
    assert!(requests.iter().all(|path| path.starts_with("/pool/")));
    assert_eq!(fs::read_to_string(&lock).unwrap(), saved);
}

#[test]
fn offline_makes_no_request_and_names_what_is_missing() {
    let (mirror, lock) = first_fetch();
    let offline = |name| {
        let mut command = locked(mirror.command(name), &lock);
        command.arg("--offline");
        command
    };
    fs::remove_dir_all(mirror.cache().join("images")).unwrap();
    exits(0, &mut offline("fetch"));
    fs::remove_dir_all(mirror.cache()).unwrap();
    for name in ["fetch", "run", "stat"] {
        refuses(
            offline(name).arg("true"),
            &["--offline", "lacks linux-6.12 for s390x", ".deb"],
        );
    }
    refuses(mirror.fetch().arg("--offline"), &["lacks linux-6.12"]);
    assert_eq!(mirror.state.lock().unwrap().requests, [""; 0]);
}

#[test]
fn a_run_needs_its_pins_and_a_failed_fetch_leaves_the_lock_alone() {
    let (mirror, lock) = first_fetch();
    let before = fs::read(&lock).unwrap();
    refuses(
        locked(mirror.command("run"), &lock).args(["--kernel=6.1", "true"]),
        &["does not pin linux-image-s390x/bookworm "],
    );
    let mut fetch = locked(mirror.fetch(), &lock);
    refuses(fetch.arg("--package=nonesuch"), &["nonesuch"]);
    assert_eq!(fs::read(&lock).unwrap(), before);

    exits(0, locked(mirror.fetch(), &lock).arg("--package=dash"));
    exits(
        0,
        locked(mirror.fetch(), &lock).args(["--package=dash", "--offline"]),
    );
    exits(0, locked(mirror.fetch(), &lock).arg("--offline"));
}

#[test]
fn a_package_that_differs_from_its_pin_is_refused() {
    let (mirror, lock) = first_fetch();
    fs::remove_dir_all(mirror.cache()).unwrap();
    (mirror.state.lock().unwrap().files.get_mut(KERNEL_DEB)).unwrap()[70] ^= 1;
    refuses(&mut locked(mirror.fetch(), &lock), &[KERNEL_DEB, "SHA-256"]);
}

#[test]
fn a_damaged_lock_is_named_and_kept() {
    let (mirror, lock) = first_fetch();
    let good = fs::read_to_string(&lock).unwrap();
    for (bad, word) in [
        (good.replace("lock/1", "lock/2"), "vpmu-lock/2"),
        (
            good.replace("\"sha256\": \"", "\"sha256\": \"../"),
            "sha256",
        ),
        (good.replace("pool/", "pool/../"), "path"),
        (good[..good.len() / 2].to_owned(), "line"),
        (String::new(), "empty"),
    ] {
        fs::write(&lock, &bad).unwrap();
        refuses(&mut locked(mirror.fetch(), &lock), &["vpmu.lock", word]);
        assert_eq!(fs::read_to_string(&lock).unwrap(), bad);
    }
    refuses(
        &mut vpmu(&["run", "--lock=/nonexistent", "true"]),
        &["does not exist"],
    );
}
