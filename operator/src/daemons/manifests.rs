//! The DaemonSets that a config asks for.

use aliquot_crds::{GpuFractioningConfig, config::ConfigSpec};
use kube::Resource;
use serde_json::{Value, json};

/// Grants, and the guard that containers map. It is not under /run, which is often mounted `noexec`.
const STATE_FOLDER: &str = "/var/lib/aliquot";
const MPS_FOLDER: &str = "/run/aliquot-mps";
const CGROUP_MOUNT: &str = "/run/node-cgroups";
const MPS_READINESS_PORT: u16 = 8094;

/// What the chart knows and the config object does not.
#[derive(clap::Args)]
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
}

impl Daemon {
    /// The name of the DaemonSet and of its service account.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Agent => "aliquot-agent",
            Self::Mps => "aliquot-mps",
        }
    }

    pub(crate) fn label_selector(self) -> String {
        format!("app.kubernetes.io/name={}", self.name())
    }

    pub(super) fn manifest(self, config: &GpuFractioningConfig, installation: &Installation) -> Value {
        let (Role { container, mut pod, update_strategy }, spec) = (self.role(&config.spec), &config.spec);
        let pull_secrets: Vec<_> =
            installation.image_pull_secrets.iter().map(|name| json!({ "name": name })).collect();
        let mut shared_container = json!({
            "image": installation.image,
            "imagePullPolicy": installation.image_pull_policy,
            "command": ["aliquot-node"],
            // The NVIDIA runtime answers these with NVML and the MPS programs, which are not in the image.
            "env": [
                { "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" },
                { "name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility" },
                { "name": "NODE_NAME", "valueFrom": { "fieldRef": { "fieldPath": "spec.nodeName" } } },
            ],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        extend(&mut shared_container, container);
        extend(
            &mut pod,
            json!({
                "containers": [shared_container],
                "serviceAccountName": self.name(),
                "priorityClassName": "system-node-critical",
                "nodeSelector": spec.node_selector,
                "tolerations": spec.tolerations,
                "runtimeClassName": spec.runtime_class(),
                "imagePullSecrets": pull_secrets,
                // NVML and MPS name processes by their PIDs on the node.
                "hostPID": true,
            }),
        );
        let selector = json!({ "app.kubernetes.io/name": self.name() });
        let labels = json!({ "app.kubernetes.io/name": self.name(), "app.kubernetes.io/part-of": "aliquot" });
        json!({
            "metadata": { "labels": labels, "ownerReferences": [config.controller_owner_ref(&())] },
            "spec": {
                "selector": { "matchLabels": selector },
                "updateStrategy": update_strategy,
                "template": { "metadata": { "labels": labels }, "spec": pod },
            },
        })
    }

    fn role(self, spec: &ConfigSpec) -> Role {
        match self {
            Self::Agent => agent(spec),
            Self::Mps => mps(spec),
        }
    }
}

/// The parts in which the two DaemonSets differ.
struct Role {
    container: Value,
    pod: Value,
    update_strategy: Value,
}

fn agent(spec: &ConfigSpec) -> Role {
    let agent = &spec.fractioning_agent;
    // The runtime makes a new socket each time it starts, so the folder is what must be mounted.
    let (nri_folder, nri_socket) = agent.nri_socket_path.rsplit_once('/').unwrap_or_default();
    let container = json!({
        "name": "agent",
        "args": [
            "agent",
            format!("--state-folder={STATE_FOLDER}"),
            format!("--mps-folder={MPS_FOLDER}"),
            format!("--cgroup-folder={CGROUP_MOUNT}"),
            format!("--nri-socket=/run/nri/{nri_socket}"),
            format!("--annotation-prefix={}", agent.prefix()),
            format!("--fail-open={}", agent.fail_open),
            format!("--retry-interval={}", agent.retry_interval.as_str()),
            format!("--stable-threshold={}", agent.stable_threshold.as_str()),
            format!("--max-retries={}", agent.max_retries),
            format!("--readiness-port={}", agent.readiness_port),
            format!("--log-level={}", agent.log_level),
        ],
        "readinessProbe": readiness_probe(agent.readiness_port),
        "resources": { "requests": { "cpu": "10m", "memory": "64Mi" } },
        // To end tenants' GPU processes, for the driver to accept a memory limit, and to resize a running time slice.
        "securityContext": root_with(&["KILL", "SYS_ADMIN", "SYS_PTRACE"]),
        "volumeMounts": [
            { "name": "state", "mountPath": STATE_FOLDER },
            { "name": "mps", "mountPath": MPS_FOLDER },
            { "name": "cgroups", "mountPath": CGROUP_MOUNT, "readOnly": true },
            // The guard that the agent puts on trial looks here for its limit.
            { "name": "trial", "mountPath": "/run/aliquot" },
            { "name": "nri", "mountPath": "/run/nri", "readOnly": true },
        ],
    });
    let volumes = [
        host_folder("state", STATE_FOLDER),
        host_folder("mps", MPS_FOLDER),
        host_folder("nri", nri_folder),
        host_folder("cgroups", "/sys/fs/cgroup"),
        json!({ "name": "trial", "emptyDir": {} }),
    ];
    Role {
        container,
        pod: json!({ "volumes": volumes }),
        update_strategy: json!({ "type": "RollingUpdate" }),
    }
}

fn mps(spec: &ConfigSpec) -> Role {
    let mps = &spec.mps_daemon;
    let container = json!({
        "name": "mps",
        "args": [
            "mps",
            format!("--mps-folder={MPS_FOLDER}"),
            format!("--retry-interval={}", mps.backoff.as_str()),
            format!("--stable-threshold={}", mps.stable_threshold.as_str()),
            format!("--max-retries={}", mps.max_retries),
            format!("--graceful-stop-delay={}", mps.graceful_stop_delay.as_str()),
            format!("--probe-interval={}", mps.probe_interval.as_str()),
            format!("--probe-timeout={}", mps.probe_timeout.as_str()),
            format!("--audit-log={}", mps.audit_log),
            format!("--readiness-port={MPS_READINESS_PORT}"),
            format!("--log-level={}", mps.log_level),
        ],
        "readinessProbe": readiness_probe(MPS_READINESS_PORT),
        "resources": mps.resources,
        "securityContext": root_with(&[]),
        "volumeMounts": [{ "name": "mps", "mountPath": MPS_FOLDER }, { "name": "tmp", "mountPath": "/tmp" }],
    });
    let pod = json!({
        "volumes": [host_folder("mps", MPS_FOLDER), { "name": "tmp", "emptyDir": {} }],
        "automountServiceAccountToken": false,
        "terminationGracePeriodSeconds": mps.graceful_stop_delay.duration().as_secs() + 15,
    });
    // Replacing this pod ends the CUDA context of every sm-sharing container on its node, so the node controller
    // chooses the moment.
    Role { container, pod, update_strategy: json!({ "type": "OnDelete" }) }
}

fn root_with(capabilities: &[&str]) -> Value {
    json!({
        "runAsUser": 0,
        "readOnlyRootFilesystem": true,
        "allowPrivilegeEscalation": false,
        "capabilities": { "drop": ["ALL"], "add": capabilities },
    })
}

fn readiness_probe(port: u16) -> Value {
    json!({ "httpGet": { "path": "/readyz", "port": port }, "periodSeconds": 5, "timeoutSeconds": 3 })
}

fn host_folder(name: &str, path: &str) -> Value {
    json!({ "name": name, "hostPath": { "path": path, "type": "DirectoryOrCreate" } })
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
        let daemon_set: DaemonSet = serde_json::from_value(daemon.manifest(&config, &installation)).unwrap();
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
    fn the_mps_pod_outlives_its_graceful_stop() {
        let pod = pod(Daemon::Mps, json!({ "mpsDaemon": { "gracefulStopDelay": "1m30s" } }));
        assert_eq!(pod.termination_grace_period_seconds, Some(105));
    }
}
