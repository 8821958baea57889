//! The limits file. The agent changes it in place, word by word, so a running process sees a resize at once.

use core::{
    ffi::CStr,
    ops::Range,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use crate::{
    MOST_PIECES, Partition,
    books::GPUS,
    system::{self, Errno, File, Lock, Mapping, Shareable},
};

/// The file is a whole page, so that later releases can add words in place.
pub const LIMITS_SIZE: u64 = 4096;

/// Names the layout of both this file and the ledger beside it.
const FORMAT: u64 = u64::from_le_bytes(*b"aliquot1");

#[repr(C)]
struct Words {
    format: AtomicU64,
    limit: AtomicU64,
    request: AtomicU64,
    /// The first byte of the control device that this container locks. Containers may share that device's inode.
    lock_base: AtomicU64,
    last_declined_claim: AtomicU64,
    /// In ten-thousandths of the GPU's time. 0 leaves the time slice to libcuda.
    time_share: AtomicU64,
    partitions: [PartitionEntry; GPUS],
}

/// An entry keeps its UUID once it has one.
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
unsafe impl Shareable for Words {}

pub struct Limits(Mapping<Words>);

impl Limits {
    /// The guard's view, which must not call the setters: its mapping is read-only.
    pub(crate) fn open(path: &CStr) -> Result<Self, Errno> {
        Self(Mapping::new(&File::open(path, false)?, false)?).if_known_format()
    }

    /// The agent's view of a file of [`LIMITS_SIZE`] bytes. One that is all zeros gets its header.
    pub fn open_for_writing(path: &CStr) -> Result<Self, Errno> {
        let words: Mapping<Words> = Mapping::new(&File::open(path, true)?, true)?;
        if words.format.load(Relaxed) == 0 {
            words.lock_base.store(u64::from(system::random()?) << 24, Relaxed);
            words.format.store(FORMAT, Release);
        }
        Self(words).if_known_format()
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

    /// Tells the processes that wait on this claim, or an earlier one, that no room is coming.
    pub fn decline(&self, claim: u64) {
        self.0.last_declined_claim.store(claim, Relaxed);
    }

    pub fn has_declined(&self, claim: u64) -> bool {
        self.0.last_declined_claim.load(Relaxed) >= claim
    }

    pub fn set_time_share(&self, ten_thousandths: Option<u16>) {
        self.0.time_share.store(ten_thousandths.unwrap_or(0).into(), Relaxed);
    }

    pub fn time_share(&self) -> Option<u16> {
        self.0.time_share.load(Relaxed).try_into().ok().filter(|&share| share > 0)
    }

    /// Sets the partitions, each by its GPU's UUID. Processes are unconfined on any other GPU.
    #[expect(clippy::cast_possible_truncation, reason = "each half is meant to lose the other")]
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

    /// Reads the GPU's partition, and locks its pieces for the rest of this process's life, so that the agent gives
    /// them to nobody else. An unconfined process locks them all.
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
            // Otherwise the agent may have looked for locks in between, and found none.
            if limits.partition(gpu) == partition {
                core::mem::forget(limits);
                return Ok(partition);
            }
        }
    }

    /// The pieces of the GPU that live processes have occupied. `path` is this same file.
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

    /// A GPU's entry, with the bytes of the file whose locks stand for its pieces.
    fn entry(&self, gpu: u128) -> Option<(Range<u64>, &PartitionEntry)> {
        let mut entries = (0..).step_by(MOST_PIECES as usize).zip(&self.0.partitions);
        let (first, entry): (u64, _) = entries.find(|(_, entry)| entry.uuid() == gpu)?;
        Some((first..first.saturating_add(MOST_PIECES.into()), entry))
    }

    pub(crate) fn lock_base(&self) -> u64 {
        self.0.lock_base.load(Relaxed)
    }
}
