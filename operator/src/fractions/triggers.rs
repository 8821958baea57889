//! Decides which pods to reconcile, and when.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    hash::Hash,
    sync::Arc,
    time::Duration,
};

use aliquot_crds::{
    GpuNode,
    gpu_node::{Grant, RefusedContainer},
};
use futures::{Stream, StreamExt, future::OptionFuture, stream};
use kube::runtime::reflector::ObjectRef;
use tokio::time::{Instant, sleep_until};

use crate::pod::PodOutline;

/// Remembers each `GpuNode`, so that a change to one grant does not reconcile every pod of its node.
#[derive(Default)]
pub(super) struct GrantChanges {
    last_seen: HashMap<String, Arc<GpuNode>>,
}

impl GrantChanges {
    /// Returns the pods with a grant or a refusal that is new, has changed or is gone. `current` is `None` for a
    /// deleted node.
    pub(super) fn update(
        &mut self,
        node: String,
        current: Option<Arc<GpuNode>>,
    ) -> HashSet<ObjectRef<PodOutline>> {
        let previous = self.last_seen.remove(&node);
        let (before, after) = (grants(previous.as_deref()), grants(current.as_deref()));
        let changed = before.iter().chain(&after).filter(|(key, _)| before.get(*key) != after.get(*key));
        let (refused_before, refused) = (refusals(previous.as_deref()), refusals(current.as_deref()));
        let pods = changed
            .map(|(_, grant)| (&grant.namespace, &grant.pod))
            .chain(refused.symmetric_difference(&refused_before).map(|one| (&one.namespace, &one.pod)))
            .map(|(namespace, pod)| ObjectRef::new(pod).within(namespace))
            .collect();
        self.last_seen.extend(current.map(|current| (node, current)));
        pods
    }
}

/// A node's grants, by pod UID and container name.
fn grants(gpu_node: Option<&GpuNode>) -> HashMap<(&str, &str), &Grant> {
    let grants = gpu_node.into_iter().flat_map(|gpu_node| &gpu_node.status).flat_map(|status| &status.grants);
    grants.map(|grant| ((grant.pod_uid.as_str(), grant.container.as_str()), grant)).collect()
}

fn refusals(gpu_node: Option<&GpuNode>) -> BTreeSet<&RefusedContainer> {
    gpu_node
        .into_iter()
        .flat_map(|gpu_node| &gpu_node.status)
        .flat_map(|status| &status.refused_containers)
        .collect()
}

/// Passes each item on after `delay`, and drops its repeats during that time.
///
/// kube's own debounce starts its wait again at each repeat, so it never reconciles an object that keeps changing.
pub(super) fn coalesce<T: Clone + Eq + Hash>(
    items: impl Stream<Item = T>,
    delay: Duration,
) -> impl Stream<Item = T> {
    let state = (Box::pin(items.fuse()), VecDeque::<(Instant, T)>::new(), HashSet::new());
    stream::unfold(state, move |(mut items, mut queue, mut queued)| async move {
        loop {
            let first_is_due = OptionFuture::from(queue.front().map(|(due, _)| sleep_until(*due)));
            tokio::select! {
                biased;
                Some(()) = first_is_due => {
                    let (_, item) = queue.pop_front()?;
                    queued.remove(&item);
                    return Some((item, (items, queue, queued)));
                }
                Some(item) = items.next() => {
                    if queued.insert(item.clone()) {
                        queue.push_back((Instant::now() + delay, item));
                    }
                }
                else => return None,
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_pods_whose_grant_is_new_changed_or_gone_are_reconciled() {
        let mut changes = GrantChanges::default();
        let mut update = |node: &str, limits: Option<&[(&str, &str)]>| {
            let grant = |(pod, limit): &(&str, &str)| {
                json!({
                    "namespace": "n", "pod": pod, "podUid": pod, "container": "main",
                    "gpus": [], "request": "1Gi", "limit": limit, "mode": "time-slicing",
                })
            };
            let gpu_node = limits.map(|limits| {
                let status = json!({ "memory": "0", "booked": "0", "grants": limits.iter().map(grant).collect::<Vec<_>>() });
                Arc::new(serde_json::from_value(json!({ "metadata": {}, "spec": {}, "status": status })).unwrap())
            });
            let mut names: Vec<_> =
                changes.update(node.into(), gpu_node).into_iter().map(|pod| pod.name).collect();
            names.sort();
            names.join(" ")
        };
        assert_eq!(update("one", Some(&[("a", "1Gi"), ("b", "1Gi"), ("c", "1Gi")])), "a b c");
        assert_eq!(update("two", Some(&[("z", "1Gi")])), "z");
        assert_eq!(update("one", Some(&[("c", "1Gi"), ("b", "1Gi"), ("a", "1Gi")])), "");
        assert_eq!(update("one", Some(&[("a", "1Gi"), ("b", "2Gi"), ("d", "1Gi")])), "b c d");
        assert_eq!(update("one", None), "a b d");
    }

    #[tokio::test]
    async fn repeats_are_passed_on_once() {
        let passed: Vec<_> =
            coalesce(stream::iter("abaab".chars()), Duration::from_millis(200)).collect().await;
        assert_eq!(passed, ['a', 'b']);
    }

    #[tokio::test]
    async fn an_item_that_never_stops_repeating_is_still_passed_on() {
        let churn = stream::repeat('a').then(async |item| {
            tokio::task::yield_now().await;
            item
        });
        let passed = coalesce(churn, Duration::from_millis(10)).take(3).count();
        assert_eq!(tokio::time::timeout(Duration::from_secs(30), passed).await, Ok(3));
    }
}
