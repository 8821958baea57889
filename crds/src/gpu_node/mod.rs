//! `GpuNode`: what one node's agent knows. The operator creates it; only that agent writes its status.

mod room;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ComputeMode, GpuUuid, Mebibytes, Options, Reason, Reclaim, Share, condition::Verdict,
    config::ComputeConfig,
};

/// What the MPS server takes of an H100. It is the estimate for any GPU until the agent has measured the server there.
pub const MPS_SERVER_MEMORY: Mebibytes = Mebibytes(66);

/// The one [`Grant::note`] that leaves the `Granted` condition `True`: the lower limit is in force as asked.
pub const LOWERED_LIMIT_NOTE: &str =
    "new allocations are held to the limit; what the container holds above it stays until it frees it";

/// The settings for this node, which the operator takes from the config object and the node's labels.
#[derive(CustomResource, Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "aliquot.dev",
    version = "v1alpha1",
    kind = "GpuNode",
    doc = "The GPUs of the node with the same name, and the fractions granted on them.",
    status = "GpuNodeStatus",
    shortname = "gpun",
    category = "aliquot",
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].reason"
    ),
    printcolumn(name = "Driver", type_ = "string", json_path = ".status.driverVersion"),
    printcolumn(name = "Backend", type_ = "string", json_path = ".status.backend"),
    printcolumn(name = "Booked", type_ = "string", json_path = ".status.booked"),
    printcolumn(name = "Memory", type_ = "string", json_path = ".status.memory"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "MPS",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='MpsReady')].reason",
        priority = "1"
    ),
    printcolumn(name = "Model", type_ = "string", json_path = ".status.gpus[0].model", priority = "1"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].message",
        priority = "1"
    )
)]
#[serde(default, rename_all = "camelCase")]
pub struct GpuNodeSpec {
    pub backend: BackendChoice,
    /// What to do about a container that NVML shows above its limit.
    pub watchdog: Response,
    /// What to do about bursting containers when another cannot get its request.
    pub eviction: Response,
    /// What to do about a fractional container that started without its limit.
    pub retroactive_enforcement: Response,
    pub health: HealthResponse,
    pub compute: ComputeConfig,
    pub mps: MpsSetting,
    pub dra: DraSetting,
    /// What happens to the burst of a container whose annotations do not say.
    pub reclaim: Reclaim,
    pub spill: SpillSetting,
}

/// Whether memory may move to the host. While it is Disabled, spilled memory returns as room allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SpillSetting {
    #[default]
    Enabled,
    Disabled,
}

/// Whether the stock scheduler books the node's GPUs. It may not while NVIDIA's device plugin gives them out too.
/// Once that plugin has been removed, it may as soon as the plugin's pods have ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DraSetting {
    #[default]
    Disabled,
    Enabled,
    DevicePluginPresent,
    DevicePluginRemoved,
}

impl DraSetting {
    pub fn is_enabled(self) -> bool {
        matches!(self, Self::Enabled | Self::DevicePluginRemoved)
    }
}

/// Whether the node takes sm-sharing containers. Outdated means that its MPS pod is to be replaced once none is left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MpsSetting {
    #[default]
    Enabled,
    Outdated,
    Disabled,
}

/// The back end to use. Auto takes Driver where its proof passes, and otherwise Guard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum BackendChoice {
    #[default]
    Auto,
    Driver,
    Guard,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Response {
    #[default]
    Enforce,
    Report,
}

/// What to do about a GPU that is sick or has failed. Cordon also keeps new pods off it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum HealthResponse {
    #[default]
    Report,
    Cordon,
}

/// What the node's agent reports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuNodeStatus {
    /// The version of the NVIDIA driver.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver_version: Option<String>,
    /// What holds containers to their memory limits. Absent when nothing can.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<Backend>,
    /// The memory of all GPUs together.
    pub memory: Mebibytes,
    /// The requests on all GPUs together.
    pub booked: Mebibytes,
    /// The node's GPUs, in NVML's order.
    #[serde(default)]
    pub gpus: Vec<Gpu>,
    /// One entry for each fractional container on the node.
    #[serde(default)]
    pub grants: Vec<Grant>,
    /// The containers that the agent refused at their last attempt to start.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused_containers: Vec<RefusedContainer>,
    /// The containers that hold memory on a GPU on which they have no booking.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unbooked_containers: Vec<UnbookedContainer>,
    /// The number of GPUs that pods hold whole, through `nvidia.com/gpu`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub whole_gpus: Option<u32>,
    /// `Ready`: a new container can be held to its limit. `MpsReady`: it can be an sm-sharing one.
    /// `GpusHealthy`, `RequestsFit` and `MemoryAccounted` are warnings. `DraReady`: the stock scheduler sees the GPUs.
    /// `SpillReady`, once a container has asked to spill: a round trip of memory has passed.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Backend {
    Driver,
    Guard,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    /// Its UUID.
    pub uuid: GpuUuid,
    /// The index that nvidia-smi shows on the node.
    pub index: u32,
    /// The product name.
    pub model: String,
    /// The size of the card.
    pub memory: Mebibytes,
    /// What programs can allocate: the size less the driver's own reserve.
    pub allocatable: Mebibytes,
    /// The sum of the requests granted on this GPU.
    pub booked: Mebibytes,
    /// What the MPS server takes of this GPU while it runs. Absent until the agent has seen it run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mps_server_memory: Option<Mebibytes>,
    /// Why this GPU takes no new containers. Absent while it is healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// Present while the driver says that the card needs attention, although it may still work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sickness: Option<Sickness>,
    /// Why no new pod may be placed on this GPU. The pods that are on it stay, and may restart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cordon: Option<String>,
    /// Present while the GPU is offered to the stock scheduler.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offer: Option<Offer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Sickness {
    /// Tells this occurrence from a later one.
    pub id: String,
    /// What the driver said, and what to do.
    pub message: String,
}

/// A GPU as the stock scheduler has it. A claim keeps what it booked, also after its container's request is lowered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Offer {
    /// The number of claims on it that the kubelet has prepared.
    pub claims: u32,
    /// The memory that they have booked.
    pub booked: Mebibytes,
    /// The compute that they have booked.
    pub compute_percent: u32,
    /// Their mode. Absent while it has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<ComputeMode>,
    /// Whether the node can run sm-sharing containers.
    pub supports_sm_sharing: bool,
}

/// Why one container may not start.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RefusedContainer {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub pod: String,
    /// The pod's UID.
    pub pod_uid: String,
    /// The container's name.
    pub container: String,
    /// The cause, and what to do about it.
    pub message: String,
}

/// A container that holds memory on a GPU on which it has no booking.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct UnbookedContainer {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub pod: String,
    /// The container's name.
    pub container: String,
    /// The GPU on which it holds memory.
    pub gpu: GpuUuid,
}

/// What one container was given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub pod: String,
    /// The pod's UID.
    pub pod_uid: String,
    /// The container's name.
    pub container: String,
    /// The GPUs that the scheduler assigned. If there are none, the limit holds on each GPU that the container can see.
    pub gpus: Vec<GpuUuid>,
    /// The memory booked on each GPU.
    pub request: Mebibytes,
    /// The memory at which allocations fail, on each GPU.
    pub limit: Mebibytes,
    pub mode: ComputeMode,
    /// Set if the container runs without its limit, and says why it is left running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unenforced: Option<String>,
    /// Why the grant differs from the annotations, or what a resize has yet to do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// The compute share in force for new processes, after rounding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<Share>,
    /// The SMs that new processes are confined to, on the GPU where they get fewest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sms: Option<u16>,
    /// The share that the container asks for, or is due by its memory request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asked_share: Option<Share>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_problem: Option<ComputeProblem>,
    /// Set if one of the container's GPUs is lost, returns errors or hangs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_problem: Option<String>,
    /// The resource claim that booked its GPUs, under the stock scheduler.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    #[serde(flatten)]
    pub options: Options,
}

/// Why a container does not have the compute that it asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ComputeProblem {
    /// The kind of problem.
    pub reason: ComputeReason,
    /// What happened, and what to do.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ComputeReason {
    ShareReduced,
    NotExclusive,
    OutsideMps,
    ComputeLimitNotHeld,
}

impl ComputeProblem {
    pub fn verdict(&self) -> Verdict {
        match self.reason {
            ComputeReason::ShareReduced => Reason::ShareReduced,
            ComputeReason::NotExclusive => Reason::NotExclusive,
            ComputeReason::OutsideMps => Reason::OutsideMps,
            ComputeReason::ComputeLimitNotHeld => Reason::ComputeLimitNotHeld,
        }
        .because(&self.message)
    }
}
