//! The limits file: a container's GPU memory request and limit, its compute, and the agent's directions.
//!
//! The agent changes the file in place, one word at a time, so a running process sees a resize at once.

use core::{
    ffi::CStr,
    ops::Range,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use crate::{
    directions::DirectionsLayout,
    gpu::GPUS,
    partition::{MOST_PIECES, Partition},
    system::{self, Errno, File, Lock, Mapping, Shareable},
};

/// The file is a whole page, so that later releases can add words in place.
pub const LIMITS_SIZE: u64 = 4096;

/// Names the layout of both this file and the ledger beside it.
const FORMAT: u64 = u64::from_le_bytes(*b"aliquot1");

#[repr(C)]
struct LimitsLayout {
    format: AtomicU64,
    limit: AtomicU64,
    request: AtomicU64,
    /// The first byte of `/dev/nvidiactl` that this container locks for its shared blocks. It is random, because
    /// containers may share that device's inode.
    lock_base: AtomicU64,
    declined_reclaim_request: AtomicU64,
    /// In ten-thousandths of the GPU's time. 0 leaves the time slice to libcuda.
    time_share: AtomicU64,
    partitions: [PartitionEntry; GPUS],
    /// A [`Thread`]: 0 for none, 1 for one that pauses, and the driver's branch for one that also spills.
    thread: AtomicU64,
    /// In ten-thousandths of the GPU's time, or 0 for none. Unlike the directions, it never expires.
    compute_limit: AtomicU64,
    directions: DirectionsLayout,
}

const _: () = assert!(size_of::<LimitsLayout>() as u64 <= LIMITS_SIZE);

/// What the guard's thread can do in a container's processes. That is settled when the container is created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thread {
    Pauses,
    /// The branch is the first number of the driver's version. The calls that move memory differ between branches.
    PausesAndSpills {
        driver_branch: u32,
    },
}

/// The container's SMs on one GPU. Once an entry has a UUID, it is never reused for another GPU.
#[repr(C)]
struct PartitionEntry {
    uuid: [AtomicU64; 2],
    partition: AtomicU64,
}

impl PartitionEntry {
    fn uuid(&self) -> u128 {
        let [high, low] = self.uuid.each_ref().map(|half| u128::from(half.load(Acquire)));
        high << 64 | low
    }
}

// SAFETY: every field is atomic.
unsafe impl Shareable for LimitsLayout {}

pub struct Limits(Mapping<LimitsLayout>);

impl Limits {
    /// Opens the file read-only, for the guard. The setters must not be called on the result.
    pub fn open(path: &CStr) -> Result<Self, Errno> {
        Self(Mapping::new(&File::open(path, false)?, false)?).if_known_format()
    }

    /// Opens a file of [`LIMITS_SIZE`] bytes for the agent, and initializes it if it is all zeros.
    ///
    /// A tenant that runs as root can take a lease on the file. This then fails with `EWOULDBLOCK`, and does not wait.
    pub fn open_for_writing(path: &CStr) -> Result<Self, Errno> {
        let layout: Mapping<LimitsLayout> = Mapping::new(&File::open_nonblocking(path, true)?, true)?;
        if layout.format.load(Relaxed) == 0 {
            layout.lock_base.store(u64::from(system::random()?) << 24, Relaxed);
            layout.format.store(FORMAT, Release);
        }
        Self(layout).if_known_format()
    }

    fn if_known_format(self) -> Result<Self, Errno> {
        if self.0.format.load(Relaxed) == FORMAT { Ok(self) } else { Err(Errno(libc::EPROTO)) }
    }

    /// Sets the bytes that the container is guaranteed, and may use at most, on each GPU.
    pub fn set(&self, request: u64, limit: u64) {
        self.0.request.store(request, Relaxed);
        self.0.limit.store(limit, Relaxed);
    }

    pub fn limit(&self) -> u64 {
        self.0.limit.load(Relaxed)
    }

    pub fn request(&self) -> u64 {
        self.0.request.load(Relaxed).min(self.limit())
    }

    /// Tells the process that posted the reclaim request with this number that no memory will be freed for it.
    ///
    /// Other waiting processes go on, since they may need less, or be on another GPU. Older guards do not make that
    /// distinction, and give up on every request up to this number.
    pub fn decline(&self, number: u64) {
        self.0.declined_reclaim_request.store(number, Relaxed);
    }

    /// The number of the reclaim request that the agent declined last, or 0.
    pub fn last_declined(&self) -> u64 {
        self.0.declined_reclaim_request.load(Relaxed)
    }

    /// Whether the agent has declined the reclaim request with this number, or a later one.
    pub fn has_declined(&self, number: u64) -> bool {
        self.last_declined() >= number
    }

    pub fn set_time_share(&self, ten_thousandths: Option<u16>) {
        self.0.time_share.store(ten_thousandths.unwrap_or(0).into(), Relaxed);
    }

    pub fn time_share(&self) -> Option<u16> {
        self.0.time_share.load(Relaxed).try_into().ok().filter(|&share| share > 0)
    }

    pub fn set_thread(&self, thread: Option<Thread>) {
        let word = thread.map_or(0, |thread| match thread {
            Thread::Pauses => 1,
            Thread::PausesAndSpills { driver_branch } => driver_branch.into(),
        });
        self.0.thread.store(word, Relaxed);
    }

    pub fn thread(&self) -> Option<Thread> {
        match self.0.thread.load(Relaxed).try_into().ok()? {
            0 => None,
            1 => Some(Thread::Pauses),
            driver_branch => Some(Thread::PausesAndSpills { driver_branch }),
        }
    }

    pub fn set_compute_limit(&self, ten_thousandths: Option<u16>) {
        let word = ten_thousandths.unwrap_or(0).into();
        if self.0.compute_limit.swap(word, Release) != word {
            self.wake_threads();
        }
    }

    /// `None` also for a limit of the whole GPU.
    pub fn compute_limit(&self) -> Option<u16> {
        self.0.compute_limit.load(Acquire).try_into().ok().filter(|limit| (1..10_000).contains(limit))
    }

    /// Sets the partitions, each by its GPU's UUID. Processes are unconfined on any other GPU.
    #[expect(clippy::cast_possible_truncation, reason = "the UUID is stored as two halves")]
    pub fn set_partitions(&self, partitions: &[(u128, Partition)]) {
        for entry in &self.0.partitions {
            if partitions.iter().all(|&(gpu, _)| gpu != entry.uuid()) {
                entry.partition.store(0, Release);
            }
        }
        for &(gpu, partition) in partitions {
            if let Some(entry) = self.0.partitions.iter().find(|entry| [gpu, 0].contains(&entry.uuid())) {
                entry.partition.store(partition.pack(), Release);
                entry.uuid[0].store((gpu >> 64) as u64, Release);
                entry.uuid[1].store(gpu as u64, Release);
            }
        }
    }

    pub fn partition(&self, gpu: u128) -> Option<Partition> {
        Partition::unpack(self.entry(gpu)?.1.partition.load(Acquire))
    }

    /// Reads the GPU's partition, and locks its SM groups until this process ends, so that the agent gives them to
    /// no other container. A process with no partition locks them all.
    pub fn occupy_partition(path: &CStr, gpu: u128) -> Result<Option<Partition>, Errno> {
        loop {
            let file = File::open(path, false)?;
            let limits = Self(Mapping::new(&file, false)?).if_known_format()?;
            let Some((bytes, _)) = limits.entry(gpu) else { return Ok(None) };
            let partition = limits.partition(gpu);
            for (piece, byte) in bytes.enumerate() {
                if partition.is_none_or(|partition| partition.pieces >> piece & 1 == 1) {
                    Lock::Shared.set(file.fd(), byte)?;
                }
            }
            // If the partition has changed, the agent may have checked for locks before ours were taken.
            if limits.partition(gpu) == partition {
                core::mem::forget(limits);
                return Ok(partition);
            }
        }
    }

    /// Returns one bit for each SM group of the GPU that a live process has locked. `path` is this same file.
    pub fn occupied_pieces(&self, path: &CStr, gpu: u128) -> Result<u64, Errno> {
        let (file, mut pieces, mut held_until) = (File::open(path, false)?, 0, None);
        for (piece, byte) in self.entry(gpu).map_or(0..0, |entry| entry.0).enumerate() {
            if held_until.is_none_or(|end| byte >= end) {
                held_until = Lock::held_until(file.fd(), byte)?;
            }
            pieces |= u64::from(held_until.is_some()) << piece;
        }
        Ok(pieces)
    }

    /// Returns a GPU's entry, and the bytes of the file that are locked for its SM groups, one byte for each group.
    fn entry(&self, gpu: u128) -> Option<(Range<u64>, &PartitionEntry)> {
        let mut entries = (0..).step_by(MOST_PIECES as usize).zip(&self.0.partitions);
        let (first, entry): (u64, _) = entries.find(|(_, entry)| entry.uuid() == gpu)?;
        Some((first..first.saturating_add(MOST_PIECES.into()), entry))
    }

    pub(crate) fn directions(&self) -> &DirectionsLayout {
        &self.0.directions
    }

    pub(crate) fn lock_base(&self) -> u64 {
        self.0.lock_base.load(Relaxed)
    }
}
