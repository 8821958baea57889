//! The changes made to a fractional pod.

use aliquot_crds::{
    Annotations,
    annotations::{DEVICES, GPU_GROUP_LABEL, LIMIT, PORTION, REQUEST},
    config::ConfigSpec,
    gate::OUTER_VOLUME,
};
use kube::ResourceExt;
use serde_json::json;

use super::{
    gate::{self, Form},
    patch::{Mutation, metadata_path, with_paths},
};
use crate::pod::{Container, PodOutline};

const DEVICES_VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";
/// KAI's binder leaves this on each pod that it has placed.
const RECEIVED_TYPE: &str = "received-resource-type";

/// Makes only the changes that are missing, because the API server may call again with the changed pod.
pub(super) fn for_new_pod(pod: &PodOutline, config: &ConfigSpec) -> Mutation {
    let prefix = config.fractioning_agent.prefix();
    let annotations = Annotations::new(prefix, pod.annotations());
    let names: Vec<_> = pod.fractional_containers(prefix).map(|container| &container.name).collect();
    let fractional = || with_paths(pod).filter(|(_, container)| names.contains(&&container.name));

    let mut mutation = Mutation::default();
    if names.is_empty() {
        return mutation;
    }
    // Only pods for KAI are changed here. A pod that gets its GPU some other way may need its devices variable.
    if pod.awaits_kai() {
        mutation.forget_placement(pod, annotations);
        for (path, container) in fractional() {
            mutation.default_request(pod, annotations, container);
            if mutation.remove_devices_variable(&path, container) {
                mutation.warnings.push(format!(
                    "{DEVICES_VARIABLE} was removed from container {}: KAI Scheduler chooses its GPU",
                    container.name
                ));
            }
        }
    }
    if config.admission.gate {
        // A copy of a pod from release 0.1 has the old form of the gate, which is replaced.
        let mounts = Form::File.mounts();
        let is_outdated = Form::of(pod) == Form::EmptyDirs;
        for (path, container) in fractional() {
            let (list, own) = (format!("{path}/volumeMounts"), &container.volume_mounts);
            mutation.remove_where(&list, own, |mount| is_outdated && gate::VOLUMES.contains(&&*mount.name));
            let missing = mounts.iter().filter(|mount| !own.contains(mount));
            mutation.append(&list, own.len(), missing.map(|mount| json!(mount)));
        }
        let own = &pod.spec.volumes;
        mutation.remove_where("/spec/volumes", own, |volume| {
            is_outdated && gate::VOLUMES.contains(&&*volume.name)
        });
        if is_outdated || !pod.has_volume(OUTER_VOLUME) {
            mutation.append("/spec/volumes", own.len(), [Form::File.volume(OUTER_VOLUME)].into_iter());
        }
    }
    mutation
}

/// Repeats the changes that `old` got when it was created. A pod's spec cannot change, so without this the API server
/// would refuse the pod's own manifest the second time that it is applied.
pub(super) fn for_edit(pod: &PodOutline, old: &PodOutline, config: &ConfigSpec) -> Mutation {
    let (prefix, form) = (config.fractioning_agent.prefix(), Form::of(old));
    let mut mutation = Mutation::default();
    for (path, container) in with_paths(pod) {
        let mut before = old.fractional_containers(prefix);
        let Some(before) = before.find(|before| before.name == container.name) else { continue };
        if before.env.iter().all(|entry| entry.name != DEVICES_VARIABLE) {
            mutation.remove_devices_variable(&path, container);
        }
        if pod.awaits_kai() {
            mutation.default_request(pod, Annotations::new(prefix, pod.annotations()), container);
        }
        let (path, mounts) = (format!("{path}/volumeMounts"), form.mounts());
        mutation.restore_list(&path, &container.volume_mounts, &before.volume_mounts, |mount| {
            mounts.contains(mount)
        });
    }
    let lost = old.spec.volumes.iter().map(|volume| volume.name.as_str()).enumerate();
    let lost = lost.filter(|(_, name)| gate::VOLUMES.contains(name) && !pod.has_volume(name));
    let lost = lost.map(|(index, name)| (index, form.volume(name)));
    mutation.insert("/spec/volumes", pod.spec.volumes.len(), lost);
    mutation
}

impl Mutation {
    /// A pod that is restored from a backup still names the GPU that KAI once gave it.
    fn forget_placement(&mut self, pod: &PodOutline, annotations: Annotations<'_>) {
        if annotations.devices().is_empty() || !pod.annotations().contains_key(RECEIVED_TYPE) {
            return;
        }
        // If the pod asks for a portion, the binder also wrote its sizes, which were computed for the old GPU.
        let suffixes: &[_] =
            if pod.annotations().contains_key(PORTION) { &[DEVICES, REQUEST, LIMIT] } else { &[DEVICES] };
        let of_container = |name| suffixes.iter().map(move |suffix| annotations.key(name, suffix));
        let keys = pod.container_names().into_iter().flat_map(of_container).chain([RECEIVED_TYPE.into()]);
        for key in keys.filter(|key| pod.annotations().contains_key(key)) {
            self.remove(&metadata_path("annotations", &key));
        }
        for key in pod.labels().keys().filter(|key| key.starts_with(GPU_GROUP_LABEL)) {
            self.remove(&metadata_path("labels", key));
        }
        self.warnings
            .push("the pod named the GPU of an earlier placement; KAI Scheduler chooses again".into());
    }

    /// Copies the limit to a missing request. Otherwise KAI's binder would fill in the request, rounded up to a
    /// hundredth of the GPU. KAI would then refuse its own edit for being above the limit, and the pod would stay
    /// Pending.
    fn default_request(&mut self, pod: &PodOutline, annotations: Annotations<'_>, container: &Container) {
        let [request, limit] = [REQUEST, LIMIT].map(|suffix| annotations.key(&container.name, suffix));
        let is_needed = !annotations.has_kai_keys() && !pod.annotations().contains_key(&request);
        if is_needed && annotations.size(&container.name, LIMIT).is_some() {
            self.add(&metadata_path("annotations", &request), &json!(pod.annotations().get(&limit)));
        }
    }

    /// Returns whether the container had the variable.
    fn remove_devices_variable(&mut self, path: &str, container: &Container) -> bool {
        let before = self.operations.len();
        self.remove_where(&format!("{path}/env"), &container.env, |entry| entry.name == DEVICES_VARIABLE);
        self.operations.len() > before
    }
}

#[cfg(test)]
pub(super) mod tests;
