//! The settings of the agent's metrics.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::LogLevel;

/// The agent's Prometheus endpoint.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MetricsConfig {
    /// Serve metrics.
    pub enabled: bool,
    /// Kept for objects written for NVIDIA's operator. The agent serves the metrics, at its own log level.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_level: Option<LogLevel>,
    /// Where to listen, as HOST:PORT or :PORT.
    #[schemars(pattern(r"^(\[[0-9a-fA-F:]+\]|[0-9.]*):[0-9]{1,5}$"))]
    pub address: String,
    /// The path of the metrics.
    #[schemars(pattern("^/[A-Za-z0-9_./-]*$"))]
    pub path: String,
    /// Volumes to add to the agent's pod.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "objects")]
    pub volumes: Vec<Value>,
    /// Where the agent mounts them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "objects")]
    pub volume_mounts: Vec<Value>,
    pub metric_names: MetricNames,
}

/// Other names for the three per-pod metrics. An empty one means the default.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MetricNames {
    /// For the memory in use.
    #[schemars(pattern("^([a-zA-Z_:][a-zA-Z0-9_:]*)?$"))]
    pub gpu_memory_used_bytes: String,
    /// For the SM utilization.
    #[schemars(pattern("^([a-zA-Z_:][a-zA-Z0-9_:]*)?$"))]
    pub gpu_sm_utilization_percent: String,
    /// For the SM utilization over the pod's part of the GPU.
    #[schemars(pattern("^([a-zA-Z_:][a-zA-Z0-9_:]*)?$"))]
    pub gpu_sm_utilization_percent_normalized: String,
}

impl Default for MetricsConfig {
    fn default() -> Self {
        Self {
            enabled: false,
            log_level: None,
            address: ":2112".into(),
            path: "/metrics".into(),
            volumes: vec![],
            volume_mounts: vec![],
            metric_names: MetricNames::default(),
        }
    }
}

impl MetricsConfig {
    pub fn port(&self) -> Option<u16> {
        self.address.rsplit_once(':')?.1.parse().ok().filter(|&port| port > 0)
    }
}

/// An earlier schema let anything be stored here, and that must not make the whole object unreadable.
pub(super) fn if_readable<'de, D: Deserializer<'de>>(stored: D) -> Result<Option<MetricsConfig>, D::Error> {
    Value::deserialize(stored).map(|value| serde_json::from_value(value).ok())
}

fn objects(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "array", "items": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } })
}
