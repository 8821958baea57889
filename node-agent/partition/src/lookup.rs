//! Intercepts `dlsym` and `cuGetProcAddress`, because most programs look up libcuda's functions and do not link to it.
//!
//! Every lookup goes to glibc or libcuda first. The result is replaced only if it is exactly the function that a hook
//! wraps, so the program still gets the function version that the driver chose.

use core::{
    arch::naked_asm,
    ffi::{CStr, c_char, c_int, c_void},
    ptr::null_mut,
};

use crate::{
    cuda::{Status, c_name, driver},
    hooks::{
        cuCtxCreate_v2, cuCtxCreate_v3, cuCtxCreate_v4, cuCtxDestroy_v2, cuCtxPushCurrent_v2,
        cuCtxSetCurrent, cuCtxSynchronize_v2, cuDeviceGetAttribute, cuDeviceGetDevResource,
        cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxRetain,
    },
    loader::{Dlsym, driver_function, system_dlsym},
};

struct Hook {
    exported_name: &'static CStr,
    /// The name and the CUDA version for which `cuGetProcAddress` gives the same function.
    base_name: &'static CStr,
    version: c_int,
    address: *mut c_void,
}

// SAFETY: the address is that of a function.
unsafe impl Sync for Hook {}

macro_rules! hooks {
    ($($function:ident = $base:ident $version:literal,)*) => {
        &[$(Hook {
            exported_name: c_name!($function),
            base_name: c_name!($base),
            version: $version,
            address: $function as *mut c_void,
        }),*]
    };
}

static HOOKS: &[Hook] = hooks![
    cuCtxCreate_v2 = cuCtxCreate 3020,
    cuCtxCreate_v3 = cuCtxCreate 11040,
    cuCtxCreate_v4 = cuCtxCreate 12050,
    cuCtxDestroy_v2 = cuCtxDestroy 4000,
    cuCtxPushCurrent_v2 = cuCtxPushCurrent 4000,
    cuCtxSetCurrent = cuCtxSetCurrent 4000,
    cuCtxSynchronize_v2 = cuCtxSynchronize 13000,
    cuDeviceGetAttribute = cuDeviceGetAttribute 2000,
    cuDeviceGetDevResource = cuDeviceGetDevResource 12040,
    cuDevicePrimaryCtxReset = cuDevicePrimaryCtxReset 7000,
    cuDevicePrimaryCtxReset_v2 = cuDevicePrimaryCtxReset 11000,
    cuDevicePrimaryCtxRetain = cuDevicePrimaryCtxRetain 7000,
    cuGetProcAddress = cuGetProcAddress 11030,
    cuGetProcAddress_v2 = cuGetProcAddress 12000,
];

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    found: *mut *mut c_void,
    version: c_int,
    flags: u64,
) -> Status {
    driver!(cuGetProcAddress(name => *const c_char, found => *mut *mut c_void, version => c_int, flags => u64))?;
    // SAFETY: the driver has accepted both pointers.
    unsafe { substitute(CStr::from_ptr(name), &mut *found, flags) };
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    found: *mut *mut c_void,
    version: c_int,
    flags: u64,
    outcome: *mut c_int,
) -> Status {
    driver!(cuGetProcAddress_v2(
        name => *const c_char, found => *mut *mut c_void, version => c_int, flags => u64, outcome => *mut c_int
    ))?;
    // SAFETY: the driver has accepted both pointers.
    unsafe { substitute(CStr::from_ptr(name), &mut *found, flags) };
    Ok(())
}

fn substitute(name: &CStr, found: &mut *mut c_void, flags: u64) {
    let wraps_found = |hook: &&Hook| {
        let mut original = null_mut();
        let asked = driver!(cuGetProcAddress(
            name.as_ptr() => *const c_char, &mut original => &mut *mut c_void, hook.version => c_int, flags => u64
        ));
        // A driver that is older than the hook may answer with an older version of the function.
        asked.is_ok()
            && original == *found
            && !original.is_null()
            && !driver_function(hook.exported_name).is_null()
    };
    if let Some(hook) = HOOKS.iter().filter(|hook| hook.base_name == name).find(wraps_found) {
        *found = hook.address;
    }
}

/// glibc's `dlsym` resolves `RTLD_NEXT` relative to its caller, which it finds from the return address. This wrapper
/// therefore jumps to the function that [`route`] chooses, and leaves the program's return address in place.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "push rdi", "push rsi", "push rax",
        "call {route}",
        "pop rsi", "pop rsi", "pop rdi",
        "jmp rax",
        route = sym route,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x0, x1, [sp, #-32]!", "str x30, [sp, #16]",
        "bl {route}",
        "mov x16, x0", "ldr x30, [sp, #16]", "ldp x0, x1, [sp], #32",
        "br x16",
        route = sym route,
    );
}

unsafe extern "C" fn route(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: `dlsym` takes a C string.
    let is_ours =
        handle != libc::RTLD_NEXT && !name.is_null() && hook_named(unsafe { CStr::from_ptr(name) }).is_some();
    if is_ours { look_up_and_substitute } else { system_dlsym() }
}

fn hook_named(name: &CStr) -> Option<&'static Hook> {
    HOOKS.iter().find(|hook| hook.exported_name == name)
}

unsafe extern "C" fn look_up_and_substitute(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the arguments are the program's own. `black_box` rules out a tail call, so the caller is this library.
    let look_up = |handle| core::hint::black_box(unsafe { system_dlsym()(handle, name) });
    // SAFETY: `route` has read the name.
    let Some(hook) = hook_named(unsafe { CStr::from_ptr(name) }) else { return look_up(handle) };
    // The program's lookup comes last, so that `dlerror` reports on that one.
    let (original, found) = (driver_function(hook.exported_name), look_up(handle));
    match original.is_null() {
        // Our export must not make a program believe that the driver is loaded, or is newer than it is.
        true if found == hook.address => look_up(libc::RTLD_NEXT),
        false if found == original => hook.address,
        _ => found,
    }
}
