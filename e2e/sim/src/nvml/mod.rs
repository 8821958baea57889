//! The simulated `libnvidia-ml.so.1`: the part of NVML that the agent calls.
//!
//! A device handle is the GPU's index among the visible ones. As with the real library, any thread may make any call.

mod health;

use std::{
    ffi::{CStr, c_char, c_int, c_uint},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use crate::{
    protocol::{Fault, GpuFault, MIB, Machine, Request},
    rm::{Client, Device, HEAP_FREE, HEAP_SIZE, TOTAL_RAM},
};

const UNINITIALIZED: c_int = 1;
const INVALID_ARGUMENT: c_int = 2;
const NOT_SUPPORTED: c_int = 3;
const NOT_FOUND: c_int = 6;
const INSUFFICIENT_SIZE: c_int = 7;
const DRIVER_NOT_LOADED: c_int = 9;
const GPU_IS_LOST: c_int = 15;
const UNKNOWN: c_int = 999;

/// How often a call that hangs checks whether the fault has been lifted.
const FAULT_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// One reference to the shared client for each `nvmlInit` that no `nvmlShutdown` has matched yet.
static INITS: Mutex<Vec<Arc<Client>>> = Mutex::new(vec![]);

fn inits() -> MutexGuard<'static, Vec<Arc<Client>>> {
    INITS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn client() -> Result<Arc<Client>, c_int> {
    inits().last().cloned().ok_or(UNINITIALIZED)
}

/// Returns the machine's current state once NVML, and the GPU if one is given, can answer. It holds no lock, so a
/// call that hangs delays no other thread.
fn wait_until_responsive(gpu: Option<u32>) -> Result<Machine, c_int> {
    loop {
        let machine: Machine = Request::Describe.send().or(Err(GPU_IS_LOST))?;
        match (machine.has(Fault::NvmlStalls), gpu.and_then(|gpu| machine.gpu_fault(gpu))) {
            (true, _) | (_, Some(GpuFault::Hangs)) => thread::sleep(FAULT_POLL_INTERVAL),
            (_, Some(GpuFault::Lost)) => return Err(GPU_IS_LOST),
            (_, Some(GpuFault::Errs)) => return Err(UNKNOWN),
            (_, None) => return Ok(machine),
        }
    }
}

/// Runs a call that concerns no single GPU, and returns its NVML status.
fn on_system(work: impl FnOnce(&Client, &Machine) -> Result<(), c_int>) -> c_int {
    client().and_then(|client| work(&client, &wait_until_responsive(None)?)).err().unwrap_or(0)
}

/// Runs a call on one GPU, and returns its NVML status.
fn on_device(index: usize, work: impl FnOnce(&Client, &Machine, Device) -> Result<(), c_int>) -> c_int {
    let result = client().and_then(|client| {
        let device = *client.devices.get(index).ok_or(INVALID_ARGUMENT)?;
        work(&client, &wait_until_responsive(Some(device.gpu))?, device)
    });
    result.err().unwrap_or(0)
}

/// # Safety
/// `buffer` has room for `size` bytes.
unsafe fn copy_text(text: &str, buffer: *mut c_char, size: c_uint) -> Result<(), c_int> {
    // SAFETY: the caller guarantees that the buffer has `size` bytes.
    let buffer = unsafe { std::slice::from_raw_parts_mut(buffer.cast::<u8>(), size as usize) };
    buffer
        .get_mut(..=text.len())
        .ok_or(INSUFFICIENT_SIZE)?
        .copy_from_slice(&[text.as_bytes(), &[0]].concat());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> c_int {
    let mut inits = inits();
    let Some(client) = inits.last().cloned().or_else(|| Client::connect().ok().map(Arc::new)) else {
        return DRIVER_NOT_LOADED;
    };
    inits.push(client);
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> c_int {
    inits().pop().map_or(UNINITIALIZED, |_| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetDriverVersion(buffer: *mut c_char, size: c_uint) -> c_int {
    // SAFETY: NVML requires `buffer` to have room for `size` bytes.
    on_system(|_, machine| unsafe { copy_text(&machine.driver_version, buffer, size) })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: &mut c_uint) -> c_int {
    on_system(|client, _| {
        client.devices.len().try_into().map(|found| *count = found).or(Err(INVALID_ARGUMENT))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, device: &mut usize) -> c_int {
    *device = index as usize;
    on_device(*device, |_, _, _| Ok(()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: &mut usize) -> c_int {
    // SAFETY: NVML requires `uuid` to be a C string.
    let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
    on_system(|client, machine| {
        let index = client.devices.iter().position(|device| machine.uuid(device.gpu) == Some(&uuid));
        index.map(|index| *device = index).ok_or(NOT_FOUND)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNumaNodeId(index: usize, node: &mut c_uint) -> c_int {
    on_device(index, |_, machine, device| {
        machine.has(Fault::MemoryIsNumaNode).then(|| *node = 1 + device.gpu).ok_or(NOT_SUPPORTED)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(index: usize, buffer: *mut c_char, size: c_uint) -> c_int {
    // SAFETY: NVML requires `buffer` to have room for `size` bytes.
    on_device(index, |_, machine, device| unsafe {
        copy_text(machine.uuid(device.gpu).ok_or(GPU_IS_LOST)?, buffer, size)
    })
}

/// The N of `/dev/nvidiaN`.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMinorNumber(index: usize, minor: &mut c_uint) -> c_int {
    on_device(index, |_, _, device| {
        *minor = device.gpu;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetName(index: usize, buffer: *mut c_char, size: c_uint) -> c_int {
    // SAFETY: NVML requires `buffer` to have room for `size` bytes.
    on_device(index, |_, _, _| unsafe { copy_text("Simulated GPU", buffer, size) })
}

#[repr(C)]
struct Memory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(index: usize, memory: &mut Memory) -> c_int {
    on_device(index, |client, machine, device| {
        if machine.has(Fault::NoMemoryOfItsOwn) {
            return Err(NOT_SUPPORTED);
        }
        let [free, mut total, heap] =
            client.memory_info(device, [HEAP_FREE, TOTAL_RAM, HEAP_SIZE]).or(Err(GPU_IS_LOST))?;
        if machine.has(Fault::NvmlShowsWholeGpu) {
            total = machine.gpu_mebibytes * MIB;
        }
        *memory = Memory { version: memory.version, total, reserved: total - heap, free, used: heap - free };
        Ok(())
    })
}

#[repr(C)]
struct ProcessInfo {
    pid: c_uint,
    bytes: u64,
    instances: [c_uint; 2],
}

/// # Safety
/// `list` has room for `count` entries.
unsafe fn list_processes(index: usize, count: &mut c_uint, list: *mut ProcessInfo, graphics: bool) -> c_int {
    on_device(index, |_, _, device| {
        let mut processes: Vec<(u32, u64)> =
            Request::Processes { gpu: device.gpu }.send().or(Err(GPU_IS_LOST))?;
        let drawing: Vec<(u32, bool)> = Request::Drawing.send().or(Err(GPU_IS_LOST))?;
        processes.retain(|(pid, _)| {
            let drawer = drawing.iter().find(|drawer| drawer.0 == *pid);
            drawer.map_or(!graphics, |&(_, computes)| graphics || computes)
        });
        let capacity = std::mem::replace(count, processes.len().try_into().or(Err(INVALID_ARGUMENT))?);
        if *count > capacity {
            return Err(INSUFFICIENT_SIZE);
        }
        for (position, (pid, bytes)) in processes.into_iter().enumerate() {
            // SAFETY: the caller guarantees that the list has `capacity` entries.
            unsafe { list.add(position).write(ProcessInfo { pid, bytes, instances: [c_uint::MAX; 2] }) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    index: usize,
    count: &mut c_uint,
    list: *mut ProcessInfo,
) -> c_int {
    // SAFETY: NVML requires the list to have `count` entries.
    unsafe { list_processes(index, count, list, false) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetGraphicsRunningProcesses_v3(
    index: usize,
    count: &mut c_uint,
    list: *mut ProcessInfo,
) -> c_int {
    // SAFETY: NVML requires the list to have `count` entries.
    unsafe { list_processes(index, count, list, true) }
}

#[repr(C)]
struct UtilizationSample {
    pid: c_uint,
    timestamp: u64,
    /// The utilization of the SMs, the memory, the encoder and the decoder.
    percentages: [c_uint; 4],
}

/// Divides 100% equally among the processes that are running an endless kernel.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetProcessUtilization(
    index: usize,
    list: *mut UtilizationSample,
    count: &mut c_uint,
    since: u64,
) -> c_int {
    on_device(index, |_, _, device| {
        let busy: Vec<(u32, u32)> = Request::Busy { gpu: device.gpu }.send().or(Err(GPU_IS_LOST))?;
        let capacity = std::mem::replace(count, busy.len().try_into().or(Err(INVALID_ARGUMENT))?);
        if busy.is_empty() {
            return Err(NOT_FOUND);
        }
        if *count > capacity {
            return Err(INSUFFICIENT_SIZE);
        }
        for (position, (pid, percent)) in busy.into_iter().enumerate() {
            let sample = UtilizationSample { pid, timestamp: since + 1, percentages: [percent, 0, 0, 0] };
            // SAFETY: NVML requires the list to have `capacity` entries.
            unsafe { list.add(position).write(sample) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(index: usize, current: &mut c_uint, pending: &mut c_uint) -> c_int {
    on_device(index, |_, machine, _| {
        [*current, *pending] = [machine.has(Fault::MigMode).into(); 2];
        Ok(())
    })
}

/// The argument of `nvmlDeviceSetMemoryLimits_v1`.
#[repr(C)]
struct Limits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

/// The argument of `nvmlDeviceGetMemoryLimits_v1`, which adds the bytes in use.
#[repr(C)]
struct LimitsAndUse(Limits, u64);

/// An older driver's library lacks these two calls. This one has them, and says that they are not supported.
fn limits(device: Device, limits: &Limits, set: bool) -> Result<(u64, u64, u64), c_int> {
    // SAFETY: NVML requires the cgroup's path to be a C string.
    let cgroup = unsafe { CStr::from_ptr(limits.cgroup) }.to_string_lossy().into();
    let request = Request::Limits { gpu: device.gpu, cgroup, set: set.then_some((limits.soft, limits.hard)) };
    request.send().unwrap_or(Err(GPU_IS_LOST))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceSetMemoryLimits_v1(index: usize, wanted: &Limits) -> c_int {
    on_device(index, |_, _, device| limits(device, wanted, true).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryLimits_v1(index: usize, answer: &mut LimitsAndUse) -> c_int {
    on_device(index, |_, _, device| {
        limits(device, &answer.0, false).map(|found| (answer.0.soft, answer.0.hard, answer.1) = found)
    })
}
