//! Follows the containers that the runtime reports, and the grants that outlive them.

use aliquot_crds::{ComputeMode, Fraction, Mebibytes, Options};
use aliquot_ledger::Partition;

use super::{
    claims,
    fit::{self, Counting},
};
use crate::{
    action::Action,
    observation::{Asked, FoundFiles, RuntimeContainer},
    prelude::*,
    state::{Container, Grant, Known, Phase, State, Written},
    values::{GrantId, MpsState, Terms, Time},
};

impl State {
    /// The fractional containers of a sandbox that have not been reported as ended.
    pub fn containers_in(&self, sandbox_id: &str) -> Vec<(GrantId, String)> {
        let grants = self.grants.values().filter(|grant| grant.terms.sandbox_id == sandbox_id);
        grants
            .filter_map(|grant| Some((grant.terms.id.clone(), grant.container.as_ref()?.id.clone())))
            .collect()
    }

    /// The grants of the running containers, once the runtime has named them all.
    pub fn grants_in_use(&self) -> Option<Vec<GrantId>> {
        self.is_synchronized().then(|| self.ids_of(|grant| grant.held().is_some()))
    }
}

/// Takes on a grant that an earlier agent stored. Its container is watched before the runtime has answered.
pub(crate) fn load(state: &mut State, stored: &Terms, files: &FoundFiles, now: Time) {
    let mut grant = Grant::new(stored.clone());
    // The limits file is written first, so it is the newer one if the two differ.
    take_files(&mut grant.terms, files);
    // The last agent may have changed the limits file several times without saving `grant.json`. The container may then
    // hold what one of those lost limits allowed.
    if grant.terms.limit != stored.limit && stored.container_id.is_some() {
        grant.terms.previous_limit = Some(Terms::UNKNOWN_LIMIT);
    }
    grant.container = stored.container_id.clone().map(|id| held(id, files));
    let is_complete = grant.terms == *stored;
    grant.written = Some(Written { terms: grant.terms.clone(), revision: 0, at: now, is_complete });
    state.grants.insert(grant.terms.id.clone(), grant);
}

fn take_files(terms: &mut Terms, files: &FoundFiles) {
    if let Some((request, limit)) = files.sizes {
        terms.request = request;
        terms.set_limit(limit);
        terms.thread = files.thread;
    }
    for (gpu, &found) in &files.sms {
        let stored = terms.compute.sms.entry(gpu.clone()).or_default();
        if Partition::from(*stored) != Partition::from(found) {
            // Groups that the newer file shares with others have been released.
            let reserved = stored.reserved & !found.runs_on | found.reserved;
            *stored = found;
            stored.reserved = reserved;
        }
    }
}

fn held(id: String, files: &FoundFiles) -> Container {
    // Refusals from before may have been under another limit, so they are not announced.
    Container {
        refusals: files.refusals,
        guard_sizes_slices: files.guard_sizes_slices,
        guard_follows_directions: files.guard_follows_directions,
        ..Container::new(id)
    }
}

pub(crate) fn synchronize(state: &mut State, containers: Vec<RuntimeContainer>, now: Time) {
    let existing: BTreeSet<_> = containers.iter().map(|container| &container.id).collect();
    let known = state.grants.iter().filter_map(|(id, grant)| Some((id, &grant.container.as_ref()?.id)));
    let ended = known.filter(|(_, container_id)| !existing.contains(container_id));
    for (id, container_id) in
        ended.map(|(id, container_id)| (id.clone(), container_id.clone())).collect::<Vec<_>>()
    {
        on_ended(state, &id, &container_id, now);
    }
    state.plain_containers.clear();
    (state.runtime, state.knows_all_grants) = (Known::Seen(()), true);
    for container in containers {
        on_started(state, container, now);
    }
    for grant in state.grants.values_mut().filter(|grant| grant.held().is_none()) {
        grant.terms.forget_container();
    }
    state.review_at = now;
}

pub(crate) fn on_started(state: &mut State, found: RuntimeContainer, now: Time) {
    if !state.grants.contains_key(&found.grant) {
        let Some(grant) = rebuild(state, &found, now) else {
            state.plain_containers.insert(found.id, found.grant);
            return;
        };
        state.outbox.push(Action::Log(found.grant.clone(), "rebuilding a grant".into()));
        state.grants.insert(found.grant.clone(), grant);
    }
    state.review_soon(now);
    let Some(grant) = state.grants.get_mut(&found.grant) else { return };
    match &mut grant.container {
        // If our answer came too late, the runtime has started an admitted container without its mounts.
        Some(known) if known.id == found.id && (known.phase == Phase::Held) == found.files.is_some() => {
            known.pid = found.pid;
        }
        // A container that was created and never started does not replace one that runs.
        Some(known) if known.pid != 0 && found.pid == 0 => return,
        _ => {
            let container = if let Some(files) = &found.files {
                grant.terms.container_id = Some(found.id.clone());
                held(found.id, files)
            } else {
                grant.terms.forget_container();
                let phase = Phase::Unenforced { other_limiter: found.other_limiter };
                Container { phase, ..Container::new(found.id) }
            };
            grant.container = Some(Container { pid: found.pid, ..container });
        }
    }
    if let Some(container) = &mut grant.container {
        container.host.limit = container.host.limit.or(found.memory_limit);
    }
    // A container that may spill needs its allowance of host memory at once, and that comes with a sample.
    for (uuid, gpu) in &mut state.gpus.known {
        gpu.has_new_reclaim_request |=
            grant.terms.has_thread_that_spills() && grant.terms.gpus.contains(uuid);
    }
    grant.terms.sandbox_id = found.sandbox_id;
    grant.terms.cgroup = grant.terms.cgroup.take().or(found.cgroup);
}

/// Makes a grant for a container whose own was lost, or that started without one. A plain container gets none.
fn rebuild(state: &State, found: &RuntimeContainer, now: Time) -> Option<Grant> {
    let unknown = || Fraction {
        request: Mebibytes(0),
        limit: Mebibytes(0),
        mode: ComputeMode::TimeSlicing,
        gpus: vec![],
        share: None,
        options: Options::default(),
    };
    let fraction = match &found.asked {
        Asked::Fraction(fraction) => Some(fraction.clone()),
        Asked::Invalid { salvaged, .. } => {
            let readable = state.fraction_in_pod(&found.grant).or(salvaged.as_ref()).cloned();
            readable.or_else(|| (!state.config.fail_open).then(unknown))
        }
        Asked::Nothing | Asked::AwaitsKai | Asked::OnlySiblings => None,
    };
    let under_claim =
        claims::terms(state, &found.grant, &found.sandbox_id, &found.requests, fraction.as_ref());
    let terms = under_claim.ok().or_else(|| {
        let fraction = fraction.or_else(|| found.files.as_ref().map(|_| unknown()))?;
        Some(Terms::new(found.grant.clone(), found.sandbox_id.clone(), &fraction))
    })?;

    let mut grant = Grant::new(terms);
    let terms = &mut grant.terms;
    if let Some(files) = &found.files {
        take_files(terms, files);
        // It may rightly hold more, from before its limit was lowered.
        terms.previous_limit = Some(Terms::UNKNOWN_LIMIT);
    }
    grant.sizes_are_a_guess = found.files.as_ref().is_none_or(|files| files.sizes.is_none());
    if !grant.sizes_are_a_guess {
        grant.written =
            Some(Written { terms: grant.terms.clone(), revision: 0, at: now, is_complete: false });
    }
    Some(grant)
}

/// The annotations of a rebuilt grant may ask for a raise that was still waiting for room.
fn cut_to_fit(state: &mut State, id: &GrantId) {
    let Some(Grant { terms, .. }) = state.grants.get(id) else { return };
    let known = terms.gpus.iter().filter(|gpu| state.gpus.known.contains_key(gpu));
    let in_claims = terms.bookings.iter().map(|booking| fit::room_in_claim(state, id, booking));
    let room = known.map(|gpu| fit::room(state, id, gpu, Counting::Granted)).chain(in_claims).min();
    if let (Some(room), Some(grant)) = (room, state.grants.get_mut(id)) {
        grant.terms.request = grant.terms.request.min(room);
    }
}

pub(crate) fn on_ended(state: &mut State, id: &GrantId, container_id: &str, now: Time) {
    state.plain_containers.remove(container_id);
    let Some(grant) = state.grants.get_mut(id) else { return };
    let was_under_mps = grant.is_under_mps();
    if grant.container.take_if(|container| container.id == container_id).is_none() {
        return;
    }
    grant.terms.forget_container();
    // If the creation failed before its write, no result will come.
    grant.writing = None;
    if grant.written.is_none() {
        remove(state, id);
    }
    for gpu in state.gpus.known.values_mut() {
        gpu.reclaiming.remove(id);
    }
    // It may have been killed with work in flight.
    if was_under_mps && state.mps.status.state == MpsState::Serving {
        state.outbox.push(Action::CheckMps);
    }
    state.review_soon(now);
}

pub(crate) fn review(state: &mut State) {
    // A grant ends with its pod. A stopped sandbox ends none, because its pod may get another.
    for id in state.ids_of(|grant| state.has_ended(grant)) {
        remove(state, &id);
    }
    for id in state.ids_of(|grant| grant.sizes_are_a_guess) {
        cut_to_fit(state, &id);
    }
}

fn remove(state: &mut State, id: &GrantId) {
    state.grants.remove(id);
    let revision = state.store.next_revision();
    state.store.removals.push((id.clone(), revision));
    state.outbox.push(Action::Log(id.clone(), "grant ended".into()));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{Node, fraction, id};

    #[test]
    fn a_container_that_was_admitted_too_late_is_found_to_be_unenforced() {
        let mut node = Node::new();
        node.start("late", &fraction(10, 10)).unwrap();
        let without_mounts = RuntimeContainer {
            id: "late".into(),
            grant: id("late"),
            sandbox_id: "late".into(),
            asked: Asked::Fraction(fraction(10, 10)),
            requests: vec![],
            pid: 7,
            files: None,
            cgroup: None,
            other_limiter: None,
            memory_limit: None,
        };
        synchronize(&mut node.state, vec![without_mounts], node.now);
        assert!(node.state.report().status.grants[0].unenforced.is_some());
    }
}
