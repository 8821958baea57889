//! What the model asks the agent to do. Where an action has a result, its comment names the observation.

use aliquot_crds::{GpuUuid, Mebibytes, Reason, condition::Verdict, gpu_node::Backend};
use aliquot_ledger::{Context, Direction, GpuTag, Lease};

use crate::{
    prelude::*,
    values::{ContainerId, Driver, GrantId, NodeRecord, Pid, Terms, Time},
};

#[derive(Debug)]
pub struct Plan {
    pub actions: Vec<Action>,
    /// When to plan again, unless something is observed sooner.
    pub wake: Time,
    /// Whether the node's report may differ from the last one.
    pub has_news: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Reports `Driver`. With `reload`, NVML is loaded anew, as it must be once a driver has been replaced.
    ReadDriver {
        reload: bool,
    },
    /// Reports `GpuDescribed` if asked to describe, then `GpuSampled`, and then `GpuHealth`. Before the sample come
    /// `Reports` and `HostMemory` for the containers that it names.
    ReadGpu(ReadGpu),
    /// Tries a back end's cap on one of this many GPUs. Reports `Proved`.
    Prove {
        backend: Backend,
        driver_version: String,
        gpus: u32,
    },
    /// Moves a trial program's memory from this GPU to the host and back. Reports `RoundTripTried`.
    TryRoundTrip {
        gpu: GpuUuid,
        driver: Driver,
    },
    /// Reports `SmsCounted`.
    CountSms {
        driver_version: String,
        gpus: Vec<GpuUuid>,
    },

    /// Reports `GrantWritten` for each write, and then `StoreUpdated`. Each removal has its revision.
    UpdateStore {
        record: Option<Box<NodeRecord>>,
        writes: Vec<GrantWrite>,
        removals: Vec<(GrantId, u64)>,
    },
    /// Restores the state folder, and checks the files of these running containers. Reports `Repaired`.
    Repair {
        remove_strays: bool,
        containers: Vec<(GrantId, Pid)>,
    },

    /// Reports `Killed` once the processes have exited, or have been given long enough.
    Kill(Kill),
    /// Tells the process that posted the reclaim request with this number to stop waiting. An older guard also gives up
    /// on all earlier requests.
    Decline(GrantId, u64),
    /// Writes directions for these containers' guard threads, unless newer ones have been written already.
    Direct(Vec<(GrantId, Directions)>),
    /// Reports `DriverLimitSet`.
    SetDriverLimit(GrantId, DriverLimit),

    /// Finds which SM groups the processes of these grants are on. Reports `Occupancy`, with the same revisions.
    ReadOccupancy(Vec<(GrantId, u64, Vec<GpuUuid>)>),
    /// Reports `Contexts`.
    ReadContexts(Vec<GrantId>),
    /// Reports `TimeSlicesSet`.
    SetTimeSlices(GrantId, ContainerId, Vec<Slice>),

    /// Tells the MPS supervisor whether MPS is needed, if `wanted` is set. Reports `MpsPolled`.
    PollMps {
        wanted: Option<bool>,
    },
    /// Lists the clients of MPS, and looks at these processes. Reports `MpsListed`.
    ListMpsClients(Vec<(ContainerId, Pid)>),
    /// Has the supervisor check that a client can still attach.
    CheckMps,
    /// Ends the GPU work of a container's MPS clients.
    DetachFromMps(ContainerId),

    SendEvent(Event),
    Log(GrantId, String),
    /// Ends the agent, so that the kubelet starts it in a new container.
    Exit(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReadGpu {
    pub index: u32,
    pub describe: bool,
    /// The time over which each process's utilization is wanted.
    pub utilization: Option<Duration>,
    /// The ledgers to read after the sample. If a reclaim request is still open then, its memory is not yet in the
    /// sample.
    pub ledgers: Vec<GrantId>,
    /// The containers whose guard threads' reports are wanted.
    pub reports: Vec<GrantId>,
    /// The containers whose host memory is wanted, each with one of its processes.
    pub host_memory: Vec<(GrantId, ContainerId, Pid)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Directions {
    pub lease: Lease,
    pub list: Vec<(GpuTag, Direction)>,
}

/// The store ignores a write or removal whose revision is lower than one that it has applied to that grant.
#[derive(Clone, Debug, PartialEq)]
pub struct GrantWrite {
    pub terms: Terms,
    pub revision: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Kill {
    pub grant: GrantId,
    /// A process that is not in this container is left alone, since its PID has been reused.
    pub container_id: ContainerId,
    pub pids: Vec<Pid>,
    /// Whether `pids` has the container's first process, whose end takes all others with it.
    pub stops_container: bool,
    /// Whether to take the processes off MPS first. One that dies with work in flight can hang its neighbours.
    pub detach_first: bool,
    pub reason: Reason,
}

/// The limit that a driver from r615 on keeps on a cgroup.
#[derive(Clone, Debug, PartialEq)]
pub struct DriverLimit {
    /// The path from the root of the node's cgroup v2 hierarchy.
    pub cgroup: String,
    /// Each GPU's index and UUID.
    pub gpus: Vec<(u32, GpuUuid)>,
    pub reserved: Mebibytes,
    pub limit: Mebibytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    pub pid: Pid,
    pub context: Context,
    pub microseconds: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// The container that it is about. With none it is about the `GpuNode`.
    pub grant: Option<GrantId>,
    /// The UID of the pod or the `GpuNode`.
    pub uid: String,
    /// Two Events with the same subject, reason and key are the same one, also after a restart of the agent.
    pub dedup_key: String,
    pub verdict: Verdict,
}
