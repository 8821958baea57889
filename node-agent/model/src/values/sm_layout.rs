//! How a GPU's streaming multiprocessors (SMs) split into groups, and a container's part of them.
//!
//! A set of pieces is a bit mask. It has one bit for each group, and then one for the SMs left over from the split.

use aliquot_crds::{GpuUuid, Share};
use aliquot_ledger::Partition;
use serde::{Deserialize, Serialize};

use crate::prelude::*;

/// The splits of the node's GPUs under one driver.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SmLayout {
    pub driver_version: String,
    /// The GPUs that were asked.
    pub gpus: Vec<GpuUuid>,
    pub splits: Splits,
}

/// A GPU is missing if its driver has no green contexts.
pub type Splits = BTreeMap<GpuUuid, Split>;

/// A GPU's SMs as groups of one size, and those left over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Split {
    pub groups: u32,
    pub group_sms: u32,
    pub left_over_sms: u32,
}

/// One container's SMs on one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SmAssignment {
    /// The pieces that its new processes run on. With none they run on the whole GPU.
    pub runs_on: u64,
    pub sms: u16,
    /// The groups that nobody else is given: its own, and earlier ones that its processes may still be on.
    pub reserved: u64,
}

impl SmAssignment {
    pub fn own_groups(self) -> u64 {
        self.runs_on & self.reserved
    }
}

impl From<SmAssignment> for Partition {
    fn from(assignment: SmAssignment) -> Self {
        Self { pieces: assignment.runs_on, sms: assignment.sms, reserved: assignment.own_groups() != 0 }
    }
}

impl From<Partition> for SmAssignment {
    fn from(Partition { pieces, sms, reserved }: Partition) -> Self {
        Self { runs_on: pieces, sms, reserved: if reserved { pieces } else { 0 } }
    }
}

impl Split {
    pub(crate) fn all_sms(self) -> u64 {
        self.sms_of(u64::MAX).into()
    }

    pub(crate) fn sms_of(self, pieces: u64) -> u16 {
        let left_over = if pieces >> self.groups & 1 == 1 { self.left_over_sms } else { 0 };
        ((pieces & first(self.groups)).count_ones() * self.group_sms + left_over)
            .try_into()
            .unwrap_or(u16::MAX)
    }

    /// Returns the fewest groups that honour a share, and the number nearest to it. Half a group is rounded down,
    /// so that two halves of a GPU fit on it.
    pub(crate) fn groups_for(self, share: Share) -> (u32, u32) {
        let exact = u32::from(share.ten_thousandths()) * self.reservable().count_ones();
        ((exact / 10_000).max(1), ((exact + 4_999) / 10_000).max(1))
    }

    /// The most groups that a compute limit allows, and at least one. `None` if it allows the whole GPU.
    pub(crate) fn groups_within(self, limit: Share) -> Option<u32> {
        let (all, limit) = (u32::from(self.sms_of(u64::MAX)), u32::from(limit.ten_thousandths()));
        (limit < 10_000).then(|| (all * limit / 10_000 / self.group_sms.max(1)).max(1))
    }

    pub(crate) fn pieces(self) -> u64 {
        first(self.groups + u32::from(self.left_over_sms > 0))
    }

    /// All but the last piece, so that containers with no share always have somewhere to run.
    pub(crate) fn reservable(self) -> u64 {
        self.pieces() >> 1
    }
}

fn first(count: u32) -> u64 {
    (1 << count) - 1
}
