//! Fetching: whatever the mirror or the user does, the cache stays sound.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use rustix::process::Signal;

use crate::mirror::{Behaviour, KERNEL, KERNEL_DEB, Mirror};
use crate::{json, refuses, signal, text, wait_until};

const RELEASE: &str = "/dists/bookworm-backports/InRelease";

fn assert_no_parts(folder: &Path) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        assert!(
            path.extension().is_none_or(|extension| extension != "part"),
            "{path:?} was left"
        );
        if path.is_dir() {
            assert_no_parts(&path);
        }
    }
}

fn assert_next_fetch_is_whole(mirror: &Mirror) {
    mirror.state.lock().unwrap().behaviour = Behaviour::Whole;
    let paths = json(&mut mirror.fetch());
    assert_eq!(fs::read(paths["kernel"].as_str().unwrap()).unwrap(), KERNEL);
    assert_no_parts(&mirror.cache());
}

#[test]
fn a_warm_cache_makes_no_request() {
    let mirror = Mirror::start();
    assert_next_fetch_is_whole(&mirror);
    mirror.state.lock().unwrap().requests.clear();
    assert_next_fetch_is_whole(&mirror);
    assert!(mirror.state.lock().unwrap().requests.is_empty());
}

#[test]
fn first_runs_at_once_download_each_package_once() {
    let mirror = Mirror::start();
    let runs: Vec<_> = (0..4)
        .map(|_| mirror.fetch().stdout(Stdio::null()).spawn().unwrap())
        .collect();
    for mut run in runs {
        assert!(run.wait().unwrap().success());
    }
    assert_eq!(mirror.requests_for(KERNEL_DEB), 1);
    assert_eq!(mirror.requests_for("/pool/linux-perf.deb"), 1);
    assert_next_fetch_is_whole(&mirror);
}

#[test]
fn a_second_run_takes_over_from_one_that_is_interrupted() {
    // Not SIGINT, which stays ignored if a script runs the tests in the background.
    for stop in [Signal::TERM, Signal::KILL] {
        let mirror = Mirror::start();
        mirror.state.lock().unwrap().behaviour = Behaviour::Stall;
        let mut first = mirror.fetch().spawn().unwrap();
        wait_until("the download has begun", || {
            mirror.requests_for(KERNEL_DEB) == 1
        });
        mirror.state.lock().unwrap().behaviour = Behaviour::Whole;
        let mut second = mirror.fetch().stdout(Stdio::null()).spawn().unwrap();
        signal(&first, stop);
        assert!(!first.wait().unwrap().success());
        assert!(second.wait().unwrap().success());
        assert_next_fetch_is_whole(&mirror);
    }
}

#[test]
fn a_download_that_is_cut_short_is_not_kept() {
    let mirror = Mirror::start();
    mirror.state.lock().unwrap().behaviour = Behaviour::Cut;
    refuses(&mut mirror.fetch(), &["cannot download", KERNEL_DEB]);
    assert_no_parts(&mirror.cache());
    assert_next_fetch_is_whole(&mirror);
}

#[test]
fn a_damaged_download_in_the_cache_is_fetched_again() {
    let mirror = Mirror::start();
    assert_next_fetch_is_whole(&mirror);
    fs::remove_dir_all(mirror.cache().join("images")).unwrap();
    for entry in fs::read_dir(mirror.cache().join("downloads")).unwrap() {
        fs::write(entry.unwrap().path(), "damaged").unwrap();
    }
    assert_next_fetch_is_whole(&mirror);
}

#[test]
fn an_altered_package_or_index_is_refused() {
    for path in [
        KERNEL_DEB,
        "/dists/bookworm-backports/main/binary-s390x/Packages.xz",
    ] {
        let mirror = Mirror::start();
        mirror.state.lock().unwrap().files.get_mut(path).unwrap()[70] ^= 1;
        refuses(&mut mirror.fetch(), &[path, "SHA-256"]);
    }
}

#[test]
fn an_altered_or_unsigned_release_file_is_refused() {
    let mirror = Mirror::start();
    let signed = text(&mirror.state.lock().unwrap().files[RELEASE]);
    let unsigned =
        &signed[signed.find("Codename").unwrap()..signed.find("-----BEGIN PGP SIGNATURE").unwrap()];
    let altered = signed.replace("Codename", "Origin: another\nCodename");
    for forged in [&altered, unsigned, &format!("{signed}{altered}")] {
        mirror
            .state
            .lock()
            .unwrap()
            .files
            .insert(RELEASE.to_owned(), forged.into());
        refuses(&mut mirror.fetch(), &[RELEASE, "no good signature"]);
    }
}

#[test]
fn only_debians_keys_are_trusted_by_default() {
    refuses(
        Mirror::start().fetch().env_remove("VPMU_KEYRING"),
        &[RELEASE, "no good signature"],
    );
}
