//! What each guard thread reports of its process on one GPU: the memory that it has spilled, and the time for which it
//! was paused. The container's other processes add these up, and the agent shows them.

use core::{
    mem::offset_of,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use crate::{
    budget::Ledger,
    gpu::{Gpu, GpuTag},
    layout::{ExtendedLayout, REPORTS, ReportEntry},
    system::Errno,
};

/// The tenant can write a report, so the agent takes it as a hint. It may also be that of a dead process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadReport {
    /// The process ID in the container's own PID namespace.
    pub pid: u32,
    pub gpu: Gpu,
    pub tag: GpuTag,
    /// The bytes of the process's GPU memory that are not on the GPU.
    pub spilled: u64,
    /// The bytes of host memory that this takes. That is more than `spilled` while a block is partly on the GPU.
    pub pinned: u64,
    pub paused_for: Duration,
    /// Why the process cannot spill as much as the current order asks.
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Immovable = 1,
    NoHostRoom = 2,
    MoveFailed = 3,
}

/// A report's index in the ledger.
#[derive(Clone, Copy)]
pub struct ReportLine(usize);

impl ThreadReport {
    /// Whether a ledger of this size has reports. Its guard then also follows the agent's directions.
    pub fn are_listed(ledger_size: u64) -> bool {
        ledger_size >= size_of::<ExtendedLayout>() as u64
    }

    /// Reads the reports with one call of `read_at`, which fills a buffer from an offset of the ledger.
    pub fn read_all(read_at: impl Fn(&mut [u8], u64) -> Option<()>) -> impl Iterator<Item = Self> {
        let mut entries = [[[0; 8]; size_of::<ReportEntry>() / 8]; REPORTS];
        let offset = offset_of!(ExtendedLayout, reports) as u64;
        let read = read_at(entries.as_flattened_mut().as_flattened_mut(), offset);
        read.map(|()| entries)
            .into_iter()
            .flatten()
            .filter_map(|entry| Self::unpack(entry.map(u64::from_ne_bytes)))
    }

    #[expect(clippy::cast_possible_truncation, reason = "the word holds two 32-bit fields")]
    fn unpack([owner, process, tag, spilled, pinned, paused_micros, obstacle]: [u64; 7]) -> Option<Self> {
        let obstacles = [Obstacle::Immovable, Obstacle::NoHostRoom, Obstacle::MoveFailed];
        (owner != 0).then_some(Self {
            pid: (process >> 32) as u32,
            gpu: Gpu::new(process as u32)?,
            tag: GpuTag(tag),
            spilled,
            pinned,
            paused_for: Duration::from_micros(paused_micros),
            obstacle: obstacles.into_iter().find(|&known| known as u64 == obstacle),
        })
    }
}

impl ReportEntry {
    fn figures(&self) -> [&AtomicU64; 6] {
        [&self.process, &self.tag, &self.spilled, &self.pinned, &self.paused_micros, &self.obstacle]
    }
}

impl Ledger {
    /// Reserves an entry for one report of this process. Returns `None` if it has no slot, or all entries are taken.
    pub fn add_report(&self) -> Option<ReportLine> {
        let owner = owner_of(self.own_index()?);
        let take = |entry: &ReportEntry| entry.owner.compare_exchange(0, owner, SeqCst, SeqCst).is_ok();
        self.reports().iter().position(take).map(ReportLine)
    }

    pub fn publish(&self, line: ReportLine, report: &ThreadReport) {
        let &ThreadReport { pid, gpu, tag, spilled, pinned, paused_for, obstacle } = report;
        let process = u64::from(pid) << 32 | u64::from(gpu.instance());
        let paused_micros = paused_for.as_micros().try_into().unwrap_or(0);
        let values =
            [process, tag.0, spilled, pinned, paused_micros, obstacle.map_or(0, |cause| cause as u64)];
        for (word, value) in self.reports().get(line.0).into_iter().flat_map(ReportEntry::figures).zip(values)
        {
            word.store(value, SeqCst);
        }
    }

    /// The bytes that the container holds on the GPU itself.
    pub fn resident(&self, gpu: Gpu) -> u64 {
        let used = self.used(gpu);
        let on_gpu = |entry: &&ReportEntry| entry.process.load(SeqCst) & 0xFF == u64::from(gpu.instance());
        self.reports()
            .iter()
            .filter(on_gpu)
            .map(|entry| entry.spilled.load(SeqCst))
            .fold(used, u64::saturating_sub)
    }

    /// How many more bytes of host memory the container's spilled memory may take.
    pub fn host_room(&self, now: Duration) -> u64 {
        let allowance = self.limits().lease(now).map_or(0, |lease| lease.host_allowance);
        self.reports().iter().map(|entry| entry.pinned.load(SeqCst)).fold(allowance, u64::saturating_sub)
    }

    /// Runs `decide` while no other process of the container decides what to move. Each publishes what it will have
    /// spilled before it lets go, so together they move no more than is asked or allowed.
    pub fn exclusively<T>(&self, decide: impl FnOnce() -> T) -> Result<T, Errno> {
        self.lock_moves().map(|_lock| decide())
    }

    pub(crate) fn clear_reports_of(&self, slot: usize) {
        for entry in self.reports().iter().filter(|entry| entry.owner.load(SeqCst) == owner_of(slot)) {
            for word in entry.figures() {
                word.store(0, SeqCst);
            }
            entry.owner.store(0, SeqCst);
        }
    }

    fn reports(&self) -> &[ReportEntry] {
        self.extended.as_ref().map_or(&[], |layout| &layout.reports)
    }
}

fn owner_of(slot: usize) -> u64 {
    (slot as u64).saturating_add(1)
}
