//! Spilling: a container's burst moves to host memory, and its processes run on.
//!
//! The agent only says how much of a container's memory should be on the card. The guard moves it, and NVML shows the
//! outcome. `orders` decides whose memory moves, `host_memory` how much the host may take, and `round_trips` whether
//! spilling is offered on a GPU at all.

pub(crate) mod host_memory;
pub(crate) mod orders;
pub(crate) mod progress;
pub(crate) mod round_trips;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod turn_tests;
mod wanted;

pub(crate) use wanted::{is_wanted, may_spill, why_not};
