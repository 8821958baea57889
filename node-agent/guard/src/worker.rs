//! What a process keeps for its guard thread, in a container that may spill or be paused.

use core::time::Duration;

use aliquot_ledger::{Ledger, ReportLine, Thread, ThreadReport};
use aliquot_mover::{Branch, Kernel, Mover};
use alloc::vec::Vec;

pub(crate) struct Worker {
    pub(crate) mover: Mover,
    pub(crate) may_spill: bool,
    /// The GPUs on which the process has made a channel.
    pub(crate) gpus: Vec<WorkerGpu>,
    /// The size of the card, once the program has asked for it.
    pub(crate) card_bytes: Option<u64>,
}

pub(crate) struct WorkerGpu {
    pub(crate) uuid: u128,
    pub(crate) report: ThreadReport,
    /// Without one the container's other processes could not count what this one spills, so it spills nothing.
    pub(crate) line: Option<ReportLine>,
    pub(crate) no_move_before: Duration,
    pub(crate) paused_since: Option<Duration>,
    /// When it first had to wait for room under the present order to grow.
    pub(crate) waits_for_room_since: Option<Duration>,
}

impl Worker {
    pub(crate) fn new(thread: Thread) -> Self {
        let (mover, may_spill) = match thread {
            Thread::PausesAndSpills { driver_branch } => (Mover::new(Branch(driver_branch)), true),
            Thread::Pauses => (Mover::for_pausing(), false),
        };
        Self { mover, may_spill, gpus: Vec::new(), card_bytes: None }
    }
}

impl WorkerGpu {
    /// Brings the report up to date with what is spilled, or is selected to be.
    pub(crate) fn publish(&mut self, mover: &Mover, ledger: &Ledger) {
        let spilled = mover.spilled(self.report.gpu.instance());
        (self.report.spilled, self.report.pinned) = (spilled.off_card, spilled.pinned);
        self.reserve(ledger, 0);
    }

    /// Publishes the report as it will be with this many more bytes in host memory.
    pub(crate) fn reserve(&self, ledger: &Ledger, bytes: u64) {
        let [spilled, pinned] =
            [self.report.spilled, self.report.pinned].map(|held| held.saturating_add(bytes));
        if let Some(line) = self.line {
            ledger.publish(line, &ThreadReport { spilled, pinned, ..self.report });
        }
    }

    /// Returns whether the driver has done so.
    pub(crate) fn set_paused(
        &mut self,
        mover: &mut Mover,
        kernel: &dyn Kernel,
        paused: bool,
        now: Duration,
    ) -> bool {
        let waited = self.paused_since.map_or(Duration::ZERO, |since| now.saturating_sub(since));
        self.report.paused_for = self.report.paused_for.saturating_add(waited);
        self.paused_since = paused.then_some(now);
        mover.set_paused(kernel, self.report.gpu.instance(), paused).is_ok()
    }
}
