//! Memory that has more than one holder: other processes, or descriptors that it was exported to.
//!
//! Such a block is charged once, to the container rather than to a process. Each holder locks the block's byte on
//! its own descriptor of the driver's control device, so the kernel counts the references, and a close or a death
//! needs no hook.

use core::{ffi::c_int, sync::atomic::Ordering::SeqCst};

use crate::{
    Errno, Gpu, Ledger,
    books::{BlockEntry, GPUS, SLOTS},
    budget::{BREATH, PATIENCE},
    system::{self, File, Lock, pause},
};

/// The byte of the ledger file whose lock guards the table of blocks.
const TABLE_LOCK: u64 = SLOTS as u64;

/// A block's name. The driver copies a memory object's debugging tag to every handle made from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(u32);

impl Tag {
    const MARK: u32 = 0xA;

    pub fn random() -> Result<Self, Errno> {
        Ok(Self(Self::MARK << 28 | system::random()? >> 4))
    }

    /// `None` for a tag that no guard made, which need not be unique.
    pub fn from_driver(value: u32) -> Option<Self> {
        (value >> 28 == Self::MARK).then_some(Self(value))
    }

    pub fn value(self) -> u32 {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block(u32);

struct TableLock(File);

impl Drop for TableLock {
    fn drop(&mut self) {
        // Closing is not enough: another thread may have forked, and the child would keep the lock.
        _ = Lock::None.set(self.0.fd(), TABLE_LOCK);
    }
}

impl Ledger {
    /// Turns `bytes` of this process's charge into the block with this tag, held through `fd`.
    pub fn share(&self, gpu: Gpu, bytes: u64, tag: Tag, fd: c_int) -> Result<Block, Errno> {
        let _table = self.lock_table()?;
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
        self.add_up_blocks();
        self.release(gpu, bytes);
        Ok(block)
    }

    /// Holds the block with this tag through `fd`, if the container is already charged for it.
    pub fn join(&self, bytes: u64, tag: Tag, fd: c_int) -> Result<Option<Block>, Errno> {
        let _table = self.lock_table()?;
        self.find(tag, bytes).map(|(block, _)| self.hold(block, fd).map(|()| block)).transpose()
    }

    /// Keeps a block, which this process already holds, charged for as long as `fd`'s description is open.
    pub fn hold(&self, block: Block, fd: c_int) -> Result<(), Errno> {
        if Lock::Shared.set(fd, self.byte_of(block))? { Ok(()) } else { Err(Errno(libc::EAGAIN)) }
    }

    pub fn let_go(&self, block: Block, fd: c_int) {
        _ = Lock::None.set(fd, self.byte_of(block));
    }

    pub(crate) fn sweep_blocks(&self) -> Result<(), Errno> {
        if self.books.blocks_used.load(SeqCst) == 0 {
            return Ok(());
        }
        let _table = self.lock_table()?;
        self.drop_unheld_blocks()
    }

    fn drop_unheld_blocks(&self) -> Result<(), Errno> {
        let device = File::open(self.paths.device, false)?;
        let (mut used, mut held_until) = (0, None);
        for (index, entry) in self.books.blocks().filter(|(_, entry)| entry.bytes.load(SeqCst) > 0) {
            // The kernel joins a holder's neighbouring locks, so one answer can cover many blocks.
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
        self.add_up_blocks();
        self.books.blocks_used.store(used, SeqCst);
        Ok(())
    }

    /// The sums are derived afresh each time, so a process that dies halfway through a change spoils nothing.
    fn add_up_blocks(&self) {
        let mut sums = [0_u64; GPUS];
        for (_, entry) in self.books.blocks() {
            if let Some(sum) = sums.get_mut(entry.gpu.load(SeqCst) as usize) {
                *sum = sum.saturating_add(entry.bytes.load(SeqCst));
            }
        }
        for (page, sum) in
            self.books.gpus.iter().zip(sums).filter(|(page, sum)| page.shared.load(SeqCst) != *sum)
        {
            page.shared.store(sum, SeqCst);
        }
    }

    fn find(&self, tag: Tag, bytes: u64) -> Option<(Block, &BlockEntry)> {
        let matches =
            |entry: &BlockEntry| entry.tag.load(SeqCst) == tag.0 && entry.bytes.load(SeqCst) == bytes;
        self.books.blocks().find(|(_, entry)| matches(entry)).map(|(index, entry)| (Block(index), entry))
    }

    fn empty_entry(&self) -> Result<(Block, &BlockEntry), Errno> {
        let first_empty =
            || (0_u32..).zip(&self.books.blocks).find(|(_, entry)| entry.bytes.load(SeqCst) == 0);
        if first_empty().is_none() {
            self.drop_unheld_blocks()?;
        }
        let (index, entry) = first_empty().ok_or(Errno(libc::ENOSPC))?;
        self.books.blocks_used.fetch_max(index.saturating_add(1), SeqCst);
        Ok((Block(index), entry))
    }

    fn lock_table(&self) -> Result<TableLock, Errno> {
        let file = File::open(self.paths.ledger, true)?;
        for _ in 0..PATIENCE {
            if Lock::Exclusive.set(file.fd(), TABLE_LOCK)? {
                return Ok(TableLock(file));
            }
            pause(BREATH);
        }
        Err(Errno(libc::EBUSY))
    }

    fn byte_of(&self, block: Block) -> u64 {
        self.limits().lock_base().wrapping_add(block.0.into())
    }
}
