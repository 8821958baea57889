//! What the driver says of a GPU's health, and what the agent remembers of that.

use serde::{Deserialize, Serialize};

use crate::prelude::*;

/// NVML's health fields. Unlike an Xid event, they can be read again for as long as the fault lasts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HealthFields {
    /// NVML's recovery action, in which 0 means none. Drivers before r570 do not tell.
    pub recovery_action: Option<u64>,
    pub remap_is_pending: Option<bool>,
    pub remap_has_failed: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SickGpu {
    pub id: String,
    pub cause: Cause,
    /// The kernel's id of the boot in which this began.
    pub boot: String,
    /// Whether the driver has asked for a recovery since. If it has, the GPU counts as healthy again once the driver
    /// stops asking.
    pub was_confirmed: bool,
}

/// From the mildest to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cause {
    RemapPending,
    Recovery(u64),
    Xid(u64),
    RemapFailed,
}
