//! The `Driver` back end: the limit that r615 and later keep on a container's cgroup.

use aliquot_crds::Mebibytes;

use crate::{
    action::{Action, DriverLimit, Plan},
    prelude::*,
    state::{Gpus, State},
    values::{GrantId, Terms, Time},
};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

impl State {
    /// The limit that a starting container's hook must put on its cgroup.
    pub fn first_driver_limit(&self, container_id: &str, cgroup: String) -> Option<(GrantId, DriverLimit)> {
        let (grant, _) = self.held().find(|(_, container)| container.id == container_id)?;
        Some((grant.terms.id.clone(), limit_on(&self.gpus, &grant.terms, cgroup)))
    }

    /// The limit to set when a container has stopped. It reserves nothing, because the driver would otherwise leave the
    /// reservation with the cgroup's ancestors.
    pub fn last_driver_limit(&self, id: &GrantId, container_id: &str) -> Option<DriverLimit> {
        let grant = self.grants.get(id)?;
        let cgroup =
            grant.held().filter(|container| container.id == container_id).and(grant.terms.cgroup.clone())?;
        Some(DriverLimit { reserved: Mebibytes(0), ..limit_on(&self.gpus, &grant.terms, cgroup) })
    }
}

/// A GPU that has failed is left out, because a call to it may hang.
fn limit_on(gpus: &Gpus, terms: &Terms, cgroup: String) -> DriverLimit {
    let own = gpus.healthy().map(|gpu| &gpu.description).filter(|gpu| terms.may_be_on(&gpu.uuid));
    DriverLimit {
        cgroup,
        gpus: own.map(|gpu| (gpu.index, gpu.uuid.clone())).collect(),
        // Nothing is reserved for a container that the scheduler did not book.
        reserved: if terms.gpus.is_empty() { Mebibytes(0) } else { terms.request },
        limit: terms.limit,
    }
}

/// Carries resizes to the driver.
pub(crate) fn review(state: &mut State, now: Time, plan: &mut Plan) {
    for (id, grant) in &mut state.grants {
        let (Some(cgroup), Some(container)) = (&grant.terms.cgroup, &mut grant.container) else { continue };
        let wanted = limit_on(&state.gpus, &grant.terms, cgroup.clone());
        let is_due = !wanted.gpus.is_empty() && container.driver_limit.as_ref() != Some(&wanted);
        if is_due && container.driver_limit_job.start_after(RETRY_PAUSE, now, plan) {
            plan.actions.push(Action::SetDriverLimit(id.clone(), wanted));
        }
    }
}

pub(crate) fn on_started(state: &mut State, id: &GrantId, limit: DriverLimit, now: Time) {
    if let Some(grant) = state.grants.get_mut(id)
        && let Some(container) = &mut grant.container
    {
        grant.terms.cgroup = Some(limit.cgroup.clone());
        container.driver_limit = Some(limit);
        state.review_soon(now);
    }
}

pub(crate) fn on_set(
    state: &mut State,
    id: &GrantId,
    limit: DriverLimit,
    result: Result<bool, String>,
    now: Time,
) {
    let is_current = |terms: &Terms| terms.cgroup.as_ref() == Some(&limit.cgroup);
    let grant = state.grants.get_mut(id).filter(|grant| is_current(&grant.terms));
    if let Some(container) = grant.and_then(|grant| grant.container.as_mut()) {
        container.driver_limit_job.finish();
        container.driver_limit = (result == Ok(true)).then_some(limit);
        container.driver_limit_error = result.err();
        state.review_soon(now);
    }
}
