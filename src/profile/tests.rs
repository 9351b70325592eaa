use std::io::Write;

use super::*;

fn load_text(text: impl AsRef<[u8]>) -> Result<Profile, Error> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_ref()).unwrap();
    Profile::load(file.path(), &[])
}

#[track_caller]
fn assert_refused(result: Result<Profile, Error>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    for part in parts {
        assert!(message.contains(part), "{message:?} lacks {part:?}");
    }
}

#[test]
fn every_builtin_loads_and_survives_being_written_out() {
    for name in builtin_names() {
        let profile = Profile::load(name, &[]).unwrap();
        assert_eq!(load_text(profile.to_toml()).unwrap(), profile, "{name}");
        assert_eq!(Profile::load(name.to_uppercase(), &[]).unwrap(), profile);
    }
}

#[test]
fn unknown_name_suggests_the_nearest() {
    assert_refused(Profile::load("amd-zne4", &[]), &["did you mean amd-zen4?"]);
    assert_refused(Profile::load("zen2", &[]), &["did you mean amd-zen2?"]);
    assert_refused(
        load_text("\nextends = 'amd-zn2'"),
        &["line 2", "`extends`", "mean amd-zen2?"],
    );
}

#[test]
fn file_extends_a_builtin_however_it_was_saved() {
    let clean =
        "extends = 'amd-zen4'\n\n[x86.amd_core]\ncounters = 2\nevents.0xC1 = 'instructions'\n";
    let profile = load_text(clean).unwrap();
    let core = profile.x86.amd_core.as_ref().unwrap();
    assert_eq!((core.counters, core.perfmon_v2), (2, true));
    assert_eq!(
        [0xc0, 0xc1].map(|code| core.events.get(code)),
        [Some(Event::Instructions); 2]
    );
    assert_eq!(
        load_text(format!("\u{feff}{}", clean.replace('\n', "\r\n"))).unwrap(),
        profile
    );
}

#[test]
fn bad_file_names_the_line_and_the_key() {
    for (line, parts) in [
        ("counters = 7", ["`x86.amd_core.counters`", "1 to 6"]),
        ("counters = 300", ["`x86.amd_core.counters`", "300"]),
        ("counters = 'six'", ["`x86.amd_core.counters`", "six"]),
        ("countrs = 4", ["`x86.amd_core.countrs`", "unknown field"]),
        (
            "events.c0 = 'cycles'",
            ["`x86.amd_core.events.c0`", "hexadecimal"],
        ),
        (
            "events.0x1 = 'bikes'",
            ["`x86.amd_core.events.0x1`", "instructions"],
        ),
        ("counters = = 4", ["counters", "= = 4"]),
    ] {
        let result = load_text(format!("extends = 'amd-zen4'\n[x86.amd_core]\n{line}\n"));
        assert_refused(result, &["line 3", parts[0], parts[1]]);
    }
    assert_refused(load_text(""), &["`arch`", "missing"]);
}

#[test]
fn impossible_cache_geometry_names_the_key() {
    for (level, key) in [
        ("l1d = { kib = 48, ways = 8 }", "`cache.l1d.kib`"),
        ("l1d = { kib = 0, ways = 8 }", "`cache.l1d.kib`"),
        ("l2 = { kib = 1024, ways = 0 }", "`cache.l2.ways`"),
        ("l2 = { kib = 16, ways = 4 }", "`cache.l2.kib`"),
        ("l3 = { kib = 32768, ways = 32 }", "`cache.l3.ways`"),
        ("l3 = { kib = 1073741824, ways = 16 }", "`cache.l3.kib`"),
    ] {
        assert_refused(
            load_text(format!("extends = 'amd-zen4'\n[cache]\n{level}")),
            &["line 3", key],
        );
    }
}

#[test]
fn unreadable_file_names_the_cause() {
    assert_refused(
        Profile::load("missing.toml", &[]),
        &["missing.toml", "No such file"],
    );
    assert_refused(load_text(b"\xff\xfea\0"), &["UTF-16"]);
    assert_refused(load_text(b"\n# caf\xe9"), &["line 2 is not UTF-8"]);
    assert_refused(load_text("\n".repeat((1 << 20) + 1)), &["1 MiB"]);
    assert_refused(Profile::load("/dev/zero", &[]), &["not a regular file"]);
}

#[test]
fn an_event_code_overrides_its_base_however_it_is_spelt() {
    let load = |lines| {
        load_text(format!(
            "extends = 'amd-zen4'\n[x86.amd_core.events]\n{lines}"
        ))
    };
    for line in ["0xC0 = 'loads'", "0X00c0 = 'loads'"] {
        let core = load(line).unwrap().x86.amd_core.unwrap();
        assert_eq!(core.events.get(0xc0), Some(Event::Loads), "{line}");
    }
    assert_refused(
        load("0xC0 = 'loads'\n0xc0 = 'stores'"),
        &["line 4", "`x86.amd_core.events.0xc0`", "twice"],
    );
}

#[test]
fn l3_misses_are_withheld_unless_they_are_named() {
    let allowed = |overrides: &[String]| {
        let settings = Profile::load("host", overrides).unwrap().kvm;
        [Event::Cycles, Event::L3Misses].map(|event| settings.allows(event))
    };
    assert_eq!(allowed(&[]), [true, false]);
    assert_eq!(allowed(&["kvm.events=['l3-misses']".into()]), [false, true]);
    let unknown = Profile::load("host", &["kvm.events=['l4-misses']".into()]);
    assert_refused(unknown, &["kvm.events", "l3-misses"]);
    let both = Profile::load("host", &["kvm.in_kernel=true".into()]);
    assert_refused(both, &["kvm.in_kernel", "`none`"]);
}

#[test]
fn overrides_apply_in_order_and_are_checked() {
    let load = |overrides: &[&str]| {
        Profile::load(
            "amd-zen4",
            &overrides
                .iter()
                .map(|text| text.to_string())
                .collect::<Vec<_>>(),
        )
    };
    let profile = load(&[
        "x86.cpu.model=1",
        "x86.cpu.model=0x61",
        "description=a \"b\"\nc = 1",
    ])
    .unwrap();
    assert_eq!(profile.x86.cpu.unwrap().model, 0x61);
    assert_eq!(profile.description, "a \"b\"\nc = 1");
    assert_refused(
        load(&["x86.amd_core.counters=0"]),
        &["override \"x86.amd_core.counters=0\"", "1 to 6"],
    );
    assert_refused(load(&["counters"]), &["KEY=VALUE"]);
    assert_refused(load(&["counters=4"]), &["unknown field `counters`"]);
    assert_refused(load(&["arch=s390x"]), &["x86_64"]);
}
