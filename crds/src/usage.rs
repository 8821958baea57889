//! Live figures, which are never stored: what an agent answers at `/usage`, and what a tenant may see of that.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::{GpuUuid, Mebibytes, Options, Share};

pub const PATH: &str = "/usage";
/// The name of the agent's port that serves it.
pub const PORT_NAME: &str = "status";
/// Why a node's figures are missing.
pub const NO_AGENT: &str = "it has no agent";
pub const LATE: &str = "its agent did not answer in time";

/// Leave it empty. The operator fills it in.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "aliquot.dev",
    version = "v1alpha1",
    kind = "GpuUsageReview",
    doc = "Create this as a dry run to get the live figures of its namespace's containers. It is never stored.",
    namespaced
)]
pub struct GpuUsageReviewSpec {
    /// By node: its figures for this namespace, or why it gave none. Absent if the operator did not answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub nodes: Option<Answers>,
}

/// By node. An error says why its figures are missing.
pub type Answers = BTreeMap<String, Result<NodeUsage, String>>;

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true })
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeUsage {
    /// Why all that NVML would say is missing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nvml_error: Option<String>,
    pub gpus: Vec<GpuUsage>,
    /// One entry for each running fractional container on each of its GPUs.
    pub containers: Vec<ContainerUsage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuUsage {
    pub uuid: GpuUuid,
    pub index: u32,
    pub memory: Mebibytes,
    pub booked: Mebibytes,
    pub used: Option<Mebibytes>,
    /// What is in use, and belongs to no process.
    pub unaccounted: Option<Mebibytes>,
    #[serde(default)]
    pub is_sick: bool,
    #[serde(default)]
    pub is_cordoned: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerUsage {
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    pub container: String,
    /// For example `deployment/chat`. Empty while the agent does not know the pod.
    #[serde(default)]
    pub workload: String,
    pub gpu: GpuUuid,
    pub gpu_index: u32,
    pub request: Mebibytes,
    pub limit: Mebibytes,
    pub share: Option<Share>,
    pub used: Option<Mebibytes>,
    /// The most that a sample has shown since the container started.
    pub peak: Mebibytes,
    /// In percent of the GPU's time. Under MPS the driver does not tell.
    pub utilization: Option<u32>,
    /// How long it has not computed. Absent where `utilization` is.
    pub idle_seconds: Option<u64>,
    #[serde(flatten)]
    pub options: Options,
    /// What has moved to host memory, as the container's guard reports it. It is not part of `used`.
    #[serde(default)]
    pub spilled: Mebibytes,
    /// How long it has been paused, for its compute limit or for its neighbours' turns.
    #[serde(default)]
    pub paused_milliseconds: u64,
}
