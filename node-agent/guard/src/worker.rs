//! The guard's thread, in a container that may spill or be paused: what it knows, and one round of its work.
//!
//! The process moves and pauses itself, so nothing is lost and nothing stays paused if the agent dies.

use core::time::Duration;

use aliquot_ledger::{Gpu, GpuTag, Ledger, ReportLine, Thread, ThreadReport};
use aliquot_mover::{Branch, Kernel, Mover};
use alloc::vec::Vec;

use crate::{
    call::Kind,
    driver::{Driver, Watched},
    process::Process,
    schedule, spill,
};

/// How soon a pause or a resume that the driver refused is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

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
    paused_since: Option<Duration>,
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
    fn set_paused(&mut self, mover: &mut Mover, kernel: &dyn Kernel, paused: bool, now: Duration) -> bool {
        let waited = self.paused_since.map_or(Duration::ZERO, |since| now.saturating_sub(since));
        self.report.paused_for = self.report.paused_for.saturating_add(waited);
        self.paused_since = paused.then_some(now);
        mover.set_paused(kernel, self.report.gpu.instance(), paused).is_ok()
    }
}

/// Shows the mover a call that the kernel has accepted.
pub(crate) fn record(process: &mut Process, driver: Driver<'_>, Watched { call, kernel }: Watched<'_>) {
    let Some(worker) = &mut process.worker else { return };
    if let Some(gpu) = worker.mover.record(kernel, call).and_then(Gpu::new)
        && worker.gpus.iter().all(|known| known.report.gpu != gpu)
        && worker.gpus.try_reserve(1).is_ok()
    {
        let uuid =
            process.handles.subdevice(driver.client, gpu).and_then(|subdevice| driver.gpu_uuid(subdevice));
        _ = process.ledger.ensure_slot();
        // SAFETY: `getpid` has no preconditions.
        let (pid, tag) = (unsafe { libc::getpid() }.cast_unsigned(), GpuTag::of(uuid.unwrap_or(0)));
        let mut new = WorkerGpu {
            uuid: uuid.unwrap_or(0),
            report: ThreadReport {
                pid,
                gpu,
                tag,
                spilled: 0,
                pinned: 0,
                paused_for: Duration::ZERO,
                obstacle: None,
            },
            line: uuid.and_then(|_| process.ledger.add_report()),
            no_move_before: Duration::ZERO,
            paused_since: None,
        };
        new.publish(&worker.mover, &process.ledger);
        worker.gpus.push(new);
    }
    if matches!(driver.call.kind, Kind::Free { .. }) {
        for gpu in worker.gpus.iter_mut().filter(|gpu| gpu.report.pinned > 0) {
            gpu.publish(&worker.mover, &process.ledger);
        }
    }
}

/// Does what the limits file asks for at `now`. Returns when to do so again, unless the file changes sooner.
/// `driver` is for the guard's own calls.
pub(crate) fn round(
    process: &mut Process,
    driver: Driver<'_>,
    kernel: &dyn Kernel,
    now: Duration,
) -> Option<Duration> {
    let Process { ledger, handles, worker, .. } = process;
    let (Worker { mover, gpus, .. }, mut wake) = (worker.as_mut()?, None::<Duration>);
    let mut wake_at = |time: Duration| wake = Some(wake.map_or(time, |earlier| earlier.min(time)));
    for gpu in gpus {
        let directed = ledger.limits().directed(gpu.report.tag, gpu.report.pid, now);
        let (may_run, changes_at) = schedule::at(ledger.limits(), directed, now);
        let instance = gpu.report.gpu;
        let free_bytes = || {
            let (client, fd, subdevice) = handles.any_subdevice(instance)?;
            driver.as_client(client, fd).free_bytes(subdevice)
        };
        let selection = spill::select(mover, gpu, ledger, directed.order, free_bytes, now);

        // The thread cannot pause the process on time while it moves memory, so it does so beforehand.
        let is_paused = !may_run || (mover.has_selected() && changes_at.is_some());
        if !gpu.set_paused(mover, kernel, is_paused, now) {
            wake_at(now.saturating_add(RETRY_PAUSE));
        }
        if mover.has_selected() {
            spill::move_selected(mover, gpu, kernel, selection.is_spill);
            wake_at(now);
        }
        gpu.publish(mover, ledger);
        [changes_at, selection.look_again_at].into_iter().flatten().for_each(&mut wake_at);
    }
    wake
}
