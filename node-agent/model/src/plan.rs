//! Works out the actions that are due.
//!
//! Readings and other routine jobs are planned at every call, which is cheap. The review goes through all grants, so
//! it runs only after a change, or when a rule has asked to be called again.

use crate::{
    action::{Action, Plan},
    prelude::*,
    rules::{
        activity, api_server, claims, compute, containers, driver_limits, mps, proofs, readings, refusals,
        resize, sickness, spill, store, unenforced,
    },
    state::{Grant, State},
    values::Time,
};

const LONGEST_BETWEEN_REVIEWS: Duration = Duration::from_secs(10);

impl State {
    pub fn plan(&mut self, now: Time) -> Plan {
        let mut plan = Plan::new(now + LONGEST_BETWEEN_REVIEWS);
        if now >= self.review_at {
            self.review_at = plan.wake;
            if self.is_loaded {
                review(self, now, &mut plan);
            }
            self.review_at = self.review_at.min(plan.wake);
            plan.has_news = true;
        }

        readings::plan(self, now, &mut plan);
        if self.is_loaded {
            store::plan_repair(self, now, &mut plan);
            compute::plan_occupancy(self, now, &mut plan);
            compute::time_slices::plan(self, now, &mut plan);
            mps::plan_poll(self, now, &mut plan);
            mps::clients::plan(self, now, &mut plan);
        }

        plan.actions.append(&mut self.outbox);
        plan.actions.extend(self.events.take_new(now).map(Action::SendEvent));
        plan.wake = plan.wake.min(self.review_at);
        plan
    }
}

fn review(state: &mut State, now: Time, plan: &mut Plan) {
    api_server::review(state, now, plan);
    containers::review(state);
    claims::review(state, now);
    resize::review(state);
    compute::review(state, now);
    unenforced::review(state, now);
    proofs::review(state, now, plan);
    spill::round_trips::review(state, now, plan);
    compute::sm_count::review(state, now, plan);
    driver_limits::review(state, now, plan);
    mps::detach::review(state, now, plan);
    activity::review(state);
    refusals::review(state);
    sickness::review(state);
    // This is the last rule, so that it stores what the others have changed.
    store::review(state, now, plan);

    state.has_containers = state.grants.values().any(|grant| grant.container.is_some());
    state.has_spillers = state.grants.values().any(|grant| grant.terms.has_thread_that_spills());
    state.mps.is_needed = state.grants.values().any(Grant::is_under_mps);
    for (_, warning) in state.warnings(&state.gpus_in_status()) {
        if !warning.reason.is_good() && state.settings_are_current {
            state.events.on_gpu_node(&state.record.installation, warning);
        }
    }
    state.events.forget(|id| state.grants.contains_key(id), now);
}
