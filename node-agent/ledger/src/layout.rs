//! The layout of the ledger file. A file of zeros is an empty ledger.
//!
//! A running container keeps its guard when the agent is upgraded or rolled back. Fields are therefore only ever
//! added at the end of the file, and zero in a new field means the old behaviour.

use core::{
    mem::offset_of,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
};

use crate::{
    gpu::{GPUS, Gpu},
    system::Shareable,
};

pub const LEDGER_SIZE: u64 = size_of::<ExtendedLayout>() as u64;

/// The most processes of a container that can hold GPU memory at once. More CUDA contexts would not fit on a GPU.
pub(crate) const SLOTS: usize = 512;
/// The most allocations that a container's processes can share at once.
pub(crate) const BLOCKS: usize = 16384;
/// The most CUDA contexts listed for one process: one on each GPU of a large node.
pub(crate) const CONTEXTS_PER_PROCESS: usize = 8;
/// The most pairs of a process and a GPU that can report.
pub(crate) const REPORTS: usize = 256;

// The bytes of the file that are locked for the table of blocks, and while a process decides what to move. The bytes
// before them belong to the slots.
pub(crate) const TABLE_LOCK: u64 = SLOTS as u64;
pub(crate) const MOVES_LOCK: u64 = TABLE_LOCK + 1;

/// The part of the file that a guard cannot work without.
#[repr(C)]
pub(crate) struct Layout {
    pub(crate) header: Header,
    /// One past the highest slot and block in use, so that scans can stop early.
    pub(crate) slots_used: AtomicU32,
    pub(crate) blocks_used: AtomicU32,
    pub(crate) gpus: [GpuUsage; GPUS],
    pub(crate) blocks: [BlockEntry; BLOCKS],
    /// One row for each slot.
    pub(crate) contexts: [ContextRow; SLOTS],
}

/// The whole file. An older agent creates only the first part, and a guard must work with that too.
#[repr(C)]
pub(crate) struct ExtendedLayout {
    base: Layout,
    pub(crate) reclaim_requests: [ReclaimEntry; GPUS],
    pub(crate) reports: [ReportEntry; REPORTS],
}

/// The counters that the agent polls. It decodes them as `Notices`, which describes each field.
#[repr(C)]
pub(crate) struct Header {
    pub(crate) refusals: AtomicU64,
    pub(crate) refused_bytes: AtomicU64,
    pub(crate) used_at_refusal: AtomicU64,
    pub(crate) reclaim_count: AtomicU64,
    pub(crate) reclaim_bytes: AtomicU64,
}

/// The container's memory on one GPU.
#[repr(C)]
pub(crate) struct GpuUsage {
    /// The total size of the shared blocks on this GPU.
    pub(crate) shared: AtomicU64,
    pub(crate) slots: [Slot; SLOTS],
}

/// One process's memory on one GPU, in bytes. The process owns slot N while it holds a lock on byte N of the file.
#[repr(C)]
pub(crate) struct Slot {
    pub(crate) held: AtomicU64,
    /// The size of an allocation that the process is checking against the limit right now.
    pub(crate) pending: AtomicU64,
}

/// An allocation that several processes or descriptors may hold. An entry with no bytes is empty.
#[repr(C)]
pub(crate) struct BlockEntry {
    pub(crate) bytes: AtomicU64,
    pub(crate) tag: AtomicU32,
    pub(crate) gpu: AtomicU32,
}

/// One process's CUDA contexts, each packed into two words.
pub(crate) type ContextRow = [[AtomicU64; 2]; CONTEXTS_PER_PROCESS];

/// The latest reclaim request for one GPU. An entry with no bytes is empty.
#[repr(C)]
pub(crate) struct ReclaimEntry {
    pub(crate) bytes: AtomicU64,
    pub(crate) number: AtomicU64,
    /// The high half, then the low half.
    pub(crate) uuid: [AtomicU64; 2],
}

/// A `ThreadReport`, which describes the figures.
#[repr(C)]
pub(crate) struct ReportEntry {
    /// One more than the slot of its process, or 0 in an empty entry.
    pub(crate) owner: AtomicU64,
    /// The PID in the high half, and the GPU's instance number in the low one.
    pub(crate) process: AtomicU64,
    pub(crate) tag: AtomicU64,
    pub(crate) spilled: AtomicU64,
    pub(crate) pinned: AtomicU64,
    pub(crate) paused_micros: AtomicU64,
    pub(crate) obstacle: AtomicU64,
}

// SAFETY: every field, at every depth, is atomic.
unsafe impl Shareable for Layout {}
// SAFETY: every field, at every depth, is atomic.
unsafe impl Shareable for ExtendedLayout {}

// Released guards and agents depend on these offsets.
const _: () = assert!(offset_of!(Layout, contexts) == 524_592);
const _: () = assert!(offset_of!(ExtendedLayout, reclaim_requests) == 590_128);
const _: () = assert!(offset_of!(ExtendedLayout, reports) == 591_152);

impl Layout {
    pub(crate) fn slots(&self, gpu: Gpu) -> impl Iterator<Item = &Slot> {
        gpu.pick(&self.gpus).slots.iter().take(self.slots_used.load(SeqCst) as usize)
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = (u32, &BlockEntry)> {
        (0..self.blocks_used.load(SeqCst)).zip(&self.blocks)
    }
}
