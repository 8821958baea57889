//! The settings of the two node daemons.

use k8s_openapi::api::core::v1::ResourceRequirements;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{GoDuration, LogLevel, UnbookedContainers};
use crate::{
    Reclaim,
    annotations::DEFAULT_PREFIX,
    gpu_node::{BackendChoice, HealthResponse, Response},
};

/// The node agent, which adjusts fractional containers as they are created.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentConfig {
    /// What precedes the container's name in an annotation key. KAI knows only the default.
    pub annotation_prefix: String,
    /// Start a container whose annotations are invalid. With a bad memory value it then has no limit.
    pub fail_open: bool,
    /// The container runtime's NRI socket on the node.
    #[schemars(pattern("^(/[^/]+){2,}$"))]
    pub nri_socket_path: String,
    /// The node's folder for grants, the guard and the hook. It must not be mounted noexec.
    #[schemars(pattern("^(/[^/]+){2,}$"))]
    pub state_folder: String,
    /// The SELinux label to give that folder, so that containers may use their files in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub se_linux_file_label: Option<String>,
    /// Kept for objects written for NVIDIA's operator. The agent needs no CRI socket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cri_socket_path: Option<String>,
    /// Stop a fractional container that started without its limit. If false, only report it.
    pub retroactive_enforcement: bool,
    /// The back end to use. The label aliquot.dev/backend overrides it on a node.
    pub backend: BackendChoice,
    /// What to do about a container that NVML shows above its limit. The label aliquot.dev/watchdog overrides it.
    pub watchdog: Response,
    /// What to do about bursters when a request cannot be met. The label aliquot.dev/eviction overrides it.
    pub eviction: Response,
    /// What happens to the burst of a container whose annotations do not say: Evict, or Spill to host memory.
    pub reclaim: Reclaim,
    /// What to do about a sick GPU. The label aliquot.dev/health overrides it.
    pub health: HealthResponse,
    /// Deny hides the GPUs from containers with no fraction whose `NVIDIA_VISIBLE_DEVICES` would be all.
    pub unbooked_containers: UnbookedContainers,
    /// The namespaces that Deny leaves alone. The agent's own is always exempt.
    #[schemars(inner(pattern("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")))]
    pub unbooked_exempt_namespaces: Vec<String>,
    pub log_level: LogLevel,
    /// The longest wait between attempts to connect to NRI.
    pub retry_interval: GoDuration,
    /// How long a connection must last to reset the count of attempts.
    pub stable_threshold: GoDuration,
    /// The failed attempts in a row after which the agent exits. 0 means no limit.
    #[schemars(range(max = u32::MAX))]
    pub max_retries: u32,
    /// The port of the agent's readiness endpoint.
    #[schemars(range(min = 1))]
    pub readiness_port: u16,
    /// The agent's resources, in place of the default ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
}

/// The supervisor of MPS, which sm-sharing containers run under.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MpsConfig {
    /// Run the supervisor. If false, sm-sharing containers are refused.
    pub enabled: bool,
    pub log_level: LogLevel,
    /// The longest wait before MPS is started again.
    pub backoff: GoDuration,
    /// How long MPS must run to reset the count of restarts.
    pub stable_threshold: GoDuration,
    /// How long MPS waits for its clients when it is stopped.
    pub graceful_stop_delay: GoDuration,
    /// The restarts in a row after which the supervisor exits. 0 means no limit.
    #[schemars(range(max = u32::MAX))]
    pub max_retries: u32,
    /// How often MPS is checked while a container needs it.
    pub probe_interval: GoDuration,
    /// How long a check may take. MPS is restarted after two failures in a row.
    pub probe_timeout: GoDuration,
    /// Have MPS log its memory accounting, on driver r615 and later.
    pub audit_log: bool,
    /// The supervisor's resources, in place of the default ones. MPS takes about 50Mi of memory for each GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
}

impl AgentConfig {
    /// The annotation prefix. As in NVIDIA's operator, an empty one means the default.
    pub fn prefix(&self) -> &str {
        if self.annotation_prefix.is_empty() { DEFAULT_PREFIX } else { &self.annotation_prefix }
    }
}

impl Default for AgentConfig {
    fn default() -> Self {
        Self {
            annotation_prefix: DEFAULT_PREFIX.into(),
            fail_open: false,
            nri_socket_path: "/var/run/nri/nri.sock".into(),
            // /run is often mounted noexec.
            state_folder: "/var/lib/aliquot".into(),
            se_linux_file_label: None,
            cri_socket_path: None,
            retroactive_enforcement: true,
            backend: BackendChoice::Auto,
            watchdog: Response::Enforce,
            eviction: Response::Enforce,
            reclaim: Reclaim::Evict,
            health: HealthResponse::Report,
            unbooked_containers: UnbookedContainers::Report,
            unbooked_exempt_namespaces: [
                "kube-system",
                "gpu-operator",
                "nvidia-gpu-operator",
                "kai-resource-reservation",
            ]
            .map(String::from)
            .into(),
            log_level: LogLevel::Info,
            retry_interval: GoDuration("5s".into()),
            stable_threshold: GoDuration("5m".into()),
            max_retries: 0,
            readiness_port: 8093,
            resources: None,
        }
    }
}

impl Default for MpsConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            log_level: LogLevel::Info,
            backoff: GoDuration("5s".into()),
            stable_threshold: GoDuration("5m".into()),
            graceful_stop_delay: GoDuration("60s".into()),
            max_retries: 0,
            probe_interval: GoDuration("10s".into()),
            probe_timeout: GoDuration("20s".into()),
            audit_log: false,
            resources: None,
        }
    }
}
