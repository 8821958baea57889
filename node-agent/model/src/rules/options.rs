//! Which of a container's options are in force: its compute limit, its class, and spilling.

use aliquot_crds::{ComputeClass, ComputeMode, Options, Reclaim};

use super::spill;
use crate::{
    prelude::*,
    state::{Grant, State},
    values::Terms,
};

/// Also returns why the first of those that the annotations ask for is not in force.
pub(crate) fn in_force(state: &State, grant: &Grant) -> (Options, Option<String>) {
    let (terms, asked) = (grant.in_force(), grant.in_force().options);
    if grant.held().is_none() {
        return (asked, None);
    }
    let name = &terms.id.container;
    let no_limit = (asked.compute_limit.is_some()
        && terms.mode == ComputeMode::TimeSlicing
        && terms.thread.is_none())
    .then(|| format!("container {name} was not created with a compute limit, so it has none; restart it"));
    let is_latency = asked.class() == ComputeClass::Latency;
    let no_class = is_latency.then(|| why_no_latency(state, terms)).flatten();
    let no_class = no_class.map(|why| format!("container {name} is not in the latency class: {why}"));
    let wants_spill = spill::is_wanted(state, asked);
    let no_spill = wants_spill.then(|| spill::why_not(state, grant)).flatten();
    let reclaim = if no_spill.is_some() { Reclaim::Evict } else { Reclaim::Spill };

    let given = Options {
        compute_limit: asked.compute_limit.filter(|_| no_limit.is_none()),
        compute_class: asked.compute_class.filter(|_| no_class.is_none()),
        reclaim: wants_spill.then_some(reclaim).or(asked.reclaim),
    };
    let no_spill = no_spill.filter(|_| asked.reclaim.is_some());
    let no_spill = no_spill.map(|why| format!("eviction applies to container {name}, because {why}"));
    (given, no_limit.or(no_class).or(no_spill))
}

fn why_no_latency(state: &State, terms: &Terms) -> Option<&'static str> {
    let cannot_take_turns = |other: &Terms| {
        other.id != terms.id
            && other.thread.is_none()
            && other.gpus.iter().any(|gpu| terms.gpus.contains(gpu))
    };
    if !state.has_guarantees() {
        Some("compute guarantees are off on its node; ask an administrator to set compute.guarantees")
    } else if state.held().any(|(other, _)| cannot_take_turns(&other.terms)) {
        Some(
            "a neighbour started before compute guarantees were on, and cannot take turns while it is busy; ask an \
             administrator to restart the GPU's other containers",
        )
    } else {
        None
    }
}
