//! The user-space half of a simulated NVIDIA driver, installed as both `libcuda.so.1` and `libnvidia-ml.so.1`.
//!
//! It makes real `ioctl` system calls in the layouts of e2e/recordings. A seccomp filter hands them to the `gpu-sim`
//! daemon, which acts as the kernel module. The shipped guard therefore works as it does with the real driver, and a
//! program that bypasses the guard still reaches the GPU.
#![allow(unsafe_code)]
#![allow(non_snake_case, reason = "the exported names are NVIDIA's")]

mod cuda;
mod nvml;
pub mod protocol;
pub mod rm;
mod seccomp;
pub mod uvm;
