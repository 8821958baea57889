//! The DaemonSets that a config asks for.

use std::collections::BTreeMap;

use aliquot_crds::{
    GpuFractioningConfig,
    config::{ConfigSpec, DeviceListStrategy},
    driver_upgrade,
    gpu_operator::PRESENT_LABEL,
};
use kube::Resource;
use serde_json::{Value, json};

use super::{
    gpu_operator::GpuOperator,
    roles::{self, Role, append},
};

/// What the chart knows and the config object does not.
#[derive(Clone, clap::Args)]
pub(crate) struct Installation {
    /// The namespace of the daemons.
    #[arg(long)]
    pub(crate) namespace: String,
    /// The daemons' image.
    #[arg(long)]
    image: String,
    #[arg(long, default_value = "IfNotPresent")]
    image_pull_policy: String,
    /// A secret for pulling the image; may be repeated.
    #[arg(long = "image-pull-secret")]
    image_pull_secrets: Vec<String>,
}

#[derive(Clone, Copy)]
pub(crate) enum Daemon {
    Agent,
    Mps,
    /// An agent with no driver, which answers the kubelet for claims while a node's driver is upgraded.
    Standby,
}

impl Daemon {
    /// The name of the DaemonSet.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Agent => "aliquot-agent",
            Self::Mps => "aliquot-mps",
            Self::Standby => "aliquot-standby",
        }
    }

    pub(crate) fn label_selector(self) -> String {
        format!("app.kubernetes.io/name={}", self.name())
    }

    pub(super) fn manifest(
        self,
        config: &GpuFractioningConfig,
        installation: &Installation,
        gpu_operator: GpuOperator,
    ) -> Value {
        let spec = &config.spec;
        let Role { mut container, mut pod, update_strategy } = match self {
            Self::Agent => roles::agent(spec, gpu_operator),
            Self::Mps => roles::mps(spec),
            Self::Standby => roles::standby(spec, gpu_operator),
        };
        let (mut template_metadata, has_driver) = (json!({}), !matches!(self, Self::Standby));
        if has_driver {
            add_driver(spec, gpu_operator, &mut template_metadata, &mut pod, &mut container);
        } else {
            let mut selector = spec.node_selector.clone();
            selector.extend(spec.dra.node_selector.clone());
            extend(&mut pod, json!({ "nodeSelector": selector, "affinity": only_during_driver_upgrades() }));
        }
        if let Some(kind) = &spec.se_linux_type {
            // Files take their writer's level, and only those at s0 are open to every container.
            container["securityContext"]["seLinuxOptions"] = json!({ "type": kind, "level": "s0" });
        }
        let pull_secrets: Vec<_> =
            installation.image_pull_secrets.iter().map(|name| json!({ "name": name })).collect();
        let mut shared_container = json!({
            "image": installation.image,
            "imagePullPolicy": installation.image_pull_policy,
            "command": ["aliquot-node"],
            // The NVIDIA runtime answers these with NVML and the MPS programs, which are not in the image.
            "env": [
                { "name": "NVIDIA_VISIBLE_DEVICES", "value": if has_driver { "all" } else { "void" } },
                { "name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility" },
                { "name": "NODE_NAME", "valueFrom": { "fieldRef": { "fieldPath": "spec.nodeName" } } },
            ],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        if !matches!(self, Self::Mps) {
            // With a heap or a cache of freed memory for each worker thread, the agent's memory would creep up.
            let tunables = "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0";
            append(&mut shared_container["env"], [json!({ "name": "GLIBC_TUNABLES", "value": tunables })]);
        }
        extend(&mut shared_container, container);
        extend(
            &mut pod,
            json!({
                "containers": [shared_container],
                "serviceAccountName": if has_driver { self } else { Self::Agent }.name(),
                "priorityClassName": "system-node-critical",
                "tolerations": spec.tolerations,
                "imagePullSecrets": pull_secrets,
                // NVML and MPS name processes by their PIDs on the node.
                "hostPID": true,
            }),
        );
        let selector = json!({ "app.kubernetes.io/name": self.name() });
        let labels = json!({ "app.kubernetes.io/name": self.name(), "app.kubernetes.io/part-of": "aliquot" });
        template_metadata["labels"] = labels.clone();
        json!({
            "metadata": { "labels": labels, "ownerReferences": [config.controller_owner_ref(&())] },
            "spec": {
                "selector": { "matchLabels": selector },
                "updateStrategy": update_strategy,
                "template": { "metadata": template_metadata, "spec": pod },
            },
        })
    }
}

/// Gives a daemon the driver's files, and keeps it to the nodes where it may hold them.
fn add_driver(
    spec: &ConfigSpec,
    gpu_operator: GpuOperator,
    metadata: &mut Value,
    pod: &mut Value,
    container: &mut Value,
) {
    if gpu_operator.uses_nri {
        let key = format!("nvidia.cdi.k8s.io/container.{}", container["name"].as_str().unwrap_or_default());
        metadata["annotations"][key] = "management.nvidia.com/gpu=all".into();
    }
    if spec.device_list_strategy == DeviceListStrategy::VolumeMounts {
        let path = format!("{}/all", DeviceListStrategy::MOUNT_FOLDER);
        append(
            &mut container["volumeMounts"],
            [json!({ "name": "gpus", "mountPath": path, "readOnly": true })],
        );
        append(&mut pod["volumes"], [json!({ "name": "gpus", "hostPath": { "path": "/dev/null" } })]);
    }
    extend(
        pod,
        json!({
            "nodeSelector": node_selector(spec, gpu_operator),
            "runtimeClassName": spec.runtime_class().filter(|_| !gpu_operator.uses_nri),
            "affinity": away_from_driver_upgrades(),
        }),
    );
}

/// The driver manager waits only for pods that select on its client label. The label is used only if every selected
/// node has it, because it would keep the daemons off the others.
fn node_selector(spec: &ConfigSpec, gpu_operator: GpuOperator) -> BTreeMap<String, String> {
    let mut selector = spec.node_selector.clone();
    if gpu_operator.labels_clients && selector.get(PRESENT_LABEL).is_some_and(|present| present == "true") {
        selector.insert(driver_upgrade::CLIENT_LABEL.into(), "true".into());
    }
    selector
}

/// The daemons hold the driver open, so they leave a node once its driver has to unload. No label is required.
fn away_from_driver_upgrades() -> Value {
    use driver_upgrade::{PAUSED, PAUSED_LABELS, STATE_LABEL, harmless_states};
    let states = [
        json!({ "key": STATE_LABEL, "operator": "DoesNotExist" }),
        json!({ "key": STATE_LABEL, "operator": "In", "values": harmless_states().collect::<Vec<_>>() }),
    ];
    let [client, plugin] =
        PAUSED_LABELS.map(|key| json!({ "key": key, "operator": "NotIn", "values": [PAUSED] }));
    on_nodes_matching(&states.map(|state| json!([state, client, plugin])))
}

/// Exactly the nodes that [`away_from_driver_upgrades`] leaves out.
fn only_during_driver_upgrades() -> Value {
    use driver_upgrade::{PAUSED, PAUSED_LABELS, STATE_LABEL, harmless_states};
    let state = json!([
        { "key": STATE_LABEL, "operator": "Exists" },
        { "key": STATE_LABEL, "operator": "NotIn", "values": harmless_states().collect::<Vec<_>>() },
    ]);
    let [client, plugin] =
        PAUSED_LABELS.map(|key| json!([{ "key": key, "operator": "In", "values": [PAUSED] }]));
    on_nodes_matching(&[state, client, plugin])
}

/// A node must match all expressions of any one list.
fn on_nodes_matching(lists: &[Value]) -> Value {
    let terms: Value = lists.iter().map(|expressions| json!({ "matchExpressions": expressions })).collect();
    json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } } })
}

/// Adds the fields that have a value.
fn extend(object: &mut Value, fields: Value) {
    if let (Value::Object(object), Value::Object(fields)) = (object, fields) {
        object.extend(fields.into_iter().filter(|(_, value)| !value.is_null()));
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::PodSpec};

    use super::*;

    fn pod(daemon: Daemon, mut spec: Value) -> PodSpec {
        spec["nodeSelector"] = json!({ "gpu": "yes" });
        let mut config = GpuFractioningConfig::new("default", serde_json::from_value(spec).unwrap());
        config.metadata.uid = Some("uid".into());
        let installation = Installation {
            namespace: "aliquot".into(),
            image: "image".into(),
            image_pull_policy: "Never".into(),
            image_pull_secrets: vec![],
        };
        let daemon_set: DaemonSet =
            serde_json::from_value(daemon.manifest(&config, &installation, GpuOperator::default())).unwrap();
        daemon_set.spec.unwrap().template.spec.unwrap()
    }

    #[test]
    fn the_runtime_class_is_nvidia_when_absent_and_none_when_empty() {
        assert_eq!(pod(Daemon::Agent, json!({})).runtime_class_name.as_deref(), Some("nvidia"));
        assert_eq!(pod(Daemon::Mps, json!({ "runtimeClassName": "" })).runtime_class_name, None);
    }

    #[test]
    fn an_unusual_nri_socket_is_reached_through_its_folder() {
        let pod =
            pod(Daemon::Agent, json!({ "fractioningAgent": { "nriSocketPath": "/var/snap/run/my.sock" } }));
        let volume = pod.volumes.unwrap().into_iter().find(|volume| volume.name == "nri").unwrap();
        assert_eq!(volume.host_path.unwrap().path, "/var/snap/run");
        assert!(pod.containers[0].args.as_ref().unwrap().contains(&"--nri-socket=/run/nri/my.sock".into()));
    }

    #[test]
    fn the_agent_is_told_of_unbooked_containers_only_under_deny() {
        let flags = |agent| {
            let pod = pod(Daemon::Agent, json!({ "fractioningAgent": agent }));
            let args = pod.containers[0].args.clone().unwrap();
            args.into_iter().filter(|arg| arg.starts_with("--unbooked")).collect::<Vec<_>>()
        };
        assert_eq!(flags(json!({ "unbookedExemptNamespaces": ["a"] })), [""; 0]);
        assert_eq!(
            flags(json!({ "unbookedContainers": "Deny", "unbookedExemptNamespaces": ["a", "b"] })),
            ["--unbooked-containers=Deny", "--unbooked-exempt-namespaces=a,b"]
        );
    }

    #[test]
    fn both_daemons_have_what_the_usual_policies_and_quotas_demand() {
        for daemon in [Daemon::Agent, Daemon::Mps] {
            let pod = json!(pod(daemon, json!({})));
            for figure in ["/requests/cpu", "/requests/memory", "/limits/cpu", "/limits/memory"] {
                assert!(pod["containers"][0]["resources"].pointer(figure).is_some(), "{figure}");
            }
            let mut scratch = pod["volumes"].as_array().unwrap().iter().filter_map(|v| v.get("emptyDir"));
            assert!(scratch.all(|volume| volume["sizeLimit"].is_string()));
        }
    }

    #[test]
    fn the_mps_pod_outlives_its_graceful_stop() {
        let pod = pod(Daemon::Mps, json!({ "mpsDaemon": { "gracefulStopDelay": "1m30s" } }));
        assert_eq!(pod.termination_grace_period_seconds, Some(105));
    }
}
