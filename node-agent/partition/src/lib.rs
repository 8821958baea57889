//! The library that confines an unmodified CUDA program to the SMs that its container was given.
//!
//! Wherever the program would get a context on the whole GPU, it gets a green context on those SMs. The library
//! stands in for the few calls that hand out contexts or count SMs, and never sees a kernel launch.
//!
//! The shipped build (profile `tenant`) has no standard library.
#![cfg_attr(panic = "abort", no_std)]
#![allow(unsafe_code)]
#![allow(non_snake_case, reason = "the names are NVIDIA's")]
#![warn(clippy::indexing_slicing, clippy::arithmetic_side_effects)]

mod confinement;
mod cuda;
mod hooks;
mod loader;
mod lookup;

/// Lints rule out indexing, overflow and unwrapping: nothing should get here.
#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: `abort` has no preconditions.
    unsafe { libc::abort() }
}
