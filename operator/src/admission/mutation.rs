//! The changes made to a new fractional pod.

use aliquot_crds::{config::ConfigSpec, gate};
use serde_json::{Value, json};

use crate::pod::{Container, PodOutline};

const DEVICES_VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";

#[derive(Default)]
pub(super) struct Mutation {
    /// JSON Patch operations.
    pub(super) operations: Vec<Value>,
    pub(super) warnings: Vec<String>,
}

/// It changes nothing in a pod that it has changed already.
pub(super) fn plan(pod: &PodOutline, config: &ConfigSpec) -> Mutation {
    let fractional: Vec<_> =
        pod.fractional_containers(config.fractioning_agent.prefix()).map(|c| &c.name).collect();
    // A pod that gets its GPU some other way may rely on the variable.
    let is_for_kai =
        pod.spec.node_name.is_none() && !["", "default-scheduler"].contains(&&*pod.spec.scheduler_name);

    let mut mutation = Mutation::default();
    for (list, containers) in
        [("initContainers", &pod.spec.init_containers), ("containers", &pod.spec.containers)]
    {
        for (index, container) in containers.iter().enumerate().filter(|(_, c)| fractional.contains(&&c.name))
        {
            let path = format!("/spec/{list}/{index}");
            if is_for_kai {
                mutation.remove_devices_variable(&path, container);
            }
            if config.admission.gate && !container.has_gate() {
                let mounts = [
                    (gate::OUTER_VOLUME, gate::OUTER_PATH.into()),
                    (gate::INNER_VOLUME, format!("{}/{}", gate::OUTER_PATH, gate::INNER_NAME)),
                ];
                let mounts =
                    mounts.map(|(name, path)| json!({ "name": name, "mountPath": path, "readOnly": true }));
                mutation.append(&format!("{path}/volumeMounts"), container.volume_mounts.len(), &mounts);
            }
        }
    }
    if config.admission.gate && !fractional.is_empty() && !pod.has_gate() {
        let volumes =
            [gate::OUTER_VOLUME, gate::INNER_VOLUME].map(|name| json!({ "name": name, "emptyDir": {} }));
        mutation.append("/spec/volumes", pod.spec.volumes.len(), &volumes);
    }
    mutation
}

impl Mutation {
    fn remove_devices_variable(&mut self, path: &str, container: &Container) {
        let entries =
            container.env.iter().enumerate().rev().filter(|(_, entry)| entry.name == DEVICES_VARIABLE);
        for (index, _) in entries {
            self.operations.push(json!({ "op": "remove", "path": format!("{path}/env/{index}") }));
            self.warnings.push(format!(
                "{DEVICES_VARIABLE} was removed from container {}: KAI Scheduler chooses its GPU",
                container.name
            ));
        }
    }

    fn append(&mut self, list: &str, length: usize, items: &[Value]) {
        if length == 0 {
            self.operations.push(json!({ "op": "add", "path": list, "value": [] }));
        }
        self.operations.extend(
            items.iter().map(|item| json!({ "op": "add", "path": format!("{list}/-"), "value": item })),
        );
    }
}
