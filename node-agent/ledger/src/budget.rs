//! Enforces one GPU memory limit across all processes of a container, with no lock that a dead process could leave
//! held.
//!
//! Each process writes only its own slot, and the container's usage of a GPU is the sum of the slots and the shared
//! blocks. A process publishes the size that it wants before it adds up the others. When two processes race, at
//! least one of them therefore sees the other.

use core::sync::atomic::Ordering::SeqCst;

use crate::{
    block_table::BlockTable,
    gpu::Gpu,
    layout::{ExtendedLayout, Layout, MOVES_LOCK, SLOTS, Slot},
    limits::Limits,
    paths::Paths,
    system::{CONTENTION_ATTEMPTS, CONTENTION_DELAY, Errno, File, HeldLock, Lock, Mapping, pause},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    OverLimit,
    /// The ledger is damaged, full or blocked by a stopped process, so the allocation cannot be shown to fit.
    Unusable(Errno),
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Unusable(errno)
    }
}

/// One process's view of its container's ledger and limits.
pub struct Ledger {
    paths: Paths,
    pub(crate) layout: Mapping<Layout>,
    /// The same file, if it is long enough to hold reclaim requests and reports.
    pub(crate) extended: Option<Mapping<ExtendedLayout>>,
    limits: Limits,
    own: Option<OwnSlot>,
}

struct OwnSlot {
    index: usize,
    /// A mapping keeps the slot's lock alive without a descriptor. A forked child inherits it along with the driver's
    /// descriptors, and both end on exec and exit, so the charge lasts as long as the memory.
    _lock: Mapping<Layout>,
}

#[derive(Default)]
struct Totals {
    /// What all processes and shared blocks hold.
    held: u64,
    /// What other processes are about to allocate.
    pending_elsewhere: u64,
    /// Whether a process with a lower slot is also allocating. It goes first, so that the two do not block each other.
    must_yield: bool,
}

impl Ledger {
    pub fn open(paths: Paths) -> Result<Self, Errno> {
        let limits = Limits::open(paths.limits)?;
        let file = File::open(paths.ledger, true)?;
        let (layout, extended) = (Mapping::new(&file, true)?, Mapping::new(&file, true).ok());
        Ok(Self { paths, layout, extended, limits, own: None })
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Gives this process a slot, which its charges and its list of contexts need.
    pub fn ensure_slot(&mut self) -> Result<(), Errno> {
        if self.own.is_none() {
            self.own = Some(self.take_slot()?);
        }
        Ok(())
    }

    /// Adds `bytes` to this process's charge, if the container then stays within its limit.
    pub fn charge(&mut self, gpu: Gpu, bytes: u64) -> Result<(), Refusal> {
        self.ensure_slot()?;
        let own = self.own_slot(gpu).ok_or(Errno(libc::ENOENT))?;
        for attempt in 0..CONTENTION_ATTEMPTS {
            own.pending.store(bytes, SeqCst);
            let totals = self.totals(gpu);
            let room = self.limits.limit().saturating_sub(totals.held);
            if bytes.saturating_add(totals.pending_elsewhere) <= room {
                own.held.fetch_add(bytes, SeqCst);
                own.pending.store(0, SeqCst);
                return Ok(());
            }
            if bytes > room || totals.must_yield {
                own.pending.store(0, SeqCst);
            }
            if attempt > 0 {
                if bytes > room {
                    self.record_refusal(bytes, totals.held);
                    return Err(Refusal::OverLimit);
                }
                pause(CONTENTION_DELAY);
            }
            self.collect_garbage(gpu);
        }
        own.pending.store(0, SeqCst);
        Err(Errno(libc::EBUSY).into())
    }

    /// Takes `bytes` off this process's charge.
    pub fn release(&self, gpu: Gpu, bytes: u64) {
        if let Some(own) = self.own_slot(gpu) {
            own.held.store(own.held.load(SeqCst).saturating_sub(bytes), SeqCst);
        }
    }

    /// The bytes that the container holds on the GPU.
    pub fn used(&self, gpu: Gpu) -> u64 {
        self.collect_garbage(gpu);
        self.totals(gpu).held
    }

    pub(crate) fn own_index(&self) -> Option<usize> {
        self.own.as_ref().map(|own| own.index)
    }

    pub(crate) fn block_table(&self) -> BlockTable<'_> {
        BlockTable { layout: &self.layout, paths: &self.paths, lock_base: self.limits.lock_base() }
    }

    pub(crate) fn lock_moves(&self) -> Result<HeldLock, Errno> {
        HeldLock::take(self.paths.ledger, MOVES_LOCK)
    }

    /// Records the sizes from which the agent writes the pod's Event.
    fn record_refusal(&self, bytes: u64, used: u64) {
        let header = &self.layout.header;
        header.refused_bytes.store(bytes, SeqCst);
        header.used_at_refusal.store(used, SeqCst);
        header.refusals.fetch_add(1, SeqCst);
    }

    fn own_slot(&self, gpu: Gpu) -> Option<&Slot> {
        gpu.pick(&self.layout.gpus).slots.get(self.own_index()?)
    }

    /// Bytes move from `pending` to `held` to `shared`, and are added to the next before they leave the last.
    /// Reading in that same order may count them twice, but never misses them.
    fn totals(&self, gpu: Gpu) -> Totals {
        let own = self.own_index().unwrap_or(SLOTS);
        let mut totals = Totals::default();
        for (index, slot) in self.layout.slots(gpu).enumerate() {
            let pending = if index == own { 0 } else { slot.pending.load(SeqCst) };
            totals.pending_elsewhere = totals.pending_elsewhere.saturating_add(pending);
            totals.must_yield |= pending > 0 && index < own;
            totals.held = totals.held.saturating_add(slot.held.load(SeqCst));
        }
        totals.held = totals.held.saturating_add(gpu.pick(&self.layout.gpus).shared.load(SeqCst));
        totals
    }

    fn take_slot(&self) -> Result<OwnSlot, Errno> {
        let file = File::open(self.paths.ledger, true)?;
        for (index, count) in (0..SLOTS).zip(1..) {
            // The shared lock becomes exclusive without being dropped, so no other process can write to the cleared
            // slot in between.
            if self.clear_if_dead(&file, index)? && Lock::Exclusive.set(file.fd(), index as u64)? {
                self.layout.slots_used.fetch_max(count, SeqCst);
                return Ok(OwnSlot { index, _lock: Mapping::new(&file, false)? });
            }
            Lock::None.set(file.fd(), index as u64)?;
        }
        Err(Errno(libc::EUSERS))
    }

    /// Removes the charges of dead processes and of blocks that nobody holds. On an error they stay charged.
    pub(crate) fn collect_garbage(&self, gpu: Gpu) {
        let own = self.own_index();
        let charged = |slot: &Slot| slot.held.load(SeqCst) > 0 || slot.pending.load(SeqCst) > 0;
        let slots = self.layout.slots(gpu).enumerate();
        let mut others = slots.filter(|&(index, slot)| Some(index) != own && charged(slot)).peekable();
        if others.peek().is_some()
            && let Ok(file) = File::open(self.paths.ledger, true)
        {
            for (index, _) in others {
                if self.clear_if_dead(&file, index) == Ok(true) {
                    _ = Lock::None.set(file.fd(), index as u64);
                }
            }
        }
        _ = self.block_table().collect_garbage();
    }

    /// Zeroes a slot if no live process owns it. In that case it returns true, and `file` keeps a shared lock on it.
    ///
    /// An owner's lock is exclusive, so a process that is only clearing the slot is never taken for its owner.
    fn clear_if_dead(&self, file: &File, index: usize) -> Result<bool, Errno> {
        if !Lock::Shared.set(file.fd(), index as u64)? {
            return Ok(false);
        }
        self.clear_reports_of(index);
        let slots = self.layout.gpus.iter().filter_map(|usage| usage.slots.get(index));
        let contexts = self.layout.contexts.get(index).into_iter().flatten().flatten();
        let words = slots.flat_map(|slot| [&slot.pending, &slot.held]).chain(contexts);
        // Writing only nonzero words leaves the pages of unused GPUs clean.
        for word in words.filter(|word| word.load(SeqCst) > 0) {
            word.store(0, SeqCst);
        }
        Ok(true)
    }
}
