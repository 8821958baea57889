//! What the node condition should say.

use std::sync::Arc;

use aliquot_crds::{
    GpuNode, Reason,
    condition::{self, GPUS_HEALTHY, NODE_READY, READY, Verdict},
    gpu_node::HealthResponse,
};
use k8s_openapi::{
    api::core::v1::{Node, NodeCondition},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

use crate::pod::PodOutline;

/// The agent's report, or `None` while the agent is away or starting.
///
/// The readiness of the agent's pod serves as its heartbeat. Pod readiness does not expire, so an API server outage
/// marks no node down.
pub(super) fn report(gpu_node: Option<&GpuNode>, agent_is_ready: bool) -> Option<&Condition> {
    let reported = condition::find(&gpu_node?.status.as_ref()?.conditions, READY)?;
    // An agent that is gone leaves its last report behind, so a good report counts only while its pod is ready.
    let believed = if reported.status == "True" {
        agent_is_ready
    } else {
        reported.reason != Reason::AgentNotReady.to_string()
    };
    believed.then_some(reported)
}

/// KAI cannot be told to avoid one GPU, so a cordoned one closes its whole node to new fractional pods.
pub(super) fn cordon(gpu_node: &GpuNode) -> Option<Verdict> {
    let status = gpu_node.status.as_ref().filter(|_| !gpu_node.spec.dra.is_enabled())?;
    // A GPU that was lost before the agent started is not in the list.
    let failed = condition::find(&status.conditions, GPUS_HEALTHY).filter(|healthy| {
        healthy.reason == Reason::GpuUnavailable.to_string() && gpu_node.spec.health == HealthResponse::Cordon
    });
    let why =
        status.gpus.iter().find_map(|gpu| gpu.cordon.as_ref()).or(failed.map(|failed| &failed.message))?;
    Some(Reason::GpuCordoned.because(format_args!("KAI cannot avoid a single GPU, and {why}")))
}

/// An agent that has exited leaves its log as its container's message, and the last line says why.
pub(super) fn absent_agent(agents: &[Arc<PodOutline>]) -> Verdict {
    let mut exits = agents.iter().filter_map(|pod| pod.status_of("agent")?.last_state.terminated.as_ref());
    match exits.find_map(|exit| exit.message.lines().rev().find_map(|line| line.strip_prefix("Error: "))) {
        Some(error) => Reason::AgentNotReady.because(format_args!("the agent has exited: {error}")),
        None => Reason::AgentNotReady
            .because("the aliquot-agent pod on this node is starting or not ready; see its events and log"),
    }
}

pub(super) fn current(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == NODE_READY)
}

pub(super) fn is_true(node: &Node) -> bool {
    current(node).is_some_and(|condition| condition.status == "True")
}

/// The condition to write, or `None` if the node already has it.
pub(super) fn change(node: &Node, wanted: Condition, now: Timestamp) -> Option<NodeCondition> {
    let same_status = current(node).filter(|current| current.status == wanted.status);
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

#[cfg(test)]
mod tests {
    use aliquot_crds::gpu_node::{GpuNodeSpec, GpuNodeStatus};
    use serde_json::json;

    use super::*;

    fn stating(reason: Reason) -> Condition {
        reason.because("why").into_condition(READY, &[], Timestamp::now())
    }

    #[test]
    fn true_needs_both_a_good_report_and_a_ready_agent_and_a_fault_needs_neither() {
        for (reported, agent_is_ready, believed) in [
            (Reason::AgentReady, true, true),
            (Reason::AgentReady, false, false),
            (Reason::AgentNotReady, true, false),
            (Reason::NriUnavailable, true, true),
            (Reason::NriUnavailable, false, true),
        ] {
            let status =
                Some(GpuNodeStatus { conditions: vec![stating(reported)], ..GpuNodeStatus::default() });
            let gpu_node = GpuNode { status, ..GpuNode::new("node", GpuNodeSpec::default()) };
            assert_eq!(report(Some(&gpu_node), agent_is_ready).is_some(), believed, "{reported}");
        }
        assert_eq!(report(None, true), None);
    }

    #[test]
    fn a_condition_that_is_already_right_is_not_written_again() {
        let written = change(&Node::default(), stating(Reason::AgentReady), Timestamp::now()).unwrap();
        let node = serde_json::from_value(json!({ "status": { "conditions": [written] } })).unwrap();
        assert_eq!(change(&node, stating(Reason::AgentReady), Timestamp::now()), None);
    }
}
