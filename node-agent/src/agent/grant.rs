//! What one container was given. This is also the format on the node's disk.

use aliquot_crds::{ComputeMode, Fraction, GpuUuid, Mebibytes, gpu_node};
use aliquot_nri::Pod;
use serde::{Deserialize, Serialize};

/// A container keeps its grant through its own restarts, which change its id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GrantKey {
    pub(super) pod_uid: String,
    pub(super) container: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Grant {
    pub(super) namespace: String,
    pub(super) pod: String,
    pub(super) pod_uid: String,
    pub(super) container: String,
    /// The grant ends when this sandbox stops.
    pub(super) sandbox_id: String,
    pub(super) gpus: Vec<GpuUuid>,
    pub(super) request: Mebibytes,
    pub(super) limit: Mebibytes,
    pub(super) mode: ComputeMode,
}

impl Grant {
    pub(super) fn new(pod: &Pod, container: &str, fraction: &Fraction) -> Self {
        Self {
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            pod_uid: pod.uid.clone(),
            container: container.into(),
            sandbox_id: pod.id.clone(),
            gpus: fraction.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            request: fraction.request,
            limit: fraction.limit,
            mode: fraction.mode,
        }
    }

    pub(super) fn key(&self) -> GrantKey {
        GrantKey { pod_uid: self.pod_uid.clone(), container: self.container.clone() }
    }

    pub(super) fn report(&self) -> gpu_node::Grant {
        let Self { namespace, pod, pod_uid, container, gpus, request, limit, mode, .. } = self.clone();
        gpu_node::Grant { namespace, pod, pod_uid, container, gpus, request, limit, mode }
    }
}
