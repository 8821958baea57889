//! `GpuFraction`: what a pod asked for, and what is in force. The operator writes all of it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ComputeMode, Fraction, GpuUuid, Mebibytes, gpu_node::Grant};

/// What the pod's annotations ask for. To change it, edit the annotations.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "aliquot.dev",
    version = "v1alpha1",
    kind = "GpuFraction",
    doc = "The GPU fraction of the pod with the same name: what was asked, what is in force, and why.",
    namespaced,
    status = "GpuFractionStatus",
    shortname = "gpuf",
    category = "aliquot",
    printcolumn(name = "Request", type_ = "string", json_path = ".spec.containers[0].request"),
    printcolumn(name = "Limit", type_ = "string", json_path = ".spec.containers[0].limit"),
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.containers[0].mode"),
    printcolumn(name = "Node", type_ = "string", json_path = ".status.node"),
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
    printcolumn(
        name = "Granted",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Granted')].status"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Granted-Request",
        type_ = "string",
        json_path = ".status.containers[0].request",
        priority = "1"
    ),
    printcolumn(
        name = "Granted-Limit",
        type_ = "string",
        json_path = ".status.containers[0].limit",
        priority = "1"
    ),
    printcolumn(name = "GPU", type_ = "string", json_path = ".status.containers[0].gpus[0]", priority = "1"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].message",
        priority = "1"
    )
)]
pub struct GpuFractionSpec {
    /// The containers with valid memory annotations.
    #[serde(default)]
    pub containers: Vec<ContainerFraction>,
}

/// What is in force, and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuFractionStatus {
    /// The node that the pod is bound to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// What the node's agent has granted.
    #[serde(default)]
    pub containers: Vec<ContainerFraction>,
    /// `Ready`: the containers are held to their limits. `Granted`: those are the limits asked for.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ContainerFraction {
    /// The container's name.
    pub name: String,
    /// The memory booked on each GPU.
    pub request: Mebibytes,
    /// The memory at which allocations fail, on each GPU.
    pub limit: Mebibytes,
    pub mode: ComputeMode,
    /// The GPUs that KAI assigned.
    #[serde(default)]
    pub gpus: Vec<GpuUuid>,
}

impl ContainerFraction {
    pub fn asked(name: &str, fraction: Fraction) -> Self {
        let Fraction { request, limit, mode, gpus } = fraction;
        Self { name: name.into(), request, limit, mode, gpus: gpus.into_iter().map(|gpu| gpu.uuid).collect() }
    }

    pub fn granted(grant: &Grant) -> Self {
        let &Grant { request, limit, mode, .. } = grant;
        Self { name: grant.container.clone(), request, limit, mode, gpus: grant.gpus.clone() }
    }
}
