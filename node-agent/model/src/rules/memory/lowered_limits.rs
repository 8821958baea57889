//! When the watchdog starts to go by a limit that was lowered. A container may keep what it held before.

use aliquot_crds::{GpuUuid, Mebibytes};

use crate::{
    prelude::*,
    state::{Grant, State, TimedSample},
    values::{Terms, Time},
};

/// How long to wait for a sample of the other GPUs. One that hangs must not keep the earlier limit in force.
const SAMPLE_DEADLINE: Duration = Duration::from_secs(2);

pub(super) fn settle(state: &mut State, gpu: &GpuUuid, now: Time) {
    watch_rebuilt_grants(state, gpu);
    for id in state.ids_of(|grant| grant.terms.previous_limit.is_some() && may_hold(grant, gpu)) {
        let previous_limit = state.grants.get(&id).and_then(|grant| next_watched_limit(state, grant, now));
        if let (Some(watched), Some(grant)) = (previous_limit, state.grants.get_mut(&id)) {
            grant.terms.previous_limit = Some(watched).filter(|&watched| watched > grant.terms.limit);
            state.review_soon(now);
        }
    }
}

/// A rebuilt grant has lost its earlier limits, so its container may rightly hold more than the present one. The
/// watchdog therefore allows what the first sample shows, or what the limits file may allow if that is more. Each GPU
/// gets this limit from its own first sample, so a GPU that has failed does not delay the others.
fn watch_rebuilt_grants(state: &mut State, gpu: &GpuUuid) {
    let Some(TimedSample { sample, at }) = state.gpus.known.get(gpu).and_then(|gpu| gpu.latest.as_ref())
    else {
        return;
    };
    for grant in
        state.grants.values_mut().filter(|grant| grant.terms.previous_limit == Some(Terms::UNKNOWN_LIMIT))
    {
        let is_known =
            !grant.sizes_are_a_guess && grant.written.as_ref().is_none_or(|written| *at > written.at);
        let allowed = grant.in_force().limit.max(grant.unconfirmed_limit);
        if let Some(container) = grant.container.as_mut().filter(|_| is_known) {
            container
                .provisional_limits
                .entry(gpu.clone())
                .or_insert(allowed.max(sample.used_by(&container.id)));
        }
    }
}

/// The limit holds on every GPU, also on one that the container uses without having been given it.
fn may_hold(grant: &Grant, gpu: &GpuUuid) -> bool {
    grant.terms.may_be_on(gpu) || grant.held().is_some_and(|container| container.seen_on.contains(gpu))
}

/// Returns `None` while the watchdog must keep to the limit that it has.
fn next_watched_limit(state: &State, grant: &Grant, now: Time) -> Option<Mebibytes> {
    let (terms, container) = (&grant.terms, grant.held()?);
    let own_gpus = || state.gpus.healthy().filter(|gpu| may_hold(grant, &gpu.description.uuid));
    // A GPU that is not being read may still have more on it.
    let is_read = |uuid: &GpuUuid| own_gpus().any(|gpu| gpu.description.uuid == *uuid);
    if state.gpus.are_loading() || !terms.gpus.iter().chain(&container.seen_on).all(is_read) {
        return None;
    }
    // Before the last write, the guard may have allowed more.
    let used_since_write = |timed: &Option<TimedSample>| {
        let is_later =
            |timed: &&TimedSample| grant.written.as_ref().is_none_or(|written| timed.at > written.at);
        timed.as_ref().filter(is_later).map(|timed| timed.sample.used_by(&container.id))
    };
    // The container may have begun to use another GPU just before that write.
    let all_are_sampled = state.gpus.healthy().all(|gpu| used_since_write(&gpu.latest).is_some());
    if !all_are_sampled && grant.written.as_ref().is_some_and(|written| now < written.at + SAMPLE_DEADLINE) {
        return None;
    }

    if terms.previous_limit == Some(Terms::UNKNOWN_LIMIT) {
        let limits = &container.provisional_limits;
        let is_known = own_gpus().all(|gpu| limits.contains_key(&gpu.description.uuid));
        return limits.values().copied().max().filter(|_| is_known);
    }

    let is_written = grant.written.as_ref().is_some_and(|written| written.terms.limit == terms.limit)
        && grant.unconfirmed_limit <= terms.limit;
    let driver_has_it =
        terms.cgroup.is_none() || container.driver_limit.as_ref().is_some_and(|set| set.limit == terms.limit);
    let mut samples = own_gpus().flat_map(|gpu| [&gpu.previous, &gpu.latest]);
    let stayed_within = samples.all(|timed| used_since_write(timed).is_some_and(|used| used <= terms.limit));
    // What is spilled may come back.
    let has_spilled = container.tenancies.values().any(|tenancy| tenancy.spill.is_spilled);
    (is_written && driver_has_it && stayed_within && !has_spilled).then_some(terms.limit)
}

#[cfg(test)]
mod tests {
    use aliquot_crds::Fraction;

    use super::*;
    use crate::{
        fixtures::{Node, description, fraction, id, uuid},
        observation::{Asked, FoundFiles, Observation, RuntimeContainer},
    };

    #[test]
    fn a_rebuilt_grant_is_watched_on_one_gpu_while_its_other_gpu_has_failed() {
        let mut node = Node::with("580.1", &[description(0), description(1)]);
        node.observe(Observation::GpuSampled { index: 1, sample: Err("lost".into()), ledgers: vec![] });
        let gpus = [0, 1].map(|index| uuid(index).to_string().parse().unwrap()).into();
        node.observe(Observation::Synchronized(vec![RuntimeContainer {
            id: "ours".into(),
            grant: id("ours"),
            sandbox_id: "ours".into(),
            asked: Asked::Fraction(Fraction { gpus, ..fraction(1000, 1000) }),
            requests: vec![],
            pid: 7,
            files: Some(FoundFiles {
                sizes: Some((Mebibytes(1000), Mebibytes(1000))),
                ..FoundFiles::default()
            }),
            cgroup: None,
            other_limiter: None,
            memory_limit: None,
        }]));
        node.plan();
        let kills = [3000, 3000, 3000, 5000, 5000].map(|used| node.sample(0, &[("ours", used)], &[]).len());
        assert_eq!(kills, [0, 0, 0, 0, 1]);
    }
}
