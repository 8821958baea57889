//! `GpuFractioningConfig`: the cluster's one configuration object, with the schema of NVIDIA's operator.

#![allow(unreachable_pub, reason = "the KubeSchema derive nests a copy of the struct")]

mod daemons;
mod dra;
mod metrics;
mod values;

use std::collections::BTreeMap;

pub use daemons::{AgentConfig, MpsConfig};
pub use dra::DraConfig;
use k8s_openapi::{api::core::v1::Toleration, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{CustomResource, KubeSchema};
pub use metrics::{MetricNames, MetricsConfig};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use values::{DeviceListStrategy, GoDuration, LogFormat, LogLevel, UnbookedContainers};

use crate::condition::{self, DRA_READY};

pub const NAME: &str = "default";
pub const AGENT_READY: &str = "FractiondReady";
pub const MPS_READY: &str = "MpsdReady";

/// The settings of the whole installation.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "gpu-fractioning.kai.scheduler",
    version = "v1alpha1",
    kind = "GpuFractioningConfig",
    doc = "Which nodes share their GPUs, and how the node daemons run there.",
    status = "ConfigStatus",
    shortname = "gpufc",
    category = "aliquot",
    validation = Rule::new("self.metadata.name == 'default'").message("the object must be named 'default'"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].reason"),
    printcolumn(name = "Agents", type_ = "string", json_path = ".status.conditions[?(@.type=='FractiondReady')].reason"),
    printcolumn(name = "MPS", type_ = "string", json_path = ".status.conditions[?(@.type=='MpsdReady')].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Upgrade", type_ = "string", json_path = ".status.conditions[?(@.type=='DriverUpgradeInProgress')].reason", priority = "1"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].message", priority = "1")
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
    /// How containers ask for their GPUs: volume-mounts where NVIDIA's runtime ignores `NVIDIA_VISIBLE_DEVICES`.
    #[serde(default)]
    pub device_list_strategy: DeviceListStrategy,
    /// The daemons' SELinux type, on nodes that enforce SELinux. It must let them act as the host's own programs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub se_linux_type: Option<String>,
    #[serde(default)]
    pub fractioning_agent: AgentConfig,
    #[serde(default)]
    pub mps_daemon: MpsConfig,
    #[serde(default)]
    pub compute: ComputeConfig,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "metrics::if_readable")]
    pub metrics_agent: Option<MetricsConfig>,
    #[serde(default)]
    pub admission: AdmissionConfig,
    #[serde(default)]
    pub dra: DraConfig,
    #[serde(default)]
    pub log_format: LogFormat,
}

/// The checks and changes that the operator makes to fractional pods as they are submitted.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AdmissionConfig {
    /// If false, the API server never calls the operator, and nothing below applies.
    pub enabled: bool,
    /// Keep a fractional container from starting unless the agent has adjusted it.
    pub gate: bool,
    /// The users that may write a devices annotation.
    pub binders: Vec<String>,
}

impl Default for AdmissionConfig {
    fn default() -> Self {
        Self { enabled: true, gate: true, binders: vec!["system:serviceaccount:kai-scheduler:binder".into()] }
    }
}

/// Compute shares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ComputeConfig {
    /// Give a container that asks for no share the part of its GPU that its memory request is.
    pub share_from_memory: bool,
    /// Refuse a container whose share cannot be given in full, rather than run it on less.
    pub strict: bool,
    /// Make time shares floors, and honour the latency class. The label aliquot.dev/compute-guarantees overrides it.
    pub guarantees: bool,
}

/// How the daemons are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConfigStatus {
    /// The generation that the conditions describe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready`, `FractiondReady` and `MpsdReady` for the two DaemonSets, and `DriverUpgradeInProgress`. With DRA,
    /// also `DraReady` and `ExtendedResourceReady`.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

impl GpuFractioningConfig {
    /// Whether the stock scheduler books fractions. `None` until the operator has tried the cluster.
    pub fn uses_dra(&self) -> Option<bool> {
        if !self.spec.dra.enabled {
            return Some(false);
        }
        condition::find(&self.status.as_ref()?.conditions, DRA_READY).map(|ready| ready.status == "True")
    }
}

impl ConfigSpec {
    pub fn runtime_class(&self) -> Option<&str> {
        Some(self.runtime_class_name.as_deref().unwrap_or("nvidia")).filter(|name| !name.is_empty())
    }

    pub fn selects(&self, node_labels: &BTreeMap<String, String>) -> bool {
        self.node_selector.iter().all(|(key, value)| node_labels.get(key) == Some(value))
    }
}
