//! The library that `/etc/ld.so.preload` loads into every process of a fractional container.
//!
//! Every allocation of video memory, whatever the CUDA call behind it, reaches the kernel driver through
//! `ioctl`. The guard counts there, refuses what would pass the limit, and shows the limit as the GPU's size.
//! It also sizes each context's time slice by the container's compute share.
//! It does nothing until a process first calls the NVIDIA driver.
//!
//! The shipped build (profile `tenant`) has no standard library, and exports `ioctl` alone.
#![cfg_attr(panic = "abort", no_std)]
#![allow(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::indexing_slicing, clippy::arithmetic_side_effects))]

mod allocation;
mod buffer;
mod call;
mod driver;
mod handles;
#[cfg(not(test))]
mod hook;
mod process;
#[cfg(panic = "abort")]
mod runtime;
mod sharing;
mod slice;
#[cfg(test)]
mod tests;
mod view;
