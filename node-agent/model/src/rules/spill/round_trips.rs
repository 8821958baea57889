//! Spilling is offered on a GPU only once a trial program's memory has come back from the host whole.
//!
//! A trial makes a CUDA context, so it runs only on GPUs on which a container wants to spill.

use aliquot_crds::{GpuUuid, Mebibytes, Options, Reason, condition::Verdict};

use super::wanted::{is_wanted, why_not_on, why_not_on_node};
use crate::{
    action::{Action, Plan},
    prelude::*,
    rules::proofs,
    state::{Attempts, Gpu, State},
    values::{Proof, Terms, Time},
};

/// Twice what the trial takes, so that it is unlikely to stand in a tenant's way.
const ROOM: Mebibytes = Mebibytes(1536);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_hours(1);

/// A container that filled the GPU before the trial would leave no room for it, and could then never spill.
pub(crate) fn admit(state: &mut State, terms: &Terms) -> Result<(), String> {
    if !is_wanted(state, terms.options) {
        return Ok(());
    }
    want(state, &terms.gpus);
    let is_imminent = |uuid: &&GpuUuid| {
        let is_first =
            |gpu: &Gpu| gpu.round_trip.as_ref().is_some_and(|trial| trial.not_before == Time::ZERO);
        state.gpus.known.get(*uuid).is_some_and(|gpu| is_first(gpu) && can_try(state, gpu))
            && !state.record.proofs.round_trips.contains_key(*uuid)
    };
    terms.gpus.iter().find(is_imminent).map_or(Ok(()), |gpu| {
        Err(format!(
            "the agent is still proving that memory can spill from {gpu}; the kubelet will try again"
        ))
    })
}

fn want(state: &mut State, gpus: &[GpuUuid]) {
    for (_, gpu) in state.gpus.known.iter_mut().filter(|(uuid, _)| gpus.contains(uuid)) {
        gpu.round_trip.get_or_insert_default();
    }
}

fn can_try(state: &State, gpu: &Gpu) -> bool {
    gpu.sample().is_some_and(|sample| sample.free >= ROOM)
        && proofs::enforcement(state).is_ok_and(|enforcement| enforcement.guard)
        && why_not_on_node(state).is_none()
}

pub(crate) fn review(state: &mut State, now: Time, plan: &mut Plan) {
    let mut wanted = vec![];
    if is_wanted(state, Options::default()) {
        wanted.extend(state.gpus.known.keys().cloned());
    }
    for (grant, container) in state.held().filter(|(grant, _)| is_wanted(state, grant.terms.options)) {
        wanted.extend(grant.terms.gpus.iter().chain(&container.seen_on).cloned());
    }
    // A pod is seen here before its container is created, which then seldom has to wait.
    let bound =
        state.pods.seen().into_iter().flat_map(BTreeMap::values).flat_map(|pod| pod.fractions.values());
    for fraction in bound.filter(|fraction| is_wanted(state, fraction.options)) {
        wanted.extend(fraction.gpus.iter().map(|gpu| gpu.uuid.clone()));
    }
    want(state, &wanted);

    let due = state.gpus.healthy().find(|gpu| {
        state.record.proofs.round_trips.get(&gpu.description.uuid) != Some(&Proof::Passed)
            && gpu.round_trip.as_ref().is_some_and(|trial| plan.has_come(trial.not_before, now))
            && can_try(state, gpu)
    });
    // The trials of the cap use the same files, so all share one job.
    if let Some((gpu, driver)) = due.map(|gpu| gpu.description.uuid.clone()).zip(state.gpus.driver.clone())
        && state.proof.job.start(now)
    {
        plan.actions.push(Action::TryRoundTrip { gpu, driver });
    }
}

pub(crate) fn on_tried(
    state: &mut State,
    gpu: GpuUuid,
    driver_version: &str,
    proof: Result<Proof, String>,
    now: Time,
) {
    state.proof.job.finish();
    state.review_at = now;
    if let Some(trial) = state.gpus.known.get_mut(&gpu).and_then(|gpu| gpu.round_trip.as_mut()) {
        trial.obstacle = proof.as_ref().err().cloned();
        trial.not_before = now + if proof.is_ok() { PAUSE_AFTER_FAILURE } else { Attempts::PAUSE };
    }
    if let Some(proof) = proof.ok().filter(|_| state.record.proofs.driver_version == driver_version) {
        state.record.proofs.round_trips.insert(gpu, proof);
    }
}

/// The `SpillReady` condition. A node on which nobody has wanted to spill has none.
pub(crate) fn readiness(state: &State) -> Option<Verdict> {
    let is_concerned = |(uuid, gpu): &(&GpuUuid, &Gpu)| {
        gpu.round_trip.is_some() || state.record.proofs.round_trips.contains_key(*uuid)
    };
    let mut concerned = state.gpus.known.iter().filter(is_concerned).peekable();
    concerned.peek()?;
    Some(match why_not_on_node(state).or_else(|| concerned.find_map(|(uuid, _)| why_not_on(state, uuid))) {
        Some(why) => Reason::SpillUnavailable.because(format_args!("eviction applies, because {why}")),
        None => Reason::SpillProved
            .because("memory has come back whole from the host, on each GPU that needed to try"),
    })
}
