//! Records the node's settings and pods as the API server reports them.

use aliquot_crds::gpu_node::GpuNodeSpec;

use super::mps;
use crate::{
    action::Plan,
    prelude::*,
    state::{Known, State},
    values::{GrantId, Pod, Time},
};

/// How far the agent's watch of the pods is allowed to be behind the kubelet's.
const WATCH_LAG: Duration = Duration::from_secs(5);

pub(crate) fn on_settings(state: &mut State, installation: String, spec: GpuNodeSpec, now: Time) {
    let record = &mut state.record;
    if state.settings_are_current && record.installation == installation && record.settings == Some(spec) {
        return;
    }
    if record.installation != installation {
        (record.installation, record.older_containers) = (installation, None);
    }
    (record.settings, state.settings_are_current) = (Some(spec), true);
    state.review_soon(now);
}

pub(crate) fn on_pods(state: &mut State, pods: BTreeMap<String, Pod>, now: Time) {
    let known = state.pods.seen().into_iter().flat_map(BTreeMap::keys);
    for uid in known.filter(|uid| !pods.contains_key(*uid)).cloned().collect::<Vec<_>>() {
        mps::detach::on_pod_gone(state, &uid, now);
    }
    stop_awaiting(state, |uid| pods.contains_key(uid));
    state.pods = Known::Seen(pods);
    state.review_soon(now);
}

pub(crate) fn on_pod(state: &mut State, uid: String, pod: Option<Pod>, now: Time) {
    stop_awaiting(state, |other| other == uid);
    let Known::Seen(pods) = &mut state.pods else { return };
    if let Some(pod) = pod {
        if pods.get(&uid) == Some(&pod) {
            return;
        }
        pods.insert(uid, pod);
    } else {
        pods.remove(&uid);
        mps::detach::on_pod_gone(state, &uid, now);
    }
    state.review_soon(now);
}

/// Until when a new grant is kept without its pod, if the API server has not reported that pod yet.
pub(crate) fn pod_deadline(state: &State, id: &GrantId, now: Time) -> Option<Time> {
    state.pod(&id.pod_uid).is_none().then_some(now + WATCH_LAG)
}

pub(crate) fn review(state: &mut State, now: Time, plan: &mut Plan) {
    for grant in state.grants.values_mut() {
        grant.awaits_pod_until.take_if(|until| plan.has_come(*until, now));
    }
}

fn stop_awaiting(state: &mut State, is_reported: impl Fn(&str) -> bool) {
    for grant in state.grants.values_mut() {
        grant.awaits_pod_until.take_if(|_| is_reported(&grant.terms.id.pod_uid));
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        fixtures::{Node, fraction, id},
        observation::Observation,
    };

    #[test]
    fn a_grant_outlives_its_container_until_its_pod_is_reported_gone_or_is_long_overdue() {
        let stopped = || {
            let mut node = Node::new();
            node.start("pod", &fraction(10, 10)).unwrap();
            node.stop("pod");
            node
        };
        let is_kept = |node: &mut Node| {
            node.plan();
            node.state.grants.contains_key(&id("pod"))
        };
        let mut node = stopped();
        assert!(is_kept(&mut node));
        node.now += super::WATCH_LAG;
        assert!(!is_kept(&mut node));

        let mut node = stopped();
        node.observe(Observation::Pod(id("pod").pod_uid, None));
        assert!(!is_kept(&mut node));
    }
}
