//! The memory that the MPS server takes of each GPU. It depends on the GPU and the driver, so it is measured.

use aliquot_crds::{ComputeMode, GpuUuid, Mebibytes, gpu_node::MPS_SERVER_MEMORY};

use crate::{
    prelude::*,
    state::{Container, Grant, State},
    values::{MpsState, Time},
};

/// The figure is kept after the server has stopped, because the next one will need as much.
pub(crate) fn measure(state: &mut State, uuid: &GpuUuid, now: Time) {
    let status = &state.mps.status;
    let server = status.server.filter(|_| status.state == MpsState::Serving);
    let Some((pid, gpu)) = server.zip(state.gpus.known.get_mut(uuid)) else { return };
    let process = gpu.sample().and_then(|sample| sample.all_processes().find(|process| process.pid == pid));
    // A server that is starting or ending holds only part of its memory, so the largest figure counts.
    let used = process.map(|process| process.used);
    if used > gpu.mps_server_memory {
        gpu.mps_server_memory = used;
        state.review_soon(now);
    }
}

/// The memory to free on this GPU so that the server can start, if it is waiting to.
pub(crate) fn needed_on(state: &State, uuid: &GpuUuid) -> Option<Mebibytes> {
    let measured = state.gpus.known.get(uuid).and_then(|gpu| gpu.mps_server_memory);
    let amount = measured.unwrap_or(MPS_SERVER_MEMORY);
    (is_waiting_to_start(state) && can_be_freed_on_every_gpu(state, amount)).then_some(amount)
}

/// The server needs that memory on every GPU of the node, so an eviction is useless while one GPU cannot give it.
fn can_be_freed_on_every_gpu(state: &State, amount: Mebibytes) -> bool {
    state.gpus.samples().all(|sample| {
        let burst = |(grant, container): (&Grant, &Container)| {
            sample.used_by(&container.id).saturating_sub(grant.guaranteed_on(&sample.gpu))
        };
        state.held().map(burst).chain([sample.free]).sum::<Mebibytes>() >= amount
    })
}

fn is_waiting_to_start(state: &State) -> bool {
    let has_container = || state.grants.values().any(Grant::is_under_mps);
    // While MPS is failing, sm-sharing containers are refused, so only their pods show that it is needed.
    let has_bound_pod = || {
        let pods = state.pods.seen().into_iter().flat_map(BTreeMap::values).filter(|pod| !pod.has_ended);
        pods.flat_map(|pod| pod.fractions.values()).any(|fraction| fraction.mode == ComputeMode::SmSharing)
    };
    match state.mps.status.state {
        MpsState::Idle => has_container(),
        MpsState::Failing => has_container() || has_bound_pod(),
        MpsState::Serving | MpsState::Down | MpsState::Unreported => false,
    }
}

#[cfg(test)]
mod tests {
    use aliquot_crds::Fraction;

    use super::*;
    use crate::fixtures::{Node, sm_sharing};

    /// A node on which a server of this size has run and stopped.
    fn after_a_server_of(mebibytes: u64) -> Node {
        let mut node = Node::new();
        (node.state.mps.status.state, node.state.mps.status.server) = (MpsState::Serving, Some(2));
        node.sample(1000, &[("other", 5000), ("mps", mebibytes)], &[]);
        node.sample(1000, &[("other", 5000), ("mps", 2)], &[]);
        node.state.mps.status.state = MpsState::Idle;
        node.sample(1000, &[("other", 5000), ("reused-pid", 9000)], &[]);
        node
    }

    #[test]
    fn the_room_under_mps_goes_by_the_estimate_until_the_server_has_been_measured() {
        let taken = |node: Node| {
            let gpu = node.state.report().status.gpus.remove(0);
            (gpu.mps_server_memory, gpu.allocatable.0 - gpu.room(true).0)
        };
        assert_eq!(taken(Node::new()), (None, 66));
        assert_eq!(taken(after_a_server_of(28)), (Some(Mebibytes(28)), 28));
    }

    #[test]
    fn a_burst_is_ended_for_the_next_server_only_if_the_measured_size_is_not_free() {
        for (server, kills) in [(28, 0), (120, 1)] {
            let mut node = after_a_server_of(server);
            node.start("burst", &Fraction { limit: Mebibytes(70_000), ..sm_sharing() }).unwrap();
            assert_eq!(node.sample(80, &[("burst", 60_000)], &[]).len(), kills, "a server of {server} MiB");
        }
    }
}
