//! How much host memory a container's spilled memory may take. The kernel cannot reclaim it, so a spill must never be
//! what takes a container or its node to an OOM kill.

use aliquot_crds::{Mebibytes, Reclaim};

use crate::{
    prelude::*,
    state::State,
    values::{GrantId, HostMemory, Time},
};

/// A guard reports host memory before it has taken it. For this long, a reading may not show all of it yet.
const SETTLING: Duration = Duration::from_secs(10);

pub(crate) fn on_read(state: &mut State, id: &GrantId, reading: Option<HostMemory>, now: Time) {
    let Some(container) = state.grants.get_mut(id).and_then(|grant| grant.container.as_mut()) else { return };
    let limit = reading.and_then(|reading| reading.limit).or(container.host.limit);
    let reports = state.gpus.samples().flat_map(|sample| container.reports_in(sample));
    let pinned = reports.map(|report| Mebibytes::from_bytes_rounding_down(report.pinned)).sum();
    let new =
        reading.zip(limit).map(|(reading, limit)| allowance(reading, limit, pinned)).unwrap_or_default();
    let is_settling = container.host.pinned_more_at.is_some_and(|time| now < time + SETTLING);
    let earlier = Some(container.host.allowance).filter(|&earlier| is_settling && earlier > Mebibytes(0));
    container.host.allowance = earlier.map_or(new, |earlier| new.min(earlier));
    let has_rdma = container.host.has_rdma || reading.is_some_and(|reading| reading.has_rdma);
    if (container.host.limit, container.host.has_rdma) != (limit, has_rdma) {
        (container.host.limit, container.host.has_rdma) = (limit, has_rdma);
        state.review_soon(now);
    }
}

/// `pinned` is what the container's spilled memory takes already, which the reading includes.
fn allowance(reading: HostMemory, limit: Mebibytes, pinned: Mebibytes) -> Mebibytes {
    let room =
        |size, used: Mebibytes| Reclaim::host_room_under(size).saturating_sub(used.saturating_sub(pinned));
    let used_on_node = reading.node_total.saturating_sub(reading.node_available);
    room(limit, reading.used).min(room(reading.node_total, used_on_node))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenth_stays_free_under_the_limit_and_on_the_node() {
        for (why, limit, used, pinned, available, expected) in [
            ("the limit binds", 10_000, 2000, 0, 90_000, 7000),
            ("what is spilled already is not counted twice", 10_000, 5000, 3000, 87_000, 7000),
            ("the node binds", 50_000, 2000, 0, 14_000, 4000),
            ("the node is nearly full", 50_000, 2000, 0, 9000, 0),
            ("the margin is at least 256Mi", 1000, 44, 0, 90_000, 700),
            ("the container is nearly full", 10_000, 9500, 0, 90_000, 0),
            ("a forged report gains no more than the limit", 10_000, 2000, u64::MAX, 90_000, 9000),
        ] {
            let (used, node_total, node_available) =
                (Mebibytes(used), Mebibytes(100_000), Mebibytes(available));
            let reading = HostMemory { limit: None, used, node_total, node_available, has_rdma: false };
            assert_eq!(allowance(reading, Mebibytes(limit), Mebibytes(pinned)).0, expected, "{why}");
        }
    }
}
