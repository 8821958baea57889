//! What one container was given. This is also the format of `grant.json`, so stored names never change.

use aliquot_crds::{ComputeMode, Fraction, GpuUuid, Mebibytes, Options, Share};
use aliquot_ledger::Thread;
use serde::{Deserialize, Serialize};

use super::{Booking, sm_layout::SmAssignment};
use crate::prelude::*;

/// Names one container of one pod. Unlike the runtime's id, it stays the same when the container restarts.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GrantId {
    pub namespace: String,
    pub pod: String,
    pub pod_uid: String,
    pub container: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Terms {
    #[serde(flatten)]
    pub id: GrantId,
    /// The pod's latest sandbox. Its containers end when it stops.
    pub sandbox_id: String,
    /// The container that runs under these terms. It lets a restarted agent enforce before the runtime answers.
    #[serde(default)]
    pub container_id: Option<String>,
    /// The GPUs on which the scheduler booked the request. With none, the limit holds on every GPU.
    pub gpus: Vec<GpuUuid>,
    /// The same GPUs as the scheduler spelled them, because the NVIDIA runtime accepts only one spelling.
    #[serde(default)]
    pub devices: Vec<String>,
    /// What its claims have booked on those GPUs, under the stock scheduler.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bookings: Vec<Booking>,
    /// Whether the device plugin gave the container a GPU. `None` until the API server has said.
    #[serde(default)]
    pub from_device_plugin: Option<bool>,
    pub request: Mebibytes,
    pub limit: Mebibytes,
    pub mode: ComputeMode,
    #[serde(default)]
    pub priority: i32,
    /// After the limit is lowered, the watchdog uses the earlier one until the container is within the new one.
    #[serde(default, rename = "tolerated")]
    pub previous_limit: Option<Mebibytes>,
    /// The cgroup on which the driver holds the limit, under the Driver back end.
    #[serde(default)]
    pub cgroup: Option<String>,
    /// The compute share in the pod's annotations.
    #[serde(default)]
    pub share: Option<Share>,
    #[serde(default)]
    pub compute: Allotment,
    /// As the pod's annotations have them.
    #[serde(flatten)]
    pub options: Options,
    /// The guard's thread that the container was created with. It cannot change until the container restarts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thread: Option<GuardThread>,
}

/// The guard's thread in each GPU process of a container. It can always pause the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GuardThread {
    /// The driver's branch, if the thread can also spill.
    pub spills_on: Option<u32>,
}

impl From<GuardThread> for Thread {
    fn from(thread: GuardThread) -> Self {
        thread.spills_on.map_or(Self::Pauses, |driver_branch| Self::PausesAndSpills { driver_branch })
    }
}

impl From<Thread> for GuardThread {
    fn from(thread: Thread) -> Self {
        match thread {
            Thread::Pauses => Self { spills_on: None },
            Thread::PausesAndSpills { driver_branch } => Self { spills_on: Some(driver_branch) },
        }
    }
}

/// The compute that a container has been given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allotment {
    /// The share that it asks for, or that follows from its memory request.
    pub share: Option<Share>,
    /// Its SMs on each GPU, in sm-sharing mode.
    #[serde(rename = "seats")]
    pub sms: BTreeMap<GpuUuid, SmAssignment>,
}

impl Terms {
    /// The previous limit of a rebuilt grant, until a sample has shown what its container holds.
    pub(crate) const UNKNOWN_LIMIT: Mebibytes = Mebibytes(1 << 40);

    pub fn new(id: GrantId, sandbox_id: String, fraction: &Fraction) -> Self {
        Self {
            id,
            sandbox_id,
            container_id: None,
            gpus: fraction.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            devices: fraction.gpus.iter().map(ToString::to_string).collect(),
            bookings: vec![],
            from_device_plugin: None,
            request: fraction.request,
            limit: fraction.limit,
            mode: fraction.mode,
            priority: 0,
            previous_limit: None,
            cgroup: None,
            share: fraction.share,
            compute: Allotment::default(),
            options: fraction.options,
            thread: None,
        }
    }

    /// A container with no booking may be on any GPU.
    pub(crate) fn may_be_on(&self, gpu: &GpuUuid) -> bool {
        self.gpus.is_empty() || self.gpus.contains(gpu)
    }

    /// Whether the container got a GPU from neither the scheduler nor the device plugin.
    pub(crate) fn is_unbooked(&self) -> bool {
        self.gpus.is_empty() && self.from_device_plugin == Some(false)
    }

    pub(crate) fn has_placement_of(&self, fraction: &Fraction) -> bool {
        let has_its_gpus = self.is_claimed() || fraction.gpus.iter().map(|gpu| &gpu.uuid).eq(&self.gpus);
        self.mode == fraction.mode && has_its_gpus
    }

    /// Whether the stock scheduler placed it.
    pub fn is_claimed(&self) -> bool {
        !self.bookings.is_empty()
    }

    /// Whether it has the sizes that a claim gives a container with no annotations.
    pub(crate) fn has_whole_claim(&self) -> bool {
        self.request == self.limit
            && self.bookings.iter().map(|booking| booking.memory).min() == Some(self.limit)
    }

    /// Drops what held only for the container that has ended.
    pub(crate) fn forget_container(&mut self) {
        (self.container_id, self.cgroup, self.previous_limit, self.thread) = (None, None, None, None);
        self.compute.sms.clear();
    }

    pub(crate) fn has_thread_that_spills(&self) -> bool {
        self.thread.is_some_and(|thread| thread.spills_on.is_some())
    }

    /// The part of the GPU's time that the guard's thread holds the container to.
    pub fn time_limit(&self) -> Option<Share> {
        self.options.compute_limit.filter(|_| self.mode == ComputeMode::TimeSlicing && self.thread.is_some())
    }

    pub(crate) fn watched_limit(&self) -> Mebibytes {
        self.previous_limit.unwrap_or(self.limit)
    }

    /// Changes the limit in a way that never makes the watchdog end a process.
    pub(crate) fn set_limit(&mut self, limit: Mebibytes) {
        self.previous_limit = Some(self.watched_limit()).filter(|&watched| watched > limit);
        self.limit = limit;
    }
}

impl Allotment {
    /// Whether new processes are kept to some of the SMs, and so need the partition library.
    pub fn confines(&self) -> bool {
        self.sms.values().any(|assignment| assignment.runs_on != 0)
    }
}
