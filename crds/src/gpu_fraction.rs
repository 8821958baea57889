//! `GpuFraction`: what a pod asked for, and what is in force. The operator writes all of it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ComputeMode, Fraction, GpuUuid, Mebibytes, Options, Share, gpu_node::Grant};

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
    printcolumn(name = "Share", type_ = "string", json_path = ".status.containers[0].share"),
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
        json_path = ".status.conditions[?(@.type=='Granted')].reason"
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
    /// The containers with valid memory annotations, and those that are held to a claim of their own.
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
    /// `Ready`: the containers are held to their limits. `Granted`: limits and shares are as asked.
    /// `Fits`, while the pod waits for KAI: a GPU has room for it.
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
    /// The GPUs that the scheduler assigned. Under the stock scheduler, only the status has them.
    #[serde(default)]
    pub gpus: Vec<GpuUuid>,
    /// The compute share. In the status it is the one in force, after rounding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<Share>,
    /// The SMs that the container is confined to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sms: Option<u16>,
    #[serde(flatten)]
    pub options: Options,
}

impl GpuFraction {
    /// Whether this object was written for that very pod, and not for an earlier one of the same name.
    pub fn describes(&self, pod: &ObjectMeta) -> bool {
        self.metadata.owner_references.iter().flatten().any(|owner| Some(&owner.uid) == pod.uid.as_ref())
    }
}

impl ContainerFraction {
    pub fn asked(name: &str, fraction: Fraction) -> Self {
        let Fraction { request, limit, mode, gpus, share, options } = fraction;
        let gpus = gpus.into_iter().map(|gpu| gpu.uuid).collect();
        Self { name: name.into(), request, limit, mode, gpus, share, sms: None, options }
    }

    pub fn granted(grant: &Grant) -> Self {
        let &Grant { request, limit, mode, share, sms, options, .. } = grant;
        Self {
            name: grant.container.clone(),
            request,
            limit,
            mode,
            gpus: grant.gpus.clone(),
            share,
            sms,
            options,
        }
    }

    /// Whether the grant answers this request. Its share may still have been rounded or reduced.
    pub fn is_answered_by(&self, grant: &Grant) -> bool {
        let share = self.share.and(grant.asked_share);
        let gpus = if grant.claim.is_some() { &self.gpus } else { &grant.gpus }.clone();
        self.options.are_met_by(grant.options)
            && *self == Self { share, gpus, sms: None, options: self.options, ..Self::granted(grant) }
    }
}
