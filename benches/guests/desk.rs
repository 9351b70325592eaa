//! A folder in which whole commands are timed.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use libtest_mimic::Failed;
use tempfile::TempDir;

use crate::harness::{VPMU, ensure, workload};
use crate::timing::{rounds, seconds};

/// A folder with `./workload` in it, and a warm cache.
pub struct Desk(TempDir);

impl Desk {
    pub fn new() -> Result<Self, Failed> {
        let desk = Self(tempfile::tempdir()?);
        fs::copy(workload("x86_64")?, desk.path().join("workload"))?;
        seconds(&mut desk.command("vpmu fetch --root host"))?;
        Ok(desk)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The words of `line` as a silent command.
    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let program = words.next().map(|it| if it == "vpmu" { VPMU } else { it });
        let mut command = Command::new(program.unwrap_or_default());
        command.args(words).current_dir(self.path());
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(Stdio::null());
        command
    }

    /// The shortest time of each of `lines`, which take turns.
    pub fn best<const N: usize>(&self, lines: [String; N]) -> Result<[f64; N], Failed> {
        let mut best = [f64::MAX; N];
        for _ in 0..rounds() {
            for (line, best) in lines.iter().zip(&mut best) {
                *best = best.min(seconds(&mut self.command(line))?);
            }
        }
        Ok(best)
    }

    /// Makes the file `input`, with that many lines of text.
    pub fn write_text(&self, lines: f64) -> Result<(), Failed> {
        let mut text = self.command(&format!("./workload text {lines:.0}"));
        let input = File::create(self.path().join("input"))?;
        let status = text.stdout(input).status()?;
        ensure!(status.success(), "the workload failed");
        Ok(())
    }
}
