//! What the devices' tests and the fuzzers share.

#[cfg(test)]
use proptest::test_runner::{Config, RngSeed};

use super::{Event, Modes, Provenance, Selection, Source};

/// Makes a property test repeatable.
#[cfg(test)]
pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(0x504d55),
        failure_persistence: None,
        ..Config::default()
    }
}

/// A processor that takes two cycles an instruction, branches at every fourth, and can count
/// nothing else.
#[derive(Clone, Default)]
pub struct Work {
    instructions: [u64; Modes::COUNT],
    /// Whether overflows must wait.
    pub defers: bool,
}

impl Work {
    /// Executes `instructions` in `mode`.
    pub fn run(&mut self, mode: Modes, instructions: u64) {
        for index in mode.indices() {
            self.instructions[index] += instructions;
        }
    }
}

impl Source for Work {
    fn provenance(&self, event: Event) -> Provenance {
        match event {
            Event::Cycles => Provenance::Modelled,
            Event::Instructions | Event::Branches => Provenance::Exact,
            _ => Provenance::Unavailable,
        }
    }

    fn defer_overflow(&mut self) -> bool {
        self.defers
    }

    fn total(&mut self, selection: Selection) -> u64 {
        let instructions: u64 = selection
            .modes
            .indices()
            .map(|index| self.instructions[index])
            .sum();
        match selection.event {
            Event::Cycles => instructions * 2,
            Event::Instructions => instructions,
            Event::Branches => instructions / 4,
            event => panic!("the device read {event}, which is unavailable"),
        }
    }
}
