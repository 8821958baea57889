//! Whether a container wants to spill, and whether it can.

use aliquot_crds::{GpuUuid, Options, Reclaim, gpu_node::SpillSetting};

use crate::{
    prelude::*,
    rules::proofs,
    state::{Grant, State},
    values::Proof,
};

pub(crate) fn is_wanted(state: &State, options: Options) -> bool {
    options.reclaim.or(state.record.settings.map(|settings| settings.reclaim)) == Some(Reclaim::Spill)
}

pub(crate) fn may_spill(state: &State, grant: &Grant) -> bool {
    is_wanted(state, grant.terms.options) && why_not(state, grant).is_none()
}

/// Completes the sentence "eviction applies, because …", and gives the remedy.
pub(crate) fn why_not(state: &State, grant: &Grant) -> Option<String> {
    let mut gpus =
        grant.terms.gpus.iter().chain(grant.held().into_iter().flat_map(|container| &container.seen_on));
    why_not_on_node(state).or_else(|| gpus.find_map(|gpu| why_not_on(state, gpu))).or_else(|| {
        if !grant.terms.has_thread_that_spills() {
            Some("the container was not created to spill; restart it".into())
        } else if grant.held().is_some_and(|container| container.pid != 0 && container.host.limit.is_none()) {
            Some("the container has no memory limit; set resources.limits.memory".into())
        } else if grant.held().is_some_and(|container| container.host.has_rdma) {
            Some(
                "the container has an RDMA device, which cannot follow memory that moves; remove the device"
                    .into(),
            )
        } else {
            None
        }
    })
}

pub(super) fn why_not_on_node(state: &State) -> Option<String> {
    if state.record.settings.is_some_and(|settings| settings.spill == SpillSetting::Disabled) {
        Some("the node's label aliquot.dev/spill turns spilling off; an administrator can remove it".into())
    } else if proofs::enforcement(state).is_ok_and(|enforcement| enforcement.driver) {
        Some(
            "the Driver back end cannot spill; an administrator can set fractioningAgent.backend to Guard"
                .into(),
        )
    } else {
        None
    }
}

pub(super) fn why_not_on(state: &State, gpu: &GpuUuid) -> Option<String> {
    let obstacle = state.gpus.known.get(gpu).and_then(|gpu| gpu.round_trip.as_ref()?.obstacle.as_deref());
    match state.record.proofs.round_trips.get(gpu) {
        Some(Proof::Passed) => None,
        Some(Proof::Failed(why)) => Some(format!(
            "a round trip of memory failed on {gpu} ({why}); use a GPU and a driver on which it passes"
        )),
        None => Some(format!(
            "a round trip of memory has yet to be tried on {gpu} ({}); the agent keeps trying",
            obstacle.unwrap_or("it needs 1536Mi free")
        )),
    }
}
