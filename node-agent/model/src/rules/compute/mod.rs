//! Compute shares: keeps each container's time share and SM groups in line with what it asks for.

mod allotment;
mod floors;
mod report;
pub(crate) mod schedule;
pub(crate) mod sm_count;
mod sm_groups;
pub(crate) mod time_slices;

use aliquot_crds::{ComputeMode, GpuUuid, gpu_node::ComputeReason};
pub(crate) use report::describe;

use self::allotment::allot;
use crate::{
    action::{Action, Plan},
    prelude::*,
    state::{Container, Grant, State},
    values::{GrantId, Terms, Time},
};

/// The agent is not told when a process ends, so it polls which SM groups are still in use.
const OCCUPANCY_PERIOD: Duration = Duration::from_secs(1);

/// Gives a container that is being created its first allotment.
pub(crate) fn admit(state: &State, terms: &mut Terms, container: &Container) -> Result<(), String> {
    terms.compute = allot(state, terms, container, false);
    let needs_layout =
        terms.mode == ComputeMode::SmSharing && terms.compute.share.or(terms.options.compute_limit).is_some();
    if needs_layout && state.record.sm_layout.is_none() && state.sm_count.obstacle.is_none() {
        return Err("the agent is still counting this node's SMs; the kubelet will try again".into());
    }
    let is_strict = state.settings().is_ok_and(|settings| settings.compute.strict);
    match describe(state, terms, container).problem {
        Some(problem) if is_strict && problem.reason != ComputeReason::NotExclusive => {
            Err(format!("compute.strict is set, and {}", problem.message))
        }
        _ => Ok(()),
    }
}

pub(crate) fn review(state: &mut State, now: Time) {
    // Until the runtime has named every container, groups would look free that are not.
    if !state.is_synchronized() {
        return;
    }
    let changed = |state: &State, grant: &Grant| {
        let allotment = allot(state, &grant.terms, grant.held()?, has_current_occupancy(grant));
        (allotment != grant.terms.compute).then_some(allotment)
    };
    // Each allotment is worked out again, because an earlier one in this loop may have taken the groups.
    for id in state.ids_of(|grant| changed(state, grant).is_some()) {
        let allotment = state.grants.get(&id).and_then(|grant| changed(state, grant));
        let (Some(allotment), Some(grant)) = (allotment, state.grants.get_mut(&id)) else { continue };
        state.outbox.push(Action::Log(id, format!("compute changed to {allotment:?}")));
        grant.terms.compute = allotment;
        state.review_soon(now);
    }

    let problems = state.held().filter_map(|(grant, container)| {
        let problem = describe(state, &grant.terms, container).problem?;
        let dedup_key = format!("{} {:?}", container.id, grant.terms.compute.share);
        (problem.reason != ComputeReason::NotExclusive).then(|| (grant.terms.id.clone(), dedup_key, problem))
    });
    for (id, dedup_key, problem) in problems.collect::<Vec<_>>() {
        state.events.on_pod(&id, dedup_key, problem.verdict());
    }
}

/// Whether the container's locks on SM groups were read after its present groups were written. Only then is it safe to
/// release an earlier group, because no process can still start on it.
fn has_current_occupancy(grant: &Grant) -> bool {
    let written = grant.written.as_ref().filter(|written| written.terms.compute == grant.terms.compute);
    let read_under = grant.held().and_then(|container| container.occupied_under);
    grant.writing.is_none() && written.is_some_and(|written| read_under == Some(written.revision))
}

pub(crate) fn plan_occupancy(state: &mut State, now: Time, plan: &mut Plan) {
    if !state.mps.is_needed || !state.jobs.occupancy.start_every(OCCUPANCY_PERIOD, now, plan) {
        return;
    }
    let is_in_use = state.held().any(|(grant, _)| grant.terms.compute.confines());
    let to_read = state.held().filter(|_| is_in_use).filter_map(|(Grant { terms, written, .. }, _)| {
        let written = written.as_ref()?;
        let gpus: Vec<_> = terms.compute.sms.keys().cloned().collect();
        (!gpus.is_empty()).then(|| (terms.id.clone(), written.revision, gpus))
    });
    match to_read.collect::<Vec<_>>() {
        to_read if to_read.is_empty() => _ = state.jobs.occupancy.finish(),
        to_read => plan.actions.push(Action::ReadOccupancy(to_read)),
    }
}

pub(crate) fn on_occupancy(state: &mut State, found: Vec<(GrantId, u64, BTreeMap<GpuUuid, u64>)>, now: Time) {
    state.jobs.occupancy.finish();
    for (id, revision, occupied) in found {
        let Some(container) = state.container_mut(&id) else { continue };
        if (container.occupied_under, &container.occupied) != (Some(revision), &occupied) {
            (container.occupied_under, container.occupied) = (Some(revision), occupied);
            state.review_soon(now);
        }
    }
}
