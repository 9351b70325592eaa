//! The report on a run.

use serde::{Deserialize, Serialize};

use super::image::Version;
use super::symbols::Symbols;
use super::timeline::Timeline;
use crate::check::Finding;
use crate::device;

/// What `--report` writes.
#[derive(Deserialize, Serialize)]
pub struct Report {
    /// The version of `vpmu`.
    pub version: String,
    /// The Debian packages that the run used.
    pub packages: Vec<Version>,
    /// What the devices did.
    #[serde(flatten)]
    pub device: device::Report,
    /// Where the guest's driver broke a rule.
    pub findings: Vec<Finding>,
    /// The guest's functions around those places.
    #[serde(skip)]
    pub symbols: Symbols,
    /// What the trace showed, if the report is to be a page.
    #[serde(skip)]
    pub timeline: Option<Timeline>,
}
