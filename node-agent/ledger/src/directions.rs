//! The agent's directions to a container's guard threads: which memory to move, and when to compute.
//!
//! They are the last part of the limits file. All of them expire unless the agent renews them, so an agent that has
//! died leaves nothing paused.

use core::{
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use crate::{gpu::GpuTag, limits::Limits, system, window::Window};

/// The most directions for one container.
pub const MOST_DIRECTIONS: usize = 192;
/// How often a reader tries while the agent writes. That takes microseconds, unless the agent has died halfway.
const READ_ATTEMPTS: usize = 20;

/// How much of a container's memory should be on a GPU, in bytes. Spilled memory returns up to that figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// What is above the figure moves to host memory.
    Shrink(u64),
    Grow(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Move(Order),
    /// Where in the period the window of the container's compute limit starts.
    LimitStart(u16),
    /// The process computes only in this window. The PID is the one that it sees itself.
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
    version: AtomicU32,
    count: AtomicU32,
    expires_at_ms: AtomicU64,
    host_allowance: AtomicU64,
    keep_waiting: AtomicU64,
    /// Each is a GPU's tag and a packed direction.
    entries: [[AtomicU64; 2]; MOST_DIRECTIONS],
}

impl Direction {
    const KIND_AT: u32 = 56;

    fn pack(self) -> u64 {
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
    fn unpack(word: u64) -> Option<Self> {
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

impl Limits {
    /// Replaces the directions. A renewal that changes none of them wakes no thread.
    pub fn direct(&self, lease: Lease, directions: &[(GpuTag, Direction)]) {
        let (layout, had_expired) = (self.directions(), self.lease(system::now()).is_none());
        layout.host_allowance.store(lease.host_allowance, SeqCst);
        layout.keep_waiting.store(lease.keep_waiting.into(), SeqCst);

        let words = directions.iter().take(MOST_DIRECTIONS).map(|(gpu, direction)| [gpu.0, direction.pack()]);
        let has_changed = !self.entries().eq(words.clone()) || self.version() & 1 == 1;
        if has_changed {
            layout.version.fetch_or(1, SeqCst);
            layout.count.store(words.len().try_into().unwrap_or(0), SeqCst);
            for (word, value) in layout.entries.iter().flatten().zip(words.flatten()) {
                word.store(value, SeqCst);
            }
            layout.version.fetch_add(1, SeqCst);
        }
        layout.expires_at_ms.store(lease.expires_at.as_millis().try_into().unwrap_or(0), SeqCst);
        if has_changed || had_expired {
            self.wake_threads();
        }
    }

    /// `None` once it has expired.
    pub fn lease(&self, now: Duration) -> Option<Lease> {
        let layout = self.directions();
        let expires_at = Duration::from_millis(layout.expires_at_ms.load(SeqCst));
        (now < expires_at).then(|| Lease {
            expires_at,
            host_allowance: layout.host_allowance.load(SeqCst),
            keep_waiting: layout.keep_waiting.load(SeqCst) != 0,
        })
    }

    /// Returns nothing if the directions have expired, or are being changed. A change ends by waking the threads.
    pub fn directed(&self, gpu: GpuTag, own_pid: u32, now: Duration) -> Directed {
        let read = |_| {
            let (version, mut directed) = (self.version(), Directed::default());
            for [_, word] in self.entries().filter(|[tag, _]| *tag == gpu.0) {
                match Direction::unpack(word) {
                    Some(Direction::Move(order)) => directed.order = Some(order),
                    Some(Direction::LimitStart(start)) => directed.limit_start = start,
                    Some(Direction::Turn { pid, window }) if pid == own_pid => directed.turn = Some(window),
                    _ => {}
                }
            }
            (version & 1 == 0 && version == self.version()).then_some(directed)
        };
        self.lease(now).and_then(|_| (0..READ_ATTEMPTS).find_map(read)).unwrap_or_default()
    }

    /// Changes whenever the guard threads have something new to do.
    pub fn version(&self) -> u32 {
        self.directions().version.load(SeqCst)
    }

    /// Sleeps until the version differs from `seen`, or until `timeout`. It may also return early.
    pub fn wait_for_change(&self, seen: u32, timeout: Option<Duration>) {
        system::wait_on(&self.directions().version, seen, timeout);
    }

    pub(crate) fn wake_threads(&self) {
        self.directions().version.fetch_add(2, SeqCst);
        system::wake_all(&self.directions().version);
    }

    fn entries(&self) -> impl Iterator<Item = [u64; 2]> {
        let layout = self.directions();
        let used = layout.entries.iter().take(layout.count.load(SeqCst) as usize);
        used.map(|entry| entry.each_ref().map(|word| word.load(SeqCst)))
    }
}
