//! Who holds a GPU's memory: containers with no booking there, and memory with no owner.

use aliquot_crds::{
    GpuUuid, Mebibytes, Reason,
    condition::{Verdict, first_few},
    gpu_node::UnbookedContainer,
};

use crate::{
    prelude::*,
    state::{Gpu, Phase, State, Unaccounted},
    values::{GrantId, Sample, Time},
};

/// The driver's own overhead is about 6 MiB for each process. A process that is exiting shows as more for a moment.
const UNACCOUNTED_FLOOR: u64 = 256;
const UNACCOUNTED_FOR_EACH_PROCESS: u64 = 16;
/// The page tables of spilled memory stay on the card, and belong to no process.
const SPILLED_FOR_EACH_UNACCOUNTED: u64 = 64;
const UNACCOUNTED_SAMPLES: u32 = 3;
/// Memory that is being moved may belong to no process until the move ends, so a report then waits this long.
const UNACCOUNTED_WHILE_MOVING: Duration = Duration::from_mins(1);

pub(super) fn note(state: &mut State, uuid: &GpuUuid, now: Time) {
    let Some(sample) = state.gpus.known.get(uuid).and_then(Gpu::sample) else { return };
    let mut unbooked: Vec<_> = plain_holders(state, sample).map(|id| name(id, uuid)).collect();
    for (id, grant) in &mut state.grants {
        let Some(container) = &mut grant.container else { continue };
        let used = sample.used_by(&container.id);
        if used == Mebibytes(0) {
            continue;
        }
        container.seen_on.insert(uuid.clone());
        if !grant.terms.may_be_on(uuid) {
            let verdict = Reason::UnassignedGpu.because(format_args!(
                "container {} holds memory on {uuid}, which it was not given, and loses it when a neighbour needs \
                 it; use only the GPUs in NVIDIA_VISIBLE_DEVICES, and do not run it privileged",
                id.container
            ));
            state.events.on_pod(id, uuid.to_string(), verdict);
        }
        unbooked.extend((!grant.terms.may_be_on(uuid) || grant.terms.is_unbooked()).then(|| name(id, uuid)));
    }
    unbooked.sort();

    let spilled = state.held().map(|(grant, container)| container.spilled(sample).min(grant.terms.limit));
    let allowance = UNACCOUNTED_FLOOR
        + UNACCOUNTED_FOR_EACH_PROCESS * sample.all_processes().count() as u64
        + spilled.sum::<Mebibytes>().0 / SPILLED_FOR_EACH_UNACCOUNTED;
    let is_moving = state.held().any(|(_, container)| container.on(uuid).spill.order.is_some());
    let amount = sample.unaccounted();
    let Some(gpu) = state.gpus.known.get_mut(uuid) else { return };
    let was_reported = reported_unaccounted(gpu);
    gpu.unaccounted = (amount.0 > allowance).then(|| {
        let (since, samples) =
            gpu.unaccounted.map_or((now, 1), |run| (run.since, run.samples.saturating_add(1)));
        let has_lasted =
            samples >= UNACCOUNTED_SAMPLES && (!is_moving || now >= since + UNACCOUNTED_WHILE_MOVING);
        Unaccounted { since, samples, reported: was_reported.or(has_lasted.then_some(amount)) }
    });
    if gpu.unbooked != unbooked || reported_unaccounted(gpu) != was_reported {
        gpu.unbooked = unbooked;
        state.review_soon(now);
    }
}

/// The containers with no fraction that hold memory, and got the GPU from neither the kubelet nor Aliquot's chart.
fn plain_holders<'a>(state: &'a State, sample: &'a Sample) -> impl Iterator<Item = &'a GrantId> {
    let holders = sample.processes.keys().filter_map(|container_id| state.plain_containers.get(container_id));
    holders.filter(|id| {
        let has_whole_gpu =
            state.pod(&id.pod_uid).is_some_and(|pod| pod.device_plugin_containers.contains(&id.container));
        state.pods.seen().is_some() && !has_whole_gpu && id.namespace != state.config.namespace
    })
}

fn name(id: &GrantId, gpu: &GpuUuid) -> UnbookedContainer {
    let GrantId { namespace, pod, container, .. } = id.clone();
    UnbookedContainer { namespace, pod, container, gpu: gpu.clone() }
}

/// Why eviction cannot make room on a GPU. A pod in `namespace` is told the names of its own namespace only.
pub(super) fn explain_shortage(state: &State, uuid: &GpuUuid, namespace: &str) -> String {
    let gpu = state.gpus.known.get(uuid);
    let mut holders = gpu.map_or(vec![], |gpu| gpu.unbooked.clone());
    for (id, grant) in &state.grants {
        let unenforced = grant.container.as_ref().filter(|container| container.phase != Phase::Held);
        let used = unenforced
            .zip(gpu.and_then(Gpu::sample))
            .map(|(container, sample)| sample.used_by(&container.id));
        holders.extend((used > Some(grant.request())).then(|| name(id, uuid)));
    }
    let own = holders.iter().filter(|holder| holder.namespace == namespace);
    let own: BTreeSet<_> =
        own.map(|holder| format!("container {} of pod {}", holder.container, holder.pod)).collect();
    if !own.is_empty() {
        format!(
            "memory of {uuid} is held with no booking by {}; give that pod a fraction, or keep it off the GPU",
            first_few(own.iter())
        )
    } else if holders.is_empty() {
        format!(
            "{uuid} is full, and ending every burst would not free enough; ask an administrator to look at the \
             conditions of the node's GpuNode"
        )
    } else {
        format!(
            "memory of {uuid} is held with no booking by a container in another namespace; ask an administrator, \
             who sees its name on the node's GpuNode"
        )
    }
}

fn reported_unaccounted(gpu: &Gpu) -> Option<Mebibytes> {
    gpu.unaccounted?.reported
}

/// The `MemoryAccounted` condition.
pub(crate) fn memory_accounted(state: &State) -> Verdict {
    let unaccounted =
        state.gpus.known.iter().find_map(|(uuid, gpu)| Some((uuid, reported_unaccounted(gpu)?)));
    match (unaccounted, state.gpus.listed().find(|gpu| gpu.is_numa_node)) {
        (_, Some(gpu)) => Reason::CoherentMemory.because(format_args!(
            "Linux manages the memory of GPU {} as a NUMA node, so ordinary host allocations can fill it, and no \
             limit counts them; on r580 or later, load the driver with NVreg_CoherentGPUMemoryMode=driver",
            gpu.index
        )),
        (Some((uuid, amount)), None) => Reason::UnaccountedMemory.because(format_args!(
            "{amount} of {uuid} belongs to no process; look for exported memory whose descriptor is still open, or \
             managed memory"
        )),
        (None, None) => Reason::AllAccounted.because("no large amount of GPU memory is without a process"),
    }
}

#[cfg(test)]
mod tests {
    use aliquot_ledger::Order;

    use super::*;
    use crate::{
        fixtures::{Node, description, fraction, id, uuid},
        values::Description,
    };

    #[test]
    fn memory_with_no_process_is_reported_later_during_a_move_but_not_never() {
        for (order, expected_seconds) in [(None, 2), (Some(Order::Grow(0)), 60)] {
            let mut node = Node::new();
            node.start("pod", &fraction(1000, 1000)).unwrap();
            node.sample(0, &[("pod", 1000)], &[]);
            node.state.container_mut(&id("pod")).unwrap().on_mut(&uuid(0)).spill.order = order;
            let gpu = node.state.gpus.known.get_mut(&uuid(0)).unwrap();
            gpu.latest.as_mut().unwrap().sample.used = Mebibytes(5000);

            let is_reported = |&seconds: &u64| {
                note(&mut node.state, &uuid(0), node.now + Duration::from_secs(seconds));
                memory_accounted(&node.state).reason == Reason::UnaccountedMemory
            };
            assert_eq!((0..100).find(is_reported), Some(expected_seconds));
        }
    }

    #[test]
    fn a_gpu_whose_memory_is_a_numa_node_is_used_with_a_warning() {
        assert_eq!(memory_accounted(&Node::new().state).reason, Reason::AllAccounted);
        let mut node = Node::with("580.1", &[Description { is_numa_node: true, ..description(0) }]);
        let warning = memory_accounted(&node.state);
        assert_eq!(warning.reason, Reason::CoherentMemory);
        assert!(!warning.reason.is_good() && warning.message.contains("CoherentGPUMemoryMode=driver"));
        node.start("pod", &fraction(10, 10)).unwrap();
    }
}
