//! The ordinary memory of a container and of its node, which spilled GPU memory takes.

use aliquot_crds::Mebibytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostMemory {
    /// The limit on the container's cgroup. It follows a resize, which the runtime does not tell the agent of.
    pub limit: Option<Mebibytes>,
    /// What the container uses, without the cached files that the kernel can drop.
    pub used: Mebibytes,
    pub node_total: Mebibytes,
    pub node_available: Mebibytes,
    /// The container has a network card or a disk that can be given the address of GPU memory. That happens in calls
    /// which the guard does not see, and the device would go on writing there after a move.
    pub has_rdma: bool,
}
