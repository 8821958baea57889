//! Takes a deleted pod's processes off MPS before the kubelet kills them. One that dies with work in flight can hang
//! its neighbours.

use crate::{
    action::{Action, Plan},
    prelude::*,
    state::{Detach, Grant, State},
    values::Time,
};

/// A pod's deletion time is in whole seconds, rounded down, so this comes one to two seconds before the kill.
const BEFORE_KILL: Duration = Duration::from_secs(1);

/// A pod that is deleted by force leaves the API server while its containers still run.
pub(crate) fn on_pod_gone(state: &mut State, uid: &str, now: Time) {
    let sharing =
        state.grants.values_mut().filter(|grant| grant.is_under_mps() && grant.terms.id.pod_uid == uid);
    for container in sharing.filter_map(|grant| grant.container.as_mut()) {
        if container.detach == Detach::NotNeeded {
            container.detach = Detach::Due;
            state.review_at = now;
        }
    }
}

pub(crate) fn review(state: &mut State, now: Time, plan: &mut Plan) {
    for id in state.ids_of(Grant::is_under_mps) {
        let killed_at = state.pod(&id.pod_uid).and_then(|pod| pod.killed_at);
        let Some(container) = state.container_mut(&id) else { continue };
        let is_due = match container.detach {
            Detach::NotNeeded => {
                killed_at.is_some_and(|time| plan.has_come(time.saturating_sub(BEFORE_KILL), now))
            }
            Detach::Due => true,
            Detach::Done => false,
        };
        if is_due {
            container.detach = Detach::Done;
            plan.actions.push(Action::Log(id, "detaching from MPS before its kill".into()));
            plan.actions.push(Action::DetachFromMps(container.id.clone()));
        }
    }
}
