//! What NVML says of the driver and of one GPU.

use core::cmp::Reverse;

use aliquot_crds::{GpuUuid, Mebibytes};

use crate::prelude::*;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Driver {
    pub version: String,
    pub gpu_count: u32,
}

/// The facts about a GPU that rarely change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub uuid: GpuUuid,
    pub index: u32,
    /// The number in the name of its device file, if the driver tells.
    pub minor: Option<u32>,
    pub model: String,
    pub memory: Mebibytes,
    /// The memory less the driver's own reserve.
    pub allocatable: Mebibytes,
    pub is_in_mig_mode: bool,
    /// Whether Linux manages its memory as a NUMA node, as on GH200.
    pub is_numa_node: bool,
}

/// Who holds what on one GPU at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sample {
    pub gpu: GpuUuid,
    pub free: Mebibytes,
    pub used: Mebibytes,
    /// The processes by container id. Those outside any container are under the empty id.
    pub processes: BTreeMap<String, Vec<GpuProcess>>,
    /// Each process's part of the GPU's time in percent, by PID, if it was asked for and the driver tells.
    pub utilization: Option<BTreeMap<u32, u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuProcess {
    pub pid: u32,
    /// The PID that the process sees in its own container.
    pub own_pid: u32,
    pub used: Mebibytes,
    pub kind: ProcessKind,
}

/// Which of NVML's lists a process is in. `nvidia-smi` shows these as C, G and C+G.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessKind {
    Compute,
    Graphics,
    ComputeAndGraphics,
}

impl Driver {
    /// The first number of the version, such as 580.
    pub fn branch(&self) -> Option<u32> {
        self.version.split('.').next()?.parse().ok()
    }

    /// Compares the version's numbers in order, so 535.98 is older than 535.104.05. A missing number counts as 0.
    pub(crate) fn is_at_least(&self, oldest: [u32; 3]) -> bool {
        let mut numbers = self.version.split('.').map(|number| number.parse().unwrap_or(0));
        oldest.map(|_| numbers.next().unwrap_or(0)) >= oldest
    }
}

impl Sample {
    pub(crate) fn processes_of(&self, container_id: &str) -> &[GpuProcess] {
        self.processes.get(container_id).map_or(&[], Vec::as_slice)
    }

    /// The container's processes that can be clients of MPS. Graphics never goes through it.
    pub(crate) fn computing_in(&self, container_id: &str) -> impl Iterator<Item = &GpuProcess> {
        self.processes_of(container_id).iter().filter(|process| process.kind != ProcessKind::Graphics)
    }

    pub(crate) fn used_by(&self, container_id: &str) -> Mebibytes {
        self.processes_of(container_id).iter().map(|process| process.used).sum()
    }

    pub(crate) fn all_processes(&self) -> impl Iterator<Item = &GpuProcess> {
        self.processes.values().flatten()
    }

    /// The container's largest processes, as few as hold `amount` together, and what they hold.
    pub(crate) fn largest_holding(&self, container_id: &str, amount: Mebibytes) -> (Vec<u32>, Mebibytes) {
        let mut processes = self.processes_of(container_id).to_vec();
        processes.sort_by_key(|process| Reverse(process.used));
        let (mut pids, mut held) = (vec![], Mebibytes(0));
        for process in processes {
            if held < amount {
                pids.push(process.pid);
                held = [held, process.used].into_iter().sum();
            }
        }
        (pids, held)
    }

    /// Counts the memory of these processes as free.
    pub(crate) fn release(&mut self, pids: &[u32]) {
        for processes in self.processes.values_mut() {
            let released = processes.extract_if(.., |process| pids.contains(&process.pid));
            self.free = released.map(|process| process.used).chain([self.free]).sum();
        }
    }

    /// The memory that is in use and belongs to no process.
    pub(crate) fn unaccounted(&self) -> Mebibytes {
        self.used.saturating_sub(self.all_processes().map(|process| process.used).sum())
    }
}
