//! What the rules found.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Rule, Severity};
use crate::device::{self, Site};

/// The devices' account of a run, with the findings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// What the devices did.
    #[serde(flatten)]
    pub device: device::Report,
    /// Where the guest's driver broke a rule.
    pub findings: Vec<Finding>,
}

/// A place at which the guest broke a rule. All but `count` describes the first time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// The rule.
    pub rule: Rule,
    /// The rule's severity.
    pub severity: Severity,
    /// The vCPU's index.
    pub vcpu: usize,
    /// The address of the instruction.
    pub pc: Hex,
    /// That address as `function+0x1c`, if the guest's symbols were at hand.
    pub symbol: Option<String>,
    /// On x86, the top of the stack, by which an MSR accessor's caller is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stack_top: Option<Hex>,
    /// The caller, if `symbol` is such an accessor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<String>,
    /// What happened, with the values.
    pub detail: String,
    /// How often it happened, on all vCPUs.
    pub count: u64,
}

impl Finding {
    pub(super) fn new(rule: Rule, vcpu: usize, site: Site, detail: String) -> Self {
        Self {
            rule,
            severity: rule.severity(),
            vcpu,
            pc: Hex(site.pc),
            symbol: None,
            stack_top: site.stack_top.map(Hex),
            caller: None,
            detail,
            count: 1,
        }
    }

    /// Where it happened, and how often.
    pub fn place(&self) -> String {
        let mut text = format!("vCPU {} at {}", self.vcpu, self.pc);
        text.extend(self.symbol.iter().map(|symbol| format!(" in {symbol}")));
        text.extend(self.caller.iter().map(|caller| format!(" from {caller}")));
        text.extend((self.count > 1).then(|| format!(", {} times", self.count)));
        text
    }
}

/// One line, in which the symbols are the guest's own text.
impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (severity, rule, detail) = (self.severity, self.rule, &self.detail);
        write!(formatter, "{severity}: {rule}: {detail} ({})", self.place())
    }
}

/// A number that is written as text, such as `"0x1f"`. Most readers of JSON round a 64-bit number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hex(pub u64);

impl fmt::Display for Hex {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:#x}", self.0)
    }
}

impl Serialize for Hex {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Hex {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let number = u64::from_str_radix(text.trim_start_matches("0x"), 16);
        number.map(Self).map_err(de::Error::custom)
    }
}
