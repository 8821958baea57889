//! The library that `/etc/ld.so.preload` loads into every process of a fractional container.
//!
//! Every allocation of video memory, whatever the CUDA call behind it, reaches the kernel driver through
//! `ioctl`. The guard replaces that function. It refuses allocations that would exceed the container's limit, shows
//! the limit as the GPU's size, and sets each CUDA context's time slice from the container's compute share. It does
//! nothing until a process first calls the NVIDIA driver.
//!
//! A call enters in `hook`, is decoded in `call`, and goes through `dispatch` to the module for its kind. In a container
//! that may spill or be paused, each process that uses a GPU also gets one thread, whose loop calls `work`.
//!
//! The shipped build (profile `tenant`) has no standard library, and exports `ioctl` alone.
#![cfg_attr(panic = "abort", no_std)]
#![allow(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::indexing_slicing, clippy::arithmetic_side_effects))]

extern crate alloc;

mod allocation;
mod buffer;
mod call;
mod dispatch;
mod driver;
mod handles;
mod held_blocks;
#[cfg(not(test))]
mod hook;
mod memory_info;
mod process;
mod reclaim;
mod retry;
#[cfg(panic = "abort")]
mod runtime;
mod schedule;
mod sharing;
mod spill;
#[cfg(not(test))]
mod state;
mod stderr;
#[cfg(test)]
mod tests;
#[cfg(not(test))]
mod threads;
mod time_slice;
mod work;
mod worker;
