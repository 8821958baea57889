//! Brings each grant in line with its pod as the API server has it.

use aliquot_crds::{Mebibytes, Options, Share};

use super::fit::{self, Counting};
use crate::{
    prelude::*,
    state::{Grant, State},
    values::Pod,
};

/// The parts of a grant that follow its pod.
#[derive(Debug, PartialEq)]
struct Settings {
    request: Mebibytes,
    limit: Mebibytes,
    share: Option<Share>,
    options: Options,
    priority: i32,
    from_device_plugin: Option<bool>,
    shortfall: Option<String>,
}

pub(crate) fn review(state: &mut State) {
    if state.gpus.are_loading() {
        return;
    }
    let is_due = |grant: &Grant| {
        wanted(state, grant).is_some_and(|new| grant.sizes_are_a_guess || new != current(grant))
    };
    // Each resize is worked out again, because an earlier one in this loop may have taken the room.
    for id in state.ids_of(is_due) {
        let new = state.grants.get(&id).and_then(|grant| wanted(state, grant));
        let (Some(new), Some(grant)) = (new, state.grants.get_mut(&id)) else { continue };
        let terms = &mut grant.terms;
        terms.set_limit(new.limit);
        (terms.request, terms.share, terms.priority) = (new.request, new.share, new.priority);
        (terms.options, terms.from_device_plugin) = (new.options, new.from_device_plugin);
        (grant.shortfall, grant.sizes_are_a_guess) = (new.shortfall, false);
    }
}

fn current(grant: &Grant) -> Settings {
    let terms = &grant.terms;
    Settings {
        request: terms.request,
        limit: terms.limit,
        share: terms.share,
        options: terms.options,
        priority: terms.priority,
        from_device_plugin: terms.from_device_plugin,
        shortfall: grant.shortfall.clone(),
    }
}

fn wanted(state: &State, grant: &Grant) -> Option<Settings> {
    let terms = &grant.terms;
    let Pod { priority, fractions, device_plugin_containers, .. } =
        state.pod(&terms.id.pod_uid).filter(|pod| !pod.has_ended && !pod.is_unreadable)?;
    let from_device_plugin =
        terms.gpus.is_empty().then(|| device_plugin_containers.contains(&terms.id.container));
    let mut new = Settings { priority: *priority, from_device_plugin, shortfall: None, ..current(grant) };
    let Some(asked) = fractions.get(&terms.id.container) else {
        new.shortfall = (!terms.has_whole_claim())
            .then(|| "the annotations are gone or invalid, so the last valid ones stay in force".into());
        return Some(new);
    };
    new.options = asked.options;
    match (asked.share > terms.share).then(|| fit::check_share(state, terms, asked.share)) {
        None | Some(Ok(())) => new.share = asked.share,
        Some(Err(misfit)) => new.shortfall = Some(misfit),
    }
    if !terms.has_placement_of(asked) {
        new.shortfall =
            Some("the compute mode and the GPUs cannot change while the pod exists; create it again".into());
    }

    let is_raise = asked.request > grant.request();
    match is_raise.then(|| fit::check(state, terms, asked.request, Counting::AlsoBound)) {
        None | Some(Ok(())) => (new.request, new.limit) = (asked.request, asked.limit),
        Some(Err(misfit)) => {
            new.shortfall = Some(misfit.with_advice("it is granted when there is room"));
            // A request that equals the limit asks never to be evicted. Raising only the limit would break that, so the
            // limit waits with the request.
            let may_burst = asked.request < asked.limit;
            new.limit = if may_burst { asked.limit } else { asked.limit.min(terms.limit) };
        }
    }
    Some(new)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{MEMORY, Node, fraction, id, pod};

    /// Resizes a container from a request of 10 and the given limit, with `room` unbooked.
    fn resized(limit: u64, room: u64, edits: &[Pod]) -> Grant {
        let mut node = Node::new();
        node.start("pod", &fraction(10, limit)).unwrap();
        node.start("neighbour", &fraction(MEMORY - 10 - room, MEMORY)).unwrap();
        for edit in edits {
            node.set_pod("pod", edit.clone());
            review(&mut node.state);
        }
        node.state.grants.remove(&id("pod")).unwrap()
    }

    #[test]
    fn a_higher_request_needs_unbooked_room_and_nothing_else_does() {
        for (limit, asked, room, granted, is_short) in [
            (20, (30, 40), 20, (30, 40), false),
            (20, (30, 40), 19, (10, 40), true),
            (20, (30, 30), 19, (10, 20), true),
            (70, (30, 30), 19, (10, 30), true),
            (20, (10, 90), 0, (10, 90), false),
            (20, (5, 5), 0, (5, 5), false),
        ] {
            let Grant { terms, shortfall, .. } = resized(limit, room, &[pod(&fraction(asked.0, asked.1))]);
            let outcome = ((terms.request.0, terms.limit.0), shortfall.is_some());
            assert_eq!(outcome, (granted, is_short), "{asked:?} in {room}");
        }
    }

    #[test]
    fn the_watchdog_keeps_the_highest_limit_that_use_was_not_seen_below() {
        let edits = [50, 20, 100].map(|limit| pod(&fraction(10, limit)));
        let lowered_twice = resized(100, 0, &edits[..2]).terms;
        assert_eq!((lowered_twice.limit.0, lowered_twice.watched_limit().0), (20, 100));
        assert_eq!(resized(100, 0, &edits).terms.previous_limit, None);
    }

    #[test]
    fn a_pod_that_cannot_be_read_changes_nothing() {
        let readable = Pod { priority: 7, ..pod(&fraction(10, 20)) };
        let grant = resized(20, 0, &[readable, Pod { is_unreadable: true, ..Pod::default() }]);
        assert_eq!((grant.terms.priority, grant.shortfall), (7, None));
    }

    #[test]
    fn losing_the_annotations_keeps_the_grant() {
        let grant = resized(20, 0, &[Pod::default()]);
        assert_eq!((grant.terms.request.0, grant.terms.limit.0), (10, 20));
        assert!(grant.shortfall.unwrap().contains("gone or invalid"));
    }
}
