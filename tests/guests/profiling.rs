//! `vpmu stat` and `vpmu record`, on programs whose counts are known.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use libtest_mimic::{Failed, Trial};
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{KERNELS, VPMU, ensure, full, show, workload};

/// A folder to work in, with the workload for some architecture as `./workload`.
struct Desk(TempDir);

impl Desk {
    fn new(arch: &str) -> Result<Self, Failed> {
        let folder = tempfile::tempdir()?;
        fs::copy(workload(arch)?, folder.path().join("workload"))?;
        Ok(Self(folder))
    }

    fn read(&self, name: &str) -> Result<String, Failed> {
        Ok(fs::read_to_string(self.0.path().join(name))?)
    }

    fn write(&self, name: &str, text: &str) -> Result<(), Failed> {
        Ok(fs::write(self.0.path().join(name), text)?)
    }

    /// Runs `program` with these words. It must exit with `status`. Returns its output and error.
    fn run(&self, program: &str, words: &str, status: i32) -> Result<[String; 2], Failed> {
        let mut command = Command::new(program);
        command.args(words.split(' ')).current_dir(&self.0);
        let output = command.stdin(Stdio::null()).output()?;
        let texts: [String; 2] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into());
        let account = format!("{words}: {}\n{}", output.status, texts.concat());
        show(&account);
        ensure!(output.status.code() == Some(status), "{account}");
        Ok(texts)
    }

    fn vpmu(&self, words: &str, status: i32) -> Result<[String; 2], Failed> {
        self.run(VPMU, &words.replacen(' ', " --timeout=900 ", 1), status)
    }
}

fn event(json: &str, name: &str) -> Result<Value, Failed> {
    let counts: Value = serde_json::from_str(json)?;
    let mut events = counts["events"].as_array().into_iter().flatten();
    let found = events.find(|event| event["name"] == name).cloned();
    Ok(found.ok_or_else(|| format!("no {name} in {json}"))?)
}

fn user_instructions(json: &str) -> Result<f64, Failed> {
    let event = event(json, "instructions:u")?;
    ensure!(event["provenance"] == "exact", "{event}");
    Ok(event["count"].as_f64().ok_or("it has no count")?)
}

fn gate() -> Result<(), Failed> {
    let desk = Desk::new("x86_64")?;
    let [baseline, _] = desk.vpmu("stat --root host --json ./workload loop 10000000", 0)?;
    // As an editor on Windows might save it.
    desk.write(
        "base",
        &format!("\u{feff}\n{baseline}\n\n").replace('\n', "\r\n"),
    )?;
    let gated = "stat --root host --baseline base --limit 0.5";
    let [again, _] = desk.vpmu(&format!("{gated} --json ./workload loop 10000000"), 0)?;
    let ratio = user_instructions(&again)? / user_instructions(&baseline)?;
    ensure!((ratio - 1.0).abs() <= 1e-4, "two runs differ by {ratio}");
    let [table, why] = desk.vpmu(&format!("{gated} ./workload loop 10100000"), 1)?;
    ensure!(
        table.contains("PAST THE LIMIT") && why.contains("instructions:u rose by"),
        "{table}{why}"
    );
    let [_, why] = desk.vpmu(&format!("{gated} --pmu intel-arch ./workload"), 125)?;
    ensure!(
        why.contains("amd-zen4") && why.contains("intel-arch"),
        "{why}"
    );
    Ok(())
}

fn cachegrind() -> Result<(), Failed> {
    let (desk, job) = (Desk::new("x86_64")?, "./workload flags 5000000");
    let [json, _] = desk.vpmu(&format!("stat --copy workload --json {job}"), 0)?;
    let peer = format!("--tool=cachegrind --cache-sim=no --cachegrind-out-file=peer {job}");
    desk.run("valgrind", &peer, 0)?;
    let text = desk.read("peer")?;
    let total = text.lines().find_map(|line| line.strip_prefix("summary: "));
    let (ours, theirs): (f64, f64) = (user_instructions(&json)?, total.ok_or("no total")?.parse()?);
    ensure!(
        (ours / theirs - 1.0).abs() <= 1e-3,
        "{ours} against {theirs}"
    );
    Ok(())
}

fn provenance() -> Result<(), Failed> {
    let desk = Desk::new("x86_64")?;
    let events = [
        ("cycles:u", "modelled"),
        ("rc2", "exact"),
        ("l3-misses", "modelled"),
        ("cache-references", "modelled"),
        ("branch-misses", "unavailable"),
        ("page-faults", "exact"),
    ];
    let list = events.map(|(name, _)| name).join(",");
    let [json, _] = desk.vpmu(&format!("stat --json -e {list} true"), 0)?;
    for (name, provenance) in events {
        let event = event(&json, name)?;
        let is_right = event["count"].is_null() == (provenance == "unavailable");
        ensure!(event["provenance"] == provenance && is_right, "{event}");
    }
    let many = ["instructions"; 7].join(",");
    let [_, why] = desk.vpmu(&format!("stat -e {many} true"), 125)?;
    ensure!(why.contains("fewer events"), "{why}");
    Ok(())
}

/// `perf stat` itself would exit 0.
fn crash() -> Result<(), Failed> {
    let desk = Desk::new("x86_64")?;
    desk.write("crash", "echo spoken; kill -SEGV $$")?;
    let [json, error] = desk.vpmu("stat --json --copy crash sh crash", 139)?;
    ensure!(error.starts_with("spoken\n"), "{error}");
    desk.write("base", &json)?;
    let [_, why] = desk.vpmu("stat --baseline base true", 125)?;
    ensure!(why.contains("failed with status 139"), "{why}");
    Ok(())
}

/// A command that cannot run, or fails, is named, and the output stays as it was.
fn failure(command: &str, status: i32, words: &str) -> Result<(), Failed> {
    let desk = Desk::new("aarch64")?;
    desk.write("old.svg", "old")?;
    desk.write("script", "#!/nonexistent\n")?;
    desk.run("chmod", "+x script", 0)?;
    let [_, why] = desk.vpmu(&format!("record --root host -o old.svg {command}"), status)?;
    ensure!(why.contains(words), "{why}");
    ensure!(desk.read("old.svg")? == "old", "it was replaced");
    ensure!(fs::read_dir(&desk.0)?.count() == 3, "a file was left");
    Ok(())
}

/// The 75/25 job's stacks, which start with `caller`.
fn split(arch: &str, options: &str, caller: &str) -> Result<(), Failed> {
    let desk = Desk::new(arch)?;
    let job = "--report report.json -o out.folded ./workload split 100000000";
    desk.vpmu(&format!("record --root . --arch {arch} {options} {job}"), 0)?;
    let folded = desk.read("out.folded")?;
    let samples = |part: &str| -> f64 {
        let lines = folded.lines().filter(|line| line.contains(part));
        let counts = lines.filter_map(|line| line.rsplit_once(' ')?.1.parse::<f64>().ok());
        counts.sum()
    };
    let [big, small] =
        ["three_quarters", "one_quarter"].map(|it| samples(&format!("{caller};{it}")));
    let share = 100.0 * big / (big + small);
    show(&format!("{share:.1}% of {}", big + small));
    ensure!(
        (share - 75.0).abs() <= 2.0 && big > samples("") / 2.0,
        "{folded}"
    );

    // Some are for the longer periods, which a longer run would have used.
    let report: Value = serde_json::from_str(&desk.read("report.json")?)?;
    let taken = ["/sampling/samples_written", "/interrupts/delivered"];
    let taken = taken.iter().find_map(|key| report.pointer(key)?.as_f64());
    ensure!(
        taken.is_some_and(|taken| (1.0..1.2).contains(&(taken / samples("")))),
        "the device took {taken:?} samples, and the profile has {}",
        samples("")
    );
    Ok(())
}

/// Without frame pointers, and with more bytes of samples than the shortest period is kept for.
fn long_run() -> Result<(), Failed> {
    let desk = Desk::new("x86_64")?;
    let source = "volatile long sum;
        __attribute__((noipa)) void leaf(long rounds) { while (rounds--) sum++; }
        __attribute__((noipa)) void middle(long rounds) { leaf(rounds); sum++; }
        int main(void) { volatile char deep[20000] = {0}; middle(900000000); return deep[0]; }";
    desk.write("long.c", source)?;
    desk.run("gcc", "-O2 -fomit-frame-pointer -o long long.c", 0)?;
    let [_, said] = desk.vpmu("record --root host -o out.folded ./long", 0)?;
    let folded = desk.read("out.folded")?;
    let count = folded
        .lines()
        .find_map(|line| line.split_once(";middle;leaf "));
    let count: u32 = count.ok_or(folded.as_str())?.1.parse()?;
    ensure!(
        said.contains("one in 2,000,003") && count > 2000,
        "{said}{folded}"
    );
    Ok(())
}

fn kernel_frames() -> Result<(), Failed> {
    let desk = Desk::new("x86_64")?;
    desk.vpmu("record --root host -o out.svg ./workload faults 50000", 0)?;
    let svg = desk.read("out.svg")?;
    ensure!(svg.contains("<title>handle_mm_fault ("), "{svg}");
    Ok(())
}

fn hosts_perf() -> Result<(), Failed> {
    let desk = Desk::new("x86_64")?;
    desk.vpmu("record --root host -o perf.data ./workload faults 50000", 0)?;
    let words = "report --stdio -g none -i perf.data --kallsyms perf.data.kallsyms";
    let [report, _] = desk.run("perf", words, 0)?;
    let has = |symbol| report.contains(symbol);
    ensure!(
        has("[.] faults_job") && has("[k] handle_mm_fault"),
        "{report}"
    );
    Ok(())
}

fn foreign_tree() -> Result<(), Failed> {
    let desk = Desk::new("s390x")?;
    fs::create_dir(desk.0.path().join("bin"))?;
    std::os::unix::fs::symlink("/workload", desk.0.path().join("bin/sh"))?;
    let [json, _] = desk.vpmu("stat --root . --json /bin/sh loop 10000000", 0)?;
    let count = user_instructions(&json)?;
    ensure!(
        json.contains("s390-z15") && (4e7..4.01e7).contains(&count),
        "{json}"
    );
    Ok(())
}

type Test = (String, Box<dyn FnOnce() -> Result<(), Failed> + Send>);

fn test(name: &str, run: impl FnOnce() -> Result<(), Failed> + Send + 'static) -> Test {
    (format!("profiling::{name}"), Box::new(run))
}

pub fn trials() -> Vec<Trial> {
    let framed = "main;split_job";
    let mut tests = vec![
        test(
            "the_gate_passes_the_same_program_and_fails_a_longer_one",
            gate,
        ),
        test("instructions_agree_with_cachegrind", cachegrind),
        test("a_crash_is_no_success_and_no_baseline", crash),
        test("a_foreign_program_is_refused", || {
            failure("./workload", 125, "for aarch64")
        }),
        test("a_tree_gives_its_architecture", foreign_tree),
        test("x86_64::split", move || split("x86_64", "--cpus 1", framed)),
    ];
    if full() {
        tests.extend([
            test("each_event_has_its_provenance", provenance),
            test("a_missing_program_is_refused", || {
                failure("nonesuch", 125, "no such program")
            }),
            test("a_missing_interpreter_is_refused", || {
                failure("./script", 125, "interpreter")
            }),
            test("a_failed_command_keeps_the_old_profile", || {
                failure("false", 1, "as it was")
            }),
            test("a_long_run_is_unwound_at_a_longer_period", long_run),
            test("kernel_frames_are_named", kernel_frames),
            test("aarch64::split", || {
                split("aarch64", "--cpus 1", "split_job")
            }),
            test("s390x::split", || split("s390x", "--cpus 1", "workload")),
        ]);
        for (arch, kernel) in KERNELS
            .into_iter()
            .flat_map(|it| [("x86_64", it), ("aarch64", it)])
        {
            let options = format!("--kernel {kernel} --cpus 2 --call-graph fp");
            let name = format!("{arch}::split::linux-{kernel}::2-vcpu");
            tests.push(test(&name, move || split(arch, &options, "split_job")));
        }
    }
    let mut trials: Vec<_> = (tests.into_iter())
        .map(|(name, run)| Trial::test(name, run))
        .collect();
    let trial = Trial::test("profiling::the_hosts_perf_opens_perf_data", hosts_perf);
    trials.extend(full().then(|| trial.with_ignored_flag(!Path::new("/usr/bin/perf").exists())));
    trials
}
