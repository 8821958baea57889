//! The ledger's table of shared blocks: allocations that several processes or exported descriptors may hold.
//!
//! Each block has one byte of `/dev/nvidiactl`. Every holder takes a shared lock on that byte, through the same
//! descriptor that keeps the memory alive. The kernel drops the lock when the descriptor is closed or the process
//! dies, so a block with no lock left has been freed, and the guard need not intercept `close`.

use core::{ffi::c_int, sync::atomic::Ordering::SeqCst};

use crate::{
    gpu::{GPUS, Gpu},
    layout::{BlockEntry, Layout, TABLE_LOCK},
    paths::Paths,
    system::{self, Errno, File, HeldLock, Lock},
};

/// Identifies a block across processes. It is stored as the memory object's debugging tag, which the driver copies
/// to every handle that is duplicated or imported from that object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(u32);

impl Tag {
    /// The top four bits of every tag that a guard makes.
    const PREFIX: u32 = 0xA;

    pub fn random() -> Result<Self, Errno> {
        Ok(Self(Self::PREFIX << 28 | system::random()? >> 4))
    }

    /// Returns `None` for a tag that no guard made, because such a tag need not be unique.
    pub fn from_driver(value: u32) -> Option<Self> {
        (value >> 28 == Self::PREFIX).then_some(Self(value))
    }

    pub fn value(self) -> u32 {
        self.0
    }
}

/// A block's index in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block(u32);

pub(crate) struct BlockTable<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) paths: &'a Paths,
    /// The byte of the control device that belongs to the first block.
    pub(crate) lock_base: u64,
}

impl BlockTable<'_> {
    /// Adds a block, unless the table has it already, and holds it through `fd`.
    pub(crate) fn insert(&self, gpu: Gpu, bytes: u64, tag: Tag, fd: c_int) -> Result<Block, Errno> {
        let _lock = self.lock()?;
        let (block, entry) = match self.find(tag, bytes) {
            Some(found) => found,
            None => self.empty_entry()?,
        };
        self.hold(block, fd)?;
        if entry.bytes.load(SeqCst) == 0 {
            entry.tag.store(tag.0, SeqCst);
            entry.gpu.store(gpu.instance(), SeqCst);
            entry.bytes.store(bytes, SeqCst);
        }
        self.update_totals();
        Ok(block)
    }

    /// Holds a block through `fd`, if the table has it.
    pub(crate) fn hold_existing(&self, bytes: u64, tag: Tag, fd: c_int) -> Result<Option<Block>, Errno> {
        let _lock = self.lock()?;
        self.find(tag, bytes).map(|(block, _)| self.hold(block, fd).map(|()| block)).transpose()
    }

    pub(crate) fn hold(&self, block: Block, fd: c_int) -> Result<(), Errno> {
        if Lock::Shared.set(fd, self.byte_of(block))? { Ok(()) } else { Err(Errno(libc::EAGAIN)) }
    }

    pub(crate) fn release(&self, block: Block, fd: c_int) {
        _ = Lock::None.set(fd, self.byte_of(block));
    }

    /// Removes the blocks that have no holder left.
    pub(crate) fn collect_garbage(&self) -> Result<(), Errno> {
        if self.layout.blocks_used.load(SeqCst) == 0 {
            return Ok(());
        }
        let _lock = self.lock()?;
        self.remove_unheld_blocks()
    }

    fn remove_unheld_blocks(&self) -> Result<(), Errno> {
        let device = File::open(self.paths.device, false)?;
        let (mut used, mut held_until) = (0, None);
        for (index, entry) in self.layout.blocks().filter(|(_, entry)| entry.bytes.load(SeqCst) > 0) {
            // The kernel merges a holder's adjacent locks, so one answer can cover many blocks.
            let byte = self.byte_of(Block(index));
            if held_until.is_none_or(|end| byte >= end) {
                held_until = Lock::held_until(device.fd(), byte)?;
            }
            if held_until.is_some() {
                used = index.saturating_add(1);
            } else {
                entry.bytes.store(0, SeqCst);
            }
        }
        self.update_totals();
        self.layout.blocks_used.store(used, SeqCst);
        Ok(())
    }

    /// Recomputes each GPU's total from the entries, so that a process that died during a change leaves no error.
    fn update_totals(&self) {
        let mut totals = [0_u64; GPUS];
        for (_, entry) in self.layout.blocks() {
            if let Some(total) = totals.get_mut(entry.gpu.load(SeqCst) as usize) {
                *total = total.saturating_add(entry.bytes.load(SeqCst));
            }
        }
        for (usage, total) in self.layout.gpus.iter().zip(totals) {
            if usage.shared.load(SeqCst) != total {
                usage.shared.store(total, SeqCst);
            }
        }
    }

    fn find(&self, tag: Tag, bytes: u64) -> Option<(Block, &BlockEntry)> {
        let matches =
            |entry: &BlockEntry| entry.tag.load(SeqCst) == tag.0 && entry.bytes.load(SeqCst) == bytes;
        self.layout.blocks().find(|(_, entry)| matches(entry)).map(|(index, entry)| (Block(index), entry))
    }

    fn empty_entry(&self) -> Result<(Block, &BlockEntry), Errno> {
        let first_empty =
            || (0_u32..).zip(&self.layout.blocks).find(|(_, entry)| entry.bytes.load(SeqCst) == 0);
        if first_empty().is_none() {
            self.remove_unheld_blocks()?;
        }
        let (index, entry) = first_empty().ok_or(Errno(libc::ENOSPC))?;
        self.layout.blocks_used.fetch_max(index.saturating_add(1), SeqCst);
        Ok((Block(index), entry))
    }

    fn lock(&self) -> Result<HeldLock, Errno> {
        HeldLock::take(self.paths.ledger, TABLE_LOCK)
    }

    fn byte_of(&self, block: Block) -> u64 {
        self.lock_base.wrapping_add(block.0.into())
    }
}
