//! Judges the orders to spill, the host memory that they take, and each eviction of a container that could have spilled.

use aliquot_crds::gpu_node::SpillSetting;
use aliquot_ledger::{Direction, Order};
use aliquot_model::{Directions, GrantId};

use crate::{
    node::{GrantJson, MEMORY, Mover, Node, OTHER_HOST_MEMORY, index_of},
    outcome::{Invariant, Situation},
};

/// The agent does not ask a container to shrink for 10 s after it could not, and needs a few samples besides.
const TIME_TO_TRUST: u64 = 13_000;

pub(crate) fn check_directions(node: &mut Node, id: &GrantId, directions: &Directions) {
    let pod = &node.pods[index_of(id)];
    let Some((_, folder)) = pod.held() else { return };
    let request = folder
        .history
        .iter()
        .chain(pod.heard.iter().map(|(_, sizes)| sizes))
        .map(|sizes| sizes.request)
        .min();
    for (tag, direction) in &directions.list {
        let is_booked = pod.gpus.iter().any(|&gpu| aliquot_ledger::GpuTag::of(node.gpus[gpu].number) == *tag);
        let holds = !is_booked
            || !matches!(direction, Direction::Move(Order::Shrink(target)) if Some(target >> 20) < request);
        node.outcome.require(
            holds,
            Invariant::RequestStaysOnTheCard,
            format_args!("pod {}: {direction:?}", id.pod),
        );
    }
}

/// Notes when each container last had an excuse not to spill.
pub(crate) fn follow(node: &mut Node) {
    let is_node_ready = node.link.has_runtime
        && node.driver_version.starts_with("580")
        && node.link.settings.is_some_and(|settings| settings.spill != SpillSetting::Disabled)
        && (0..node.gpus.len()).all(|gpu| node.is_readable(gpu));
    for pod in node.pods.iter_mut().filter(|pod| pod.has_thread_that_spills()) {
        let (spilled, limit) = (pod.spilled(), pod.traits.memory_limit.unwrap_or(0));
        let fits = spilled == 0 || (spilled + OTHER_HOST_MEMORY) * 10 <= limit * 9;
        node.outcome.require(
            fits,
            Invariant::HostMemoryKeepsItsMargin,
            format_args!("{spilled} under {limit}"),
        );
        node.outcome.reach(Situation::HostMemoryFull, spilled > 0 && pod.host_room(node.now) == 0);

        let has_room = pod.host_room(node.now) >= MEMORY;
        let container = pod.container.as_mut().unwrap();
        let can_spill = is_node_ready
            && has_room
            && pod.traits.mover == Mover::Complies
            && container.grant_json == GrantJson::Kept
            && !container.has_strayed
            && container.processes.iter().all(|process| process.is_guarded);
        let is_new = container.watch.can_spill_from.is_none() && container.processes.is_empty();
        if !can_spill && !is_new {
            container.watch.can_spill_from = Some(node.now + TIME_TO_TRUST);
        }
    }
}

pub(crate) fn check_victim(node: &mut Node, index: usize) {
    follow(node);
    let Some((container, _)) = node.pods[index].held().filter(|_| node.pods[index].has_thread_that_spills())
    else {
        return;
    };
    let is_urgent = node.pods.iter().any(|pod| {
        pod.traits.has_old_guard && pod.folder.as_ref().is_some_and(|folder| folder.ledger.notices.claims > 0)
    });
    let could_spill = container.watch.can_spill_from.is_none_or(|time| node.now >= time) && !is_urgent;
    node.outcome.require(!could_spill, Invariant::SpillerIsNotEvicted, format_args!("pod {index}"));
    node.outcome.reach(Situation::EvictionOfOneThatCouldNotSpill, true);
}
