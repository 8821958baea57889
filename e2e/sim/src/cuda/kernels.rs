//! The probe's three kernels, known by their names. No code runs.

use std::{
    ffi::{CStr, c_char, c_int},
    hint::black_box,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use super::{INVALID_CONTEXT, INVALID_VALUE, green::sms_of, with_cuda};
use crate::protocol::Request;

const KERNELS: [&CStr; 3] = [c"census", c"spin", c"crash"];

/// How many SMs the last census ran on.
static COUNTED: AtomicU32 = AtomicU32::new(0);

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(module: &mut usize, _text: *const c_char) -> c_int {
    with_cuda(|cuda| cuda.current().map(|_| *module = 1))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(kernel: &mut usize, _module: usize, name: *const c_char) -> c_int {
    // SAFETY: CUDA's contract.
    let name = unsafe { CStr::from_ptr(name) };
    KERNELS.iter().position(|&known| known == name).map_or(INVALID_VALUE, |index| {
        *kernel = index;
        0
    })
}

/// The arguments after the first are not read.
#[unsafe(no_mangle)]
pub(super) extern "C" fn cuLaunchKernel(kernel: usize) -> c_int {
    with_cuda(|cuda| {
        let context = cuda.current()?;
        let (gpu, pieces) = (cuda.device(context.ordinal)?.gpu, context.runs_on());
        if pieces == 0 {
            return Err(INVALID_CONTEXT);
        }
        COUNTED.store(sms_of(pieces), Relaxed);
        Request::Launch { gpu, pieces, endless: KERNELS.get(kernel) == Some(&c"spin") }
            .send::<()>()
            .or(Err(INVALID_VALUE))?;
        cuda.tell_mps(KERNELS.get(kernel).and_then(|name| name.to_str().ok()).ok_or(INVALID_VALUE)?)
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuLaunchKernel_ptsz(kernel: usize) -> c_int {
    black_box(cuLaunchKernel(kernel))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(_pointer: u64, _value: u8, _bytes: usize) -> c_int {
    with_cuda(|_| Ok(()))
}

/// Gives the census's marks. As on a real GPU, a context numbers its SMs from 0 whichever they are.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(marks: *mut u8, _source: u64, bytes: usize) -> c_int {
    // SAFETY: CUDA's contract.
    for (sm, mark) in (0..).zip(unsafe { std::slice::from_raw_parts_mut(marks, bytes) }) {
        *mark = (sm < COUNTED.load(Relaxed)).into();
    }
    with_cuda(|_| Ok(()))
}
