//! What is left on a GPU for one more fraction.

use aliquot_crds::{
    ComputeMode, Mebibytes,
    gpu_node::{Gpu, GpuNodeStatus, Grant},
};

pub(crate) struct Room<'a> {
    pub(crate) grants: Vec<&'a Grant>,
    /// KAI keeps a GPU in one mode while it has a tenant.
    pub(crate) mode: Option<ComputeMode>,
    pub(crate) largest_fit: Mebibytes,
}

pub(crate) fn on<'a>(node: &'a GpuNodeStatus, gpu: &Gpu) -> Room<'a> {
    let grants: Vec<_> = node.grants.iter().filter(|grant| grant.gpus.contains(&gpu.uuid)).collect();
    let under_mps = node.grants.iter().any(|grant| grant.mode == ComputeMode::SmSharing);
    Room {
        mode: grants.first().map(|grant| grant.mode),
        grants,
        largest_fit: gpu.room(under_mps).saturating_sub(gpu.booked),
    }
}
