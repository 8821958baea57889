//! Applies the container's compute share to a new context.
//!
//! Vulkan and OpenGL set no time slice, so the guard sets one as soon as a channel group exists. libcuda sets each
//! context's slice once, a little later, and the guard changes the length before that call reaches the driver.

use aliquot_ledger::{Context, time_slice};

use crate::{
    buffer::Buffer,
    driver::{Driver, Reply},
    handles::{Object, ObjectKind},
    process::Process,
};

/// Only libcuda sets a slice, so a new channel group counts as graphics until its program has set one.
pub(crate) fn start(process: &mut Process, driver: Driver<'_>, channel_group: u32) {
    if let Some(slice) = list_context(process, driver, channel_group, true) {
        // If this fails, the agent sets the slice from the ledger.
        _ = driver.set_time_slice(channel_group, slice);
    }
}

pub(crate) fn set(process: &mut Process, driver: Driver<'_>, microseconds: Buffer) -> Reply {
    if let Some(slice) = list_context(process, driver, driver.call.target(), false) {
        microseconds.write(0, slice.to_ne_bytes());
    }
    driver.forward()
}

/// Lists a channel group in the ledger, and returns the slice that it is due. It is listed even if the container has
/// no share, because it may be given one later.
fn list_context(
    process: &mut Process,
    driver: Driver<'_>,
    channel_group: u32,
    is_graphics: bool,
) -> Option<u64> {
    let client = driver.call.client();
    let group @ Object { gpu, kind: ObjectKind::ChannelGroup(earlier), .. } =
        process.handles.get(client, channel_group)?
    else {
        return None;
    };
    if let Some(line) = earlier {
        process.ledger.remove_context(line);
    }
    // SAFETY: `getpid` has no preconditions.
    let (pid, fd) = (unsafe { libc::getpid() }.cast_unsigned(), driver.fd.cast_unsigned());
    // The graphics driver makes its first channel groups before it takes any video memory.
    _ = process.ledger.ensure_slot();
    let line = process.ledger.add_context(Context { pid, fd, client, channel_group, gpu, is_graphics });
    process.handles.insert(client, channel_group, Object { kind: ObjectKind::ChannelGroup(line), ..group });
    Some(time_slice(process.ledger.limits().time_share()?, process.ledger.contexts_on(gpu).max(1)))
}
