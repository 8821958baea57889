//! The agent's directions to a container's guard threads: which memory to move, and when to compute.
//!
//! They are the last part of the limits file. All of them expire unless the agent renews them, so an agent that has
//! died leaves nothing paused.

use core::{
    sync::atomic::{AtomicU32, AtomicU64},
    time::Duration,
};

use crate::window::Window;

/// The most directions for one container.
pub const MOST_DIRECTIONS: usize = 192;

/// How much of a container's memory should be on a GPU, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Memory above this size moves to the host.
    Shrink(u64),
    /// Spilled memory returns until this much is on the GPU.
    Grow(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Move(Order),
    /// Where in the period the window of the container's compute limit starts.
    LimitStart(u16),
    /// The process computes only in this window. The PID is that in the container's own namespace.
    Turn {
        pid: u32,
        window: Window,
    },
}

/// What the agent renews with the directions. Times count from the node's boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lease {
    pub expires_at: Duration,
    /// The most bytes of host memory that the container's spilled memory may take.
    pub host_allowance: u64,
    /// Memory is being moved for the container's reclaim request, so its guard should go on waiting.
    pub keep_waiting: bool,
}

/// What applies to one process on one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Directed {
    pub order: Option<Order>,
    pub limit_start: u16,
    pub turn: Option<Window>,
}

#[repr(C)]
pub(crate) struct DirectionsLayout {
    /// Odd while the entries change. Guard threads sleep on this word.
    pub(crate) version: AtomicU32,
    pub(crate) count: AtomicU32,
    pub(crate) expires_at_ms: AtomicU64,
    pub(crate) host_allowance: AtomicU64,
    pub(crate) keep_waiting: AtomicU64,
    /// Each is a GPU's tag and a packed direction.
    pub(crate) entries: [[AtomicU64; 2]; MOST_DIRECTIONS],
}

impl Direction {
    const KIND_AT: u32 = 56;

    pub(crate) fn pack(self) -> u64 {
        let (kind, value) = match self {
            Self::Move(Order::Shrink(bytes)) => (1, bytes),
            Self::Move(Order::Grow(bytes)) => (2, bytes),
            Self::LimitStart(start) => (3, start.into()),
            Self::Turn { pid, window: Window { start, length } } => {
                (4, u64::from(pid) << 32 | u64::from(start) << 16 | u64::from(length))
            }
        };
        kind << Self::KIND_AT | value.min(u64::MAX >> 8)
    }

    #[expect(clippy::cast_possible_truncation, reason = "the word holds several fields")]
    pub(crate) fn unpack(word: u64) -> Option<Self> {
        let value = word & u64::MAX >> 8;
        Some(match word >> Self::KIND_AT {
            1 => Self::Move(Order::Shrink(value)),
            2 => Self::Move(Order::Grow(value)),
            3 => Self::LimitStart(value as u16),
            4 => Self::Turn {
                pid: (value >> 32) as u32,
                window: Window { start: (value >> 16) as u16, length: value as u16 },
            },
            _ => return None,
        })
    }
}
