//! The CUDA calls that this library intercepts. On a device with no partition, each only calls libcuda.
//!
//! The driver checks a program's pointers, so a hook writes through one only after the driver has accepted it.

use core::{
    ffi::{c_int, c_uint, c_void},
    ptr::null_mut,
};

use crate::{
    confinement::{Confined, as_context, current, green_in_place_of},
    cuda::{Device, Handle, Resource, SM_COUNT_ATTRIBUTE, SM_RESOURCE, Status, driver},
};

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuDeviceGetAttribute(
    value: *mut c_int,
    attribute: c_int,
    device: Device,
) -> Status {
    driver!(cuDeviceGetAttribute(value => *mut c_int, attribute => c_int, device => Device))?;
    if attribute == SM_COUNT_ATTRIBUTE
        && let Some(confined) = Confined::on(device)?
    {
        // SAFETY: the driver has just written there.
        unsafe { value.write(confined.partition.sms.into()) };
    }
    Ok(())
}

/// Reports the partition as the device's SMs, so that a program's own green contexts stay within it.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuDeviceGetDevResource(
    device: Device,
    resource: *mut Resource,
    kind: c_uint,
) -> Status {
    driver!(cuDeviceGetDevResource(device => Device, resource => *mut Resource, kind => c_uint))?;
    match Confined::on(device)?.filter(|_| kind == SM_RESOURCE) {
        Some(confined) => {
            let green = confined.shared_green()?;
            driver!(cuGreenCtxGetDevResource(green => Handle, resource => *mut Resource, kind => c_uint))
        }
        None => Ok(()),
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: Device) -> Status {
    driver!(cuDevicePrimaryCtxRetain(context => *mut Handle, device => Device))?;
    let Some(confined) = Confined::on(device).transpose() else { return Ok(()) };
    let green = confined.and_then(Confined::shared_green).and_then(as_context);
    if green.is_err() {
        _ = driver!(cuDevicePrimaryCtxRelease_v2(device => Device));
    }
    // SAFETY: the driver has just written there.
    unsafe { context.write(green.unwrap_or(null_mut())) };
    green.map(drop)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuDevicePrimaryCtxReset(device: Device) -> Status {
    Confined::on(device)?.map_or(Ok(()), Confined::drop_shared_green)?;
    driver!(cuDevicePrimaryCtxReset(device => Device))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuDevicePrimaryCtxReset_v2(device: Device) -> Status {
    Confined::on(device)?.map_or(Ok(()), Confined::drop_shared_green)?;
    driver!(cuDevicePrimaryCtxReset_v2(device => Device))
}

/// The CUDA runtime gets the primary context through a private table, which has no hook. It then makes that context
/// current through this call, so the green context is substituted here.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    driver!(cuCtxSetCurrent(context => Handle))?;
    replace_primary(context)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    driver!(cuCtxPushCurrent_v2(context => Handle))?;
    replace_primary(context)
}

/// CUDA 13's `cudaDeviceSynchronize` names the primary context here. The driver then returns without waiting for graphs
/// that run in the green context.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuCtxSynchronize_v2(context: Handle) -> Status {
    if let Some(green) = green_in_place_of(context) {
        let green = as_context(green)?;
        driver!(cuCtxSynchronize_v2(green => Handle))?;
    }
    driver!(cuCtxSynchronize_v2(context => Handle))
}

/// If the context just made current is a confined device's primary one, puts the green one in its place.
fn replace_primary(context: Handle) -> Status {
    let mut device = 0;
    if context.is_null() || driver!(cuCtxGetDevice(&mut device => &mut Device)).is_err() {
        return Ok(());
    }
    let replace = || match Confined::on(device)? {
        Some(confined) if confined.is_primary(context)? => {
            let green = as_context(confined.shared_green()?)?;
            driver!(cuCtxSetCurrent(green => Handle))
        }
        _ => Ok(()),
    };
    // A program that ignores the error must not go on with the whole GPU.
    replace().inspect_err(|_| _ = driver!(cuCtxPopCurrent_v2(null_mut() => *mut Handle)))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuCtxCreate_v2(
    context: *mut Handle,
    flags: c_uint,
    device: Device,
) -> Status {
    create(
        context,
        flags,
        device,
        || driver!(cuCtxCreate_v2(context => *mut Handle, flags => c_uint, device => Device)),
    )
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuCtxCreate_v3(
    context: *mut Handle,
    affinities: *mut c_void,
    count: c_int,
    flags: c_uint,
    device: Device,
) -> Status {
    create(context, flags, device, || {
        driver!(cuCtxCreate_v3(
            context => *mut Handle, affinities => *mut c_void, count => c_int, flags => c_uint, device => Device
        ))
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuCtxCreate_v4(
    context: *mut Handle,
    parameters: *mut c_void,
    flags: c_uint,
    device: Device,
) -> Status {
    create(
        context,
        flags,
        device,
        || driver!(cuCtxCreate_v4(context => *mut Handle, parameters => *mut c_void, flags => c_uint, device => Device)),
    )
}

/// Creates a context for the program. Green contexts exist only on the primary context, so on a confined device the
/// program gets a new green context and not a separate one.
fn create(result: *mut Handle, flags: c_uint, device: Device, unconfined: impl FnOnce() -> Status) -> Status {
    let Some(confined) = Confined::on(device)? else { return unconfined() };
    if flags != 0 {
        driver!(cuDevicePrimaryCtxSetFlags_v2(device => Device, flags => c_uint))?;
    }
    let green = confined.new_green()?;
    let made = driver!(cuCtxFromGreenCtx(result => *mut Handle, green => Handle)).and_then(|()| {
        let context = as_context(green)?;
        driver!(cuCtxPushCurrent_v2(context => Handle))
    });
    made.inspect_err(|_| _ = driver!(cuGreenCtxDestroy(green => Handle)))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuCtxDestroy_v2(context: Handle) -> Status {
    let Some(green) = green_context_of(context) else { return driver!(cuCtxDestroy_v2(context => Handle)) };
    if current()? == context {
        driver!(cuCtxPopCurrent_v2(null_mut() => *mut Handle))?;
    }
    driver!(cuGreenCtxDestroy(green => Handle))
}

/// The green context that [`create`] made this context from, if it did.
fn green_context_of(context: Handle) -> Option<Handle> {
    let (mut green, mut device) = (null_mut(), 0);
    driver!(cuCtxPushCurrent_v2(context => Handle)).ok()?;
    let asked = driver!(cuStreamGetGreenCtx(null_mut() => Handle, &mut green => &mut Handle))
        .and(driver!(cuCtxGetDevice(&mut device => &mut Device)));
    driver!(cuCtxPopCurrent_v2(null_mut() => *mut Handle)).and(asked).ok()?;
    (!green.is_null() && !Confined::on(device).ok()??.is_shared(green)).then_some(green)
}
