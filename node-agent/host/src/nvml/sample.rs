//! Reads who holds what on one GPU.

use std::{
    collections::BTreeMap,
    ffi::{c_uint, c_void},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use aliquot_crds::Mebibytes;
use aliquot_model::{GpuProcess, Pid, ProcessKind, Sample};
use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_try},
};

use super::owners::Owners;

const COMPUTE_LIST: &str = "nvmlDeviceGetComputeRunningProcesses_v3";
const GRAPHICS_LIST: &str = "nvmlDeviceGetGraphicsRunningProcesses_v3";
const USUAL_PROCESSES: usize = 128;
const NOT_AVAILABLE: u64 = u64::MAX;

/// NVML's `nvmlProcessInfo_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct ProcessInfo {
    pid: c_uint,
    used: u64,
    instances: [c_uint; 2],
}

/// The bytes of each process in one of NVML's lists.
type Holdings = BTreeMap<Pid, u64>;

/// What is kept from one sample of a GPU to the next.
#[derive(Default)]
pub(super) struct Sampler {
    owners: Owners,
    graphics: GraphicsList,
}

impl Sampler {
    pub(super) fn take(
        &mut self,
        device: &Device<'_>,
        utilization_window: Option<Duration>,
    ) -> anyhow::Result<Sample> {
        let computing = list(device, COMPUTE_LIST)?;
        let (free, used) = match device.memory_info() {
            Ok(memory) => (memory.free, memory.used),
            // A GPU with no memory of its own answers so. It is unsupported, but it has not failed.
            Err(NvmlError::NotSupported) => (0, 0),
            Err(error) => return Err(error.into()),
        };
        let drawing = self.graphics.read(used, &computing, || list(device, GRAPHICS_LIST))?;

        // A process that both computes and draws is in both lists, with its whole use in each.
        let listed: Holdings = computing.iter().chain(&drawing).map(|(&pid, &bytes)| (pid, bytes)).collect();
        self.owners.update(&listed.keys().copied().collect::<Vec<_>>());
        let (mut processes, mebibytes) = (BTreeMap::<_, Vec<_>>::new(), Mebibytes::from_bytes_rounding_down);
        for (pid, bytes) in listed {
            let kind = match (computing.contains_key(&pid), drawing.contains_key(&pid)) {
                (true, true) => ProcessKind::ComputeAndGraphics,
                (true, false) => ProcessKind::Compute,
                (false, _) => ProcessKind::Graphics,
            };
            let owner = self.owners.get(pid);
            let (container_id, own_pid) =
                owner.map(|owner| (owner.container_id.clone(), owner.own_pid)).unwrap_or_default();
            let process = GpuProcess { pid, own_pid, used: mebibytes(bytes), kind };
            processes.entry(container_id).or_default().push(process);
        }
        Ok(Sample {
            gpu: device.uuid()?.parse()?,
            free: mebibytes(free),
            used: mebibytes(used),
            processes,
            utilization: utilization_window.and_then(|window| utilization(device, window)),
        })
    }
}

/// The list of graphics processes is nearly half of a sample's cost, also when it is empty, as it is on most nodes.
/// A process cannot join it without taking memory, so an empty list is not read again until the GPU's memory changes.
#[derive(Default)]
struct GraphicsList {
    /// The GPU's used bytes and its compute processes when the list was last found empty.
    empty_beside: Option<(u64, Holdings)>,
    times_skipped: u32,
}

impl GraphicsList {
    /// Memory that no process is listed with can be freed just as a graphics process takes the same amount.
    const MOST_SKIPPED: u32 = 4;

    fn read(
        &mut self,
        used: u64,
        computing: &Holdings,
        list: impl FnOnce() -> anyhow::Result<Holdings>,
    ) -> anyhow::Result<Holdings> {
        let is_unchanged =
            self.empty_beside.as_ref().is_some_and(|then| (then.0, &then.1) == (used, computing));
        if is_unchanged && self.times_skipped < Self::MOST_SKIPPED {
            self.times_skipped += 1;
            return Ok(Holdings::new());
        }
        let drawing = list()?;
        *self =
            Self { empty_beside: drawing.is_empty().then(|| (used, computing.clone())), times_skipped: 0 };
        Ok(drawing)
    }
}

/// nvml-wrapper first asks for the length of a list, which costs the driver as much as the list itself.
fn list(device: &Device<'_>, name: &str) -> anyhow::Result<Holdings> {
    type Function = unsafe extern "C" fn(*mut c_void, *mut c_uint, *mut ProcessInfo) -> c_uint;
    // SAFETY: the type is that of nvml.h, and `device` keeps the library loaded.
    let function = unsafe { device.nvml().lib().__library.get::<Function>(name.as_bytes()) }?;
    let mut processes = vec![ProcessInfo::default(); USUAL_PROCESSES];
    loop {
        let mut count = processes.len().try_into()?;
        // SAFETY: the handle is this library's own, and the buffer has `count` entries.
        match nvml_try(unsafe { function(device.handle().cast(), &raw mut count, processes.as_mut_ptr()) }) {
            Err(NvmlError::InsufficientSize(_)) if count as usize > processes.len() => {
                processes.resize(count as usize * 2, ProcessInfo::default());
            }
            result => {
                result?;
                let known = processes.iter().take(count as usize).filter(|one| one.used != NOT_AVAILABLE);
                return Ok(known.map(|process| (process.pid, process.used)).collect());
            }
        }
    }
}

/// Each process's part of the GPU's time in percent. An idle process is missing.
fn utilization(device: &Device<'_>, window: Duration) -> Option<BTreeMap<Pid, u32>> {
    let since = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.saturating_sub(window);
    let mut samples = match device.process_utilization_stats(u64::try_from(since.as_micros()).ok()?) {
        Err(NvmlError::NotFound) => vec![],
        samples => samples.ok()?,
    };
    samples.sort_by_key(|sample| sample.timestamp);
    Some(samples.iter().map(|sample| (sample.pid, sample.sm_util)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_graphics_process_is_seen_at_once_if_any_memory_changed_and_otherwise_soon() {
        for (why, used, computing, expected) in [
            ("the GPU's use changed", 11, 4, [1, 1, 1, 1, 1, 1]),
            ("a compute process made the room", 10, 3, [1, 1, 1, 1, 1, 1]),
            ("unlisted memory made the room", 10, 4, [0, 0, 0, 0, 1, 1]),
        ] {
            let mut graphics = GraphicsList::default();
            graphics.read(10, &[(1, 4)].into(), || Ok(Holdings::new())).unwrap();
            let mut read = || graphics.read(used, &[(1, computing)].into(), || Ok([(2, 1)].into())).unwrap();
            assert_eq!([(); 6].map(|()| read().len()), expected, "{why}");
        }
    }
}
