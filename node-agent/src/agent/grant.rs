//! What one container was given. This is also the format on the node's disk.

use aliquot_crds::{ComputeMode, Fraction, GpuUuid, Mebibytes, Share};
use aliquot_nri::Pod;
use serde::{Deserialize, Serialize};

use super::compute::Allotment;

/// A container keeps its grant through its own restarts, which change its id.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct GrantKey {
    pub(super) namespace: String,
    pub(super) pod: String,
    pub(super) pod_uid: String,
    pub(super) container: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Grant {
    #[serde(flatten)]
    pub(super) key: GrantKey,
    /// The grant ends when this sandbox stops.
    pub(super) sandbox_id: String,
    pub(super) gpus: Vec<GpuUuid>,
    pub(super) request: Mebibytes,
    pub(super) limit: Mebibytes,
    pub(super) mode: ComputeMode,
    #[serde(default)]
    pub(super) priority: i32,
    /// A higher figure that the watchdog goes by until it has seen the container's use within `limit`.
    #[serde(default)]
    pub(super) tolerated: Option<Mebibytes>,
    /// The cgroup on which the driver holds the limit, under the Driver back end.
    #[serde(default)]
    pub(super) cgroup: Option<String>,
    /// The compute share in its annotations.
    #[serde(default)]
    pub(super) share: Option<Share>,
    #[serde(default)]
    pub(super) compute: Allotment,
    /// Why the grant is not what the annotations ask for.
    #[serde(skip)]
    pub(super) shortfall: Option<String>,
}

impl GrantKey {
    pub(super) fn new(pod: &Pod, container: &str) -> Self {
        Self {
            namespace: pod.namespace.clone(),
            pod: pod.name.clone(),
            pod_uid: pod.uid.clone(),
            container: container.into(),
        }
    }
}

impl Grant {
    /// What is tolerated of a container whose grant was lost, and which may have had any limit.
    pub(super) const ANY_SIZE: Mebibytes = Mebibytes(1 << 40);

    pub(super) fn new(pod: &Pod, container: &str, fraction: &Fraction) -> Self {
        Self {
            key: GrantKey::new(pod, container),
            sandbox_id: pod.id.clone(),
            gpus: fraction.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            request: fraction.request,
            limit: fraction.limit,
            mode: fraction.mode,
            priority: 0,
            tolerated: None,
            cgroup: None,
            share: fraction.share,
            compute: Allotment::default(),
            shortfall: None,
        }
    }

    /// A container that KAI gave no GPU may be on any.
    pub(super) fn is_on(&self, gpu: &GpuUuid) -> bool {
        self.gpus.is_empty() || self.gpus.contains(gpu)
    }

    pub(super) fn watched_limit(&self) -> Mebibytes {
        self.tolerated.unwrap_or(self.limit)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::agent::nvml::tests::gpu;

    /// A grant on GPU 0, for the container `main` of the pod with this name and UID.
    pub(in crate::agent) fn grant(name: &str, request: u64, limit: u64) -> Grant {
        let pod = Pod { name: name.into(), uid: name.into(), ..Pod::default() };
        let gpus = vec![gpu(0, 0).uuid.to_string().parse().unwrap()];
        Grant::new(
            &pod,
            "main",
            &Fraction {
                request: Mebibytes(request),
                limit: Mebibytes(limit),
                mode: ComputeMode::TimeSlicing,
                gpus,
                share: None,
            },
        )
    }
}
