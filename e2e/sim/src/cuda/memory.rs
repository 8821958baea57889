//! The calls that allocate, share and copy memory. Only memory from `cuMemAlloc` is mapped and can hold data.

use std::{
    ffi::{c_int, c_uint},
    os::fd::IntoRawFd,
    thread,
    time::Duration,
};

use super::{
    errors::ILLEGAL_ADDRESS,
    state::{on_device, with_cuda},
};
use crate::{
    protocol::{Copied, MIB, Request},
    rm::{HEAP_FREE, HEAP_SIZE, HOST_MEMORY_CLASS, VIDEO_MEMORY_CLASS},
};

/// An address is the low part of a handle, shifted by this much. That leaves each block 256 GiB.
const ADDRESS_SHIFT: u32 = 38;
const HANDLE_PREFIX: u32 = 0x5C00_0000;

/// Like the real library, it keeps the first total that it saw.
#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64) -> c_int {
    on_device(None, |cuda, device| {
        let [free_now, total_now] = cuda.client.memory_info(device, [HEAP_FREE, HEAP_SIZE])?;
        (*free, *total) = (free_now, *cuda.total.get_or_insert(total_now));
        Ok(())
    })
}

/// The result, whether CUDA calls it a pointer or an allocation handle, is the kernel driver's handle.
fn allocate(result: &mut u64, ordinal: Option<c_int>, class: u32, bytes: u64) -> c_int {
    on_device(ordinal, |cuda, device| {
        cuda.client.alloc_memory(device, class, bytes).map(|handle| *result = handle.into())
    })
}

fn handle(pointer: u64) -> u32 {
    pointer
        .try_into()
        .unwrap_or_else(|_| HANDLE_PREFIX | u32::try_from(pointer >> ADDRESS_SHIFT).unwrap_or(0))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuMemAlloc_v2(pointer: &mut u64, bytes: u64) -> c_int {
    on_device(None, |cuda, device| {
        let memory = cuda.client.alloc_memory(device, VIDEO_MEMORY_CLASS, bytes)?;
        *pointer = u64::from(memory & !HANDLE_PREFIX) << ADDRESS_SHIFT;
        cuda.client.register_for_rdma(device, memory)?;
        cuda.uvm.map(&cuda.client, device, memory, *pointer, bytes.next_multiple_of(2 * MIB))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuMemcpyHtoD_v2(address: u64, source: *const u8, bytes: u64) -> c_int {
    copy(address, source.expose_provenance(), bytes, true)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoH_v2(destination: *mut u8, address: u64, bytes: u64) -> c_int {
    copy(address, destination.expose_provenance(), bytes, false)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(address: u64, value: u8, bytes: usize) -> c_int {
    cuMemcpyHtoD_v2(address, vec![value; bytes].as_ptr(), bytes as u64)
}

fn copy(address: u64, buffer: usize, bytes: u64, to_gpu: bool) -> c_int {
    with_cuda(|cuda| {
        let (client, space, buffer) = (cuda.client.handle, cuda.uvm.id, buffer as u64);
        loop {
            match (Request::Copy { client, space, address, buffer, bytes, to_gpu }).send() {
                Ok(Copied::Done) => return Ok(()),
                Ok(Copied::Paused) => thread::sleep(Duration::from_millis(1)),
                Ok(Copied::Fault) | Err(_) => return Err(ILLEGAL_ADDRESS),
            }
        }
    })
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
    on_device(None, |cuda, device| {
        if pointer >> ADDRESS_SHIFT != 0 {
            cuda.uvm.unmap(&cuda.client, pointer)?;
        }
        cuda.client.free(device, handle(pointer))
    })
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
