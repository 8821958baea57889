//! Finds containers that NVML shows above their limits, whichever back end should have held them.

use aliquot_crds::{GpuUuid, Mebibytes, Reason, gpu_node::Response};

use crate::{
    prelude::*,
    state::{Phase, State},
    values::{ContainerId, GrantId, Pid, Sample, Time},
};

/// The guard's count normally equals NVML's. The margin is for the memory that NVML charges to a client when the MPS
/// server dies.
const MARGIN: Mebibytes = Mebibytes(64);
/// A container must be above its limit in every sample for this long, which takes at least two samples.
const PERSISTENCE: Duration = Duration::from_millis(750);
/// A container that offends this often within `OFFENCE_WINDOW` is stopped, so that the kubelet's backoff applies.
const OFFENCES_TO_STOP: usize = 3;
const OFFENCE_WINDOW: Duration = Duration::from_mins(10);

#[derive(Debug)]
pub(super) struct Offence {
    pub(super) grant: GrantId,
    container_id: ContainerId,
    gpu: GpuUuid,
    used: Mebibytes,
    limit: Mebibytes,
    /// The processes to end for the rest to fit.
    pub(super) pids: Vec<Pid>,
}

pub(super) fn offences(state: &mut State, sample: &Sample, at: Time) -> Vec<Offence> {
    let (mut offences, mut has_suspect) = (vec![], false);
    for (id, grant) in &mut state.grants {
        let limit = grant.watched_limit_on(&sample.gpu);
        let Some(container) = grant.container.as_mut().filter(|container| container.phase == Phase::Held)
        else {
            continue;
        };
        let used = sample.used_by(&container.id);
        let excess = used.saturating_sub(limit);
        if excess <= MARGIN {
            container.over_limit_since.remove(&sample.gpu);
        } else if at >= *container.over_limit_since.entry(sample.gpu.clone()).or_insert(at) + PERSISTENCE {
            let (container_id, gpu) = (container.id.clone(), sample.gpu.clone());
            let pids = sample.largest_holding(&container_id, excess).0;
            offences.push(Offence { grant: id.clone(), container_id, gpu, used, limit, pids });
        } else {
            has_suspect = true;
        }
    }
    if let Some(gpu) = state.gpus.known.get_mut(&sample.gpu) {
        gpu.has_suspect = has_suspect;
    }
    offences
}

/// Returns whether the container has now offended too often.
pub(super) fn count_offence(state: &mut State, id: &GrantId, now: Time) -> bool {
    let Some(grant) = state.grants.get_mut(id) else { return false };
    if let Some(container) = &mut grant.container {
        container.watchdog_stops += 1;
    }
    grant.offences.retain(|&time| now < time + OFFENCE_WINDOW);
    grant.offences.push(now);
    grant.offences.len() >= OFFENCES_TO_STOP
}

impl Offence {
    pub(super) fn announce(&self, state: &mut State, outcome: &str) {
        let Self { grant, container_id, gpu, used, limit, pids } = self;
        let is_enforced = state.settings().is_ok_and(|settings| settings.watchdog == Response::Enforce);
        let verdict = Reason::GpuMemoryOverLimit.because(format_args!(
            "container {} held {used} of {gpu}, above its limit of {limit}; {outcome}",
            grant.container
        ));
        state.events.on_pod(grant, format!("{container_id} {:?}", is_enforced.then_some(pids)), verdict);
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        action::{Action, Kill},
        fixtures::{Node, fraction, pod},
        prelude::*,
    };

    fn capped() -> Node {
        let mut node = Node::new();
        node.start("ours", &fraction(1000, 1000)).unwrap();
        node
    }

    /// The kills after each sample of the container's processes, whose PIDs count from 1.
    fn watch(node: &mut Node, samples: &[&[u64]]) -> Vec<Vec<Kill>> {
        let kills = |sizes: &&[u64]| {
            let ours = sizes.iter().map(|&size| ("ours", size));
            node.sample(0, &ours.chain([("no fraction", 70_000)]).collect::<Vec<_>>(), &[])
        };
        samples.iter().map(kills).collect()
    }

    #[test]
    fn the_largest_processes_go_until_the_rest_fit_and_only_after_a_second_sample() {
        let kills = watch(&mut capped(), &[&[600, 900, 700, 100], &[600, 900, 700, 100]]);
        assert_eq!(kills[0], []);
        assert_eq!(kills[1].iter().map(|kill| &kill.pids[..]).collect::<Vec<_>>(), [[2, 3]]);
    }

    #[test]
    fn a_spike_or_use_within_the_margin_is_no_offence() {
        let kills = watch(&mut capped(), &[&[5000], &[1000], &[5000], &[1064], &[1064], &[1064]]);
        assert_eq!(kills.concat(), []);
    }

    #[test]
    fn a_gpu_is_read_sooner_while_a_container_on_it_is_above_its_limit() {
        for (used, is_read) in [(1000, false), (5000, true)] {
            let mut node = capped();
            node.show_sample(0, &[("ours", used)], &[], None);
            let actions = node.state.plan(node.now + Duration::from_millis(250)).actions;
            assert_eq!(actions.iter().any(|action| matches!(action, Action::ReadGpu(_))), is_read, "{used}");
        }
    }

    #[test]
    fn the_third_offence_stops_the_container() {
        let kills = watch(&mut capped(), &[&[5000][..], &[5000], &[]].repeat(3)).concat();
        assert_eq!(kills.iter().map(|kill| kill.stops_container).collect::<Vec<_>>(), [false, false, true]);
    }

    #[test]
    fn a_lowered_limit_kills_nothing_and_is_adopted_once_use_has_stayed_within_it() {
        let lowered = || {
            let mut node = Node::new();
            node.start("ours", &fraction(1000, 4000)).unwrap();
            node.set_pod("ours", pod(&fraction(1000, 1000)));
            node.plan();
            node
        };
        let mut node = lowered();
        assert_eq!(
            watch(&mut node, &[&[3000], &[3000], &[900], &[3000], &[3000], &[900], &[900]]).concat(),
            []
        );
        assert_eq!(watch(&mut node, &[&[3000], &[3000]])[1].len(), 1, "the new limit holds now");
        assert_eq!(watch(&mut lowered(), &[&[5000], &[5000]])[1].len(), 1, "the old limit still holds");
    }
}
