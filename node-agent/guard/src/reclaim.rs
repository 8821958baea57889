//! Asks the agent for GPU memory that the container is guaranteed.
//!
//! A GPU can be full because other containers use more than their requests. If the driver then refuses an allocation
//! that is within this container's request, the guard posts a reclaim request in the ledger, and the agent makes
//! room. A container that may spill also asks for memory beyond its request, for which nobody is evicted.

use aliquot_ledger::Gpu;

use crate::{
    driver::{Driver, Reply},
    process::Process,
};

/// The result of handling a driver call once.
pub(crate) enum Outcome {
    Done(Reply),
    /// The driver was out of memory, and a reclaim request was posted. The call should be tried again.
    NeedsMemory(Reply, PostedRequest),
}

#[derive(Clone, Copy)]
pub(crate) struct PostedRequest {
    pub(crate) gpu: Gpu,
    pub(crate) number: u64,
}

/// Posts a reclaim request if the driver was out of memory and the container may ask for `bytes` more.
pub(crate) fn request_if_full(
    process: &Process,
    driver: Driver<'_>,
    reply: Reply,
    gpu: Gpu,
    bytes: u64,
) -> Outcome {
    if driver.is_out_of_memory(reply) && may_request(process, gpu, bytes) {
        request(process, driver, reply, gpu, bytes)
    } else {
        Outcome::Done(reply)
    }
}

pub(crate) fn may_request(process: &Process, gpu: Gpu, bytes: u64) -> bool {
    process.resident(gpu).saturating_add(bytes) <= process.ledger.limits().request()
        || process.host_room() > 0
}

pub(crate) fn request(process: &Process, driver: Driver<'_>, reply: Reply, gpu: Gpu, bytes: u64) -> Outcome {
    let ledger = &process.ledger;
    // The agent knows GPUs by UUID. Without one it still gets the request, and has to work out the GPU itself.
    let subdevice = process.handles.subdevice(driver.client, gpu);
    let uuid = subdevice.and_then(|subdevice| driver.gpu_uuid(subdevice)).unwrap_or(0);
    Outcome::NeedsMemory(reply, PostedRequest { gpu, number: ledger.post_reclaim_request(gpu, uuid, bytes) })
}
