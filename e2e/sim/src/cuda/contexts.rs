//! Contexts, and each thread's stack of current ones.

use std::{
    cell::RefCell,
    ffi::{c_int, c_uint},
    hint::black_box,
    mem,
};

use super::{Cuda, INVALID_CONTEXT, cuda_error, green::ALL_PIECES, with_cuda};
use crate::{protocol::MIB, rm::VIDEO_MEMORY_CLASS};

const TIME_SLICE: u64 = 2048;

thread_local! {
    static STACK: RefCell<Vec<usize>> = const { RefCell::new(vec![]) };
}

pub(super) struct Context {
    pub(super) ordinal: c_int,
    /// Set in a green context.
    pub(super) pieces: Option<u64>,
    /// The driver's objects. A green context has none, and a primary one none until it is retained.
    objects: Vec<u32>,
}

/// The video memory that a new context asks for, before rounding. Under MPS it borrows one small block instead.
fn context_allocations(under_mps: bool) -> Vec<u64> {
    [vec![0x42_0000, 0x44C_6880, 0x19C8_0000], vec![2 * MIB; if under_mps { 13 } else { 14 }]].concat()
}

impl Context {
    pub(super) fn primary(ordinal: c_int) -> Self {
        Self { ordinal, pieces: None, objects: vec![] }
    }

    pub(super) fn runs_on(&self) -> u64 {
        self.pieces.unwrap_or(ALL_PIECES)
    }
}

impl Cuda {
    pub(super) fn current(&self) -> Result<&Context, c_int> {
        self.context(current_handle())
    }

    pub(super) fn context(&self, handle: usize) -> Result<&Context, c_int> {
        self.contexts.get(handle.wrapping_sub(1)).ok_or(INVALID_CONTEXT)
    }

    pub(super) fn retain_primary(&mut self, ordinal: c_int) -> Result<usize, c_int> {
        let handle = self.device(ordinal).map(|_| ordinal.cast_unsigned() as usize + 1)?;
        self.activate(handle).map(|()| handle)
    }

    pub(super) fn add_context(&mut self, ordinal: c_int, pieces: Option<u64>) -> usize {
        self.contexts.push(Context { pieces, ..Context::primary(ordinal) });
        self.contexts.len()
    }

    fn activate(&mut self, handle: usize) -> Result<(), c_int> {
        let context = self.context(handle)?;
        if !context.objects.is_empty() {
            return Ok(());
        }
        let device = self.device(context.ordinal)?;
        self.tell_mps("context")?;
        let objects = &mut self.contexts[handle - 1].objects;
        for bytes in context_allocations(self.mps.is_some()) {
            objects.push(self.client.alloc_memory(device, VIDEO_MEMORY_CLASS, bytes).map_err(cuda_error)?);
        }
        let channels = self.client.alloc_channel_group(device).map_err(cuda_error)?;
        objects.push(channels);
        if self.mps.is_some() {
            Ok(())
        } else {
            self.client.set_time_slice(channels, TIME_SLICE).map_err(cuda_error)
        }
    }

    fn deactivate(&mut self, handle: usize) -> Result<(), c_int> {
        let device = self.device(self.context(handle)?.ordinal)?;
        let objects = mem::take(&mut self.contexts[handle - 1].objects);
        objects.into_iter().try_for_each(|object| self.client.free(device, object)).map_err(cuda_error)
    }
}

pub(super) fn current_handle() -> usize {
    STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, ordinal: c_int) -> c_int {
    with_cuda(|cuda| cuda.retain_primary(ordinal).map(|handle| *context = handle))
}

/// No count is kept: a primary context lasts until it is reset.
#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(ordinal: c_int) -> c_int {
    with_cuda(|cuda| cuda.device(ordinal).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxSetFlags_v2(ordinal: c_int, _flags: c_uint) -> c_int {
    cuDevicePrimaryCtxRelease_v2(ordinal)
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuDevicePrimaryCtxReset_v2(ordinal: c_int) -> c_int {
    with_cuda(|cuda| cuda.deactivate(ordinal.cast_unsigned() as usize + 1))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuCtxCreate_v2(context: &mut usize, _flags: c_uint, ordinal: c_int) -> c_int {
    with_cuda(|cuda| {
        *context = cuda.add_context(ordinal, None);
        cuda.activate(*context).map(|()| STACK.with_borrow_mut(|stack| stack.push(*context)))
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuCtxCreate_v3(
    context: &mut usize,
    _: usize,
    _: c_int,
    flags: c_uint,
    ordinal: c_int,
) -> c_int {
    cuCtxCreate_v2(context, flags, ordinal)
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuCtxCreate_v4(
    context: &mut usize,
    _: usize,
    flags: c_uint,
    ordinal: c_int,
) -> c_int {
    cuCtxCreate_v2(context, flags, ordinal)
}

/// The first version. `black_box` keeps it from sharing an address with the second.
#[unsafe(no_mangle)]
pub(super) extern "C" fn cuCtxCreate(context: &mut usize, flags: c_uint, ordinal: c_int) -> c_int {
    black_box(cuCtxCreate_v2(context, flags, ordinal))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: usize) -> c_int {
    STACK.with_borrow_mut(|stack| stack.pop_if(|current| *current == context));
    with_cuda(|cuda| match cuda.context(context)?.pieces {
        Some(_) => Err(INVALID_CONTEXT),
        None => cuda.deactivate(context),
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuCtxSetCurrent(context: usize) -> c_int {
    STACK.with_borrow_mut(Vec::pop);
    if context == 0 { 0 } else { cuCtxPushCurrent_v2(context) }
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuCtxPushCurrent_v2(context: usize) -> c_int {
    with_cuda(|cuda| cuda.context(context).map(|_| STACK.with_borrow_mut(|stack| stack.push(context))))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Option<&mut usize>) -> c_int {
    let Some(popped) = STACK.with_borrow_mut(Vec::pop) else { return INVALID_CONTEXT };
    *context.unwrap_or(&mut 0) = popped;
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: &mut usize) -> c_int {
    *context = current_handle();
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(ordinal: &mut c_int) -> c_int {
    with_cuda(|cuda| cuda.current().map(|context| *ordinal = context.ordinal))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_asks_for_what_the_real_one_was_recorded_asking() {
        let recordings = [
            (include_str!("../../../recordings/paths.txt"), false),
            (include_str!("../../../recordings/paths-under-mps.txt"), true),
        ];
        for (recording, under_mps) in recordings {
            let size_asked = |line: &str| {
                let buffer = |field: usize| hex::decode(line.split(' ').nth(field)?.split_once(':')?.1).ok();
                let is_video_memory = line.split(' ').nth(3)? == "2b"
                    && *buffer(4)?.get(12)? == 0x40
                    && *buffer(4)?.get(13)? == 0;
                is_video_memory.then(|| Some(u64::from_le_bytes(*buffer(6)?.get(64..)?.first_chunk()?)))?
            };
            let start = recording.lines().take_while(|line| !line.starts_with("mark start"));
            let (mut recorded, mut simulated) =
                (start.filter_map(size_asked).collect::<Vec<_>>(), context_allocations(under_mps));
            recorded.sort_unstable();
            simulated.sort_unstable();
            assert_eq!(simulated, recorded);
        }
    }
}
