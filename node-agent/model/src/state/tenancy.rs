//! What the agent has planned for one container on one GPU: where its memory should be, and when it computes.

use aliquot_crds::Mebibytes;
use aliquot_ledger::{Obstacle, Order, Window};

use crate::{prelude::*, values::Time};

#[derive(Debug, Default)]
pub(crate) struct Tenancy {
    pub(crate) spill: Spill,
    pub(crate) schedule: Schedule,
    /// When it last had 1% or more of the GPU's time.
    pub(crate) computed_at: Option<Time>,
    /// The running mean of each process's part of the GPU's time, in ten-thousandths. The key is its PID in the
    /// container.
    pub(crate) mean_use: BTreeMap<u32, u64>,
    pub(crate) paused_for: Duration,
    /// It is in the latency class, and computes for more than its part of the time.
    pub(crate) is_demoted: bool,
    /// Since when NVML has shown it above its compute limit, and whether that has lasted long enough to report.
    pub(crate) above_compute_limit: Option<(Time, bool)>,
}

#[derive(Debug, Default)]
pub(crate) struct Spill {
    pub(crate) order: Option<Order>,
    /// When the container was last told to shrink, unless it was shrinking already, and what it held then.
    pub(crate) shrinking_since: Option<(Time, Mebibytes)>,
    /// When and why it last failed to shrink. `None` for a cause means that it took too long.
    pub(crate) failure: Option<(Time, Option<Obstacle>)>,
    pub(crate) is_spilled: bool,
    /// Whether it has been told to grow since it spilled.
    pub(crate) has_grown: bool,
    /// All that it held, on the card and off it, when it was last told to grow.
    pub(crate) growing_to: Option<(Time, Mebibytes)>,
    /// Room that was made for its next allocations, and when.
    pub(crate) room_ahead: Option<(Time, Mebibytes)>,
}

/// What a container can spill into, from all of its GPUs together.
#[derive(Debug, Default)]
pub(crate) struct HostRoom {
    /// Its limit on ordinary memory.
    pub(crate) limit: Option<Mebibytes>,
    pub(crate) has_rdma: bool,
    /// The most host memory that its spilled memory may take.
    pub(crate) allowance: Mebibytes,
    /// When its reports last showed more host memory than before.
    pub(crate) pinned_more_at: Option<Time>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Schedule {
    /// `None` leaves the slices to the container's share.
    pub(crate) slice: Option<SlicePlan>,
    /// Where in the period the window of its compute limit starts, in ten-thousandths.
    pub(crate) limit_start: u16,
    /// The window in which each process may compute, by its PID in the container.
    pub(crate) turns: Vec<(u32, Window)>,
}

/// The time slices of a container's contexts, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SlicePlan {
    /// Each process gets this much work done in a round, in all its contexts together.
    Work(u64),
    /// Each context gets a slice of this length.
    Fixed(u64),
}

impl Tenancy {
    /// A container that has not computed for this long is idle. One that has computed within it is busy.
    pub(crate) const IDLE_AFTER: Duration = Duration::from_secs(4);

    pub(super) const NONE: Self = Self {
        spill: Spill {
            order: None,
            shrinking_since: None,
            failure: None,
            is_spilled: false,
            has_grown: false,
            growing_to: None,
            room_ahead: None,
        },
        schedule: Schedule { slice: None, limit_start: 0, turns: vec![] },
        computed_at: None,
        mean_use: BTreeMap::new(),
        paused_for: Duration::ZERO,
        is_demoted: false,
        above_compute_limit: None,
    };

    pub(crate) fn is_busy(&self, now: Time) -> bool {
        self.computed_at.is_some_and(|time| now < time + Self::IDLE_AFTER)
    }
}
