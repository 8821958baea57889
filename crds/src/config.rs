//! `GpuFractioningConfig`: the cluster's one configuration object, with the schema of NVIDIA's operator.

#![allow(unreachable_pub, reason = "the KubeSchema derive nests a copy of the struct")]

use std::{borrow::Cow, collections::BTreeMap, fmt};

use k8s_openapi::{
    api::core::v1::{ResourceRequirements, Toleration},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{CustomResource, KubeSchema};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::{
    annotations::DEFAULT_PREFIX,
    gpu_node::{BackendChoice, Response},
};

pub const NAME: &str = "default";
pub const AGENT_READY: &str = "FractiondReady";
pub const MPS_READY: &str = "MpsdReady";

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "gpu-fractioning.kai.scheduler",
    version = "v1alpha1",
    kind = "GpuFractioningConfig",
    doc = "Which nodes share their GPUs, and how the node daemons run there.",
    status = "ConfigStatus",
    category = "aliquot",
    validation = Rule::new("self.metadata.name == 'default'").message("the object must be named 'default'"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].reason"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].message"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct ConfigSpec {
    /// The labels of the nodes that run the daemons. To change it, delete the object and create it again.
    #[x_kube(validation = Rule::new("self == oldSelf").message("nodeSelector is immutable"))]
    pub node_selector: BTreeMap<String, String>,
    /// The daemons' tolerations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// The runtime class that gives the daemons the driver's files. Absent means nvidia; empty means none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime_class_name: Option<String>,
    #[serde(default)]
    pub fractioning_agent: AgentConfig,
    #[serde(default)]
    pub mps_daemon: MpsConfig,
    #[serde(default)]
    pub compute: ComputeConfig,
    /// Kept for objects written for NVIDIA's operator. It has no effect.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics_agent: Option<AnyObject>,
}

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
    pub log_level: LogLevel,
    /// The longest wait between attempts to connect to NRI.
    pub retry_interval: GoDuration,
    /// How long a connection must last to reset the count of attempts.
    pub stable_threshold: GoDuration,
    /// The failed attempts in a row after which the agent exits. 0 means no limit.
    pub max_retries: u32,
    /// The port of the agent's readiness endpoint.
    #[schemars(range(min = 1))]
    pub readiness_port: u16,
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
    pub max_retries: u32,
    /// How often MPS is checked while a container needs it.
    pub probe_interval: GoDuration,
    /// How long a check may take. MPS is restarted after two failures in a row.
    pub probe_timeout: GoDuration,
    /// Have MPS log its memory accounting, on driver r615 and later.
    pub audit_log: bool,
    /// The supervisor's resources. MPS takes about 50Mi of memory for each GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
}

/// Compute shares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ComputeConfig {
    /// Give a container that asks for no share the part of its GPU that its memory request is.
    pub share_from_memory: bool,
    /// Refuse a container whose share cannot be given in full, rather than run it on less.
    pub strict: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConfigStatus {
    /// The generation that the conditions describe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready`, and one condition for each DaemonSet: `FractiondReady` and `MpsdReady`.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

impl ConfigSpec {
    pub fn runtime_class(&self) -> Option<&str> {
        Some(self.runtime_class_name.as_deref().unwrap_or("nvidia")).filter(|name| !name.is_empty())
    }

    pub fn selects(&self, node_labels: &BTreeMap<String, String>) -> bool {
        self.node_selector.iter().all(|(key, value)| node_labels.get(key) == Some(value))
    }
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
            cri_socket_path: None,
            retroactive_enforcement: true,
            backend: BackendChoice::Auto,
            watchdog: Response::Enforce,
            eviction: Response::Enforce,
            log_level: LogLevel::Info,
            retry_interval: GoDuration("5s".into()),
            stable_threshold: GoDuration("5m".into()),
            max_retries: 0,
            readiness_port: 8093,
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

/// The least severe messages to log.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Debug,
    Info,
    Warn,
    Error,
}

impl fmt::Display for LogLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A duration as Go writes it, such as `90s` or `1m30s`. The schema has checked its form.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GoDuration(String);

impl GoDuration {
    pub fn parse(text: &str) -> Result<std::time::Duration, kube::core::duration::ParseError> {
        text.parse::<kube::core::Duration>().map(Into::into)
    }

    pub fn duration(&self) -> std::time::Duration {
        Self::parse(&self.0).unwrap_or_default()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl JsonSchema for GoDuration {
    fn schema_name() -> Cow<'static, str> {
        "GoDuration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "pattern": r"^(0|([0-9]{1,6}(\.[0-9]+)?(ns|us|µs|ms|s|m|h))+)$" })
    }
}

/// An object that the API server stores whole, unchecked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AnyObject(serde_json::Value);

impl JsonSchema for AnyObject {
    fn schema_name() -> Cow<'static, str> {
        "AnyObject".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true })
    }
}
