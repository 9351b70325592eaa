//! Times real programs in guests that take turns. A shared host's speed drifts by more than the
//! targets allow, so only times that were taken a moment apart are compared.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Instant;

use libtest_mimic::Failed;

use crate::harness::{Boot, ensure};

/// The programs of `guest-tests/job.sh` that have one thread.
pub const JOBS: [&str; 4] = ["awk", "bzip2", "gzip", "sort"];

/// Something that runs jobs.
pub trait Contender {
    /// Runs `job`, and returns the seconds that it took.
    fn time(&mut self, job: &str) -> Result<f64, Failed>;
}

/// A guest that sleeps in `guest-tests/bench.sh` until it is given a job.
pub struct Guest {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Guest {
    /// Boots one that runs `copies` of a job at once, on `lines` lines of text, under `wrapper`.
    pub fn start(boot: &Boot, lines: u32, copies: u32, wrapper: &str) -> Result<Self, Failed> {
        let arguments = format!("{lines} {copies} {wrapper}");
        let arguments: Vec<&str> = arguments.split_whitespace().collect();
        let mut command = boot.command("bench.sh", &arguments)?;
        let mut child = (command.stdin(Stdio::piped()).stdout(Stdio::piped())).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
        let mut guest = Self { child, output };
        guest.expect("ready")?;
        Ok(guest)
    }

    fn expect(&mut self, wanted: &str) -> Result<Instant, Failed> {
        let line = self.output.next().transpose()?;
        ensure!(line.as_deref() == Some(wanted), "{line:?} is not {wanted}");
        Ok(Instant::now())
    }
}

impl Contender for Guest {
    /// It goes by the host's clock, because with `-icount` the guest's follows its instructions.
    fn time(&mut self, job: &str) -> Result<f64, Failed> {
        writeln!(self.child.stdin.as_ref().ok_or("no pipe")?, "{job}")?;
        let start = self.expect("start")?;
        Ok((self.expect("end")? - start).as_secs_f64())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // That closes its input, which ends the script.
        let _ = self.child.wait();
    }
}

/// For each job, each turn's seconds for each contender.
pub struct Times(Vec<(&'static str, Vec<Vec<f64>>)>);

impl Times {
    /// Gives every contender that many `turns` at each of `jobs`, after one to warm up.
    pub fn measure(
        contenders: &mut [&mut dyn Contender],
        jobs: &[&'static str],
        turns: u32,
    ) -> Result<Self, Failed> {
        let mut times = Vec::new();
        for &job in jobs {
            let turn = |_| contenders.iter_mut().map(|each| each.time(job)).collect();
            let all: Vec<Vec<f64>> = (0..=turns).map(turn).collect::<Result<_, _>>()?;
            times.push((job, all[1..].to_vec()));
        }
        Ok(Self(times))
    }

    /// How many times as long one contender takes as an `other`: the geometric mean of each job's
    /// median, and a list of those.
    pub fn ratio(&self, one: usize, other: usize) -> (f64, String) {
        let (mut product, mut list) = (1.0, Vec::new());
        for (job, turns) in &self.0 {
            let mut ratios: Vec<f64> = turns.iter().map(|turn| turn[one] / turn[other]).collect();
            ratios.sort_by(f64::total_cmp);
            let median = ratios[ratios.len() / 2];
            product *= median;
            list.push(format!("{job} {median:.2}"));
        }
        (product.powf(1.0 / list.len() as f64), list.join(", "))
    }
}
