//! Keeps a container that may spill to the agent's orders, and lets it allocate beyond what the card has free.
//!
//! Spilled memory stays charged in the ledger, so it counts against the container's limit.

use core::time::Duration;

use aliquot_ledger::{Gpu, Ledger, Obstacle, Order, now};
use aliquot_mover::{Error, Growth, Kernel, Mover, Shortfall};

use crate::{
    driver::{Driver, Reply, Watched},
    process::Process,
    reclaim::{Outcome, PostedRequest},
    stderr,
    worker::{Worker, WorkerGpu},
};

/// Room on the card and the container's usage change without a word to the thread.
const POLL: Duration = Duration::from_millis(50);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// What a move back leaves free, for the driver's page tables.
const HEADROOM: u64 = 32 << 20;
/// A process that computes on host memory fills the link to the GPU, which makes a neighbour's move several times
/// slower. So it is paused while neighbours make at least this much room for it, but for no longer than this.
const ROOM_WORTH_A_PAUSE: u64 = 1 << 30;
const LONGEST_WAIT_FOR_ROOM: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Selection {
    pub(crate) is_spill: bool,
    pub(crate) waits_for_room: bool,
    pub(crate) look_again_at: Option<Duration>,
}

/// Selects this process's part of what the order asks of the container.
pub(crate) fn select(
    mover: &mut Mover,
    gpu: &mut WorkerGpu,
    ledger: &Ledger,
    order: Option<Order>,
    free_bytes: impl FnOnce() -> Option<u64>,
    now: Duration,
) -> Selection {
    let (target, may_shrink) = match order {
        Some(Order::Shrink(target)) if gpu.line.is_some() => (target, true),
        Some(Order::Grow(target)) if gpu.report.pinned > 0 => (target, false),
        _ => {
            (gpu.report.obstacle, gpu.waits_for_room_since) = (None, None);
            return Selection::default();
        }
    };
    let (instance, may_move) = (gpu.report.gpu, now >= gpu.no_move_before);
    let mut missing_room = 0;
    let decide = || {
        let resident = ledger.resident(instance);
        let (is_spill, mut shortfall) = (may_shrink && resident > target, None);
        if is_spill {
            let excess = resident.saturating_sub(target);
            shortfall = mover.select_to_spill(instance.instance(), excess, ledger.host_room(now)).err();
        } else if gpu.report.pinned > 0 {
            let free = free_bytes().unwrap_or(0).saturating_sub(HEADROOM);
            // While a neighbour waits for the room, only the request returns. The limit may have been lowered since the
            // order was given.
            let request = ledger.limits().request();
            let most = if may_shrink { request } else { ledger.limits().limit() };
            let allowed = target.min(most).saturating_sub(resident);
            let completes_request = resident < request && resident.saturating_add(allowed) >= request;
            let growth = if completes_request { Growth::ByAnyAmount } else { Growth::IfWorthwhile };
            mover.select_to_restore(instance.instance(), allowed, free, growth);
            missing_room = if may_shrink { 0 } else { allowed.min(gpu.report.spilled).saturating_sub(free) };
        }
        gpu.report.obstacle = shortfall.filter(|_| !mover.has_selected()).map(|shortfall| match shortfall {
            Shortfall::Immovable => Obstacle::Immovable,
            Shortfall::NoHostRoom => Obstacle::NoHostRoom,
        });
        gpu.publish(mover, ledger);
        is_spill
    };
    let is_spill = may_move && ledger.exclusively(decide) == Ok(true);
    let waits_for_room = should_wait(&mut gpu.waits_for_room_since, missing_room, now);
    Selection { is_spill, waits_for_room, look_again_at: Some(now.saturating_add(POLL)) }
}

pub(crate) fn should_wait(since: &mut Option<Duration>, missing_room: u64, now: Duration) -> bool {
    missing_room >= ROOM_WORTH_A_PAUSE && now < since.get_or_insert(now).saturating_add(LONGEST_WAIT_FOR_ROOM)
}

pub(crate) fn move_selected(mover: &mut Mover, gpu: &mut WorkerGpu, kernel: &dyn Kernel, is_spill: bool) {
    // A move back often fails only because a neighbour has just taken the room.
    if let Err(error) = move_or_end(mover, kernel) {
        gpu.no_move_before = now().saturating_add(PAUSE_AFTER_FAILURE);
        if is_spill {
            stderr::warn(error);
            gpu.report.obstacle = Some(Obstacle::MoveFailed);
        }
    }
}

/// A process that can be neither resumed nor made whole is ended, which is better than a hang or a wrong result.
fn move_or_end(mover: &mut Mover, kernel: &dyn Kernel) -> Result<(), Error> {
    mover.move_selected(kernel).inspect_err(|error| {
        if matches!(error, Error::Stuck(_)) {
            stderr::warn(error);
            // SAFETY: `_exit` has no preconditions. A signal would not end a container's first process.
            unsafe { libc::_exit(libc::EXIT_FAILURE) }
        }
    })
}

/// Carries out a call for `bytes` of video memory, which have been charged already. What is beyond the request goes to
/// host memory if the card is full, or if the agent wants the container to shrink.
pub(crate) fn allocate(process: &mut Process, driver: Driver<'_>, gpu: Gpu, bytes: u64) -> Reply {
    let ledger = &process.ledger;
    let (Some(Worker { mover, gpus, may_spill: true, .. }), Some(Watched { call, kernel })) =
        (&mut process.worker, driver.watched)
    else {
        return driver.forward();
    };
    let Some(own) = gpus.iter_mut().find(|own| own.report.gpu == gpu && own.line.is_some()) else {
        return driver.forward();
    };
    let order = ledger.limits().directed(own.report.tag, own.report.pid, now()).order;
    let mut on_host = |most_on_card: u64| {
        let reserve = || {
            let fits = ledger.resident(gpu) > most_on_card && bytes <= ledger.host_room(now());
            if fits {
                own.reserve(ledger, bytes);
            }
            fits
        };
        let is_reserved = mover.can_allocate_on_host(call) && ledger.exclusively(reserve) == Ok(true);
        let is_done = is_reserved && mover.allocate_on_host(kernel, call, bytes).is_ok();
        own.publish(mover, ledger);
        is_done
    };
    if matches!(order, Some(Order::Shrink(target)) if on_host(target)) {
        return Ok(0);
    }
    let reply = driver.forward();
    if driver.is_out_of_memory(reply) && on_host(ledger.limits().request()) { Ok(0) } else { reply }
}

/// Brings back the spilled blocks that the call shares or maps. Returns the call's outcome if it cannot go ahead.
pub(crate) fn recall(process: &mut Process, driver: Driver<'_>, watched: Watched<'_>) -> Option<Outcome> {
    let (ledger, Worker { mover, gpus, .. }) = (&process.ledger, process.worker.as_mut()?);
    while gpus.iter().any(|gpu| gpu.report.pinned > 0) {
        let (instance, bytes) = mover.select_needed_by(watched.call)?;
        let result = move_or_end(mover, watched.kernel);
        let own = gpus.iter_mut().find(|gpu| gpu.report.gpu.instance() == instance)?;
        own.publish(mover, ledger);
        if result.is_err() {
            let gpu = own.report.gpu;
            let request = PostedRequest { gpu, number: ledger.post_reclaim_request(gpu, own.uuid, bytes) };
            return Some(Outcome::NeedsMemory(driver.refuse(), request));
        }
    }
    None
}
