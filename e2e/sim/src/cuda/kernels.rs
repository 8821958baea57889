//! Kernel launches. No GPU code runs: the simulator recognizes the probe's three kernels by name, and imitates them.

use std::{
    ffi::{CStr, c_char, c_int},
    hint::black_box,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{
    errors::{INVALID_CONTEXT, INVALID_VALUE},
    memory::cuMemcpyHtoD_v2,
    sm_groups::sm_count,
    state::{current_handle, with_cuda},
};
use crate::protocol::Request;

/// `census` marks each SM that it runs on, `spin` never ends, and `crash` causes a GPU fault.
const KERNELS: [&CStr; 3] = [c"census", c"spin", c"crash"];

const NOT_READY: c_int = 600;

/// The context of the latest launch, until the program has waited for it.
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

/// Waits only for the context that it is given. On r580, waiting for a primary context does not cover the graphs of its
/// green contexts.
#[unsafe(no_mangle)]
pub(super) extern "C" fn cuCtxSynchronize_v2(context: usize) -> c_int {
    let context = if context == 0 { current_handle() } else { context };
    _ = UNFINISHED.compare_exchange(context, 0, Relaxed, Relaxed);
    with_cuda(|cuda| cuda.context(context).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(_stream: usize) -> c_int {
    if UNFINISHED.load(Relaxed) == 0 { 0 } else { NOT_READY }
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(module: &mut usize, _text: *const c_char) -> c_int {
    with_cuda(|cuda| cuda.current().map(|_| *module = 1))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(kernel: &mut usize, _module: usize, name: *const c_char) -> c_int {
    // SAFETY: CUDA requires `name` to be a C string.
    let name = unsafe { CStr::from_ptr(name) };
    KERNELS.iter().position(|&known| known == name).map_or(INVALID_VALUE, |index| {
        *kernel = index;
        0
    })
}

/// The eight arguments that give the launch's shape and stream are not read. Each kernel has one parameter.
#[unsafe(no_mangle)]
#[rustfmt::skip]
pub(super) extern "C" fn cuLaunchKernel(
    kernel: usize, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32, _: usize, parameter: &&u64,
) -> c_int {
    let mut sms = 0;
    let status = launch(kernel, &mut sms);
    // As on a real GPU, a green context numbers its SMs from 0.
    let marks = vec![1; sms as usize];
    if status == 0 && KERNELS[kernel] == c"census" { cuMemcpyHtoD_v2(**parameter, marks.as_ptr(), sms.into()) } else { status }
}

fn launch(kernel: usize, sms: &mut u32) -> c_int {
    with_cuda(|cuda| {
        let context = cuda.current()?;
        let (gpu, sm_groups) = (cuda.device(context.ordinal)?.gpu, context.runs_on());
        if sm_groups == 0 {
            return Err(INVALID_CONTEXT);
        }
        *sms = sm_count(sm_groups);
        UNFINISHED.store(current_handle(), Relaxed);
        Request::Launch { gpu, sm_groups, endless: KERNELS.get(kernel) == Some(&c"spin") }
            .send::<()>()
            .or(Err(INVALID_VALUE))?;
        cuda.report_to_mps(KERNELS.get(kernel).and_then(|name| name.to_str().ok()).ok_or(INVALID_VALUE)?)
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
pub(super) extern "C" fn cuLaunchKernel_ptsz(
    kernel: usize, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32, _: u32, _: usize, parameter: &&u64,
) -> c_int {
    black_box(cuLaunchKernel(kernel, 0, 0, 0, 0, 0, 0, 0, 0, parameter))
}
