//! The KVM adapter beside KVM's own PMU, and the cost of an RMID switch.
//!
//! Both run in the nested rig, where time means little. So the figures are the hardware's exits and
//! the instructions that the host executes outside the guest, less those of a guest that is as busy
//! but uses no counter.

use libtest_mimic::Failed;

use crate::cloud;
use crate::harness::Run;
use crate::timing::row;

const SECONDS: u32 = 4;
const ROTATION_MS: u32 = 40;

struct Figures(Run);

impl Figures {
    fn get(&self, window: &str, quantity: &str) -> Result<f64, Failed> {
        match self.0.facts(&format!("{window}-{quantity}"))[..] {
            [fact] => Ok(fact as f64),
            _ => Err(format!("no {window}-{quantity} in:\n{}", self.0.stdout).into()),
        }
    }

    fn rate(&self, window: &str, quantity: &str) -> Result<f64, Failed> {
        Ok(self.get(window, quantity)? * 1e3 / self.get(window, "ms")?)
    }

    /// How much of `quantity` a `load` adds for each of its rotations or interrupts.
    fn added(&self, side: &str, load: &str, quantity: &str) -> Result<f64, Failed> {
        let traced = if matches!(quantity, "instructions" | "exits") {
            ""
        } else {
            "-traced"
        };
        let [window, idle] = [load, "idle"].map(|load| format!("{side}-{load}{traced}"));
        let units = match load {
            "sampling" => {
                // KVM's statistic counts an injection again if an exit cuts it short.
                let traced = |quantity| self.get(&format!("{side}-{load}-traced"), quantity);
                self.rate(&window, "pmis")? * traced("handlers")? / traced("pmis")?
            }
            _ => 1000.0 / f64::from(ROTATION_MS),
        };
        Ok((self.rate(&window, quantity)? - self.rate(&idle, quantity)?) / units)
    }

    /// Ours over KVM's, and both.
    fn compare(&self, load: &str, quantity: &str) -> Result<(f64, String), Failed> {
        let [ours, theirs] = [
            self.added("vpmu", load, quantity)?,
            self.added("kvm", load, quantity)?,
        ];
        let unit = if load == "sampling" {
            "PMI"
        } else {
            "rotation"
        };
        Ok((
            ours / theirs,
            format!("{ours:.1} to KVM's {theirs:.1} {quantity} a {unit}"),
        ))
    }
}

pub fn section() -> Result<(), Failed> {
    let arguments = [SECONDS, ROTATION_MS].map(|number| number.to_string());
    let figures = Figures(cloud::host()?.run("broker/bench.sh", &[&arguments[0], &arguments[1]])?);
    println!("In the nested rig time means little: these are exits, and the host's instructions.");

    for (load, name) in [
        ("multiplexing", "8 events"),
        ("repeating", "4 events twice"),
    ] {
        let (ratio, detail) = figures.compare(load, "instructions")?;
        let (_, exits) = figures.compare(load, "exits")?;
        row(
            &format!("kvm multiplexing, {name}"),
            ratio,
            ..=0.5,
            &format!("{detail}; {exits}"),
        );
        let window = format!("vpmu-{load}-traced");
        let made = figures.get(&window, "opens")? + figures.get(&window, "periods")?;
        row("  host events made or reprogrammed", made, ..=0.0, "");
    }

    // Every other exit to the VMM is one access.
    let kicks = figures.added("vpmu", "sampling", "kicks")?;
    let accesses = figures.added("vpmu", "sampling", "user-exits")? - kicks;
    row(
        "kvm sampling, kicks a PMI",
        kicks,
        ..=1.0,
        &format!("beside {accesses:.1} accesses"),
    );
    for quantity in ["exits", "instructions"] {
        let (ratio, detail) = figures.compare("sampling", quantity)?;
        row(&format!("kvm sampling, {quantity}"), ratio, .., &detail);
    }

    let idle = |quantity| figures.get("vpmu-idle-traced", quantity);
    row(
        "kvm idle, exits to the VMM",
        idle("user-exits")?,
        ..=0.0,
        "after counters were used",
    );
    row(
        "kvm idle, writes to the host's PMU",
        idle("host-writes")?,
        ..=0.0,
        "",
    );

    let more = |quantity| {
        Ok::<_, Failed>(figures.get("rmid-other", quantity)? - figures.get("rmid-same", quantity)?)
    };
    let switches = more("user-exits")?;
    let detail = format!("over {switches} switches");
    row(
        "RMID switch, 1000s of instructions",
        more("instructions")? / switches / 1000.0,
        ..,
        &detail,
    );
    Ok(())
}
