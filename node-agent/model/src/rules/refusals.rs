//! Remembers why each waiting container was refused. The kubelet usually shows that in the pod's status, but not for
//! a sidecar that has already failed to start once in a pod that is never restarted.

use aliquot_crds::gpu_node::RefusedContainer;

use crate::{
    state::State,
    values::{GrantId, Time},
};

/// In characters. A message can quote a tenant's text, and the `GpuNode` must stay small.
const LONGEST_MESSAGE: usize = 1024;

pub(crate) fn on_refused(state: &mut State, id: GrantId, message: &str, now: Time) {
    forget(state, &id);
    let GrantId { namespace, pod, pod_uid, container } = id;
    let message = message.chars().take(LONGEST_MESSAGE).collect();
    state.record.refusals.insert(RefusedContainer { namespace, pod, pod_uid, container, message });
    state.review_soon(now);
}

pub(crate) fn forget(state: &mut State, id: &GrantId) {
    state
        .record
        .refusals
        .retain(|refusal| refusal.pod_uid != id.pod_uid || refusal.container != id.container);
}

pub(crate) fn review(state: &mut State) {
    if let Some(pods) = state.pods.seen() {
        state.record.refusals.retain(|refusal| pods.get(&refusal.pod_uid).is_some_and(|pod| !pod.has_ended));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Observation,
        fixtures::{Node, fraction, id, pod},
        prelude::*,
        values::Pod,
    };

    fn refusing(messages: &[&str]) -> Node {
        let mut node = Node::new();
        node.set_pod("pod", pod(&fraction(10, 10)));
        for &message in messages {
            node.observe(Observation::ContainerRefused(id("pod"), message.into()));
        }
        node
    }

    fn reported(node: &mut Node) -> Vec<String> {
        node.plan();
        node.state.report().status.refused_containers.into_iter().map(|refusal| refusal.message).collect()
    }

    #[test]
    fn the_latest_refusal_outlasts_the_agent_and_ends_when_the_container_is_admitted() {
        let mut node = refusing(&["first", "second"]);
        assert_eq!(reported(&mut node), ["second"]);
        node.restart();
        assert_eq!(reported(&mut node), ["second"]);
        node.observe(Observation::Synchronized(vec![]));
        node.start("pod", &fraction(10, 10)).unwrap();
        assert!(reported(&mut node).is_empty());
    }

    #[test]
    fn a_refusal_is_cut_short_and_ends_with_its_pod() {
        let mut node = refusing(&[&"é".repeat(5000)]);
        assert_eq!(reported(&mut node), ["é".repeat(LONGEST_MESSAGE)]);
        node.set_pod("pod", Pod { has_ended: true, ..Pod::default() });
        assert!(reported(&mut node).is_empty());
    }
}
