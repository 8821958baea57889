//! The guard's threads: which containers get them, what they report, and the directions that they are sent.

use core::mem;

use aliquot_crds::{ComputeMode, GpuUuid};
use aliquot_ledger::{Direction, GpuTag, Lease, ThreadReport};

use super::spill;
use crate::{
    action::{Action, Directions},
    prelude::*,
    state::{Container, Grant, State},
    values::{Driver, Enforcement, GrantId, GuardThread, Terms, Time},
};

/// Directions are renewed with each sample. Turns end this long after the agent, or the GPU's readings, have stopped.
const LEASE: Duration = Duration::from_secs(3);

/// A thread has a cost in every GPU process, so a container gets one only if it may spill or be paused.
pub(crate) fn for_new_container(
    state: &State,
    terms: &Terms,
    enforcement: Enforcement,
) -> Option<GuardThread> {
    let spills = spill::is_wanted(state, terms.options) && !enforcement.driver;
    let spills_on = state.gpus.driver.as_ref().and_then(Driver::branch).filter(|_| spills);
    let pauses = terms.mode == ComputeMode::TimeSlicing
        && (state.has_guarantees() || terms.options.compute_limit.is_some());
    (enforcement.guard && (pauses || spills_on.is_some())).then_some(GuardThread { spills_on })
}

pub(crate) fn on_reports(state: &mut State, id: &GrantId, reports: Vec<ThreadReport>, now: Time) {
    let Some(container) = state.grants.get_mut(id).and_then(|grant| grant.container.as_mut()) else { return };
    let earlier = mem::replace(&mut container.reports, reports);
    let mut longest_pauses = BTreeMap::<&GpuUuid, Duration>::new();
    for report in &container.reports {
        let before = earlier.iter().find(|before| (before.pid, before.tag) == (report.pid, report.tag));
        if report.pinned > before.map_or(0, |before| before.pinned) {
            container.host.pinned_more_at = Some(now);
        }
        let gpu = state.gpus.known.keys().find(|uuid| GpuTag::of(uuid.number()) == report.tag);
        if let Some((gpu, before)) = gpu.zip(before) {
            let longest = longest_pauses.entry(gpu).or_default();
            *longest = report.paused_for.saturating_sub(before.paused_for).min(LEASE).max(*longest);
        }
    }
    for (gpu, pause) in longest_pauses {
        container.on_mut(gpu).paused_for += pause;
    }
}

/// Renews the directions of the containers on a GPU that has just been sampled.
pub(crate) fn direct(state: &mut State, uuid: &GpuUuid, now: Time) {
    let is_here = |grant: &Grant, container: &Container| {
        container.guard_follows_directions
            && (grant.terms.gpus.contains(uuid) || container.seen_on.contains(uuid))
    };
    let here = || state.held().filter(|(grant, container)| is_here(grant, container));
    let needs_utilization = here().any(|(grant, _)| grant.terms.thread.is_some()) || state.has_guarantees();
    let due = here().filter_map(|(grant, container)| {
        let directions = directions(state, grant, container, now);
        (container.is_directed || says_something(&directions)).then(|| (grant.terms.id.clone(), directions))
    });
    let due: Vec<_> = due.collect();
    for (id, directions) in &due {
        if let Some(container) = state.container_mut(id) {
            container.is_directed = says_something(directions);
        }
    }
    state.outbox.extend((!due.is_empty()).then_some(Action::Direct(due)));
    if let Some(gpu) = state.gpus.known.get_mut(uuid) {
        gpu.needs_utilization = needs_utilization && state.has_containers;
    }
}

fn says_something(Directions { lease, list }: &Directions) -> bool {
    !list.is_empty() || lease.host_allowance > 0 || lease.keep_waiting
}

fn directions(state: &State, grant: &Grant, container: &Container, now: Time) -> Directions {
    let is_current = |uuid: &GpuUuid| {
        state
            .gpus
            .known
            .get(uuid)
            .and_then(|gpu| gpu.latest.as_ref())
            .is_some_and(|latest| now < latest.at + LEASE)
    };
    let mut list = vec![];
    for (uuid, tenancy) in container.tenancies.iter().filter(|(uuid, _)| is_current(uuid)) {
        let (order, schedule) = (tenancy.spill.order.map(Direction::Move), &tenancy.schedule);
        let start = (schedule.limit_start > 0).then_some(Direction::LimitStart(schedule.limit_start));
        let turns = schedule.turns.iter().map(|&(pid, window)| Direction::Turn { pid, window });
        let own = order.into_iter().chain(start).chain(turns);
        list.extend(own.map(|direction| (GpuTag::of(uuid.number()), direction)));
    }
    let may_spill = grant.terms.has_thread_that_spills() && spill::may_spill(state, grant);
    let lease = Lease {
        expires_at: now + LEASE,
        host_allowance: if may_spill { container.host.allowance.bytes() } else { 0 },
        keep_waiting: container.reclaims.values().any(|reclaim| reclaim.awaits_spill && !reclaim.is_hopeless),
    };
    Directions { lease, list }
}
