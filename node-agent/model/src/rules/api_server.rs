//! Records the node's settings and pods as the API server reports them.

use aliquot_crds::gpu_node::GpuNodeSpec;

use super::mps;
use crate::{
    prelude::*,
    state::{Known, State},
    values::{Pod, Time},
};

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
    state.pods = Known::Seen(pods);
    state.review_soon(now);
}

pub(crate) fn on_pod(state: &mut State, uid: String, pod: Option<Pod>, now: Time) {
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
