//! The rules of the s390 sampling facility.

use std::ops::RangeInclusive;

use super::decode::{self, Decoded};
use super::{Rule, Rules, Scene};
use crate::device::s390::ring::{PAGE, TrailerFlags};
use crate::device::s390::sampling::{BASIC, Controls};
use crate::device::s390::{Alerts, Config, Instruction, Item};
use crate::device::{Access, Outcome, Register, Site};

#[derive(Default)]
pub struct S390 {
    intervals: Option<RangeInclusive<u64>>,
    /// LSCTL's operand: the controls, the interval, TEAR and DEAR.
    operand: [u64; 4],
    /// The controls that it last accepted.
    controls: Controls,
    /// Where sampling was last activated.
    activated: Site,
    /// The block that the sampler last used.
    block: Option<u64>,
    /// Where a handler swapped that block's trailer before it was full.
    early_swap: Option<Site>,
    /// The address and content of the table entry that the sampler last read.
    entry: (u64, u64),
    /// An injected fault has misled the sampler about its ring.
    misled: bool,
}

impl S390 {
    pub fn new(config: &Config) -> Self {
        let sampling = config.sampling.as_ref();
        Self {
            intervals: sampling.map(|it| it.min_interval.into()..=it.max_interval.into()),
            ..Self::default()
        }
    }

    fn load_controls(&mut self, condition_code: u64, scene: &mut Scene) {
        let [controls, interval, _, dear] = self.operand;
        let controls = Controls::from_bits(controls);
        if let Some(range) = &self.intervals
            && controls.enabled() != 0
            && !range.contains(&interval)
        {
            let (least, most) = (range.start(), range.end());
            let detail = format!("the interval {interval} is not from {least} to {most}");
            scene.broke(Rule::IntervalOutOfRange, detail);
        }
        if condition_code != 0 {
            return;
        }
        let was_active: bool = std::mem::replace(&mut self.controls, controls).active() != 0;
        if controls.enabled() == 0 {
            (self.block, self.early_swap) = (None, None);
        } else if controls.active() != 0 && !was_active {
            self.activated = scene.site();
            let (block, offset) = (dear & !(PAGE - 1), dear % PAGE);
            if let Some(site) = self.early_swap.take()
                && self.block == Some(block)
                && offset != 0
            {
                let detail = format!(
                    "the block at {block:#x} was reset before it was full, and sampling resumed \
                     {offset} bytes into it"
                );
                scene.broke_at(site, Rule::PartialSdbReset, detail);
            }
        }
    }

    fn alert(&mut self, alerts: u64, scene: &mut Scene) {
        let has = |alert: Alerts| alerts & u64::from(alert.bits()) != 0;
        let name = match () {
            () if has(Alerts::INCORRECT_TABLE_ENTRY) => "incorrect table entry",
            () if has(Alerts::INVALID_ENTRY_ADDRESS) => "invalid entry address",
            () => return,
        };
        if std::mem::take(&mut self.misled) || scene.perturbed {
            return;
        }
        let ([_, _, tear, dear], (address, entry)) = (self.operand, self.entry);
        let mut detail = format!("{name}, with TEAR {tear:#x} and DEAR {dear:#x} loaded");
        if address != 0 {
            detail += &format!("; the last entry read was {entry:#x}, at {address:#x}");
        }
        scene.broke_at(self.activated, Rule::BadSdbt, detail);
    }
}

impl Rules for S390 {
    fn access(&mut self, access: &Access, scene: &mut Scene) {
        let (Register::S390(item), Outcome::Done(value)) = (access.register, access.outcome) else {
            return;
        };
        match item {
            Item::SamplingControls(index @ ..4) => {
                self.operand[index] = value;
                self.misled |= scene.perturbed;
            }
            Item::Instruction(Instruction::Lsctl(_)) => self.load_controls(value, scene),
            Item::TableEntry(address) => {
                self.entry = (address, value);
                self.misled |= scene.perturbed;
            }
            Item::Trailer(block) if self.block != Some(block) => {
                (self.block, self.early_swap) = (Some(block), None);
            }
            // With diagnostic sampling, Linux sets the alert request in a block that is filling.
            Item::TrailerSwap(block)
                if self.block == Some(block)
                    && self.controls.enabled() == BASIC
                    && !TrailerFlags::from_bits(value).full() =>
            {
                self.early_swap = Some(scene.site());
            }
            Item::Alert => self.alert(value, scene),
            _ => {}
        }
    }

    fn decode(&self, access: &Access) -> Decoded {
        decode::s390(access.register)
    }
}
