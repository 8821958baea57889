//! Follows each reclaim request from its posting until it is met or declined.
//!
//! A guard posts one when a GPU is too full for an allocation within its container's request, and waits. The tenant can
//! forge it. So it only prompts a sample, and it counts only if that sample confirms it.

use aliquot_crds::{GpuUuid, Mebibytes};

use super::eviction::Demand;
use crate::{
    action::Action,
    prelude::*,
    rules::{mps, spill},
    state::{Container, Gpu, Reclaim, State},
    values::{GrantId, Hints, Sample, Time},
};

/// A waiting guard posts again every 50 ms. A request that stays the same for this long was left by a dead process.
const ABANDONED_AFTER: Duration = Duration::from_millis(750);
/// A guard that still waits after the GPU has had room for this long is short of something else.
const FAILING_DESPITE_ROOM_AFTER: Duration = Duration::from_secs(1);
/// NVML stops listing a process that exits a moment before its memory is free. So a request is declined for lack of
/// room only by a sample that comes this long after the first one to show that.
const SHORT_FOR: Duration = Duration::from_millis(500);
/// An older guard waits for 5 s. A spill may take only this long, so that there is still time for an eviction.
const OLDER_GUARD_SPILL_DEADLINE: Duration = Duration::from_secs(2);
/// Frameworks allocate in small steps, and each spill takes a round of samples. So one spill frees up to this much of
/// the request.
const ROOM_AHEAD: Mebibytes = Mebibytes(2048);

/// Asks for a sample of each GPU on which the container has posted a request.
pub(super) fn on_posted(state: &mut State, id: &GrantId, hints: &Hints) {
    let Some(grant) = state.grants.get_mut(id).filter(|grant| grant.held().is_some()) else { return };
    let Some(container) = &mut grant.container else { return };
    container.reclaims.retain(|uuid, _| hints.reclaim_request_on(uuid).is_some());
    let mut is_booked = false;
    for uuid in &grant.terms.gpus {
        let Some(request) = hints.reclaim_request_on(uuid) else { continue };
        is_booked = true;
        // An agent that has just started may not know the GPU yet. The guard posts again.
        let Some(gpu) = state.gpus.known.get_mut(uuid) else { continue };
        if container.reclaims.get(uuid).is_none_or(|known| known.number != request.number) {
            gpu.reclaiming.insert(id.clone());
            gpu.has_new_reclaim_request = true;
        }
    }
    if !is_booked && (hints.notices.claimed_bytes > 0 || !hints.reclaim_requests.is_empty()) {
        state.outbox.push(Action::Decline(id.clone(), hints.notices.claims));
    }
}

/// Returns the reclaim requests that this sample confirms. `ledgers` were read after the sample, so no request in them
/// is already counted as used memory.
///
/// The second list has the wishes. A wish is for memory beyond what is booked, and comes from a container that may
/// spill. Nobody is evicted for one.
pub(super) fn open_demands(
    state: &mut State,
    sample: &Sample,
    ledgers: &[(GrantId, Hints)],
    now: Time,
) -> (Vec<Demand>, Vec<(GrantId, Mebibytes)>) {
    let free_now =
        state.gpus.known.get(&sample.gpu).and_then(Gpu::sample).map_or(sample.free, |latest| latest.free);
    let (mut demands, mut wishes) = (vec![], vec![]);
    for (id, hints) in ledgers {
        let may_spill = state.grants.get(id).is_some_and(|grant| spill::may_spill(state, grant));
        // If NVML's indexes have moved, the ledgers were read for another GPU.
        let Some(grant) = state.grants.get_mut(id).filter(|grant| grant.terms.gpus.contains(&sample.gpu))
        else {
            continue;
        };
        let limit = grant.terms.limit;
        let guaranteed = grant.guaranteed_on(&sample.gpu);
        let Some(container) = &mut grant.container else { continue };
        let earlier = container.reclaims.remove(&sample.gpu);
        let Some(request) = hints.reclaim_request_on(&sample.gpu) else { continue };

        let amount = Mebibytes::from_bytes_rounding_up(request.bytes);
        let (number, seen_at) = (request.number, now);
        let first = Reclaim {
            number,
            seen_at,
            room_since: None,
            first_short_at: None,
            is_hopeless: false,
            waiting_since: now,
            awaits_spill: false,
        };
        let new = earlier.filter(|earlier| !earlier.is_hopeless).map_or(first, |earlier| Reclaim {
            number,
            seen_at,
            ..earlier
        });
        let mut reclaim = earlier.filter(|earlier| earlier.number == request.number).unwrap_or(new);
        reclaim.room_since = (amount <= free_now).then(|| reclaim.room_since.unwrap_or(now));
        let [booked, allowed] =
            [guaranteed, limit].map(|size| size.saturating_sub(sample.used_by(&container.id)));
        reclaim.is_hopeless |= amount > if may_spill { allowed.max(booked) } else { booked }
            || now >= reclaim.seen_at + ABANDONED_AFTER
            || reclaim.room_since.is_some_and(|since| now >= since + FAILING_DESPITE_ROOM_AFTER);
        if !reclaim.is_hopeless && amount > booked {
            wishes.push((id.clone(), amount));
        } else if !reclaim.is_hopeless {
            let ahead = booked.min(ROOM_AHEAD).saturating_sub(amount);
            let deadline = (!container.guard_follows_directions)
                .then_some(reclaim.waiting_since + OLDER_GUARD_SPILL_DEADLINE);
            demands.push(Demand { grant: Some(id.clone()), amount, ahead, deadline });
        }
        container.reclaims.insert(sample.gpu.clone(), reclaim);
    }
    if let Some(amount) = mps::server_memory::needed_on(state, &sample.gpu) {
        demands.push(Demand { grant: None, amount, ahead: Mebibytes(0), deadline: None });
    }
    (demands, wishes)
}

/// Drops the unmet demands that have only just been found so, so that their guards go on waiting.
pub(super) fn keep_lasting_shortages(state: &mut State, uuid: &GpuUuid, unmet: &mut Vec<Demand>, now: Time) {
    unmet.retain(|demand| {
        let container = demand.grant.as_ref().and_then(|id| state.container_mut(id));
        let reclaim = container.and_then(|container| container.reclaims.get_mut(uuid));
        reclaim.is_none_or(|reclaim| now >= *reclaim.first_short_at.get_or_insert(now) + SHORT_FOR)
    });
}

/// Notes that memory is moving for the container's request, and for `ahead` more.
pub(super) fn await_spill(state: &mut State, id: &GrantId, uuid: &GpuUuid, ahead: Mebibytes, now: Time) {
    let Some(container) = state.container_mut(id) else { return };
    container.reclaims.entry(uuid.clone()).and_modify(|reclaim| reclaim.awaits_spill = true);
    container.on_mut(uuid).spill.room_ahead = Some((now, ahead));
}

/// Declines the requests that cannot be met. A decline names no GPU, so it is held back while another of the
/// container's requests may still be met.
pub(super) fn answer(state: &mut State, uuid: &GpuUuid, ledgers: &[(GrantId, Hints)], hopeless: &[&GrantId]) {
    for (id, hints) in ledgers {
        let reclaim =
            state.container_mut(id).and_then(|container: &mut Container| container.reclaims.get_mut(uuid));
        let is_hopeless = reclaim.map(|reclaim| {
            reclaim.is_hopeless |= hopeless.contains(&id);
            reclaim.is_hopeless
        });
        if let Some(gpu) = state.gpus.known.get_mut(uuid).filter(|_| is_hopeless != Some(false)) {
            gpu.reclaiming.remove(id);
        }
        if is_hopeless == Some(true) && !may_be_met_elsewhere(state, id, hints) {
            state.outbox.push(Action::Decline(id.clone(), hints.notices.claims));
        }
    }
}

/// Whether the ledger has a request for one of the container's working GPUs that has not been found hopeless.
fn may_be_met_elsewhere(state: &State, id: &GrantId, hints: &Hints) -> bool {
    let Some((grant, container)) = state.grants.get(id).and_then(|grant| Some((grant, grant.held()?))) else {
        return false;
    };
    grant.terms.gpus.iter().filter(|uuid| hints.reclaim_request_on(uuid).is_some()).any(|uuid| {
        let is_claimant = state.gpus.known.get(uuid).is_some_and(|gpu| gpu.reclaiming.contains(id));
        let is_hopeless = container.reclaims.get(uuid).is_some_and(|reclaim| reclaim.is_hopeless);
        state.gpus.problem(uuid).is_none() && (is_claimant || !is_hopeless)
    })
}
