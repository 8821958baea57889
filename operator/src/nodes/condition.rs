//! What the node condition should say.

use std::sync::Arc;

use aliquot_crds::{
    GpuNode, Reason,
    condition::{self, NODE_READY, READY, Verdict},
};
use k8s_openapi::{
    api::core::v1::{Node, NodeCondition, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};

/// The condition to write, or `None` if the node already has it.
pub(super) fn change(
    node: &Node,
    bad_label: Option<Verdict>,
    gpu_node: Option<&GpuNode>,
    agents: &[Arc<Pod>],
    now: Timestamp,
) -> Option<NodeCondition> {
    let reported =
        gpu_node.and_then(|gpu_node| condition::find(&gpu_node.status.as_ref()?.conditions, READY));
    // An agent that is gone leaves its last report behind, so a good one counts only beside a ready pod.
    let believed =
        reported.filter(|reported| reported.status != "True" || agents.iter().any(|agent| is_ready(agent)));
    let absent = || {
        Reason::AgentNotReady
            .because("the aliquot-agent pod on this node is not ready; see its events and log")
    };
    let wanted = match (bad_label, believed) {
        (None, Some(believed)) => believed.clone(),
        (verdict, _) => verdict.unwrap_or_else(absent).into_condition(NODE_READY, &[], now),
    };

    let current = node
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten())
        .find(|c| c.type_ == NODE_READY);
    let same_status = current.filter(|current| current.status == wanted.status);
    let (reason, message) = (Some(wanted.reason), Some(wanted.message));
    if same_status.is_some_and(|current| current.reason == reason && current.message == message) {
        return None;
    }
    Some(NodeCondition {
        type_: NODE_READY.into(),
        status: wanted.status,
        reason,
        message,
        last_transition_time: same_status
            .map_or(Some(Time(now)), |current| current.last_transition_time.clone()),
        last_heartbeat_time: Some(Time(now)),
    })
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none() && conditions.any(|c| c.type_ == READY && c.status == "True")
}

#[cfg(test)]
mod tests {
    use aliquot_crds::gpu_node::{GpuNodeSpec, GpuNodeStatus};
    use serde_json::json;

    use super::*;

    fn decide(node: &Node, reported: Option<Reason>, pod_ready: Option<&str>) -> Option<NodeCondition> {
        let gpu_node = reported.map(|reason| {
            let conditions = vec![reason.because("why").into_condition(READY, &[], Timestamp::now())];
            let status = Some(GpuNodeStatus { conditions, ..GpuNodeStatus::default() });
            GpuNode { status, ..GpuNode::new("node", GpuNodeSpec::default()) }
        });
        let pod = |ready| {
            serde_json::from_value(
                json!({ "status": { "conditions": [{ "type": READY, "status": ready }] } }),
            )
        };
        let agents: Vec<Arc<Pod>> =
            pod_ready.into_iter().map(|ready| Arc::new(pod(ready).unwrap())).collect();
        change(node, None, gpu_node.as_ref(), &agents, Timestamp::now())
    }

    #[test]
    fn true_needs_both_a_good_report_and_a_ready_agent() {
        for (reported, pod_ready, status, reason) in [
            (Some(Reason::AgentReady), Some("True"), "True", "AgentReady"),
            (Some(Reason::AgentReady), Some("False"), "False", "AgentNotReady"),
            (Some(Reason::AgentReady), None, "False", "AgentNotReady"),
            (Some(Reason::NriUnavailable), Some("True"), "False", "NriUnavailable"),
            (None, Some("True"), "False", "AgentNotReady"),
        ] {
            let condition = decide(&Node::default(), reported, pod_ready).unwrap();
            assert_eq!((condition.status.as_str(), condition.reason.as_deref()), (status, Some(reason)));
        }
    }

    #[test]
    fn a_condition_that_is_already_right_is_not_written_again() {
        let written = decide(&Node::default(), Some(Reason::AgentReady), Some("True"));
        let node = serde_json::from_value(json!({ "status": { "conditions": [written] } })).unwrap();
        assert_eq!(decide(&node, Some(Reason::AgentReady), Some("True")), None);
    }
}
