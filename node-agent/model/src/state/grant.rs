//! A grant, and the container that runs under it.

use aliquot_crds::{ComputeMode, GpuUuid, Mebibytes};
use aliquot_ledger::{Context, GpuTag, ThreadReport};

use super::tenancy::{HostRoom, Tenancy};
use crate::{
    action::DriverLimit,
    job::Job,
    observation::Damage,
    prelude::*,
    values::{ContainerId, Pid, Sample, Terms, Time},
};

/// A grant lasts as long as its pod, through restarts of the container, the sandbox, the agent and the node.
pub(crate) struct Grant {
    /// What the model has decided.
    pub(crate) terms: Terms,
    /// What the container's files say. `None` until the first write has succeeded.
    pub(crate) written: Option<Written>,
    /// The revision of the latest write that was started and has not finished.
    pub(crate) writing: Option<u64>,
    /// The highest sizes among the writes since the last one that succeeded. Any may have reached the guard.
    pub(crate) unconfirmed_request: Mebibytes,
    pub(crate) unconfirmed_limit: Mebibytes,
    /// When and why the last write failed.
    pub(crate) write_failure: Option<(Time, String)>,
    /// Why the terms are not what the annotations ask for.
    pub(crate) shortfall: Option<String>,
    /// Whether the sizes are from the sandbox's annotations, which may be older than a resize.
    pub(crate) sizes_are_a_guess: bool,
    /// When the watchdog recently found the container above its limit.
    pub(crate) offences: Vec<Time>,
    /// The kubelet may hear of a new pod before the agent does. Until this time, the pod's absence does not mean that
    /// it has gone.
    pub(crate) awaits_pod_until: Option<Time>,
    pub(crate) container: Option<Container>,
}

pub(crate) struct Written {
    pub(crate) terms: Terms,
    pub(crate) revision: u64,
    pub(crate) at: Time,
    /// False if only the limits file has these terms, because `grant.json` was lost or is older.
    pub(crate) is_complete: bool,
}

/// A fractional container that exists and has not stopped.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub(crate) struct Container {
    pub(crate) id: ContainerId,
    /// Its first process, or 0 while that is unknown.
    pub(crate) pid: Pid,
    pub(crate) phase: Phase,
    pub(crate) damage: Option<Damage>,
    /// When its first process was last killed.
    pub(crate) stopped_at: Option<Time>,

    // Memory.
    /// The GPUs on which this agent has seen it hold memory.
    pub(crate) seen_on: BTreeSet<GpuUuid>,
    /// The time of the first sample in the present run of samples above the limit.
    pub(crate) over_limit_since: BTreeMap<GpuUuid, Time>,
    /// Under a rebuilt grant, the watchdog's limit on each GPU that has been sampled. These apply until all its GPUs
    /// have been sampled.
    pub(crate) provisional_limits: BTreeMap<GpuUuid, Mebibytes>,
    pub(crate) reclaims: BTreeMap<GpuUuid, Reclaim>,
    pub(crate) driver_limit: Option<DriverLimit>,
    pub(crate) driver_limit_job: Job,
    pub(crate) driver_limit_error: Option<String>,

    // Spilling and pausing.
    /// An older guard has no thread, and waits for memory for 5 s whatever the agent says.
    pub(crate) guard_follows_directions: bool,
    /// Whether the last directions that it was sent were not empty, so that they must be renewed or withdrawn.
    pub(crate) is_directed: bool,
    pub(crate) reports: Vec<ThreadReport>,
    pub(crate) tenancies: BTreeMap<GpuUuid, Tenancy>,
    pub(crate) host: HostRoom,

    // Compute under time-slicing.
    pub(crate) guard_sizes_slices: bool,
    /// The last slice that each context was sent. `None` until the container has had a share.
    pub(crate) slices: Option<BTreeMap<(Pid, Context), u64>>,
    pub(crate) slices_job: Job,

    // Compute under sm-sharing.
    /// The SM groups that its processes are on, as a bit mask for each GPU.
    pub(crate) occupied: BTreeMap<GpuUuid, u64>,
    /// The revision of the terms that were in force when `occupied` was read.
    pub(crate) occupied_under: Option<u64>,
    /// The GPUs on which a process runs without the partition library.
    pub(crate) unconfined_on: BTreeSet<GpuUuid>,
    pub(crate) runs_outside_mps: bool,
    pub(crate) detach: Detach,

    // Metrics.
    pub(crate) refusals: u64,
    pub(crate) evictions: u64,
    pub(crate) watchdog_stops: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Phase {
    /// It was created with our mounts.
    #[default]
    Held,
    /// The runtime created it without asking us.
    Unenforced { other_limiter: Option<&'static str> },
}

/// A container's reclaim request on one GPU.
#[derive(Clone, Copy)]
pub(crate) struct Reclaim {
    /// The number of its latest posting. A guard that still waits posts again with a new one.
    pub(crate) number: u64,
    /// When that number was first seen.
    pub(crate) seen_at: Time,
    /// Since when the GPU has had room for the request, although the guard still waits.
    pub(crate) room_since: Option<Time>,
    /// When a sample first showed that ending every burst would not make enough room.
    pub(crate) first_short_at: Option<Time>,
    /// Whether waiting cannot help.
    pub(crate) is_hopeless: bool,
    /// When the guard was first seen to wait.
    pub(crate) waiting_since: Time,
    /// Whether memory has been told to move for it, which can take longer than a guard usually waits.
    pub(crate) awaits_spill: bool,
}

/// Whether an sm-sharing container's processes have been taken off MPS ahead of their kill.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Detach {
    #[default]
    NotNeeded,
    /// Its pod has gone from the API server, so the kubelet is about to kill it.
    Due,
    Done,
}

impl Grant {
    pub(crate) fn new(terms: Terms) -> Self {
        Self {
            terms,
            written: None,
            writing: None,
            unconfirmed_request: Mebibytes(0),
            unconfirmed_limit: Mebibytes(0),
            write_failure: None,
            shortfall: None,
            sizes_are_a_guess: false,
            offences: vec![],
            awaits_pod_until: None,
            container: None,
        }
    }

    /// The container, if it was created with our mounts and so is held to its limit.
    pub(crate) fn held(&self) -> Option<&Container> {
        self.container.as_ref().filter(|container| container.phase == Phase::Held)
    }

    pub(crate) fn is_under_mps(&self) -> bool {
        self.terms.mode == ComputeMode::SmSharing && self.held().is_some()
    }

    /// The terms that the container's files have.
    pub(crate) fn in_force(&self) -> &Terms {
        self.written.as_ref().map_or(&self.terms, |written| &written.terms)
    }

    /// A raised request is booked as soon as it is decided. A lowered one frees its room once it is written.
    pub(crate) fn request(&self) -> Mebibytes {
        self.terms.request.max(self.in_force().request).max(self.unconfirmed_request)
    }

    /// What the watchdog holds the container to on this GPU.
    pub(crate) fn watched_limit_on(&self, gpu: &GpuUuid) -> Mebibytes {
        let provisional = self.held().and_then(|container| container.provisional_limits.get(gpu));
        match provisional.filter(|_| self.terms.previous_limit == Some(Terms::UNKNOWN_LIMIT)) {
            Some(&provisional) => provisional.max(self.terms.limit),
            None => self.terms.watched_limit(),
        }
    }

    /// The memory on this GPU that no neighbour can take from the container.
    pub(crate) fn guaranteed_on(&self, gpu: &GpuUuid) -> Mebibytes {
        if self.terms.may_be_on(gpu) && !self.terms.is_unbooked() { self.request() } else { Mebibytes(0) }
    }
}

impl Container {
    pub(crate) fn new(id: ContainerId) -> Self {
        Self { id, ..Self::default() }
    }

    pub(crate) fn on(&self, gpu: &GpuUuid) -> &Tenancy {
        static NONE: Tenancy = Tenancy::NONE;
        self.tenancies.get(gpu).unwrap_or(&NONE)
    }

    pub(crate) fn on_mut(&mut self, gpu: &GpuUuid) -> &mut Tenancy {
        self.tenancies.entry(gpu.clone()).or_default()
    }

    /// The reports of the processes that the sample shows. A dead process leaves its report behind.
    pub(crate) fn reports_in<'a>(&'a self, sample: &'a Sample) -> impl Iterator<Item = &'a ThreadReport> {
        let (tag, processes) = (GpuTag::of(sample.gpu.number()), sample.processes_of(&self.id));
        let is_live =
            move |report: &&ThreadReport| processes.iter().any(|process| process.own_pid == report.pid);
        self.reports.iter().filter(move |report| report.tag == tag).filter(is_live)
    }

    pub(crate) fn spilled(&self, sample: &Sample) -> Mebibytes {
        self.reports_in(sample).map(|report| Mebibytes::from_bytes_rounding_up(report.spilled)).sum()
    }
}
