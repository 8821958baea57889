//! The driver and its GPUs. Each GPU is read by a job of its own, so that one that fails affects no other.

use aliquot_crds::{GpuUuid, Mebibytes, gpu_node::UnbookedContainer};

use crate::{
    job::Job,
    prelude::*,
    values::{Description, Driver, GrantId, Pid, Sample, Time},
};

#[derive(Default)]
pub(crate) struct Gpus {
    /// The last reading that succeeded.
    pub(crate) driver: Option<Driver>,
    /// Why the latest reading did not.
    pub(crate) driver_fault: Option<String>,
    pub(crate) driver_job: Job,
    /// Whether an index has come to name another GPU since the driver was last read. A GPU may then have been lost or
    /// added, so the driver is read again.
    pub(crate) have_moved: bool,
    pub(crate) library_missing_since: Option<Time>,
    /// One for each of NVML's indexes.
    pub(crate) slots: Vec<Slot>,
    /// Every GPU that this agent has seen under this driver, also one that has since dropped off the list.
    pub(crate) known: BTreeMap<GpuUuid, Gpu>,
    /// Whether the node has stopped waiting for the GPUs that are slow to answer for the first time.
    pub(crate) has_waited_for_unread: bool,
    pub(crate) usage_wanted_at: Option<Time>,
}

/// One of NVML's indexes. A failed GPU may not even tell its UUID, so readings go by index.
#[derive(Default)]
pub(crate) struct Slot {
    pub(crate) job: Job,
    pub(crate) gpu: Option<GpuUuid>,
    pub(crate) described_at: Time,
    /// Why the latest reading failed.
    pub(crate) fault: Option<String>,
    /// When the latest reading that asked for utilization was started.
    pub(crate) utilization_asked_at: Option<Time>,
}

pub(crate) struct Gpu {
    pub(crate) description: Description,
    /// `None` while the GPU has failed. A missing sample never counts as zero use.
    pub(crate) latest: Option<TimedSample>,
    pub(crate) previous: Option<TimedSample>,
    pub(crate) utilization: Option<BTreeMap<Pid, u32>>,
    /// The time of the sample that `utilization` came with.
    pub(crate) utilization_at: Time,
    /// The containers that have a reclaim request open on this GPU.
    pub(crate) reclaiming: BTreeSet<GrantId>,
    /// Whether a reclaim request has been posted since the last sample was started.
    pub(crate) has_new_reclaim_request: bool,
    /// Whether a container is above its limit, but not yet for long enough that the watchdog acts.
    pub(crate) has_suspect: bool,
    /// Whether the utilization must be read often, because turns or spilling depend on who is computing.
    pub(crate) needs_utilization: bool,
    pub(crate) spilled: Spilled,
    /// The trial that proves that memory can spill from this GPU. `None` until a container has wanted to spill there.
    pub(crate) round_trip: Option<RoundTrip>,
    pub(crate) dying: BTreeMap<Pid, Dying>,
    pub(crate) unbooked: Vec<UnbookedContainer>,
    /// What the MPS server took of this GPU when it last served.
    pub(crate) mps_server_memory: Option<Mebibytes>,
    pub(crate) unaccounted: Option<Unaccounted>,
}

/// An unbroken run of samples with much memory that belongs to no process.
#[derive(Clone, Copy)]
pub(crate) struct Unaccounted {
    pub(crate) since: Time,
    pub(crate) samples: u32,
    /// The amount stays as it was first reported, so that the status does not change with each sample.
    pub(crate) reported: Option<Mebibytes>,
}

/// Whose memory is spilled from a GPU. The later the variant, the more often the GPU is sampled.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Spilled {
    Nothing,
    OfIdleContainers,
    OfBusyContainer,
}

#[derive(Default)]
pub(crate) struct RoundTrip {
    pub(crate) not_before: Time,
    /// Why the last one could not be tried.
    pub(crate) obstacle: Option<String>,
}

pub(crate) struct TimedSample {
    pub(crate) sample: Sample,
    /// When the reading was started. The sample shows everything that happened before.
    pub(crate) at: Time,
}

/// A process that is being killed. Its memory counts as free, or a second victim would be chosen for the same need.
#[derive(Clone, Copy)]
pub(crate) struct Dying {
    pub(crate) used: Mebibytes,
    pub(crate) ended_at: Option<Time>,
}

impl Gpu {
    pub(crate) fn new(description: Description) -> Self {
        Self {
            description,
            latest: None,
            previous: None,
            utilization: None,
            utilization_at: Time::ZERO,
            reclaiming: BTreeSet::new(),
            has_new_reclaim_request: false,
            has_suspect: false,
            needs_utilization: false,
            spilled: Spilled::Nothing,
            round_trip: None,
            dying: BTreeMap::new(),
            unbooked: vec![],
            mps_server_memory: None,
            unaccounted: None,
        }
    }

    pub(crate) fn sample(&self) -> Option<&Sample> {
        self.latest.as_ref().map(|timed| &timed.sample)
    }

    /// The utilization, if it came with the latest sample.
    pub(crate) fn new_utilization(&self) -> Option<&BTreeMap<Pid, u32>> {
        self.utilization
            .as_ref()
            .filter(|_| self.latest.as_ref().is_some_and(|latest| latest.at == self.utilization_at))
    }

    /// A container's part of the GPU's time in percent, if the driver tells.
    pub(crate) fn utilization_by(&self, container_id: &str) -> Option<u32> {
        let (processes, busy) = (self.sample()?.processes_of(container_id), self.utilization.as_ref()?);
        Some(processes.iter().filter_map(|process| busy.get(&process.pid)).sum::<u32>().min(100))
    }
}

impl Gpus {
    pub(crate) const ADVICE: &str = "check the node with nvidia-smi, and reset or replace the GPU";

    /// Whether the first readings are still awaited.
    pub(crate) fn are_loading(&self) -> bool {
        let awaits_a_gpu = !self.has_waited_for_unread && self.slots.iter().any(Slot::is_unread);
        self.driver_fault.is_none() && (self.driver.is_none() || awaits_a_gpu)
    }

    /// The GPUs in NVML's order.
    pub(crate) fn in_order(&self) -> Vec<&Gpu> {
        let mut gpus: Vec<_> = self.known.values().collect();
        gpus.sort_by_key(|gpu| gpu.description.index);
        gpus
    }

    pub(crate) fn healthy(&self) -> impl Iterator<Item = &Gpu> {
        let working = self.slots.iter().filter(|slot| slot.fault.is_none());
        working.filter_map(|slot| self.known.get(slot.gpu.as_ref()?))
    }

    /// The GPUs that NVML lists and has described, whether or not they can be sampled.
    pub(crate) fn listed(&self) -> impl Iterator<Item = &Description> {
        self.slots.iter().filter_map(|slot| Some(&self.known.get(slot.gpu.as_ref()?)?.description))
    }

    pub(crate) fn samples(&self) -> impl Iterator<Item = &Sample> {
        self.known.values().filter_map(Gpu::sample)
    }

    /// Why this GPU takes no new containers.
    pub(crate) fn problem(&self, uuid: &GpuUuid) -> Option<String> {
        let advice = Self::ADVICE;
        match self.slots.iter().find(|slot| slot.gpu.as_ref() == Some(uuid)) {
            Some(slot) => slot.fault.as_ref().map(|fault| format!("{uuid} has failed ({fault}); {advice}")),
            None if self.driver.is_none() || self.slots.iter().any(Slot::is_unread) => None,
            None => Some(format!("{uuid} is not among the GPUs that the driver lists; {advice}")),
        }
    }
}

impl Slot {
    pub(crate) fn is_unread(&self) -> bool {
        self.gpu.is_none() && self.fault.is_none()
    }
}
