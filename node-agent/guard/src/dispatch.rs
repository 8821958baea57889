//! Sends each intercepted driver call to the module that handles it.

use crate::{
    allocation, call::Kind, driver::Driver, memory_info, process::Process, reclaim::Outcome, sharing, spill,
    time_slice, work,
};

pub(crate) fn handle(process: &mut Process, driver: Driver<'_>) -> Outcome {
    let Some(watched) = driver.watched else { return by_kind(process, driver) };
    if process.worker.as_ref().is_some_and(|worker| worker.mover.answer_registration(watched.call)) {
        return Outcome::Done(Ok(0));
    }
    let outcome = spill::recall(process, driver, watched).unwrap_or_else(|| by_kind(process, driver));
    if let Outcome::Done(Ok(_)) = outcome {
        work::record(process, driver, watched);
    }
    outcome
}

fn by_kind(process: &mut Process, driver: Driver<'_>) -> Outcome {
    Outcome::Done(match driver.call.kind {
        Kind::AllocVideoMemory(memory) => return allocation::video_memory(process, driver, memory),
        Kind::AllocOther { channel_group } => return allocation::other(process, driver, channel_group),
        Kind::AllocAddressSpace => return allocation::address_space(process, driver),
        Kind::AllocDevice(gpu) => allocation::device(process, driver, gpu),
        Kind::Free { handle_at } => allocation::free(process, driver, driver.call.word(handle_at)),
        Kind::ConnectToMps => sharing::connect_to_mps(process, driver),
        Kind::Share => sharing::permit(process, driver),
        Kind::Dup => sharing::duplicate(process, driver),
        Kind::Export { fd, handles, count } => sharing::export(process, driver, fd, handles, count),
        Kind::Import { parent, handles, count } => sharing::import(process, driver, parent, handles, count),
        Kind::MemoryInfo { list, count } => memory_info::rewrite_list(process, driver, list, count),
        Kind::HeapInfo => memory_info::rewrite_heap(process, driver),
        Kind::TimeSlice { microseconds } => time_slice::set(process, driver, microseconds),
        Kind::Unreadable => driver.refuse(),
        Kind::Other => driver.forward(),
    })
}
