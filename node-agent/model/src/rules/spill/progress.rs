//! Follows what becomes of the orders: who has spilled, whose memory is back, and who cannot shrink.

use aliquot_crds::{Mebibytes, Reason};
use aliquot_ledger::{Obstacle, Order};

use super::wanted::{is_wanted, why_not};
use crate::{
    prelude::*,
    state::{Container, Grant, Spilled, State},
    values::{Sample, Time},
};

/// A container has this long to shrink, and a second more for each gibibyte that leaves its GPU.
const SHRINK_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_SHRINK_TIMEOUT: Duration = Duration::from_mins(1);
/// A container that could not shrink is not asked again for this long.
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// Notebooks move out and back all day, so each container gets one Event of a kind in this time.
const EVENT_PERIOD: Duration = Duration::from_mins(10);

pub(crate) fn note(state: &mut State, sample: &Sample, now: Time) {
    let timeout =
        (SHRINK_TIMEOUT + Duration::from_millis(leaving(state, sample, now).0)).min(LONGEST_SHRINK_TIMEOUT);
    let mut whose = Spilled::Nothing;
    for (id, grant) in state.grants.iter_mut().filter(|(_, grant)| grant.terms.has_thread_that_spills()) {
        let Some(container) = &mut grant.container else { continue };
        let (used, spilled) = (sample.used_by(&container.id), container.spilled(sample));
        if used == Mebibytes(0) && !container.tenancies.contains_key(&sample.gpu) {
            continue;
        }
        let (obstacle, key) = (
            obstacle(container, sample),
            format!("{} {}", container.id, now.as_secs() / EVENT_PERIOD.as_secs()),
        );
        let spill = &mut container.on_mut(&sample.gpu).spill;
        if let (Some(Order::Shrink(target)), Some((since, _))) = (spill.order, spill.shrinking_since) {
            if used.bytes() <= target {
                spill.order = None;
            } else if obstacle.is_some() || now >= since + timeout {
                (spill.order, spill.failure) = (None, Some((now, obstacle)));
            }
        }

        let (name, is_spilled) = (&id.container, spilled > Mebibytes(0));
        if is_spilled && !spill.is_spilled {
            let message = format!(
                "{spilled} of container {name} is in host memory, because the GPU is full, and work on that memory is \
                 slower; it returns when there is room, or raise gpu-memory.request to keep it on the GPU"
            );
            state.events.on_pod(id, key, Reason::GpuMemorySpilled.because(message));
        } else if !is_spilled && spill.has_grown && used > Mebibytes(0) {
            let message = format!("all memory of container {name} is on the GPU again");
            state.events.on_pod(id, key, Reason::GpuMemoryRestored.because(message));
        }
        (spill.is_spilled, spill.has_grown) = (is_spilled, spill.has_grown && is_spilled);
        if is_spilled {
            let is_busy = container.on(&sample.gpu).is_busy(now);
            whose = whose.max(if is_busy { Spilled::OfBusyContainer } else { Spilled::OfIdleContainers });
        }
    }
    if let Some(gpu) = state.gpus.known.get_mut(&sample.gpu) {
        gpu.spilled = whose;
    }
}

/// What is leaving the GPU, or has just left it. Moves at the same time share one link and one host, and slow each other.
fn leaving(state: &State, sample: &Sample, now: Time) -> Mebibytes {
    let of = |(_, container): (_, &Container)| {
        let spill = &container.on(&sample.gpu).spill;
        let (_, from) = spill.shrinking_since.filter(|&(since, _)| now < since + LONGEST_SHRINK_TIMEOUT)?;
        Some(from.saturating_sub(match spill.order {
            Some(Order::Shrink(target)) => Mebibytes::from_bytes_rounding_down(target),
            _ => sample.used_by(&container.id),
        }))
    };
    state.held().filter_map(of).sum()
}

/// Why the container can move no more, once each of its processes has said so.
fn obstacle(container: &Container, sample: &Sample) -> Option<Obstacle> {
    let mut reports = container.reports_in(sample);
    reports.try_fold(Obstacle::Immovable, |worst, report| Some(worst.max(report.obstacle?)))
}

/// Why a container that wants to spill cannot shrink now. It completes the sentence "it could not spill, because …".
pub(crate) fn why_cannot_shrink(state: &State, grant: &Grant, sample: &Sample, now: Time) -> Option<String> {
    // A container gets only one try for each request. Otherwise several containers that stall could take turns, and the
    // request would wait for ever.
    let is_still_awaited = |failed_at| {
        let mut reclaims = state.held().filter_map(|(_, other)| other.reclaims.get(&sample.gpu));
        reclaims
            .any(|reclaim| reclaim.awaits_spill && !reclaim.is_hopeless && reclaim.waiting_since < failed_at)
    };
    let failure = grant.held()?.on(&sample.gpu).spill.failure;
    let failure = failure.filter(|&(time, _)| now < time + RETRY_AFTER || is_still_awaited(time));
    let cause = |(_, obstacle)| match obstacle {
        Some(Obstacle::Immovable) => "too much of its memory cannot move",
        Some(Obstacle::NoHostRoom) => "there is no room under its memory limit or on the node",
        Some(Obstacle::MoveFailed) => "a move failed, as its log explains",
        None => "its memory did not move in time",
    };
    why_not(state, grant).or_else(|| failure.map(cause).map(String::from))
}

pub(crate) fn can_shrink(state: &State, grant: &Grant, sample: &Sample, now: Time) -> bool {
    is_wanted(state, grant.terms.options) && why_cannot_shrink(state, grant, sample, now).is_none()
}
