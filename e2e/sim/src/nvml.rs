//! The part of NVML that the agent calls. A device handle is its index among the visible GPUs.

use std::{
    ffi::{CStr, c_char, c_int, c_uint},
    sync::{Mutex, PoisonError},
};

use crate::{
    protocol::{Fault, Machine, Request},
    rm::{Client, Device, HEAP_FREE, HEAP_SIZE, TOTAL_RAM},
};

const UNINITIALIZED: c_int = 1;
const INVALID_ARGUMENT: c_int = 2;
const NOT_FOUND: c_int = 6;
const INSUFFICIENT_SIZE: c_int = 7;
const DRIVER_NOT_LOADED: c_int = 9;
const GPU_IS_LOST: c_int = 15;

static CLIENT: Mutex<Option<Client>> = Mutex::new(None);

fn with_client(work: impl FnOnce(&Client) -> Result<(), c_int>) -> c_int {
    let mut client = CLIENT.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(client) = client.as_mut() else { return UNINITIALIZED };
    loop {
        match Request::Describe.send::<Machine>() {
            Ok(machine) if machine.has(Fault::NvmlStalls) => {
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
            Ok(machine) => break client.machine = machine,
            Err(_) => return GPU_IS_LOST,
        }
    }
    work(client).err().unwrap_or(0)
}

fn on_device(index: usize, work: impl FnOnce(&Client, Device) -> Result<(), c_int>) -> c_int {
    with_client(|client| work(client, *client.devices.get(index).ok_or(INVALID_ARGUMENT)?))
}

/// # Safety
/// `buffer` has room for `size` bytes.
unsafe fn copy_text(text: &str, buffer: *mut c_char, size: c_uint) -> Result<(), c_int> {
    // SAFETY: the caller vouches for the buffer.
    let buffer = unsafe { std::slice::from_raw_parts_mut(buffer.cast::<u8>(), size as usize) };
    buffer
        .get_mut(..=text.len())
        .ok_or(INSUFFICIENT_SIZE)?
        .copy_from_slice(&[text.as_bytes(), &[0]].concat());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> c_int {
    let mut client = CLIENT.lock().unwrap_or_else(PoisonError::into_inner);
    *client = client.take().or_else(|| Client::connect().ok());
    if client.is_some() { 0 } else { DRIVER_NOT_LOADED }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> c_int {
    CLIENT.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(UNINITIALIZED, |_| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetDriverVersion(buffer: *mut c_char, size: c_uint) -> c_int {
    // SAFETY: NVML's contract.
    with_client(|client| unsafe { copy_text(&client.machine.driver_version, buffer, size) })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: &mut c_uint) -> c_int {
    with_client(|client| {
        client.devices.len().try_into().map(|found| *count = found).or(Err(INVALID_ARGUMENT))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, device: &mut usize) -> c_int {
    *device = index as usize;
    on_device(*device, |_, _| Ok(()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(index: usize, buffer: *mut c_char, size: c_uint) -> c_int {
    // SAFETY: NVML's contract.
    on_device(index, |client, device| unsafe {
        copy_text(&client.machine.uuids[device.gpu as usize], buffer, size)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetName(index: usize, buffer: *mut c_char, size: c_uint) -> c_int {
    // SAFETY: NVML's contract.
    on_device(index, |_, _| unsafe { copy_text("Simulated GPU", buffer, size) })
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
    on_device(index, |client, device| {
        let [free, total, heap] =
            client.memory_figures(device, [HEAP_FREE, TOTAL_RAM, HEAP_SIZE]).or(Err(GPU_IS_LOST))?;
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

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    index: usize,
    count: &mut c_uint,
    list: *mut ProcessInfo,
) -> c_int {
    on_device(index, |_, device| {
        let processes: Vec<(u32, u64)> =
            Request::Processes { gpu: device.gpu }.send().or(Err(GPU_IS_LOST))?;
        let room = std::mem::replace(count, processes.len().try_into().or(Err(INVALID_ARGUMENT))?);
        if *count > room {
            return Err(INSUFFICIENT_SIZE);
        }
        for (position, (pid, bytes)) in processes.into_iter().enumerate() {
            // SAFETY: by NVML's contract the list has `room` entries.
            unsafe { list.add(position).write(ProcessInfo { pid, bytes, instances: [c_uint::MAX; 2] }) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGraphicsRunningProcesses_v3(
    index: usize,
    count: &mut c_uint,
    _list: *mut ProcessInfo,
) -> c_int {
    *count = 0;
    on_device(index, |_, _| Ok(()))
}

#[repr(C)]
struct UtilizationSample {
    pid: c_uint,
    timestamp: u64,
    /// Of the SMs, the memory, the encoder and the decoder.
    percentages: [c_uint; 4],
}

/// Busy processes take equal turns.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetProcessUtilization(
    index: usize,
    list: *mut UtilizationSample,
    count: &mut c_uint,
    since: u64,
) -> c_int {
    on_device(index, |_, device| {
        let busy: Vec<u32> = Request::Busy { gpu: device.gpu }.send().or(Err(GPU_IS_LOST))?;
        let room = std::mem::replace(count, busy.len().try_into().or(Err(INVALID_ARGUMENT))?);
        let each = 100_u32.checked_div(*count).ok_or(NOT_FOUND)?;
        if *count > room {
            return Err(INSUFFICIENT_SIZE);
        }
        for (position, pid) in busy.into_iter().enumerate() {
            let sample = UtilizationSample { pid, timestamp: since + 1, percentages: [each, 0, 0, 0] };
            // SAFETY: by NVML's contract the list has `room` entries.
            unsafe { list.add(position).write(sample) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(index: usize, current: &mut c_uint, pending: &mut c_uint) -> c_int {
    on_device(index, |client, _| {
        [*current, *pending] = [client.machine.has(Fault::MigMode).into(); 2];
        Ok(())
    })
}

/// What Set takes. Get's structure has the use after it.
#[repr(C)]
struct Limits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

#[repr(C)]
struct LimitsAndUse(Limits, u64);

/// An older driver's library lacks these two calls. This one has them, and says that they are not supported.
fn limits(device: Device, limits: &Limits, set: bool) -> Result<(u64, u64, u64), c_int> {
    // SAFETY: by NVML's contract this is a C string.
    let cgroup = unsafe { CStr::from_ptr(limits.cgroup) }.to_string_lossy().into();
    let request = Request::Limits { gpu: device.gpu, cgroup, set: set.then_some((limits.soft, limits.hard)) };
    request.send().unwrap_or(Err(GPU_IS_LOST))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceSetMemoryLimits_v1(index: usize, wanted: &Limits) -> c_int {
    on_device(index, |_, device| limits(device, wanted, true).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryLimits_v1(index: usize, answer: &mut LimitsAndUse) -> c_int {
    on_device(index, |_, device| {
        limits(device, &answer.0, false).map(|found| (answer.0.soft, answer.0.hard, answer.1) = found)
    })
}
