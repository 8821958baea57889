//! What is left on a GPU for one more fraction.

use super::{Gpu, GpuNodeStatus, Grant, MPS_SERVER_MEMORY};
use crate::{ComputeMode, Mebibytes};

impl GpuNodeStatus {
    pub fn grants_on<'a>(&'a self, gpu: &'a Gpu) -> impl Iterator<Item = &'a Grant> {
        self.grants.iter().filter(|grant| grant.gpus.contains(&gpu.uuid))
    }

    /// A GPU stays in one mode while any container has a fraction of it.
    pub fn mode_of(&self, gpu: &Gpu) -> Option<ComputeMode> {
        gpu.offer.and_then(|offer| offer.mode).or_else(|| Some(self.grants_on(gpu).next()?.mode))
    }

    /// Whether a pod probably holds this GPU whole. A pod shows how many GPUs it has, but not which. So this picks
    /// them from the GPUs that have no fraction, starting with those in use.
    pub fn is_held_whole(&self, gpu: &Gpu) -> bool {
        let Some(count) = self.whole_gpus else { return false };
        let is_used = |gpu: &&Gpu| self.unbooked_containers.iter().any(|holder| holder.gpu == gpu.uuid);
        let unshared = || self.gpus.iter().filter(|gpu| gpu.booked.0 == 0 && gpu.offer.is_none());
        let likeliest_first = unshared().filter(is_used).chain(unshared().filter(|gpu| !is_used(gpu)));
        likeliest_first.take(count as usize).any(|held| held.uuid == gpu.uuid)
    }

    /// The largest request that a new container could have on this GPU.
    pub fn largest_fit(&self, gpu: &Gpu) -> Mebibytes {
        if gpu.is_closed() || self.is_held_whole(gpu) { Mebibytes(0) } else { gpu.unbooked() }
    }
}

impl Gpu {
    /// Whether it takes no new pods.
    pub fn is_closed(&self) -> bool {
        self.problem.is_some() || self.cordon.is_some()
    }

    /// The memory that is available to requests. The MPS server takes a little of every GPU of its node.
    pub fn room(&self, under_mps: bool) -> Mebibytes {
        let server = self.mps_server_memory.unwrap_or(MPS_SERVER_MEMORY);
        self.allocatable.saturating_sub(if under_mps { server } else { Mebibytes(0) })
    }

    /// The largest request that still fits. KAI books against the size of the card, and the stock scheduler against
    /// what programs can allocate.
    pub fn unbooked(&self) -> Mebibytes {
        match self.offer {
            Some(offer) => self.allocatable.saturating_sub(offer.booked),
            None => self.memory.saturating_sub(self.booked),
        }
    }

    /// How far the requests exceed what programs can allocate. It is reported, and refuses no container.
    pub fn shortfall(&self, under_mps: bool) -> Mebibytes {
        self.booked.saturating_sub(self.room(under_mps))
    }
}
