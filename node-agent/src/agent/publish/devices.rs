//! The node's GPUs as the devices of a `ResourceSlice`.
//!
//! Amounts are spelt as the API server stores them, so that a slice that is already right compares equal.

use aliquot_crds::{
    ComputeMode,
    dra::{COMPUTE, MEMORY, MOST_SM_SHARING_CLAIMS, SEATS, SEATS_OF_AN_EMPTY_GPU},
    gpu_node::Gpu,
};
use serde_json::{Value, json};

/// The most devices that one request can ask for.
const PLACEHOLDERS: usize = 32;
/// The longest that an attribute may be.
const LONGEST_TEXT: usize = 64;

/// The scheduler takes the first device that fits, so those in use come first and empty GPUs stay empty. A finer order
/// would change with each claim, and each change has the scheduler try every waiting pod again.
pub(super) fn list(mut gpus: Vec<Gpu>, with_placeholders: bool) -> Value {
    gpus.sort_by_key(|gpu| (gpu.offer.is_some_and(|offer| offer.claims == 0), gpu.index));
    let placeholders = (0..if with_placeholders { PLACEHOLDERS } else { 0 }).map(placeholder);
    placeholders.chain(gpus.iter().map(device)).collect()
}

/// Works around a bug in the scheduler of Kubernetes 1.34. For the nth device of a request, it also checks the capacity
/// of the slice's nth device. It skips a free GPU if that device is full, and crashes if the slice is shorter.
/// Placeholders at the start of the slice always pass that check, and no device class selects them.
fn placeholder(number: usize) -> Value {
    let ample = json!({ "value": "1Pi" });
    json!({
        "name": format!("placeholder-{number}"),
        "allowMultipleAllocations": true,
        "attributes": { "mode": { "string": "none" }, "smSharing": { "bool": false } },
        "capacity": { MEMORY: ample, COMPUTE: ample, SEATS: ample },
    })
}

fn device(gpu: &Gpu) -> Value {
    let offer = gpu.offer.unwrap_or_default();
    let mode = offer.mode.unwrap_or_default();
    let seats = |times: u32| format!("{}k", times * SEATS_OF_AN_EMPTY_GPU / 1000);
    json!({
        "name": gpu.uuid.device_name(),
        "allowMultipleAllocations": true,
        "attributes": {
            "uuid": { "string": gpu.uuid },
            "index": { "int": gpu.index },
            "model": { "string": &gpu.model[..gpu.model.floor_char_boundary(LONGEST_TEXT)] },
            "mode": { "string": mode },
            "smSharing": { "bool": offer.supports_sm_sharing },
        },
        "capacity": {
            MEMORY: {
                "value": gpu.allocatable,
                "requestPolicy": { "default": gpu.allocatable, "validRange": { "min": "1Mi", "step": "1Mi" } },
            },
            COMPUTE: { "value": "100", "requestPolicy": { "default": "0", "validRange": { "min": "0", "step": "1" } } },
            SEATS: {
                "value": seats(if mode == ComputeMode::SmSharing { MOST_SM_SHARING_CLAIMS } else { 1 }),
                "requestPolicy": { "default": "1", "validValues": ["1", seats(1)] },
            },
        },
    })
}
