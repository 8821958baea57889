//! The GPUs and their processes, as NVML shows them.

use std::collections::BTreeMap;

use aliquot_crds::{Mebibytes, gpu_node::MPS_SERVER_MEMORY};
use aliquot_model::{
    Description, Driver, GpuProcess, Kill, MpsState, Observation, ProcessKind, ReadGpu, Sample,
};

use super::{
    pods::Process,
    records::{ALLOCATABLE, Health, Holding, MEMORY, Node, Snapshot, Work, index_of},
};

/// NVML stops listing a process this long before its memory is free.
const UNLISTED_FOR: u64 = 100;
const SLOWEST_EXIT: u64 = 1200;

impl Node {
    pub(crate) fn free(&self, gpu: usize) -> u64 {
        let server = if self.mps.state == MpsState::Serving { MPS_SERVER_MEMORY.0 } else { 0 };
        let used: u64 =
            self.processes().filter(|process| process.gpu == gpu).map(|process| process.used).sum();
        ALLOCATABLE - server - used
    }

    fn listed_gpus(&self) -> impl Iterator<Item = usize> {
        (0..self.gpus.len()).filter(|&gpu| self.gpus[gpu].health != Health::Lost)
    }

    pub(crate) fn driver(&self) -> Driver {
        Driver {
            version: self.driver_version.into(),
            gpu_count: self.listed_gpus().count().try_into().unwrap(),
        }
    }

    pub(crate) fn is_hanging(&self, reading: &ReadGpu) -> bool {
        self.listed_gpus()
            .nth(reading.index as usize)
            .is_some_and(|gpu| self.gpus[gpu].health == Health::Hangs)
    }

    pub(crate) fn read_gpu(&mut self, reading: &ReadGpu, delay: u64) {
        let index = reading.index;
        let gpu =
            self.listed_gpus().nth(index as usize).filter(|&gpu| self.gpus[gpu].health == Health::Works);
        let Some(gpu) = gpu else {
            let failure =
                Observation::GpuSampled { index, sample: Err("unknown error".into()), ledgers: vec![] };
            return self.after(delay, Work::Tell(failure));
        };
        if reading.describe {
            let description = Description {
                uuid: self.gpus[gpu].uuid.clone(),
                index,
                minor: Some(index),
                model: "H100".into(),
                memory: Mebibytes(MEMORY),
                allocatable: Mebibytes(ALLOCATABLE),
                is_in_mig_mode: false,
                is_numa_node: false,
            };
            self.after(delay, Work::Tell(Observation::GpuDescribed(description)));
        }
        for observation in self.read_threads(reading) {
            self.after(delay, Work::Tell(observation));
        }
        let folders =
            reading.ledgers.iter().filter_map(|id| Some((id, self.pods[index_of(id)].folder.as_ref()?)));
        let ledgers = folders.map(|(id, folder)| (id.clone(), folder.ledger.hints())).collect();
        let sampled = Observation::GpuSampled {
            index,
            sample: Ok(self.sample(gpu, reading.utilization.is_some())),
            ledgers,
        };
        let snapshot =
            Snapshot { ledgers: reading.ledgers.iter().map(index_of).collect(), ..self.snapshot(gpu) };
        self.after(delay, Work::TellSample(sampled, gpu, snapshot));
    }

    fn sample(&self, gpu: usize, with_utilization: bool) -> Sample {
        let busy = self
            .containers()
            .filter(|(_, container)| container.is_busy)
            .flat_map(|(_, busy)| &busy.processes);
        let busy: Vec<_> = busy.filter(|process| process.gpu == gpu).map(|process| process.pid).collect();
        let each = (100 / busy.len().max(1)).try_into().unwrap();
        let mut processes = BTreeMap::<_, Vec<_>>::new();
        for (_, container) in self.containers() {
            for process in container.processes.iter().filter(|process| process.gpu == gpu && process.used > 0)
            {
                if !self.is_leaving(process) {
                    let (pid, used) = (process.pid, Mebibytes(process.used));
                    processes.entry(container.id.clone()).or_default().push(GpuProcess {
                        pid,
                        own_pid: pid,
                        used,
                        kind: ProcessKind::Compute,
                    });
                }
            }
        }
        let free = self.free(gpu);
        Sample {
            gpu: self.gpus[gpu].uuid.clone(),
            free: Mebibytes(free),
            used: Mebibytes(ALLOCATABLE - free),
            processes,
            utilization: with_utilization.then(|| busy.iter().map(|&pid| (pid, each)).collect()),
        }
    }

    fn is_leaving(&self, process: &Process) -> bool {
        process.ends_at.is_some_and(|end| self.now + UNLISTED_FOR >= end)
    }

    fn snapshot(&self, gpu: usize) -> Snapshot {
        let mut snapshot = Snapshot { free: self.free(gpu), ..Snapshot::default() };
        for (index, pod) in self.pods.iter().enumerate() {
            let processes = pod.container.iter().flat_map(|container| &container.processes);
            snapshot.holdings.extend(processes.filter(|process| process.gpu == gpu).map(|process| Holding {
                pod: index,
                pid: process.pid,
                used: process.used,
                is_guarded: process.is_guarded,
                may_spill: pod.has_thread_that_spills(),
                is_leaving: self.is_leaving(process),
            }));
            let claim = pod.folder.as_ref().and_then(|folder| folder.ledger.claim_on(gpu));
            snapshot.claims.extend(claim.map(|amount| (index, amount)));
        }
        snapshot
    }

    /// Returns how long the processes take to exit.
    pub(crate) fn kill(&mut self, kill: &Kill) -> u64 {
        let delay = if self.rng.u8(..4) == 0 { self.rng.u64(..SLOWEST_EXIT) } else { self.rng.u64(..200) };
        let container = self.pods[index_of(&kill.grant)].container.as_mut();
        let Some(container) = container.filter(|container| container.id == kill.container_id) else {
            return 0;
        };
        container.is_ending |= kill.pids.contains(&container.pid);
        let mut last_end = self.now;
        for process in &mut container.processes {
            if container.is_ending || kill.pids.contains(&process.pid) {
                process.wait = None;
                last_end = last_end.max(*process.ends_at.get_or_insert(self.now + delay));
                container.watch.over_since.remove(&process.gpu);
            }
        }
        last_end - self.now
    }

    pub(crate) fn free_ended_processes(&mut self) {
        for container in self.pods.iter_mut().filter_map(|pod| pod.container.as_mut()) {
            container.processes.retain(|process| process.ends_at.is_none_or(|end| self.now < end));
        }
    }
}
