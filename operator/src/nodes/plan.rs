//! Decides what one node needs: its `GpuNode`, its MPS pod and its condition.

use std::{sync::Arc, time::Duration};

use aliquot_crds::{
    GpuNode, Reason,
    condition::{NODE_READY, Verdict, first_few},
    config::ConfigSpec,
    driver_upgrade,
    gpu_node::GpuNodeSpec,
};
use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        core::v1::{Node, NodeCondition},
    },
    jiff::Timestamp,
};
use kube::ResourceExt;

use super::{condition, mps_rollout, settings};
use crate::pod::PodOutline;

/// How long a node stays Ready without its agent, so that a restart goes unnoticed. Meanwhile the gate keeps
/// fractional containers from starting.
const AGENT_GRACE: Duration = Duration::from_secs(20);
/// How often the pods that block a driver upgrade are listed.
const UPGRADE_POLL: Duration = Duration::from_secs(5);

/// What the caches hold about one node.
pub(super) struct Observed<'a> {
    pub(super) node: &'a Node,
    pub(super) config: Option<&'a ConfigSpec>,
    pub(super) uses_dra: bool,
    pub(super) gpu_node: Option<&'a GpuNode>,
    pub(super) mps_daemon_set: Option<&'a DaemonSet>,
    pub(super) mps_pods: &'a [Arc<PodOutline>],
    pub(super) agents: &'a [Arc<PodOutline>],
    pub(super) agent_is_ready: bool,
    /// How long the node has been kept Ready without its agent.
    pub(super) agent_absent_for: Duration,
    /// The pods on the node. They are listed only if [`needs_pods`] says so.
    pub(super) pods: &'a [PodOutline],
    /// Set while Aliquot is being removed: how long the condition must still stay off the node.
    pub(super) removal_left: Option<Duration>,
}

/// The writes to make, in the order of the fields. The default is to do nothing.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Plan {
    pub(super) remove_condition: bool,
    pub(super) delete_gpu_node: bool,
    pub(super) delete_mps_pod: Option<String>,
    pub(super) apply_spec: Option<GpuNodeSpec>,
    pub(super) set_condition: Option<NodeCondition>,
    /// The node stays Ready although its agent is absent. The caller keeps the time since this began.
    pub(super) in_grace_period: bool,
    pub(super) requeue_after: Option<Duration>,
}

/// Whether the condition has to name the pods that keep the driver from unloading.
pub(super) fn needs_pods(node: &Node, config: Option<&ConfigSpec>) -> bool {
    config.is_some_and(|config| config.selects(node.labels())) && driver_upgrade::is_unloading(node.labels())
}

pub(super) fn decide(observed: &Observed<'_>, now: Timestamp) -> Plan {
    let &Observed { node, gpu_node, .. } = observed;
    let Some(config) = observed.config.filter(|config| config.selects(node.labels())) else {
        // On a node without our GpuNode, a condition of this name belongs to another operator.
        let is_ours = gpu_node.is_some();
        return Plan { remove_condition: is_ours, delete_gpu_node: is_ours, ..Plan::default() };
    };
    if let Some(left) = observed.removal_left {
        let remove_condition = condition::current(node).is_some();
        return Plan { remove_condition, requeue_after: Some(left), ..Plan::default() };
    }

    let outdated_pod = observed.mps_daemon_set.and_then(|daemon_set| {
        observed.mps_pods.iter().find(|pod| mps_rollout::is_outdated(pod, daemon_set))
    });
    let (mut spec, bad_label) = settings::resolve(config, node.labels(), outdated_pod.is_some());
    if observed.uses_dra {
        spec.dra = settings::dra(&config.dra, node);
    }
    let mut plan = Plan {
        delete_mps_pod: outdated_pod
            .filter(|pod| pod.metadata.deletion_timestamp.is_none())
            .filter(|_| gpu_node.is_some_and(mps_rollout::has_no_clients))
            .map(|pod| pod.name_any()),
        apply_spec: gpu_node.is_none_or(|gpu_node| gpu_node.spec != spec).then_some(spec),
        ..Plan::default()
    };

    // What the operator knows to be wrong comes before whatever the agent reports.
    let fault = if driver_upgrade::is_unloading(node.labels()) {
        plan.requeue_after = Some(UPGRADE_POLL);
        Some(describe_upgrade(observed.pods, config.fractioning_agent.prefix()))
    } else {
        bad_label
    };
    let wanted = match (fault, condition::report(gpu_node, observed.agent_is_ready)) {
        (Some(fault), _) => fault.into_condition(NODE_READY, &[], now),
        (None, Some(report)) => {
            match gpu_node.and_then(condition::cordon).filter(|_| report.status == "True") {
                Some(cordon) => cordon.into_condition(NODE_READY, &[], now),
                None => report.clone(),
            }
        }
        (None, None) => match grace_left(observed) {
            Some(left) => return Plan { in_grace_period: true, requeue_after: Some(left), ..plan },
            None => condition::absent_agent(observed.agents).into_condition(NODE_READY, &[], now),
        },
    };
    Plan { set_condition: condition::change(node, wanted, now), ..plan }
}

/// Only a node that is Ready, and whose agent has reported before, gets a grace period.
fn grace_left(observed: &Observed<'_>) -> Option<Duration> {
    let has_reported = observed.gpu_node.is_some_and(|gpu_node| gpu_node.status.is_some());
    AGENT_GRACE
        .checked_sub(observed.agent_absent_for)
        .filter(|_| has_reported && condition::is_true(observed.node))
}

/// The upgrade deletes only pods that ask for `nvidia.com/gpu`, which fractional pods do not.
fn describe_upgrade(pods: &[PodOutline], prefix: &str) -> Verdict {
    let names: Vec<_> = pods
        .iter()
        .filter(|pod| !pod.has_ended() && pod.fractional_containers(prefix).next().is_some())
        .map(|pod| format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any()))
        .collect();
    Reason::DriverUpgrading.because(if names.is_empty() {
        "the driver is being upgraded; the daemons come back when that is done".into()
    } else {
        format!(
            "the driver cannot be upgraded while these pods hold it: {}; delete them, or enable drain in the \
             GPU Operator's upgrade policy",
            first_few(names.iter())
        )
    })
}

#[cfg(test)]
mod tests;
