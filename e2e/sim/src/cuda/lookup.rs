//! The calls through which the CUDA runtime finds the driver's functions.

use std::{
    ffi::{CStr, c_char, c_int},
    hint::black_box,
};

use super::{contexts, devices, green, kernels, memory};

const PER_THREAD_STREAM: u64 = 2;
const NOT_FOUND: c_int = 500;

/// Stands for a function version from a future CUDA, which the partition library does not know and must leave alone.
#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent_v2(context: usize) -> c_int {
    black_box(contexts::cuCtxSetCurrent(context))
}

fn find(name: &[u8], version: c_int, flags: u64) -> Option<*const ()> {
    Some(match (name, version) {
        (b"cuCtxCreate", 12050..) => contexts::cuCtxCreate_v4 as _,
        (b"cuCtxCreate", 11040..) => contexts::cuCtxCreate_v3 as _,
        (b"cuCtxCreate", 3020..) => contexts::cuCtxCreate_v2 as _,
        (b"cuCtxCreate", _) => contexts::cuCtxCreate as _,
        (b"cuCtxPushCurrent", 4000..) => contexts::cuCtxPushCurrent_v2 as _,
        (b"cuCtxSetCurrent", 99000..) => cuCtxSetCurrent_v2 as _,
        (b"cuCtxSetCurrent", 4000..) => contexts::cuCtxSetCurrent as _,
        (b"cuCtxSynchronize", 13000..) => kernels::cuCtxSynchronize_v2 as _,
        (b"cuDeviceGetAttribute", _) => devices::cuDeviceGetAttribute as _,
        (b"cuDeviceGetDevResource", 12040..) => green::cuDeviceGetDevResource as _,
        (b"cuDevicePrimaryCtxReset", 11000..) => contexts::cuDevicePrimaryCtxReset_v2 as _,
        (b"cuDevicePrimaryCtxRetain", 7000..) => contexts::cuDevicePrimaryCtxRetain as _,
        (b"cuGetProcAddress", 12000..) => cuGetProcAddress_v2 as _,
        (b"cuGetProcAddress", 11030..) => cuGetProcAddress as _,
        (b"cuLaunchKernel", 7000..) if flags == PER_THREAD_STREAM => kernels::cuLaunchKernel_ptsz as _,
        (b"cuLaunchKernel", 4000..) => kernels::cuLaunchKernel as _,
        (b"cuMemAlloc", 3020..) => memory::cuMemAlloc_v2 as _,
        _ => return None,
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    found: &mut *const (),
    version: c_int,
    flags: u64,
) -> c_int {
    // SAFETY: CUDA requires `name` to be a C string.
    *found = find(unsafe { CStr::from_ptr(name) }.to_bytes(), version, flags).unwrap_or(std::ptr::null());
    if found.is_null() { NOT_FOUND } else { 0 }
}

/// This version reports a missing function in `outcome`, and succeeds.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    found: &mut *const (),
    version: c_int,
    flags: u64,
    outcome: Option<&mut c_int>,
) -> c_int {
    // SAFETY: both versions require `name` to be a C string.
    *outcome.unwrap_or(&mut 0) = (unsafe { cuGetProcAddress(name, found, version, flags) } != 0).into();
    0
}

type GetPrimary = extern "C" fn(&mut usize, c_int) -> c_int;

/// The runtime's private table, whose third entry gives a device's primary context.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(table: &mut &[Option<GetPrimary>; 3], _id: &[u8; 16]) -> c_int {
    static TABLE: [Option<GetPrimary>; 3] = [None, None, Some(contexts::cuDevicePrimaryCtxRetain)];
    *table = &TABLE;
    0
}
