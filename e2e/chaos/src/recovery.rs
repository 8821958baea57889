//! Waits for Kubernetes itself after the last fault.
//!
//! After many faults its watches back off for up to two minutes, and no status of ours can be ahead of them.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::bail;
use serde_json::{Value, json};
use testbed::{Cluster, until};

use crate::{
    NODES,
    statuses::{items, list},
};

const ADMISSION_SERVICE: &str = "aliquot-admission";

/// Returns how long it took.
pub(crate) fn wait_for_kubernetes(cluster: &Cluster) -> anyhow::Result<Duration> {
    let started = Instant::now();
    run_plain_pods(cluster)?;
    eprintln!("Kubernetes runs plain pods again after {:.0?}.", started.elapsed());
    roll_out_a_deployment(cluster)?;
    until("the webhooks' Service has the operator's ready pods", || refresh_endpoints(cluster))?;
    Ok(started.elapsed())
}

fn run_plain_pods(cluster: &Cluster) -> anyhow::Result<()> {
    let plan = |node| {
        let selector = json!({ "kubernetes.io/hostname": format!("node{node}") });
        cluster.pod(&format!("canary{node}")).spec("nodeSelector", selector)
    };
    let canaries = NODES.map(|node| until("the API server is back", || plan(node).create()));
    for canary in &canaries.into_iter().collect::<anyhow::Result<Vec<_>>>()? {
        canary.wait_until_running().or_else(|_| canary.wait_until_running())?;
    }
    Ok(())
}

/// The controller manager has watches of its own, and it writes the status of the operator's Deployment.
fn roll_out_a_deployment(cluster: &Cluster) -> anyhow::Result<()> {
    let mut deployment = testbed::workload("Deployment", &cluster.pod("canary"));
    deployment["metadata"]["namespace"] = "kube-system".into();
    until("the API server takes a Deployment", || cluster.apply(&deployment.to_string()))?;
    cluster
        .kubectl("wait deployment/canary --namespace=kube-system --for=condition=Available --timeout=3m")?;
    cluster.kubectl("delete deployment/canary --namespace=kube-system --wait=false").map(drop)
}

/// The `EndpointSlice` controller doubles its wait after each failure, up to 1000 s, and the Service meanwhile leads
/// to pods that have gone. Any edit of the Service makes the controller try again at once.
fn refresh_endpoints(cluster: &Cluster) -> anyhow::Result<()> {
    let select = |kind, label| items(cluster, &format!("{kind} --namespace=aliquot --selector={label}"));
    let pods = select("pods", "app.kubernetes.io/name=aliquot-operator".into())?;
    let slices = select("endpointslices", format!("kubernetes.io/service-name={ADMISSION_SERVICE}"))?;
    let ready: BTreeSet<_> = pods
        .iter()
        .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null() && is_ready(pod))
        .filter_map(|pod| pod["status"]["podIP"].as_str())
        .collect();
    let served: BTreeSet<_> = slices
        .iter()
        .flat_map(|slice| list(&slice["endpoints"]))
        .filter(|endpoint| endpoint["conditions"]["ready"] == true)
        .filter_map(|endpoint| endpoint["addresses"][0].as_str())
        .collect();
    if served == ready {
        return Ok(());
    }
    let edit = format!("retry={}", fastrand::u32(..));
    cluster
        .kubectl(&format!("annotate service {ADMISSION_SERVICE} --namespace=aliquot --overwrite {edit}"))?;
    bail!("it has {served:?}, and the ready pods are {ready:?}")
}

fn is_ready(pod: &Value) -> bool {
    list(&pod["status"]["conditions"])
        .iter()
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
