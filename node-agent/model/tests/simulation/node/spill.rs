//! The guards' threads, which move memory as they are told, and the host memory that this takes.

use std::time::Duration;

use aliquot_crds::Mebibytes;
use aliquot_ledger::{Direction, Gpu, GpuTag, Lease, Obstacle, Order, ThreadReport};
use aliquot_model::{Directions, GrantId, HostMemory, Observation, ReadGpu};

use super::{
    pods::{Mover, Pod},
    records::{Node, index_of, time},
};
use crate::outcome::Situation;

/// What one container moves in a tick.
const RATE: u64 = 500;
/// What each container uses of its memory limit besides.
pub(crate) const OTHER_HOST_MEMORY: u64 = 300;

impl Pod {
    pub(crate) fn lease(&self, now: u64) -> Option<Lease> {
        let lease = self.held()?.1.directions.as_ref()?.lease;
        (time(now) < lease.expires_at).then_some(lease)
    }

    pub(crate) fn spilled(&self) -> u64 {
        self.container.iter().flat_map(|container| &container.processes).map(|process| process.spilled).sum()
    }

    pub(crate) fn has_thread_that_spills(&self) -> bool {
        self.held().is_some_and(|(_, folder)| folder.thread.is_some_and(|thread| thread.spills_on.is_some()))
    }

    pub(crate) fn host_room(&self, now: u64) -> u64 {
        let lease = self.lease(now).filter(|_| self.has_thread_that_spills());
        lease.map_or(0, |lease| lease.host_allowance >> 20).saturating_sub(self.spilled())
    }
}

impl Node {
    pub(crate) fn direct(&mut self, id: &GrantId, new: Directions) {
        if let Some(folder) = &mut self.pods[index_of(id)].folder
            && folder.directions.as_ref().is_none_or(|old| old.lease.expires_at <= new.lease.expires_at)
        {
            folder.directions = Some(new);
        }
    }

    pub(crate) fn order(&self, index: usize, gpu: usize) -> Option<Order> {
        let (pod, tag) = (&self.pods[index], GpuTag::of(self.gpus[gpu].number));
        pod.lease(self.now).filter(|_| pod.has_thread_that_spills())?;
        pod.folder.as_ref()?.directions.as_ref()?.list.iter().find_map(|direction| match *direction {
            (on, Direction::Move(order)) if on == tag => Some(order),
            _ => None,
        })
    }

    pub(crate) fn move_memory(&mut self) {
        for index in 0..self.pods.len() {
            for gpu in 0..self.gpus.len() {
                if self.pods[index].has_thread_that_spills() && self.pods[index].traits.mover != Mover::Stalls
                {
                    self.follow_order(index, gpu);
                }
            }
        }
    }

    fn follow_order(&mut self, index: usize, gpu: usize) {
        let order = self.order(index, gpu);
        let (free, host_room) = (self.free(gpu).saturating_sub(32), self.pods[index].host_room(self.now));
        let limit = self.pods[index].held().unwrap().1.sizes.limit;
        let is_immovable = self.pods[index].traits.mover == Mover::Immovable;
        let container = self.pods[index].container.as_mut().unwrap();
        let resident = container.used(|process| process.gpu == gpu && process.is_guarded);
        let (excess, mut returning) = match order {
            Some(Order::Shrink(target)) => (resident.saturating_sub(target >> 20), 0),
            Some(Order::Grow(target)) => {
                (0, (target >> 20).min(limit).saturating_sub(resident).min(free).min(RATE))
            }
            None => (0, 0),
        };
        let mut leaving = if is_immovable { 0 } else { excess.min(host_room).min(RATE) };
        self.outcome.reach(Situation::Spill, leaving > 0);
        let has_returned = returning > 0;
        for process in container
            .processes
            .iter_mut()
            .filter(|process| process.gpu == gpu && process.is_guarded && process.ends_at.is_none())
        {
            // A context stays on the card, so NVML goes on listing the process.
            let (out, back) = (leaving.min(process.used.saturating_sub(1)), returning.min(process.spilled));
            (process.used, process.spilled) = (process.used + back - out, process.spilled + out - back);
            (leaving, returning) = (leaving - out, returning - back);
            self.outcome.reach(Situation::Restore, back > 0);
            let obstacle = if is_immovable { Obstacle::Immovable } else { Obstacle::NoHostRoom };
            process.obstacle = (excess > 0 && (is_immovable || host_room == 0)).then_some(obstacle);
        }
        if has_returned {
            self.note_overtaking(gpu);
        }
    }

    /// What comes before a sample.
    pub(crate) fn read_threads(&self, reading: &ReadGpu) -> Vec<Observation> {
        let reports = reading.reports.iter().map(|id| {
            let processes =
                self.pods[index_of(id)].container.iter().flat_map(|container| &container.processes);
            let reports = processes.filter(|process| process.is_guarded).map(|process| ThreadReport {
                pid: process.pid,
                gpu: Gpu::new(process.gpu.try_into().unwrap()).unwrap(),
                tag: GpuTag::of(self.gpus[process.gpu].number),
                spilled: process.spilled << 20,
                pinned: process.spilled << 20,
                paused_for: Duration::ZERO,
                obstacle: process.obstacle,
            });
            Observation::Reports(id.clone(), reports.collect())
        });
        let host_memory = reading.host_memory.iter().map(|(id, ..)| {
            let (pod, node_total) = (&self.pods[index_of(id)], Mebibytes(500_000));
            let (limit, used) =
                (pod.traits.memory_limit.map(Mebibytes), Mebibytes(OTHER_HOST_MEMORY + pod.spilled()));
            let reading = HostMemory { limit, used, node_total, node_available: node_total, has_rdma: false };
            Observation::HostMemory(id.clone(), Some(reading))
        });
        reports.chain(host_memory).collect()
    }
}
