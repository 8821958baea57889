//! The parts in which the DaemonSets differ.

use aliquot_crds::config::{ConfigSpec, DeviceListStrategy, DraConfig, MetricsConfig, UnbookedContainers};
use serde_json::{Value, json};

use super::gpu_operator::GpuOperator;

const MPS_FOLDER: &str = "/run/aliquot-mps";
const CGROUP_MOUNT: &str = "/run/node-cgroups";
const PLUGIN_MOUNT: &str = "/run/kubelet-plugins";
const CDI_MOUNT: &str = "/run/cdi";
const MPS_READINESS_PORT: u16 = 8094;

pub(super) struct Role {
    pub(super) container: Value,
    pub(super) pod: Value,
    pub(super) update_strategy: Value,
}

pub(super) fn agent(spec: &ConfigSpec, gpu_operator: GpuOperator) -> Role {
    let agent = &spec.fractioning_agent;
    // The runtime makes a new socket each time it starts, so the folder is what must be mounted.
    let (nri_folder, nri_socket) = agent.nri_socket_path.rsplit_once('/').unwrap_or_default();
    let state_folder = &agent.state_folder;
    let mut container = json!({
        "name": "agent",
        "args": [
            "agent",
            format!("--state-folder={state_folder}"),
            format!("--mps-folder={MPS_FOLDER}"),
            format!("--cgroup-folder={CGROUP_MOUNT}"),
            format!("--nri-socket=/run/nri/{nri_socket}"),
            format!("--annotation-prefix={}", agent.prefix()),
            format!("--fail-open={}", agent.fail_open),
            format!("--retry-interval={}", agent.retry_interval.as_str()),
            format!("--stable-threshold={}", agent.stable_threshold.as_str()),
            format!("--max-retries={}", agent.max_retries),
            format!("--readiness-port={}", agent.readiness_port),
            format!("--cdi-devices={}", gpu_operator.uses_nri),
            format!("--log-level={}", agent.log_level),
            format!("--log-format={}", spec.log_format),
        ],
        "ports": [{ "name": "status", "containerPort": agent.readiness_port }],
        "readinessProbe": probe("/readyz", agent.readiness_port, 3),
        // It answers while it waits for NRI, which can take a whole grace period.
        "livenessProbe": probe("/healthz", agent.readiness_port, 20),
        "resources": agent.resources.as_ref().map_or_else(|| default_resources("2Gi"), |own| json!(own)),
        // To end tenants' GPU processes, for the driver to accept a memory limit, and to resize a running time slice.
        "securityContext": root_with(&["KILL", "SYS_ADMIN", "SYS_PTRACE"]),
        "volumeMounts": [
            { "name": "state", "mountPath": state_folder },
            { "name": "mps", "mountPath": MPS_FOLDER },
            { "name": "cgroups", "mountPath": CGROUP_MOUNT, "readOnly": true },
            // During the proof, the guard reads its limit from here.
            { "name": "trial", "mountPath": "/run/aliquot" },
            { "name": "nri", "mountPath": "/run/nri", "readOnly": true },
        ],
    });
    let mut volumes = vec![
        host_folder("state", state_folder),
        host_folder("mps", MPS_FOLDER),
        host_folder("nri", nri_folder),
        host_folder("cgroups", "/sys/fs/cgroup"),
        scratch_folder("trial"),
    ];
    append(&mut container["args"], optional_flags(spec));
    // Under the runtime's default profile it could not signal or trace a privileged tenant.
    container["securityContext"]["appArmorProfile"] = json!({ "type": "Unconfined" });
    if let Some(metrics) = spec.metrics_agent.as_ref().filter(|metrics| metrics.enabled) {
        add_metrics(&mut container, metrics);
        volumes.extend(metrics.volumes.iter().cloned());
    }
    if spec.dra.enabled {
        add_dra(&mut container, &mut volumes, &spec.dra);
    }
    // The new agent starts beside the old one and takes over from it, so the runtime is never without one.
    let update_strategy =
        json!({ "type": "RollingUpdate", "rollingUpdate": { "maxUnavailable": 0, "maxSurge": "10%" } });
    Role { container, pod: json!({ "volumes": volumes }), update_strategy }
}

pub(super) fn standby(spec: &ConfigSpec, gpu_operator: GpuOperator) -> Role {
    let mut role = agent(spec, gpu_operator);
    append(&mut role.container["args"], ["--standby"]);
    // A standby agent never passes the usual readiness probe, and a pod that is never ready would block each rollout.
    role.container["readinessProbe"] = role.container["livenessProbe"].clone();
    role
}

fn add_dra(container: &mut Value, volumes: &mut Vec<Value>, dra: &DraConfig) {
    append(
        &mut container["args"],
        [
            format!("--plugin-folder={PLUGIN_MOUNT}"),
            format!("--cdi-folder={CDI_MOUNT}"),
            format!("--device-kind={}", dra.device_kind),
        ],
    );
    append(
        &mut container["volumeMounts"],
        [
            json!({ "name": "plugins", "mountPath": PLUGIN_MOUNT }),
            json!({ "name": "cdi", "mountPath": CDI_MOUNT }),
        ],
    );
    // The kubelet makes this folder. If it is missing, the path is wrong, and the pod's Events say so.
    let plugins = format!("{}/plugins_registry", dra.kubelet_folder.trim_end_matches('/'));
    volumes.push(json!({ "name": "plugins", "hostPath": { "path": plugins, "type": "Directory" } }));
    volumes.push(host_folder("cdi", "/var/run/cdi"));
}

/// The defaults need no flags, so that an older agent still starts.
fn optional_flags(spec: &ConfigSpec) -> Vec<String> {
    let (agent, mut flags) = (&spec.fractioning_agent, vec![]);
    if agent.unbooked_containers == UnbookedContainers::Deny {
        flags.push(format!("--unbooked-containers={}", agent.unbooked_containers));
        flags.push(format!("--unbooked-exempt-namespaces={}", agent.unbooked_exempt_namespaces.join(",")));
    }
    if spec.device_list_strategy == DeviceListStrategy::VolumeMounts {
        flags.push("--device-mounts".into());
    }
    flags.extend(agent.se_linux_file_label.iter().map(|label| format!("--selinux-file-label={label}")));
    flags
}

fn add_metrics(container: &mut Value, metrics: &MetricsConfig) {
    let names = &metrics.metric_names;
    let flags = [
        ("metrics-address", &metrics.address),
        ("metrics-path", &metrics.path),
        ("memory-metric", &names.gpu_memory_used_bytes),
        ("utilization-metric", &names.gpu_sm_utilization_percent),
        ("normalized-utilization-metric", &names.gpu_sm_utilization_percent_normalized),
    ];
    let given = flags.iter().filter(|(_, value)| !value.is_empty());
    append(&mut container["args"], given.map(|(flag, value)| format!("--{flag}={value}")));
    append(
        &mut container["ports"],
        metrics.port().map(|port| json!({ "name": "metrics", "containerPort": port })),
    );
    append(&mut container["volumeMounts"], metrics.volume_mounts.clone());
}

pub(super) fn append(list: &mut Value, items: impl IntoIterator<Item = impl Into<Value>>) {
    if let Value::Array(list) = list {
        list.extend(items.into_iter().map(Into::into));
    }
}

pub(super) fn mps(spec: &ConfigSpec) -> Role {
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
            format!("--log-format={}", spec.log_format),
        ],
        "readinessProbe": probe("/readyz", MPS_READINESS_PORT, 3),
        "resources": mps.resources.as_ref().map_or_else(|| default_resources("8Gi"), |own| json!(own)),
        "securityContext": root_with(&[]),
        "volumeMounts": [{ "name": "mps", "mountPath": MPS_FOLDER }, { "name": "tmp", "mountPath": "/tmp" }],
    });
    let pod = json!({
        "volumes": [host_folder("mps", MPS_FOLDER), scratch_folder("tmp")],
        "automountServiceAccountToken": false,
        "terminationGracePeriodSeconds": mps.graceful_stop_delay.duration().as_secs() + 15,
    });
    // Replacing this pod ends the CUDA context of every sm-sharing container on its node, so the node controller
    // chooses the moment.
    Role { container, pod, update_strategy: json!({ "type": "OnDelete" }) }
}

/// The limits are far above what the daemon uses. They are there for the policies and quotas that demand limits.
fn default_resources(memory_limit: &str) -> Value {
    json!({ "requests": { "cpu": "10m", "memory": "64Mi" }, "limits": { "cpu": "2", "memory": memory_limit } })
}

fn root_with(capabilities: &[&str]) -> Value {
    json!({
        "runAsUser": 0,
        "readOnlyRootFilesystem": true,
        "allowPrivilegeEscalation": false,
        "seccompProfile": { "type": "RuntimeDefault" },
        "capabilities": { "drop": ["ALL"], "add": capabilities },
    })
}

/// The failure threshold is left at its default of three.
fn probe(path: &str, port: u16, period_seconds: u32) -> Value {
    json!({ "httpGet": { "path": path, "port": port }, "periodSeconds": period_seconds, "timeoutSeconds": 3 })
}

fn host_folder(name: &str, path: &str) -> Value {
    json!({ "name": name, "hostPath": { "path": path, "type": "DirectoryOrCreate" } })
}

fn scratch_folder(name: &str) -> Value {
    json!({ "name": name, "emptyDir": { "sizeLimit": "256Mi" } })
}
