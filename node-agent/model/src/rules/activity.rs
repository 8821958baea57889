//! Each container's peak, and how long it has not computed. Both are in the node's record, so they outlast the agent.

use aliquot_crds::{GpuUuid, Mebibytes};

use crate::{
    prelude::*,
    state::State,
    values::{Activity, Time},
};

/// Takes in a GPU's latest sample.
pub(crate) fn note(state: &mut State, uuid: &GpuUuid, now: Time) {
    let Some((gpu, latest)) = state.gpus.known.get(uuid).and_then(|gpu| Some((gpu, gpu.latest.as_ref()?)))
    else {
        return;
    };
    // The driver lists a process that has done any work, also one whose part rounds to 0%.
    let busy = gpu.new_utilization();
    let mut has_changed = false;
    for grant in state.grants.values() {
        let Some(container) = &grant.container else { continue };
        let used = latest.sample.used_by(&container.id);
        let before = of(state, &container.id, uuid);
        if before.is_none() && used == Mebibytes(0) && !grant.terms.gpus.contains(uuid) {
            continue;
        }
        let Activity { peak, mut idle_since } = before.unwrap_or_default();
        if let Some(busy) = busy {
            let computes = latest
                .sample
                .processes_of(&container.id)
                .iter()
                .any(|process| busy.contains_key(&process.pid));
            idle_since = (!computes).then(|| idle_since.unwrap_or(now));
        }
        // During a move, the same memory may show both on the card and as spilled. A late move outlasts its order.
        let spill = &container.on(uuid).spill;
        let is_late = spill.failure.is_some_and(|(time, _)| now < time + Duration::from_mins(1));
        let is_settled = spill.order.is_none() && !spill.has_grown && !is_late;
        let spilled = is_settled.then(|| container.spilled(&latest.sample));
        let held = spilled.into_iter().chain([used]).sum::<Mebibytes>().min(grant.terms.limit).max(used);
        let activity = Activity { peak: peak.max(held), idle_since };
        if before != Some(activity) {
            state.record.activity.entry(container.id.clone()).or_default().insert(uuid.clone(), activity);
            has_changed = true;
        }
    }
    if has_changed {
        state.review_soon(now);
    }
}

pub(crate) fn of(state: &State, container_id: &str, gpu: &GpuUuid) -> Option<Activity> {
    state.record.activity.get(container_id)?.get(gpu).copied()
}

pub(crate) fn review(state: &mut State) {
    if state.is_synchronized() {
        let running: BTreeSet<_> =
            state.grants.values().filter_map(|grant| Some(&grant.container.as_ref()?.id)).collect();
        state.record.activity.retain(|id, _| running.contains(id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Node, fraction, sm_sharing};

    /// Samples the GPU ten seconds on. `busy` is `None` if the driver gives no figure.
    fn after(node: &mut Node, used: u64, busy: Option<&[u32]>) -> (u64, Option<u64>) {
        node.now += Duration::from_secs(9);
        node.sample_with(
            0,
            &[("pod", used)],
            &[],
            busy.map(|pids| pids.iter().map(|&pid| (pid, 0)).collect()),
        );
        let usage = node.state.usage(node.now).node.containers.remove(0);
        (usage.peak.0, usage.idle_seconds)
    }

    #[test]
    fn idleness_counts_from_the_last_work_and_outlasts_the_agent_as_the_peak_does() {
        let mut node = Node::new();
        node.start("pod", &fraction(100, 100)).unwrap();
        assert_eq!(after(&mut node, 90, Some(&[1])), (90, Some(0)));
        assert_eq!(after(&mut node, 20, Some(&[])), (90, Some(0)));
        assert_eq!(after(&mut node, 20, Some(&[7])), (90, Some(10)));
        node.restart();
        assert_eq!(after(&mut node, 20, Some(&[])), (90, Some(21)));
        assert_eq!(after(&mut node, 20, None), (90, None));
        assert_eq!(after(&mut node, 20, Some(&[1])), (90, Some(0)));
    }

    #[test]
    fn an_ended_container_is_forgotten_and_one_under_mps_is_never_called_idle() {
        let mut node = Node::new();
        node.start("pod", &fraction(100, 100)).unwrap();
        node.state.grants.values_mut().for_each(|grant| grant.terms.mode = sm_sharing().mode);
        assert_eq!(after(&mut node, 20, Some(&[])), (20, None));
        node.stop("pod");
        node.plan();
        assert!(node.state.record.activity.is_empty());
    }
}
