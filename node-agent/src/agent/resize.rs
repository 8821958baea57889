//! Brings each grant in line with its pod as the API server has it.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use aliquot_crds::{Fraction, GpuUuid, Mebibytes, Reason};

use super::{
    Agent,
    grant::{Grant, GrantKey},
    node::Node,
    notices,
    nvml::Inventory,
    pods::PodView,
};

const GATHERING: Duration = Duration::from_millis(50);

pub(super) async fn run(agent: &Agent) -> Infallible {
    let mut updates = agent.node.updates();
    loop {
        // One at a time, since each changes the room left for the next.
        let next = next_change(&agent.node.lock());
        match next {
            Some(Change::Amend(new)) => agent.node.update(|node| apply(node, new)),
            Some(Change::End(key)) => agent.node.update(|node| node.revoke(|grant| grant.key == key)),
            None => updates.gathered_for(GATHERING).await,
        }
        tokio::task::yield_now().await;
    }
}

enum Change {
    Amend(Grant),
    /// The pod has ended or gone. If that was while the agent was away, the runtime never says so.
    End(GrantKey),
}

fn next_change(node: &Node) -> Option<Change> {
    let inventory = node.driver.as_ref().ok();
    node.grants.values().find_map(|grant| {
        let pod = node.pods.get(&grant.key.pod_uid);
        if pod.map_or(node.pods_are_listed && node.nri.is_ok(), |pod| pod.ended) {
            let is_unused = node.tenants.values().all(|tenant| tenant.key != grant.key);
            return is_unused.then(|| Change::End(grant.key.clone()));
        }
        let new = resized(grant, pod?, |gpu| unbooked(gpu, inventory, &node.grants, &node.pods));
        (&new != grant).then_some(Change::Amend(new))
    })
}

fn apply(node: &mut Node, new: Grant) {
    let (key, sizes) = (new.key.clone(), (new.request, new.limit));
    if node.grants.get(&key).is_some_and(|old| (old.request, old.limit) != sizes) {
        // Refusals so far were under the old limit.
        notices::report_refusals(node, &key);
        let message = format!(
            "container {} now has a request of {} and a limit of {}",
            key.container, sizes.0, sizes.1
        );
        node.events.on_pod(&key, std::time::SystemTime::now(), &Reason::GpuMemoryResized.because(message));
    }
    node.amend(&key, |grant| *grant = new);
}

fn resized(grant: &Grant, pod: &PodView, unbooked: impl Fn(&GpuUuid) -> Mebibytes) -> Grant {
    let mut new = Grant { priority: pod.priority, shortfall: None, ..grant.clone() };
    let Some(Fraction { request, limit, mode, gpus, share }) = pod.fractions.get(&grant.key.container) else {
        new.shortfall =
            Some("the annotations are gone or invalid, so the last valid ones stay in force".into());
        return new;
    };
    new.share = *share;
    if *mode != grant.mode || !gpus.iter().map(|gpu| &gpu.uuid).eq(&grant.gpus) {
        new.shortfall =
            Some("the compute mode and the GPUs cannot change while the pod exists; create it again".into());
    }

    let extra = request.saturating_sub(grant.request);
    let full =
        (extra > Mebibytes(0)).then(|| grant.gpus.iter().map(|gpu| (unbooked(gpu), gpu)).min()).flatten();
    match full.filter(|(room, _)| *room < extra) {
        None => (new.request, new.limit) = (*request, *limit),
        Some((room, gpu)) => {
            new.shortfall = Some(format!(
                "the request needs {extra} more, and {gpu} has {room} unbooked; it is granted when there is room"
            ));
            // A container that asked never to burst would size itself to a limit that it is not sure of.
            if request < limit {
                new.limit = *limit;
            }
        }
    }
    new.tolerated = Some(grant.watched_limit()).filter(|&watched| watched > new.limit);
    new
}

/// Pods that KAI has bound count as booked before their containers exist.
fn unbooked(
    gpu: &GpuUuid,
    inventory: Option<&Inventory>,
    grants: &BTreeMap<GrantKey, Grant>,
    pods: &BTreeMap<String, PodView>,
) -> Mebibytes {
    let granted = grants.values().filter(|grant| grant.gpus.contains(gpu)).map(|grant| grant.request);
    let waiting =
        pods.iter().filter(|(uid, pod)| !pod.ended && grants.keys().all(|key| &key.pod_uid != *uid));
    let waiting = waiting
        .flat_map(|(_, pod)| pod.fractions.values())
        .filter(|asked| asked.gpus.iter().any(|own| &own.uuid == gpu));
    let allocatable =
        inventory.and_then(|inventory| inventory.gpu(gpu)).map(|gpu| gpu.allocatable).unwrap_or_default();
    allocatable.saturating_sub(granted.chain(waiting.map(|asked| asked.request)).sum())
}

#[cfg(test)]
mod tests {
    use aliquot_crds::ComputeMode;

    use super::*;
    use crate::agent::{grant::tests::grant, nvml::tests::gpu};

    fn asking(request: u64, limit: u64) -> PodView {
        let gpus = vec![gpu(0, 0).uuid.to_string().parse().unwrap()];
        let fraction = Fraction {
            request: Mebibytes(request),
            limit: Mebibytes(limit),
            mode: ComputeMode::TimeSlicing,
            gpus,
            share: None,
        };
        PodView { fractions: [("main".into(), fraction)].into(), ..PodView::default() }
    }

    #[test]
    fn a_higher_request_needs_unbooked_room_and_nothing_else_does() {
        for (asked, room, granted, short) in [
            ((30, 40), 20, (30, 40), false),
            ((30, 40), 19, (10, 40), true),
            ((30, 30), 19, (10, 20), true),
            ((10, 90), 0, (10, 90), false),
            ((5, 5), 0, (5, 5), false),
        ] {
            let new = resized(&grant("pod", 10, 20), &asking(asked.0, asked.1), |_| Mebibytes(room));
            assert_eq!(
                ((new.request.0, new.limit.0), new.shortfall.is_some()),
                (granted, short),
                "{asked:?} in {room}"
            );
        }
    }

    #[test]
    fn the_watchdog_keeps_the_highest_limit_that_use_was_not_seen_below() {
        let to = |grant: &Grant, limit| resized(grant, &asking(1, limit), |_| Mebibytes(0));
        let lowered_twice = to(&to(&grant("pod", 1, 100), 50), 20);
        assert_eq!((lowered_twice.limit, lowered_twice.watched_limit()), (Mebibytes(20), Mebibytes(100)));
        assert_eq!(to(&lowered_twice, 100).tolerated, None);
    }

    #[test]
    fn losing_the_annotations_keeps_the_grant() {
        let new = resized(&grant("pod", 10, 20), &PodView::default(), |_| Mebibytes(0));
        assert_eq!(Grant { shortfall: None, ..new }, grant("pod", 10, 20));
    }

    #[test]
    fn a_bound_pod_books_its_room_once_whether_or_not_it_has_started() {
        let inventory = Inventory { driver_version: String::new(), gpus: vec![gpu(0, 100)], fault: None };
        let started = grant("started", 10, 10);
        let ended = PodView { ended: true, ..asking(40, 40) };
        let pods =
            [("started".into(), asking(99, 99)), ("waiting".into(), asking(20, 20)), ("ended".into(), ended)]
                .into();
        assert_eq!(
            unbooked(&gpu(0, 0).uuid, Some(&inventory), &[(started.key.clone(), started)].into(), &pods),
            Mebibytes(70)
        );
    }
}
