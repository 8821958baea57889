//! What an agent answers at `/usage`: live figures, which are never written to a custom resource.

use serde::{Deserialize, Serialize};

use crate::{GpuUuid, Mebibytes, Share};

pub const PATH: &str = "/usage";
/// The name of the agent's port that serves it.
pub const PORT_NAME: &str = "status";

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
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerUsage {
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    pub container: String,
    pub gpu: GpuUuid,
    pub gpu_index: u32,
    pub request: Mebibytes,
    pub limit: Mebibytes,
    pub share: Option<Share>,
    pub used: Option<Mebibytes>,
    /// The most that a sample has shown since the container or the agent started.
    pub peak: Mebibytes,
    /// In percent of the GPU's time. Under MPS the driver does not tell.
    pub utilization: Option<u32>,
}
