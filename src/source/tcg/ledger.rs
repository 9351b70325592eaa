//! One vCPU's totals and deadlines, kept over the cells that translated code adds to.

use strum::{EnumCount, VariantArray};

use crate::device::{Demand, Event, Modes, Provenance, Selection, Source};
use crate::profile::Arch;
use crate::source::cache::MISSES;

/// A cell below this has reached its deadline.
pub const EXPIRED_BELOW: u64 = 1 << 30;
/// The budget of a cell with no deadline.
const UNLIMITED: u64 = 1 << 62;
/// A deadline this far off is hours away. Linux gives one to every counter that only counts, and
/// an occasional poll serves it without a check in each block.
const FAR: u64 = 1 << 44;

/// A value for each event in each mode.
pub type Cells = [[u64; Modes::COUNT]; Event::COUNT];

/// A set of events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events(pub u32);

impl Events {
    pub const fn of(event: Event) -> Self {
        Self(1 << event as u32)
    }

    pub fn contains(self, event: Event) -> bool {
        self.0 & Self::of(event).0 != 0
    }

    pub fn insert(&mut self, event: Event) {
        self.0 |= Self::of(event).0;
    }

    pub fn remove(&mut self, event: Event) {
        self.0 &= !Self::of(event).0;
    }

    pub fn iter(self) -> impl Iterator<Item = Event> {
        let mut left = self.0;
        std::iter::from_fn(move || {
            let event = Event::VARIANTS.get(left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some(*event)
        })
    }
}

impl FromIterator<Event> for Events {
    fn from_iter<I: IntoIterator<Item = Event>>(events: I) -> Self {
        Self(
            events
                .into_iter()
                .fold(0, |bits, event| bits | Self::of(event).0),
        )
    }
}

/// What translated code must do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// The events whose cells it adds to.
    pub counted: Events,
    /// Those whose cells it also checks.
    pub checked: Events,
}

/// The event whose cells stand for `event`. The model of time is one cycle an instruction.
fn basis(event: Event) -> Event {
    if matches!(event, Event::Cycles | Event::RefCycles) {
        Event::Instructions
    } else {
        event
    }
}

/// The part of the totals that the cells do not hold.
pub struct Ledger {
    /// Whose decoder fills the cells.
    arch: Arch,
    /// A total is this plus its cell.
    origins: Cells,
    /// The highest totals given out. A block that faults takes its rest back, and a total waits
    /// here until the count has caught up.
    floors: Cells,
    /// The events that have a cell with a budget.
    armed: Events,
}

impl Ledger {
    /// A ledger at zero, with no deadline.
    pub fn new(arch: Arch, cells: &mut Cells) -> Self {
        *cells = [[UNLIMITED.wrapping_neg(); Modes::COUNT]; Event::COUNT];
        Self {
            origins: [[UNLIMITED; Modes::COUNT]; Event::COUNT],
            arch,
            floors: Cells::default(),
            armed: Events::default(),
        }
    }
}

/// A ledger with its cells.
pub struct Books<'a> {
    pub ledger: &'a mut Ledger,
    pub cells: &'a mut Cells,
}

impl Books<'_> {
    /// Counts `events` in the mode with that index, or takes them back.
    pub fn add(&mut self, event: Event, mode: usize, events: i64) {
        let cell = &mut self.cells[event as usize][mode];
        *cell = cell.wrapping_add_signed(events);
    }

    /// Sets the cells so that one expires no later than any of `demands` is due. `running` is the
    /// index of the mode that is expected to run next.
    pub fn arm(&mut self, demands: &[Demand], running: usize) -> Needs {
        for event in std::mem::take(&mut self.ledger.armed).iter() {
            (0..Modes::COUNT).for_each(|mode| self.set_budget(event, mode, UNLIMITED));
        }
        let mut needs = Needs::default();
        for &Demand { selection, due } in demands {
            let event = basis(selection.event);
            needs.counted.insert(event);
            if MISSES.contains(&event) {
                // One model supplies them all.
                MISSES.iter().for_each(|miss| needs.counted.insert(*miss));
            }
            let counted: u64 = selection
                .modes
                .indices()
                .map(|mode| self.counted(event, mode))
                .sum();
            let left = due.map_or(FAR, |due| due.saturating_sub(counted));
            if left >= FAR {
                continue;
            }
            needs.checked.insert(event);
            // Modes share one deadline but not one cell. The running mode gets most of what is
            // left; near the end it gets all, and any other calls back to take it over.
            let modes = u64::from(selection.modes.bits().count_ones());
            let share = (left / 16) & !0x3ff;
            for mode in selection.modes.indices() {
                let budget = if mode == running || modes == 1 {
                    left - share * (modes - 1)
                } else {
                    share
                };
                if budget < self.cells[event as usize][mode].wrapping_neg() {
                    self.set_budget(event, mode, budget);
                }
            }
        }
        self.ledger.armed = needs.checked;
        needs
    }

    fn counted(&self, event: Event, mode: usize) -> u64 {
        self.ledger.origins[event as usize][mode].wrapping_add(self.cells[event as usize][mode])
    }

    fn set_budget(&mut self, event: Event, mode: usize, budget: u64) {
        self.ledger.origins[event as usize][mode] = self.counted(event, mode).wrapping_add(budget);
        self.cells[event as usize][mode] = budget.wrapping_neg();
    }
}

impl Source for Books<'_> {
    fn provenance(&self, event: Event) -> Provenance {
        super::provenance(self.ledger.arch, event)
    }

    fn total(&mut self, selection: Selection) -> u64 {
        let event = basis(selection.event);
        let totals = selection.modes.indices().map(|mode| {
            let counted = self.counted(event, mode);
            let floor = &mut self.ledger.floors[event as usize][mode];
            *floor = counted.max(*floor);
            *floor
        });
        totals.sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::device::testing;

    const ALL: Selection = Selection {
        event: Event::Cycles,
        modes: Modes::all(),
    };

    #[test]
    fn total_waits_for_what_a_fault_took_back() {
        let cells = &mut Cells::default();
        let mut books = Books {
            ledger: &mut Ledger::new(Arch::X86_64, cells),
            cells,
        };
        let totals = [10, -4, 3, 3].map(|events| {
            books.add(Event::Instructions, 0, events);
            books.total(ALL)
        });
        assert_eq!(totals, [10, 10, 10, 12]);
    }

    #[test]
    fn counter_that_only_counts_needs_no_check() {
        let cells = &mut Cells::default();
        let mut books = Books {
            ledger: &mut Ledger::new(Arch::X86_64, cells),
            cells,
        };
        assert_eq!(books.arm(&[], 0), Needs::default());
        let needs = books.arm(
            &[Demand {
                selection: ALL,
                due: Some(1 << 47),
            }],
            0,
        );
        assert_eq!(
            needs,
            Needs {
                counted: Events::of(Event::Instructions),
                checked: Events::default()
            }
        );
    }

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn a_cell_expires_in_the_block_that_passes_a_deadline(
            deadlines in prop::collection::vec((1..32u8, 1..200_000u64), 1..4),
            blocks in prop::collection::vec((0..Modes::COUNT, 1..3000i64), 0..400),
        ) {
            let cells = &mut Cells::default();
            let mut books = Books { ledger: &mut Ledger::new(Arch::X86_64, cells), cells };
            let mut demands: Vec<Demand> = deadlines.iter().map(|&(modes, due)| Demand {
                selection: Selection { modes: Modes::from_bits_truncate(modes), ..ALL },
                due: Some(due),
            }).collect();
            books.arm(&demands, 0);
            for &(mode, length) in &blocks {
                books.add(Event::Instructions, mode, length);
                let before = demands.len();
                demands.retain(|demand| Some(books.total(demand.selection)) < demand.due);
                let expired = books.cells[Event::Instructions as usize][mode] < EXPIRED_BELOW;
                prop_assert!(expired || demands.len() == before);
                if expired {
                    books.arm(&demands, mode);
                }
            }
            prop_assert_eq!(books.total(ALL), blocks.iter().map(|block| block.1.unsigned_abs()).sum::<u64>());
        }
    }
}
