//! Rewrites the driver's answers about total and free memory, so that `cudaMemGetInfo` and `nvidia-smi` show a GPU
//! of the size of the container's limit.

use crate::{
    buffer::Buffer,
    driver::{Driver, Reply},
    process::Process,
};

/// The `NV2080_CTRL_FB_INFO_INDEX_*` values for RAM, total RAM, heap, mappable heap and usable RAM.
const TOTAL_INDEXES: [u32; 5] = [0x07, 0x08, 0x09, 0x0A, 0x20];
/// Those for the free heap, and for its largest free region.
const FREE_INDEXES: [u32; 2] = [0x16, 0x12];

/// Handles the query that CUDA and NVML use, whose answer is a list of `count` (index, KiB) pairs.
pub(crate) fn rewrite_list(process: &mut Process, driver: Driver<'_>, list: Buffer, count: u32) -> Reply {
    let reply = driver.forward();
    if !driver.succeeded(reply) {
        return reply;
    }
    for pair in (0..).step_by(8).take(count as usize).map_while(|offset| list.after(offset)) {
        let (Some(index), Some(kibibytes)) = (pair.u32(0), pair.u32(4)) else { break };
        let actual = u64::from(kibibytes) << 10;
        let shown = match index {
            _ if TOTAL_INDEXES.contains(&index) => shown_total(process, actual),
            _ if FREE_INDEXES.contains(&index) => shown_free(process, driver, actual),
            _ => continue,
        };
        pair.write(4, u32::try_from(shown >> 10).unwrap_or(u32::MAX).to_ne_bytes());
    }
    reply
}

/// Handles the older query through the heap control call, whose answer is in bytes.
pub(crate) fn rewrite_heap(process: &mut Process, driver: Driver<'_>) -> Reply {
    let (argument, reply) = (driver.call.argument(), driver.forward());
    if let (true, Some(total), Some(free)) = (driver.succeeded(reply), argument.u64(24), argument.u64(32)) {
        argument.write(24, shown_total(process, total).to_ne_bytes());
        argument.write(32, shown_free(process, driver, free).to_ne_bytes());
    }
    reply
}

fn shown_total(process: &mut Process, gpu_total: u64) -> u64 {
    if let Some(worker) = &mut process.worker {
        worker.card_bytes = Some(worker.card_bytes.map_or(gpu_total, |known| known.min(gpu_total)));
    }
    process.ledger.limits().limit().min(gpu_total)
}

/// The unused part of the request always counts as free, because the agent will reclaim it from other containers.
/// Beyond the request, memory counts as free only if the GPU really has it free, or if it may spill to the host.
fn shown_free(process: &Process, driver: Driver<'_>, gpu_free: u64) -> u64 {
    let limits = process.ledger.limits();
    let used = process.target_gpu(driver).map_or(0, |gpu| process.ledger.used(gpu));
    // Programs subtract the free memory from the total, so it must not exceed the card's size.
    let card = process.worker.as_ref().and_then(|worker| worker.card_bytes).unwrap_or(u64::MAX);
    let with_host = gpu_free.saturating_add(process.host_room()).min(card.max(gpu_free));
    limits.limit().saturating_sub(used).min(with_host.max(limits.request().saturating_sub(used)))
}
