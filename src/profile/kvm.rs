//! A profile's `[kvm]` table.

use serde::{Deserialize, Serialize};

/// How the KVM adapter works.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct KvmSettings {}
