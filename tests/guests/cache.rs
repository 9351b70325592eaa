//! The cache model, through core counters.

use libtest_mimic::{Failed, Trial};
use vpmu::profile::Profile;

use crate::cachegrind::{cachegrind, environment};
use crate::harness::{Boot, ensure};

/// Cachegrind sees no kernel, so it charges a program with the first touch of each line. In a guest
/// the kernel has touched a page before handing it over. The two can agree on last-level misses
/// only where capacity causes most of them, so that level is made smaller than the programs.
/// Each way is one page, because Cachegrind picks sets by virtual address.
const SMALL_LAST_LEVEL: [&str; 4] = [
    "cache.l2={kib=36,ways=9}",
    "cache.l3.kib=64",
    "x86.amd_core.events.0x1=l1d-misses",
    "x86.amd_core.events.0x2=l3-misses",
];

fn misses_agree_with_cachegrind() -> Result<(), Failed> {
    const JOBS: [&str; 4] = ["awk", "bzip2", "gzip", "sort"];
    let out = tempfile::tempdir()?;
    let run = Boot::new("x86_64", "amd-zen4")
        .options(SMALL_LAST_LEVEL.iter().flat_map(|set| ["--set", set]))
        .options(["--out", &out.path().to_string_lossy()])
        .options([format!("--env=ENVIRONMENT={}", environment(out.path())?)])
        .run("cache/programs.sh", &[&["r1", "r2"][..], &JOBS].concat())?;
    run.expect_provenance("l3-misses", "modelled")?;
    let geometry = Profile::load("amd-zen4", &SMALL_LAST_LEVEL.map(String::from))?.cache;
    let mut worst: f64 = 0.0;
    let mut table = String::new();
    for job in JOBS {
        let (ours, theirs) = (run.facts(job), cachegrind(job, out.path(), &geometry)?);
        ensure!(ours.len() == 2, "no counts for {job}");
        for (ours, level) in ours.into_iter().zip(["D1", "DL"]) {
            let theirs = theirs[&format!("{level}mr")] + theirs[&format!("{level}mw")];
            let error = 100.0 * (ours as f64 / theirs as f64 - 1.0);
            table +=
                &format!("{job} {level}: {ours} against Cachegrind's {theirs}, {error:+.1}%\n");
            worst = worst.max(error.abs());
        }
    }
    crate::harness::show(&table);
    ensure!(worst <= 10.0, "{table}");
    Ok(())
}

/// Each case is an event, the KiB swept, whether by writes, and the percentage of lines that count.
/// A buffer that is to hit must be well under the level's size, because chance picks its pages' sets.
fn sweeps(arch: &'static str, pmu: &'static str, cases: &'static [&str]) -> Trial {
    Trial::test(
        format!("cache::{pmu}::sweeps_miss_the_levels_that_they_outgrow"),
        move || Boot::new(arch, pmu).run("cache/sweep.sh", cases).map(drop),
    )
}

pub fn trials() -> Vec<Trial> {
    let x86 = cfg!(target_arch = "x86_64");
    vec![
        Trial::test(
            "cache::misses_agree_with_cachegrind",
            misses_agree_with_cachegrind,
        )
        .with_ignored_flag(!x86),
        sweeps(
            "x86_64",
            "amd-zen4",
            &[
                "L1-dcache-loads:16:0:100",
                "L1-dcache-load-misses:256:0:100",
                "cache-references:256:0:100",
                "cache-misses:128:0:0",
                "cache-misses:4096:0:100",
            ],
        ),
        sweeps(
            "x86_64",
            "intel-arch",
            &[
                "L1-dcache-loads:16:0:100",
                "L1-dcache-load-misses:64:0:100",
                "cache-references:2048:0:100",
                "LLC-loads:2048:0:100",
                "LLC-load-misses:2048:0:0",
                "LLC-load-misses:32768:0:100",
                "cache-misses:32768:0:100",
            ],
        ),
        sweeps(
            "aarch64",
            "arm-pmuv3",
            &[
                "cache-references:32:0:100",
                "cache-misses:16:0:0",
                "cache-misses:512:0:100",
                "r43:512:0:0",
                "r43:512:1:100",
                "l2d_cache_refill:96:0:0",
                "l2d_cache_refill:2048:0:100",
                "ll_cache_miss:1024:0:0",
                "ll_cache_miss:16384:0:100",
            ],
        ),
    ]
}
