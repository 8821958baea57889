//! Handles the calls that create and free driver objects, and enforces the limit on video memory.

use aliquot_ledger::Gpu;

use crate::{
    call::{Engine, PARAMS_SIZE, VideoMemory},
    driver::{Driver, OUT_OF_MEMORY, Reply},
    handles::{Object, ObjectKind},
    process::Process,
    reclaim::{self, Outcome},
    spill, time_slice,
};

/// The size of the reclaim request for an object, such as a channel, whose memory the driver allocates internally.
const DRIVER_OBJECT_BYTES: u64 = 2 << 20;
/// The memory to reclaim before a CUDA context is created. It is twice what the first steps take, and much less than
/// the whole context takes.
pub(crate) const CONTEXT_START_BYTES: u64 = 96 << 20;

/// Charges the expected size, calls the driver, and then corrects the charge to the size that the driver gave.
pub(crate) fn video_memory(process: &mut Process, driver: Driver<'_>, memory: VideoMemory) -> Outcome {
    let (call, expected) = (driver.call, memory.expected_bytes);
    let gpu = process.target_gpu(driver).filter(|_| process.handles.reserve(call.client()).is_some());
    let Some(gpu) = gpu.filter(|&gpu| process.ledger.charge(gpu, expected).is_ok()) else {
        return Outcome::Done(driver.refuse());
    };

    let original_params = memory.params.read::<PARAMS_SIZE>(0);
    let reply = spill::allocate(process, driver, gpu, expected);
    if !driver.succeeded(reply) {
        process.ledger.release(gpu, expected);
        let outcome = reclaim::request_if_full(process, driver, reply, gpu, expected);
        // The driver may have changed the parameters, and a retry must ask for the same thing.
        if let (Outcome::NeedsMemory(..), Some(original_params)) = (&outcome, original_params) {
            memory.params.write(0, original_params);
            call.set_status(OUT_OF_MEMORY);
        }
        return outcome;
    }

    let handle = call.word(memory.handle_at);
    let given = memory.params.u64(memory.size_at).unwrap_or(expected);
    if given > expected && process.ledger.charge(gpu, given.saturating_sub(expected)).is_err() {
        driver.free(call.target(), handle);
        process.ledger.release(gpu, expected);
        return Outcome::Done(driver.refuse());
    }
    process.ledger.release(gpu, expected.saturating_sub(given));
    let object = Object { parent: call.target(), gpu, kind: ObjectKind::PrivateMemory(given) };
    process.handles.insert(call.client(), handle, object);
    Outcome::Done(reply)
}

/// Records a device on `gpu`, or a subdevice if that is `None`. Failing to record one is safe, because memory under
/// an unknown parent is refused.
pub(crate) fn device(process: &mut Process, driver: Driver<'_>, gpu: Option<Gpu>) -> Reply {
    let (call, reply) = (driver.call, driver.forward());
    let kind = if gpu.is_some() { ObjectKind::Device(driver.fd) } else { ObjectKind::Subdevice };
    if driver.succeeded(reply)
        && let Some(gpu) = gpu.or_else(|| process.target_gpu(driver))
        && process.handles.reserve(call.client()).is_some()
    {
        process.handles.insert(call.client(), call.word(8), Object { parent: call.target(), gpu, kind });
    }
    reply
}

/// A new address space is the first step of a CUDA context. The next steps take memory in calls that the guard cannot
/// retry, such as those of the unified memory driver, and CUDA gives up if one of them fails. So the memory for them is
/// reclaimed here.
pub(crate) fn address_space(process: &mut Process, driver: Driver<'_>) -> Outcome {
    let is_short = |&gpu: &Gpu| {
        let free = || driver.free_bytes(process.handles.subdevice(driver.client, gpu)?);
        reclaim::may_request(process, gpu, CONTEXT_START_BYTES)
            && free().is_some_and(|free| free < CONTEXT_START_BYTES)
    };
    match process.target_gpu(driver).filter(is_short) {
        Some(gpu) => reclaim::request(process, driver, driver.refuse(), gpu, CONTEXT_START_BYTES),
        None => other(process, driver, None),
    }
}

/// Other objects are not charged. They can still fail on a full GPU, and then need a reclaim request too.
pub(crate) fn other(process: &mut Process, driver: Driver<'_>, group: Option<Engine>) -> Outcome {
    let (call, reply) = (driver.call, driver.forward());
    let Some(gpu) = process.target_gpu(driver) else { return Outcome::Done(reply) };
    if let Some(engine) = group
        && driver.succeeded(reply)
        && process.handles.reserve(call.client()).is_some()
    {
        let group = Object { parent: call.target(), gpu, kind: ObjectKind::ChannelGroup(None) };
        process.handles.insert(call.client(), call.word(8), group);
        if engine == Engine::Graphics {
            time_slice::start(process, driver, call.word(8));
        }
    }
    reclaim::request_if_full(process, driver, reply, gpu, DRIVER_OBJECT_BYTES)
}

pub(crate) fn free(process: &mut Process, driver: Driver<'_>, handle: u32) -> Reply {
    let reply = driver.forward();
    if driver.succeeded(reply) {
        process.forget(driver, handle);
    }
    reply
}
