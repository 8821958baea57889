//! What the agent tells the model.

use aliquot_crds::{
    Fraction, GpuUuid, Mebibytes,
    cordon::Cordons,
    gpu_node::{Backend, GpuNodeSpec},
};
use aliquot_ledger::{Context, ThreadReport};

use crate::{
    action::{DriverLimit, GrantWrite, Kill},
    prelude::*,
    values::{
        Claim, ContainerId, Description, Driver, GrantId, GuardThread, HealthFields, Hints, HostMemory,
        MpsStatus, NodeRecord, Pid, Pod, Proof, RequestId, Sample, SmAssignment, SmLayout, Terms, Time,
    },
};

#[derive(Clone, Debug)]
pub enum Observation {
    /// This agent now holds the node's lock, and has read what the last one stored.
    Loaded {
        record: Box<NodeRecord>,
        grants: Vec<(Terms, FoundFiles)>,
    },

    /// The claims that the last agent had prepared.
    ClaimsLoaded(Vec<Claim>),
    /// The kubelet is done with the claim of this UID, or its preparation could not be stored.
    ClaimReleased(String),

    // From the API server.
    Settings {
        installation: String,
        spec: GpuNodeSpec,
    },
    Cordons(Cordons),
    /// All of the node's pods, by UID.
    Pods(BTreeMap<String, Pod>),
    /// One pod, or `None` once it has gone.
    Pod(String, Option<Pod>),
    /// Another DRA driver that publishes the node's GPUs, if there is one.
    OtherDriver(Option<String>),
    /// Whether the node's `ResourceSlice` says what it should.
    SlicePublished(Result<(), String>),

    // From the container runtime.
    /// All containers that have not stopped.
    Synchronized(Vec<RuntimeContainer>),
    RuntimeLost(String),
    ContainerStarted(Box<RuntimeContainer>),
    /// The container has stopped, or could not be created after it was admitted.
    ContainerEnded(GrantId, ContainerId),
    /// The runtime was told not to create the container, with this message.
    ContainerRefused(GrantId, String),
    /// The container's hook has put the driver's limit on its cgroup.
    DriverLimitStarted(GrantId, DriverLimit),

    /// Somebody asks for the metrics or `/usage`.
    UsageWanted,
    /// The status of MPS, read outside a poll.
    Mps(MpsStatus),

    // The results of actions.
    Driver(Result<Driver, DriverFault>),
    GpuDescribed(Description),
    GpuSampled {
        index: u32,
        sample: Result<Sample, String>,
        ledgers: Vec<(GrantId, Hints)>,
    },
    /// The Xids since the last reading, and the fields if they were read.
    GpuHealth {
        index: u32,
        xids: Vec<u64>,
        fields: Option<HealthFields>,
    },
    Reports(GrantId, Vec<ThreadReport>),
    /// `None` if the container's cgroup could not be read.
    HostMemory(GrantId, Option<HostMemory>),
    Ledger(GrantId, Hints),
    /// An error means that nothing was learned.
    Proved {
        backend: Backend,
        driver_version: String,
        proof: Result<Proof, String>,
    },
    /// An error means that nothing was learned.
    RoundTripTried {
        gpu: GpuUuid,
        driver_version: String,
        proof: Result<Proof, String>,
    },
    SmsCounted(Result<SmLayout, String>),
    /// `Ok` means that the container's processes now see the terms.
    GrantWritten(Box<GrantWrite>, Result<(), String>),
    StoreUpdated,
    Repaired(Vec<(GrantId, Pid, Option<Damage>)>),
    Killed(Kill, Result<(), String>),
    /// `Ok(false)` means that the container holds more than the limit, so the driver keeps it at its present use.
    DriverLimitSet(GrantId, DriverLimit, Result<bool, String>),
    /// The SM groups that each grant's processes are on, as a bit mask for each GPU. A grant whose locks could not be
    /// read is missing.
    Occupancy(Vec<(GrantId, u64, BTreeMap<GpuUuid, u64>)>),
    Contexts(Vec<(GrantId, Vec<Context>)>),
    TimeSlicesSet(GrantId),
    MpsPolled(MpsStatus),
    /// `None` if MPS did not answer.
    MpsListed(Option<MpsListing>),
}

#[derive(Clone, Debug)]
pub struct DriverFault {
    pub message: String,
    /// Whether the container lacks the NVML library itself.
    pub library_is_missing: bool,
}

/// What the annotations of a pod's sandbox ask for one container.
#[derive(Clone, Debug)]
pub enum Asked {
    Nothing,
    Fraction(Fraction),
    /// `salvaged` is what could still be read from the annotations. It is used if `failOpen` is set.
    Invalid {
        error: String,
        salvaged: Option<Fraction>,
    },
    /// The pod has KAI Scheduler's shorthand, which has not been turned into a size.
    AwaitsKai,
    /// Only other containers of the pod ask for a fraction.
    OnlySiblings,
}

/// A container that the runtime is about to create.
#[derive(Clone, Debug)]
pub struct NewContainer {
    pub id: ContainerId,
    pub grant: GrantId,
    pub sandbox_id: String,
    pub asked: Asked,
    /// What it uses of our claims.
    pub requests: Vec<RequestId>,
    /// Whether it has the mounts with which admission keeps a fractional container from starting unseen.
    pub has_gate: bool,
    /// Whether its environment has `NVIDIA_VISIBLE_DEVICES=all`.
    pub sees_all_gpus: bool,
}

/// A container that exists.
#[derive(Clone, Debug)]
pub struct RuntimeContainer {
    pub id: ContainerId,
    pub grant: GrantId,
    pub sandbox_id: String,
    pub asked: Asked,
    /// What it uses of our claims.
    pub requests: Vec<RequestId>,
    /// Its first process, or 0 before it starts.
    pub pid: Pid,
    /// Set if the container has our mounts.
    pub files: Option<FoundFiles>,
    /// The cgroup on which the driver holds its limit, if that is known.
    pub cgroup: Option<String>,
    /// Another product that limits its GPU memory.
    pub other_limiter: Option<&'static str>,
    /// Its limit on ordinary memory.
    pub memory_limit: Option<Mebibytes>,
}

/// What a grant's folder says of a container that an earlier agent started.
#[derive(Clone, Debug, Default)]
pub struct FoundFiles {
    /// The request and the limit that its guard sees, if the limits file can be read.
    pub sizes: Option<(Mebibytes, Mebibytes)>,
    pub sms: BTreeMap<GpuUuid, SmAssignment>,
    pub refusals: u64,
    /// Whether its guard is recent enough to set time slices from a compute share.
    pub guard_sizes_slices: bool,
    /// Whether its guard is recent enough to read the agent's directions.
    pub guard_follows_directions: bool,
    pub thread: Option<GuardThread>,
}

/// What is wrong with a running container's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    Deleted,
    /// The limits file is in a format that this release does not know, as after a rollback.
    UnknownFormat,
}

#[derive(Clone, Debug)]
pub struct MpsListing {
    pub status: MpsStatus,
    /// The processes that were asked about. One that has ended is `None`.
    pub processes: Vec<(Pid, Option<MpsProcess>)>,
}

#[derive(Clone, Copy, Debug)]
pub struct MpsProcess {
    pub is_client: bool,
    pub started_at: Time,
    pub has_partition_library: bool,
}
