//! Who holds what on each GPU at one moment.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use aliquot_crds::{GpuUuid, Mebibytes};
use nvml_wrapper::{
    Nvml, enums::device::UsedGpuMemory, error::NvmlError, struct_wrappers::device::ProcessInfo,
};

use crate::processes::containers_of;

const LISTING_ATTEMPTS: usize = 3;
const UTILIZATION_WINDOW: Duration = Duration::from_secs(5);

/// In percent, by PID. An idle process is missing.
pub(in crate::agent) type Utilization = BTreeMap<u32, u32>;

pub(in crate::agent) struct GpuSample {
    pub(in crate::agent) uuid: GpuUuid,
    pub(in crate::agent) free: Mebibytes,
    pub(in crate::agent) used: Mebibytes,
    pub(in crate::agent) processes: Vec<ProcessSample>,
}

pub(in crate::agent) struct ProcessSample {
    pub(super) pid: u32,
    pub(super) containers: Vec<String>,
    pub(super) used: Mebibytes,
}

impl GpuSample {
    pub(in crate::agent) fn used_by(&self, container_id: &str) -> Mebibytes {
        self.processes_of(container_id).map(|process| process.used).sum()
    }

    pub(in crate::agent) fn pids_of(&self, container_id: &str) -> impl Iterator<Item = u32> {
        self.processes_of(container_id).map(|process| process.pid)
    }

    /// The container's largest processes, as few as hold `amount` together, and what they hold.
    pub(in crate::agent) fn largest_holding(
        &self,
        container_id: &str,
        amount: Mebibytes,
    ) -> (Vec<u32>, Mebibytes) {
        let mut processes: Vec<_> = self.processes_of(container_id).collect();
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

    pub(in crate::agent) fn unaccounted(&self) -> Mebibytes {
        self.used.saturating_sub(self.processes.iter().map(|process| process.used).sum())
    }

    fn processes_of(&self, container_id: &str) -> impl Iterator<Item = &ProcessSample> {
        self.processes.iter().filter(move |process| process.containers.iter().any(|id| id == container_id))
    }
}

pub(in crate::agent) fn sample(nvml: &Nvml) -> anyhow::Result<Vec<GpuSample>> {
    let mut gpus = vec![];
    for index in 0..nvml.device_count()? {
        let device = nvml.device_by_index(index)?;
        let listed =
            [list(|| device.running_compute_processes())?, list(|| device.running_graphics_processes())?];
        // A process that both computes and draws is in both lists, with its whole use in each.
        let bytes_by_pid: BTreeMap<_, _> = (listed.into_iter().flatten())
            .filter_map(|process| match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some((process.pid, bytes)),
                UsedGpuMemory::Unavailable => None,
            })
            .collect();
        let mebibytes = Mebibytes::from_bytes_rounding_down;
        let process =
            |(pid, bytes)| ProcessSample { pid, containers: containers_of(pid), used: mebibytes(bytes) };
        let memory = device.memory_info()?;
        gpus.push(GpuSample {
            uuid: device.uuid()?.parse()?,
            free: mebibytes(memory.free),
            used: mebibytes(memory.used),
            processes: bytes_by_pid.into_iter().map(process).collect(),
        });
    }
    Ok(gpus)
}

/// A GPU is missing if its driver does not tell.
pub(in crate::agent) fn utilization(nvml: &Nvml) -> anyhow::Result<BTreeMap<GpuUuid, Utilization>> {
    let since = SystemTime::now().duration_since(UNIX_EPOCH)?.saturating_sub(UTILIZATION_WINDOW);
    let mut gpus = BTreeMap::new();
    for index in 0..nvml.device_count()? {
        let device = nvml.device_by_index(index)?;
        let mut samples = match device.process_utilization_stats(u64::try_from(since.as_micros())?) {
            Ok(samples) => samples,
            Err(NvmlError::NotFound) => vec![],
            Err(_) => continue,
        };
        samples.sort_by_key(|sample| sample.timestamp);
        gpus.insert(
            device.uuid()?.parse()?,
            samples.iter().map(|sample| (sample.pid, sample.sm_util)).collect(),
        );
    }
    Ok(gpus)
}

/// A list can grow between the call that sizes it and the call that fills it.
fn list(listing: impl Fn() -> Result<Vec<ProcessInfo>, NvmlError>) -> Result<Vec<ProcessInfo>, NvmlError> {
    let mut attempts = (1..LISTING_ATTEMPTS).map(|_| listing());
    attempts.find(|result| !matches!(result, Err(NvmlError::InsufficientSize(_)))).unwrap_or_else(&listing)
}
