//! The names and figures by which the stock scheduler books fractions, through Dynamic Resource Allocation (DRA).
//!
//! Each GPU is one device with three capacities, and each claim on it consumes a part of them.

mod pods;
mod shape;

use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
pub use pods::{claim_names, extended_claim};
use serde_json::{Value, json};
pub use shape::Shape;

use crate::{ComputeMode, Mebibytes, Reason, condition::Verdict};

pub const DRIVER: &str = "gpu.aliquot.dev";
pub const TIME_SLICING_CLASS: &str = DRIVER;
pub const SM_SHARING_CLASS: &str = "sm-sharing.gpu.aliquot.dev";
/// What NVIDIA's device plugin calls a whole GPU.
pub const EXTENDED_RESOURCE: &str = "nvidia.com/gpu";
/// NVIDIA's runtime resolves CDI devices of this kind by itself, so they need no spec on the node.
pub const RUNTIME_DEVICE_KIND: &str = "runtime.nvidia.com/gpu";

pub const MEMORY: &str = "memory";
/// In percent of the GPU's SMs.
pub const COMPUTE: &str = "compute";
/// Keeps one mode on a GPU. A time-sliced claim takes one seat, and an sm-sharing claim takes all that an empty GPU
/// has. The agent then adds seats for further sm-sharing claims, and marks the GPU so that no other kind selects it.
pub const SEATS: &str = "seats";
pub const SEATS_OF_AN_EMPTY_GPU: u32 = 1000;
/// MPS takes this many clients on one GPU.
pub const MOST_SM_SHARING_CLAIMS: u32 = 48;

pub fn class_of(mode: ComputeMode) -> &'static str {
    match mode {
        ComputeMode::TimeSlicing => TIME_SLICING_CLASS,
        ComputeMode::SmSharing => SM_SHARING_CLASS,
    }
}

/// A template to create as a dry run, for [`support`].
pub fn trial() -> Value {
    let shape = Shape { memory: Mebibytes(1), mode: ComputeMode::TimeSlicing, compute_percent: 0, gpus: 1 };
    json!({ "metadata": { "generateName": "aliquot-trial-" }, "spec": shape.template()["spec"] })
}

/// Whether the cluster can book a part of a device. `answer` is what the API server returned for a dry run of the
/// [`trial`], or `None` if it has no such API. Without the feature gate, it silently drops the amounts.
pub fn support(answer: Option<&ResourceClaimTemplate>) -> Verdict {
    let gate =
        "turn on the feature gate DRAConsumableCapacity in the API server, the scheduler and the kubelets";
    let Some(template) = answer else {
        return Reason::DraUnsupported.because(format_args!(
            "the cluster does not serve resource.k8s.io/v1; upgrade it to Kubernetes 1.36, or to 1.34 and {gate}"
        ));
    };
    let mut requests =
        template.spec.spec.devices.iter().flat_map(|devices| devices.requests.iter().flatten());
    if requests.any(|request| request.exactly.as_ref().is_some_and(|exactly| exactly.capacity.is_some())) {
        Reason::DraAvailable.because("the stock scheduler can book a part of a GPU")
    } else {
        Reason::DraUnsupported.because(format_args!("the cluster cannot book a part of a device; {gate}"))
    }
}
