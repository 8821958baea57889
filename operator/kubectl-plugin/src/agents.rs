//! Live figures, from each node's agent: for one namespace through the operator, or through the API server's proxy.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use aliquot_crds::{
    GpuUsageReview,
    usage::{self, Answers, GpuUsageReviewSpec, LATE, NO_AGENT, NodeUsage},
};
use anyhow::Context;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
    core::Request,
};
use tokio::time::{Instant, timeout_at};

use crate::cluster::{self, Cluster, explain};

pub(crate) const USUAL_NAMESPACE: &str = "aliquot";
const AT_ONCE: usize = 64;

/// The figures of the chosen namespace alone, which its viewers may have.
pub(crate) async fn review(cluster: &Cluster) -> anyhow::Result<Answers> {
    let (review, dry_run) = (
        GpuUsageReview::new("top", GpuUsageReviewSpec { nodes: None }),
        PostParams { dry_run: true, field_manager: None },
    );
    let answer = cluster.here().create(&dry_run, &review).await.map_err(explain)?;
    answer.spec.nodes.context("the operator did not answer, or its admission is off")
}

/// Aliquot's own pods with this label, wherever it is installed.
pub(crate) async fn own_pods(cluster: &Cluster, label: &str) -> anyhow::Result<Vec<Pod>> {
    let selection = ListParams::default().labels(label).match_any();
    match cluster::list(&cluster.everywhere(), selection.clone()).await {
        Ok(pods) => Ok(pods),
        Err(_) => cluster::list(&Api::namespaced(cluster.client.clone(), USUAL_NAMESPACE), selection).await,
    }
}

pub(crate) async fn operators(cluster: &Cluster) -> anyhow::Result<Vec<Pod>> {
    own_pods(cluster, "app.kubernetes.io/name=aliquot-operator").await
}

pub(crate) async fn find(cluster: &Cluster) -> anyhow::Result<Vec<Pod>> {
    own_pods(cluster, "app.kubernetes.io/name=aliquot-agent").await
}

/// Asks the agents of these nodes, all within `timeout`.
pub(crate) async fn ask(
    cluster: &Cluster,
    agents: anyhow::Result<Vec<Pod>>,
    nodes: BTreeSet<String>,
    timeout: Duration,
) -> Answers {
    let agents = match agents {
        Ok(agents) => agents,
        Err(error) => return nodes.into_iter().map(|node| (node, Err(error.to_string()))).collect(),
    };
    let running = agents.iter().filter(|agent| agent.metadata.deletion_timestamp.is_none());
    let by_node: BTreeMap<_, _> =
        running.filter_map(|agent| Some((agent.spec.as_ref()?.node_name.as_ref()?, agent))).collect();
    let deadline = Instant::now() + timeout;
    let answer = async |node: String| {
        let late = || Err(LATE.into());
        let answer = match by_node.get(&node) {
            None => Err(NO_AGENT.into()),
            Some(_) if Instant::now() >= deadline => late(),
            Some(agent) => timeout_at(deadline, ask_one(cluster, agent)).await.unwrap_or_else(|_| late()),
        };
        (node, answer)
    };
    stream::iter(nodes).map(answer).buffer_unordered(AT_ONCE).collect().await
}

async fn ask_one(cluster: &Cluster, agent: &Pod) -> Result<NodeUsage, String> {
    let mut ports =
        agent.spec.iter().flat_map(|spec| &spec.containers).flat_map(|c| c.ports.iter().flatten());
    let port = ports
        .find(|port| port.name.as_deref() == Some(usage::PORT_NAME))
        .ok_or("its agent is too old to tell")?;
    let pods = Request::new(format!("/api/v1/namespaces/{}/pods", agent.namespace().unwrap_or_default()));
    let target = format!("{}:{}", agent.name_any(), port.container_port);
    let request =
        pods.get_subresource(&format!("proxy{}", usage::PATH), &target).map_err(|error| error.to_string())?;
    cluster.client.request(request).await.map_err(|error| match error {
        // Its message names the pod, and would differ for each node.
        kube::Error::Api(status) if status.code == 403 => {
            "a permission is missing: get on pods/proxy in Aliquot's namespace".into()
        }
        error => format!("its agent cannot be reached: {}", explain(error)),
    })
}

/// One sentence for each reason why figures are missing.
pub(crate) fn gaps(answers: &Answers) -> Vec<String> {
    let mut nodes_by_reason = BTreeMap::<_, Vec<_>>::new();
    for (node, answer) in answers {
        if let Some(reason) = answer.as_ref().map_or_else(Some, |usage| usage.nvml_error.as_ref()) {
            nodes_by_reason.entry(reason).or_default().push(node);
        }
    }
    let sentence = |(reason, nodes): (_, Vec<_>)| {
        format!("No live figures from {}: {reason}", aliquot_crds::condition::first_few(nodes.iter()))
    };
    nodes_by_reason.into_iter().map(sentence).collect()
}
