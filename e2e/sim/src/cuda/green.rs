//! Green contexts, on a GPU whose SMs split as an H100's do: 15 groups of 8, and 12 left over.
//!
//! A green context's handle is that of its context, and a descriptor is its set of pieces.

use std::ffi::{c_int, c_uint};

use super::{INVALID_CONTEXT, INVALID_VALUE, contexts::current_handle, with_cuda};

const GROUPS: u32 = 15;
const LEFT_OVER: u64 = 1 << GROUPS;
pub(super) const ALL_PIECES: u64 = 2 * LEFT_OVER - 1;
const NOT_SUPPORTED: c_int = 801;

#[repr(C)]
pub(super) struct Resource {
    kind: u64,
    pieces: u64,
    padding: [u32; 20],
    sms: u32,
    rest: [u32; 11],
}

pub(super) fn sms_of(pieces: u64) -> u32 {
    8 * (pieces & !LEFT_OVER).count_ones() + if pieces & LEFT_OVER == 0 { 0 } else { 12 }
}

fn resource(pieces: u64) -> Resource {
    Resource { kind: 1, pieces, padding: [0; 20], sms: sms_of(pieces), rest: [0; 11] }
}

/// An older driver's library lacks these calls. This one has them, and says that they are not supported.
#[unsafe(no_mangle)]
pub(super) extern "C" fn cuDeviceGetDevResource(
    ordinal: c_int,
    result: &mut Resource,
    _kind: c_uint,
) -> c_int {
    with_cuda(|cuda| {
        cuda.device(ordinal)?;
        (cuda.client.machine.branch() >= 550).then(|| *result = resource(ALL_PIECES)).ok_or(NOT_SUPPORTED)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGreenCtxGetDevResource(green: usize, result: &mut Resource, _kind: c_uint) -> c_int {
    with_cuda(|cuda| {
        cuda.context(green)?.pieces.map(|pieces| *result = resource(pieces)).ok_or(INVALID_CONTEXT)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDevSmResourceSplitByCount(
    groups: *mut Resource,
    count: &mut c_uint,
    whole: &Resource,
    left_over: Option<&mut Resource>,
    flags: c_uint,
    smallest: c_uint,
) -> c_int {
    if (flags, smallest) != (0, 8) {
        return INVALID_VALUE;
    }
    let pieces = (0..GROUPS).map(|group| 1 << group).filter(|piece| whole.pieces & piece != 0);
    let mut rest = whole.pieces;
    for piece in pieces.take(std::mem::take(count) as usize) {
        // SAFETY: by CUDA's contract the array has as many entries as were asked for.
        unsafe { groups.add(*count as usize).write(resource(piece)) };
        (*count, rest) = (*count + 1, rest & !piece);
    }
    if let Some(left_over) = left_over {
        *left_over = resource(rest);
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDevResourceGenerateDesc(
    description: &mut u64,
    resources: *const Resource,
    count: c_uint,
) -> c_int {
    // SAFETY: CUDA's contract.
    *description =
        unsafe { std::slice::from_raw_parts(resources, count as usize) }.iter().map(|part| part.pieces).sum();
    if *description == 0 { INVALID_VALUE } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn cuGreenCtxCreate(green: &mut usize, description: u64, ordinal: c_int, _flags: c_uint) -> c_int {
    with_cuda(|cuda| {
        cuda.retain_primary(ordinal).map(|_| *green = cuda.add_context(ordinal, Some(description)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGreenCtxDestroy(green: usize) -> c_int {
    with_cuda(|cuda| {
        cuda.context(green)?.pieces.ok_or(INVALID_CONTEXT)?;
        cuda.contexts[green - 1].pieces = Some(0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxFromGreenCtx(context: &mut usize, green: usize) -> c_int {
    with_cuda(|cuda| cuda.context(green)?.pieces.map(|_| *context = green).ok_or(INVALID_CONTEXT))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetGreenCtx(_stream: usize, green: &mut usize) -> c_int {
    with_cuda(|cuda| cuda.current().map(|context| *green = context.pieces.map_or(0, |_| current_handle())))
}
