//! The node's records of itself, its GPUs and its agent.

use std::time::Duration;

use aliquot_crds::{GpuUuid, gpu_node::GpuNodeSpec};
use aliquot_model::{Action, GrantId, Granted, MpsStatus, NodeRecord, Observation, Pid};
use fastrand::Rng;

use super::pods::{Container, Pod, Process};
use crate::outcome::Outcome;

pub(crate) const MEMORY: u64 = 16_000;
/// The card less the driver's reserve.
pub(crate) const ALLOCATABLE: u64 = MEMORY - 200;
/// The node moves on in steps of this length, which is also how often a waiting guard tries again.
pub(crate) const TICK: u64 = 50;

pub(crate) struct Node {
    pub(crate) now: u64,
    pub(crate) rng: Rng,
    pub(crate) outcome: Outcome,
    pub(crate) driver_version: &'static str,
    pub(crate) gpus: Vec<Gpu>,
    /// A pod's place in this list is its UID.
    pub(crate) pods: Vec<Pod>,
    pub(crate) settings: GpuNodeSpec,
    pub(crate) mps: MpsStatus,
    pub(crate) disk: Disk,
    /// The contents of `node.json`.
    pub(crate) record: NodeRecord,
    pub(crate) last_pid: Pid,
    /// The longest that an action, its result or a watch event is delayed.
    pub(crate) slowness: u64,
    /// What is under way in the agent's process, and when each is due. It is lost when the agent ends.
    pub(crate) pending: Vec<(u64, Work)>,
    pub(crate) link: Link,
}

/// How the present agent is connected to the node, and what it has been told.
#[derive(Default)]
pub(crate) struct Link {
    pub(crate) loaded_at: Option<u64>,
    pub(crate) has_runtime: bool,
    pub(crate) has_synchronized: bool,
    /// When the latest watch event arrives. `None` until the agent has listed the pods.
    pub(crate) watch: Option<u64>,
    pub(crate) settings: Option<GpuNodeSpec>,
    pub(crate) knows_mps_serves: bool,
}

pub(crate) enum Work {
    Load,
    ListPods,
    Synchronize,
    PollLedgers,
    /// Writes the files of a container that was admitted, and starts it.
    Create(Box<Granted>),
    CarryOut(Action),
    Tell(Observation),
    /// A sample, with what was true of its GPU when it was taken.
    TellSample(Observation, usize, Snapshot),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Disk {
    Works,
    Slow,
    Fails,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Health {
    Works,
    Errs,
    Hangs,
    /// The driver no longer lists it, so the indexes of later GPUs move.
    Lost,
}

pub(crate) struct Gpu {
    pub(crate) uuid: GpuUuid,
    pub(crate) number: u128,
    pub(crate) health: Health,
    /// From when an agent can be expected to know of that health.
    pub(crate) health_shows_at: u64,
    /// The GPU as it was at the latest sample that the agent has received.
    pub(crate) last_sampled: Snapshot,
}

#[derive(Default)]
pub(crate) struct Snapshot {
    pub(crate) free: u64,
    pub(crate) holdings: Vec<Holding>,
    /// Each pod whose ledger asks for memory of this GPU, and how much.
    pub(crate) claims: Vec<(usize, u64)>,
    /// The pods whose ledgers were read with the sample.
    pub(crate) ledgers: Vec<usize>,
}

pub(crate) struct Holding {
    pub(crate) pod: usize,
    pub(crate) pid: Pid,
    pub(crate) used: u64,
    pub(crate) is_guarded: bool,
    pub(crate) may_spill: bool,
    /// Whether its process is so far into its exit that NVML lists it no more.
    pub(crate) is_leaving: bool,
}

pub(crate) fn time(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub(crate) fn index_of(id: &GrantId) -> usize {
    id.pod_uid.parse().unwrap()
}

impl Node {
    pub(crate) fn latency(&mut self) -> u64 {
        if self.rng.bool() { 0 } else { self.rng.u64(..=self.slowness) }
    }

    pub(crate) fn after(&mut self, delay: u64, work: Work) {
        self.pending.push((self.now + delay, work));
    }

    pub(crate) fn tell(&mut self, observation: Observation) {
        self.after(0, Work::Tell(observation));
    }

    pub(crate) fn containers(&self) -> impl Iterator<Item = (&Pod, &Container)> {
        self.pods.iter().filter_map(|pod| Some((pod, pod.container.as_ref()?)))
    }

    pub(crate) fn processes(&self) -> impl Iterator<Item = &Process> {
        self.containers().flat_map(|(_, container)| &container.processes)
    }

    /// Whether the GPU works, and has done so for long enough that the agent knows.
    pub(crate) fn is_readable(&self, gpu: usize) -> bool {
        self.gpus[gpu].health == Health::Works && self.now >= self.gpus[gpu].health_shows_at
    }

    pub(crate) fn is_known_to_have_failed(&self, gpu: usize) -> bool {
        let Gpu { health, health_shows_at, .. } = self.gpus[gpu];
        let is_known = |loaded| self.now >= health_shows_at.max(loaded + health.time_to_notice());
        health != Health::Works && self.link.loaded_at.is_some_and(is_known)
    }
}

impl Gpu {
    pub(crate) fn has_ever_failed(&self) -> bool {
        self.health_shows_at > 0
    }
}

impl Health {
    /// An idle agent reads each GPU every 5 s, and gives one 20 s to answer.
    pub(crate) fn time_to_notice(self) -> u64 {
        if self == Self::Hangs { 26_000 } else { 6500 }
    }
}
