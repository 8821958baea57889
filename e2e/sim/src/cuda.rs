//! The CUDA driver API, as far as memory goes. There is nothing behind a pointer, and no kernel runs.

use std::{
    cell::Cell,
    ffi::{c_int, c_uint},
    io::{Read, Write},
    os::{fd::IntoRawFd, unix::net::UnixStream},
    path::PathBuf,
    sync::{Mutex, PoisonError},
};

use crate::{
    protocol::MIB,
    rm::{
        Client, Device, HEAP_FREE, HEAP_SIZE, HOST_MEMORY_CLASS, OUT_OF_MEMORY, Status, VIDEO_MEMORY_CLASS,
    },
};

const INVALID_VALUE: c_int = 1;
const CUDA_OUT_OF_MEMORY: c_int = 2;
const NOT_INITIALIZED: c_int = 3;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;
const MPS_ENABLED: c_int = 133;

/// The video memory that a new context asks for, before rounding. Under MPS it borrows one small block instead.
fn context_allocations(under_mps: bool) -> Vec<u64> {
    [vec![0x42_0000, 0x44C_6880, 0x19C8_0000], vec![2 * MIB; if under_mps { 13 } else { 14 }]].concat()
}

struct Cuda {
    client: Client,
    /// The ordinals of the devices that have a context.
    contexts: Vec<usize>,
    mps: Option<UnixStream>,
    total: Option<u64>,
}

static CUDA: Mutex<Option<Cuda>> = Mutex::new(None);

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

/// Runs `work` on a device: the one named, or the current context's.
fn on_device(ordinal: Option<c_int>, work: impl FnOnce(&mut Cuda, Device) -> Result<(), Status>) -> c_int {
    let mut cuda = CUDA.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(cuda) = cuda.as_mut() else { return NOT_INITIALIZED };
    let ordinal = ordinal.map_or(CURRENT.get(), |ordinal| ordinal.cast_unsigned() as usize);
    let Some(&device) = cuda.client.devices.get(ordinal) else { return INVALID_DEVICE };
    match work(cuda, device) {
        Ok(()) => 0,
        Err(OUT_OF_MEMORY) => CUDA_OUT_OF_MEMORY,
        Err(_) => INVALID_VALUE,
    }
}

/// Like the real library, one that cannot reach MPS runs without it and says nothing.
fn join_mps() -> Option<UnixStream> {
    let folder = PathBuf::from(
        std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|| "/tmp/nvidia-mps".into()),
    );
    let mut daemon = UnixStream::connect(folder.join("control")).ok()?;
    daemon.write_all(b"attach\n").ok()?;
    daemon.read_exact(&mut [0]).ok().map(|()| daemon)
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: c_uint) -> c_int {
    let mut cuda = CUDA.lock().unwrap_or_else(PoisonError::into_inner);
    if cuda.is_none() {
        let client = Client::connect().ok().filter(|client| !client.devices.is_empty());
        *cuda = client.map(|client| Cuda { client, contexts: vec![], mps: join_mps(), total: None });
    }
    if cuda.is_some() { 0 } else { NO_DEVICE }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut c_int) -> c_int {
    on_device(Some(0), |cuda, _| {
        c_int::try_from(cuda.client.devices.len()).map(|found| *count = found).or(Err(1))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, ordinal: c_int) -> c_int {
    on_device(Some(ordinal), |cuda, _| {
        *value = (attribute == MPS_ENABLED && cuda.mps.is_some()).into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, ordinal: c_int) -> c_int {
    on_device(Some(ordinal), |cuda, device| {
        *context = ordinal.cast_unsigned() as usize + 1;
        if !cuda.contexts.contains(context) {
            for bytes in context_allocations(cuda.mps.is_some()) {
                cuda.client.alloc_memory(device, VIDEO_MEMORY_CLASS, bytes)?;
            }
            cuda.contexts.push(*context);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> c_int {
    CURRENT.set(context.saturating_sub(1));
    0
}

/// Like the real library, it keeps the first total that it saw.
#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64) -> c_int {
    on_device(None, |cuda, device| {
        let [free_now, total_now] = cuda.client.memory_figures(device, [HEAP_FREE, HEAP_SIZE])?;
        (*free, *total) = (free_now, *cuda.total.get_or_insert(total_now));
        Ok(())
    })
}

/// A pointer, like an allocation handle, is the driver's handle.
fn allocate(result: &mut u64, ordinal: Option<c_int>, class: u32, bytes: u64) -> c_int {
    on_device(ordinal, |cuda, device| {
        cuda.client.alloc_memory(device, class, bytes).map(|handle| *result = handle.into())
    })
}

fn handle(pointer: u64) -> u32 {
    pointer.try_into().unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(pointer: &mut u64, bytes: u64) -> c_int {
    allocate(pointer, None, VIDEO_MEMORY_CLASS, bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(pointer: &mut u64, bytes: u64) -> c_int {
    allocate(pointer, None, HOST_MEMORY_CLASS, bytes)
}

/// The properties start with the type, the handle types, the kind of location and its number.
#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(result: &mut u64, bytes: u64, properties: &[c_int; 4], _flags: u64) -> c_int {
    match *properties {
        [_, _, 1, ordinal] => allocate(result, Some(ordinal), VIDEO_MEMORY_CLASS, bytes),
        _ => allocate(result, None, HOST_MEMORY_CLASS, bytes),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(pointer: u64) -> c_int {
    on_device(None, |cuda, device| cuda.client.free(device, handle(pointer)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(allocation: u64) -> c_int {
    cuMemFree_v2(allocation)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemExportToShareableHandle(
    fd: &mut c_int,
    allocation: u64,
    _kind: c_int,
    _flags: u64,
) -> c_int {
    on_device(None, |cuda, device| {
        cuda.client.export(device, handle(allocation)).map(|file| *fd = file.into_raw_fd())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemImportFromShareableHandle(result: &mut u64, fd: u64, _kind: c_int) -> c_int {
    on_device(None, |cuda, device| {
        cuda.client.import(device, handle(fd).cast_signed()).map(|new| *result = new.into())
    })
}

#[repr(C)]
struct IpcHandle([u32; 16]);

#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(result: &mut IpcHandle, pointer: u64) -> c_int {
    on_device(None, |cuda, _| {
        result.0[..2].copy_from_slice(&[cuda.client.handle, handle(pointer)]);
        cuda.client.share(handle(pointer))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(pointer: &mut u64, source: IpcHandle, _flags: c_uint) -> c_int {
    on_device(None, |cuda, device| {
        cuda.client.duplicate(device, source.0[0], source.0[1]).map(|new| *pointer = new.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_asks_for_what_the_real_one_was_recorded_asking() {
        let recordings = [
            (include_str!("../../recordings/paths.txt"), false),
            (include_str!("../../recordings/paths-under-mps.txt"), true),
        ];
        for (recording, under_mps) in recordings {
            let size_asked = |line: &str| {
                let buffer = |field: usize| hex::decode(line.split(' ').nth(field)?.split_once(':')?.1).ok();
                let is_video_memory = line.split(' ').nth(3)? == "2b"
                    && *buffer(4)?.get(12)? == 0x40
                    && *buffer(4)?.get(13)? == 0;
                is_video_memory.then(|| Some(u64::from_le_bytes(*buffer(6)?.get(64..)?.first_chunk()?)))?
            };
            let start = recording.lines().take_while(|line| !line.starts_with("mark start"));
            let (mut recorded, mut simulated) =
                (start.filter_map(size_asked).collect::<Vec<_>>(), context_allocations(under_mps));
            recorded.sort_unstable();
            simulated.sort_unstable();
            assert_eq!(simulated, recorded);
        }
    }
}
