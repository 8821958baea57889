//! The work of the guard's thread: following the process's GPUs, and one round of pausing and moving.
//!
//! The process moves and pauses itself, so nothing is lost and nothing stays paused if the agent dies.

use core::time::Duration;

use aliquot_ledger::{Gpu, GpuTag, ThreadReport};
use aliquot_mover::Kernel;

use crate::{
    call::Kind,
    driver::{Driver, Watched},
    process::Process,
    schedule, spill,
    worker::{Worker, WorkerGpu},
};

/// How soon a pause or a resume that the driver refused is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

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
            waits_for_room_since: None,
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
        let is_paused =
            !may_run || selection.waits_for_room || (mover.has_selected() && changes_at.is_some());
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
