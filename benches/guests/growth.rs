//! Whole commands at a usual size, and at ten times it.

use std::fs;

use libtest_mimic::Failed;

use crate::desk::Desk;
use crate::timing::row;

const FILES: u32 = 1000;
const RESCTRL: &str =
    "set -e; mount -t resctrl resctrl /sys/fs/resctrl; cd /sys/fs/resctrl/mon_groups
    mkdir $(seq $1); cat */mon_data/*/*";

pub fn section() -> Result<(), Failed> {
    let desk = Desk::new()?;
    fs::write(desk.path().join("groups"), RESCTRL)?;
    for count in [FILES, 10 * FILES] {
        for file in 0..count {
            let folder = desk.path().join(format!("{count}/{}", file / 100));
            fs::create_dir_all(&folder)?;
            fs::write(folder.join(file.to_string()), [b'x'; 2048])?;
        }
    }

    let grow = |name: &str, usual: u32, line: &str| {
        let line = |size: u32| format!("vpmu {}", line.replace("{}", &size.to_string()));
        let [small, large] = desk.best([usual, 10 * usual].map(line))?;
        let detail = format!("{small:.1} s for {usual}, and {large:.1} s");
        row(&format!("10 x {name}"), large / small, ..=10.0, &detail);
        Ok::<_, Failed>(())
    };
    grow("vCPUs", 1, "run --cpus {} perf stat -a true")?;
    grow("files, --copy", FILES, "run --copy {} true")?;
    grow(
        "files, --copy and --out",
        FILES,
        "run --copy {}:/out/files --out out true",
    )?;
    grow(
        "files, stat --root",
        FILES,
        "stat --root host tar cf files.tar {}",
    )?;
    grow(
        "RMIDs",
        25,
        "run --pmu intel-arch --set x86.rdt.rmids=256 --copy groups sh groups {}",
    )?;
    grow(
        "samples, traced and reported",
        2000,
        "run --copy workload --trace trace --report report.html \
         perf record -B -N --no-bpf-event -e instructions:u -c 400000 ./workload loop {}00000",
    )?;
    grow(
        "samples, record",
        2000,
        "record --root host -o out.svg -c 400000 ./workload loop {}00000",
    )
}
