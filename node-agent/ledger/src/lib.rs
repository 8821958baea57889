//! The two files that the node agent shares with the libraries preloaded into each fractional container.
//!
//! - The limits file ([`Limits`]) holds the container's GPU memory request and limit, its compute, and each
//!   [`Direction`] for its guard threads. The agent writes it, and it is read-only in the container.
//! - The [`Ledger`] is where the container's processes add up their GPU memory, so that one limit covers them all.
//!   The tenant can write anything there. The agent therefore reads only [`Notices`], and each
//!   [`ReclaimRequest`], [`Context`] and [`ThreadReport`], and checks them against NVML.
//!
//! This code runs in the tenant's process, so it keeps no descriptor open and needs only `syscall` from libc.
#![cfg_attr(not(test), no_std)]
#![allow(unsafe_code)]
#![warn(clippy::indexing_slicing, clippy::arithmetic_side_effects)]

mod block_table;
mod budget;
mod contexts;
mod directing;
mod directions;
mod gpu;
mod layout;
mod limits;
mod notices;
mod partition;
mod paths;
mod reclaim;
mod reports;
mod shared;
mod system;
mod time_slice;
mod window;

pub use block_table::{Block, Tag};
pub use budget::{Ledger, Refusal};
pub use contexts::{Context, Line};
pub use directions::{Directed, Direction, Lease, MOST_DIRECTIONS, Order};
pub use gpu::{Gpu, GpuTag};
pub use layout::LEDGER_SIZE;
pub use limits::{LIMITS_SIZE, Limits, Thread};
pub use notices::Notices;
pub use partition::{MOST_PIECES, Partition, SMS_IN_A_GROUP};
pub use paths::{CONTAINER_FOLDER, GUARD_FILE, LEDGER_FILE, LIMITS_FILE, PARTITION_FILE, Paths};
pub use reclaim::ReclaimRequest;
pub use reports::{Obstacle, ReportLine, ThreadReport};
pub use system::{Errno, now, pause};
pub use time_slice::{
    DEFAULT_GRAPHICS_SLICE, DEFAULT_SLICE, SHORTEST_SLICE, SMALLEST_TIME_SHARE, SWITCH, time_slice,
};
pub use window::{PERIOD, Window};
