//! Keeps the state folder equal to the grants, and notes what has reached it.

use core::mem;

use aliquot_crds::{Mebibytes, Reason};

use super::{api_server, containers};
use crate::{
    action::{Action, GrantWrite, Plan},
    observation::{Damage, FoundFiles},
    prelude::*,
    state::{Grant, State, Written},
    values::{GrantId, NodeRecord, Pid, Terms, Time},
};

const RETRY_PAUSE: Duration = Duration::from_secs(2);
const REPAIR_PERIOD: Duration = Duration::from_secs(10);

pub(crate) fn on_loaded(state: &mut State, record: NodeRecord, grants: Vec<(Terms, FoundFiles)>, now: Time) {
    state.store.record = record.clone();
    let NodeRecord { installation, settings, .. } = mem::replace(&mut state.record, record);
    // Settings that came from the API server before the load are newer than the stored ones.
    if let Some(spec) = settings {
        api_server::on_settings(state, installation, spec, now);
    }
    for (terms, files) in grants {
        containers::load(state, &terms, &files, now);
    }
    (state.is_loaded, state.review_at) = (true, now);
}

pub(crate) fn review(state: &mut State, now: Time, plan: &mut Plan) {
    let store = &mut state.store;
    if store.job.running_since().is_some() {
        return;
    }
    let mut writes = vec![];
    for grant in state.grants.values_mut().filter(|grant| grant.writing.is_none()) {
        let is_due = match (&grant.write_failure, &grant.written) {
            (Some((failed_at, _)), _) => plan.has_come(*failed_at + RETRY_PAUSE, now),
            (None, Some(written)) => !written.is_complete || written.terms != grant.terms,
            // A container that was never admitted must not inherit a grant at its restart, so nothing is stored.
            (None, None) => grant.held().is_some(),
        };
        if is_due {
            writes.push(store.start_write(grant));
        }
    }
    let record = (store.record != state.record).then(|| Box::new(state.record.clone()));
    if record.is_some() || !writes.is_empty() || !store.removals.is_empty() {
        store.record.clone_from(&state.record);
        store.job.start(now);
        plan.actions.push(Action::UpdateStore { record, writes, removals: mem::take(&mut store.removals) });
    }
}

pub(crate) fn on_written(state: &mut State, write: GrantWrite, result: Result<(), String>, now: Time) {
    let GrantWrite { terms, revision } = write;
    state.review_soon(now);
    let Some(grant) = state.grants.get_mut(&terms.id).filter(|grant| grant.writing == Some(revision)) else {
        return;
    };
    grant.writing = None;
    grant.write_failure = result.err().map(|error| (now, error));
    if grant.write_failure.is_some() {
        return;
    }
    let Terms { id, request, limit, .. } = &terms;
    if grant.written.as_ref().is_some_and(|old| (old.terms.request, old.terms.limit) != (*request, *limit)) {
        let message =
            format!("container {} now has a request of {request} and a limit of {limit}", id.container);
        state.events.on_pod(id, format!("{now:?}"), Reason::GpuMemoryResized.because(message));
    }
    (grant.unconfirmed_request, grant.unconfirmed_limit) = (Mebibytes(0), Mebibytes(0));
    grant.written = Some(Written { terms, revision, at: now, is_complete: true });
}

pub(crate) fn plan_repair(state: &mut State, now: Time, plan: &mut Plan) {
    if state.jobs.repair.start_every(REPAIR_PERIOD, now, plan) {
        // A folder with no grant may be that of a running container, until its grant has been rebuilt and saved.
        let is_unsaved = |grant: &Grant| {
            grant.written.as_ref().map_or(grant.held().is_some(), |written| !written.is_complete)
        };
        let remove_strays = state.is_synchronized() && !state.grants.values().any(is_unsaved);
        let running = state
            .held()
            .filter(|(_, container)| container.pid != 0 && container.damage != Some(Damage::Deleted));
        let containers = running.map(|(grant, container)| (grant.terms.id.clone(), container.pid)).collect();
        plan.actions.push(Action::Repair { remove_strays, containers });
    }
}

pub(crate) fn on_repaired(state: &mut State, checked: Vec<(GrantId, Pid, Option<Damage>)>, now: Time) {
    state.jobs.repair.finish();
    for (id, pid, damage) in checked {
        if let Some(container) = state.container_mut(&id).filter(|container| container.pid == pid)
            && mem::replace(&mut container.damage, damage) != damage
        {
            state.review_soon(now);
        }
    }
}
