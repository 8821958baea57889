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

const LISTS: [(&str, ProcessKind); 2] = [
    ("nvmlDeviceGetComputeRunningProcesses_v3", ProcessKind::Compute),
    ("nvmlDeviceGetGraphicsRunningProcesses_v3", ProcessKind::Graphics),
];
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

pub(super) fn take(
    device: &Device<'_>,
    owners: &mut Owners,
    utilization_window: Option<Duration>,
) -> anyhow::Result<Sample> {
    // A process that both computes and draws is in both lists, with its whole use in each.
    let mut listed = BTreeMap::new();
    for (name, kind) in LISTS {
        for process in list(device, name)?.into_iter().filter(|process| process.used != NOT_AVAILABLE) {
            let is_in_both = listed.get(&process.pid).is_some_and(|&(_, earlier)| earlier != kind);
            let kind = if is_in_both { ProcessKind::ComputeAndGraphics } else { kind };
            listed.insert(process.pid, (process.used, kind));
        }
    }
    let mebibytes = Mebibytes::from_bytes_rounding_down;
    let (free, used) = match device.memory_info() {
        Ok(memory) => (memory.free, memory.used),
        // A GPU with no memory of its own answers so. It is unsupported, but it has not failed.
        Err(NvmlError::NotSupported) => (0, 0),
        Err(error) => return Err(error.into()),
    };

    owners.update(&listed.keys().copied().collect::<Vec<_>>());
    let mut processes = BTreeMap::<_, Vec<_>>::new();
    for (pid, (bytes, kind)) in listed {
        let (container_id, own_pid) =
            owners.get(pid).map(|owner| (owner.container_id.clone(), owner.own_pid)).unwrap_or_default();
        processes.entry(container_id).or_default().push(GpuProcess {
            pid,
            own_pid,
            used: mebibytes(bytes),
            kind,
        });
    }
    Ok(Sample {
        gpu: device.uuid()?.parse()?,
        free: mebibytes(free),
        used: mebibytes(used),
        processes,
        utilization: utilization_window.and_then(|window| utilization(device, window)),
    })
}

/// nvml-wrapper first asks for the length of a list, which costs the driver as much as the list itself.
fn list(device: &Device<'_>, name: &str) -> anyhow::Result<Vec<ProcessInfo>> {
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
                processes.truncate(count as usize);
                return Ok(result.map(|()| processes)?);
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
