//! `drain`: cordons one GPU, and evicts its fractional pods.

use std::time::Duration;

use aliquot_crds::{
    Annotations, GpuUuid,
    condition::{first_few, node_fault},
};
use anyhow::ensure;
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    ResourceExt,
    api::{ListParams, PostParams},
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    cluster::{self, Cluster, explain},
    cordon, period,
    screen::{self, Format},
};

const POLL: Duration = Duration::from_millis(500);
const EVICTION_PAUSE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    gpu: cordon::Options,
    /// Also evict pods that no controller would create again.
    #[arg(long)]
    force: bool,
    /// How long to wait for the pods to go.
    #[arg(long, default_value = "5m", value_name = "TIME", value_parser = period::parse)]
    timeout: Duration,
}

#[derive(Serialize)]
struct Outcome {
    #[serde(flatten)]
    cordon: cordon::Outcome,
    pods: Vec<Eviction>,
}

#[derive(Serialize)]
struct Eviction {
    pod: String,
    /// Why it is still there.
    error: Option<String>,
}

pub(crate) async fn run(
    cluster: &Cluster,
    options: &Options,
    format: Option<Format>,
) -> anyhow::Result<bool> {
    let (deadline, mut cordon) =
        (Instant::now() + options.timeout, cordon::cordon_gpu(cluster, &options.gpu).await?);
    let (mut pods, is_for_kai) = pods_on(cluster, &options.gpu, &cordon.uuid).await?;
    let controller = |pod: &Pod| {
        pod.owner_references()
            .iter()
            .find(|owner| owner.controller == Some(true))
            .map(|owner| owner.kind.clone())
    };
    let daemons: Vec<_> =
        pods.extract_if(.., |pod| controller(pod).as_deref() == Some("DaemonSet")).collect();
    if !daemons.is_empty() {
        cordon
            .notes
            .push(format!("These pods of DaemonSets were left: {}", first_few(daemons.iter().map(name))));
    }
    let bare: Vec<_> = pods.iter().filter(|pod| controller(pod).is_none()).map(name).collect();
    ensure!(
        options.force || bare.is_empty(),
        "the GPU is cordoned, but nothing was evicted, because no controller would create these pods again: {}; give --force to evict them too",
        first_few(bare.iter())
    );
    // Otherwise KAI could put the pods' successors on the same GPU.
    while is_for_kai
        && node_fault(&cluster::get::<Node>(&cluster.everywhere(), &options.gpu.node).await?).is_none()
    {
        ensure!(
            Instant::now() < deadline,
            "the node still takes new pods, so nothing was evicted; run `kubectl aliquot doctor`"
        );
        sleep(POLL).await;
    }

    let evictions = pods
        .iter()
        .map(async |pod| Eviction { pod: name(pod), error: evict(cluster, pod, deadline).await.err() });
    let outcome = Outcome { pods: join_all(evictions).await, cordon };
    screen::show(format, &outcome, |_| {
        let lines = outcome.pods.iter().map(|Eviction { pod, error }| match error {
            None => screen::paragraph("Evicted: ", pod),
            Some(error) => screen::paragraph("Still there: ", &format!("{pod}: {error}")),
        });
        format!("{}\n\n{}", outcome.cordon.draw(), lines.collect::<Vec<_>>().join("\n"))
    })?;
    Ok(outcome.pods.iter().all(|eviction| eviction.error.is_none()))
}

/// Also returns whether the node is KAI's. A pod that KAI has just placed has no grant yet, but names its GPU.
async fn pods_on(
    cluster: &Cluster,
    options: &cordon::Options,
    uuid: &GpuUuid,
) -> anyhow::Result<(Vec<Pod>, bool)> {
    let on_node = ListParams::default()
        .fields(&format!("spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed", options.node));
    let (mut pods, prefix) =
        (cluster::list::<Pod>(&cluster.everywhere(), on_node).await?, cluster.annotation_prefix().await);
    let (node, gpu) = cordon::find(cluster, options).await?;
    let status = node.status.unwrap_or_default();
    pods.retain(|pod| {
        let devices = Annotations::new(&prefix, pod.annotations()).devices();
        status.grants_on(&gpu).any(|grant| Some(&grant.pod_uid) == pod.metadata.uid.as_ref())
            || devices.values().any(|devices| devices.contains(&uuid.to_string()))
    });
    Ok((pods, !node.spec.dra.is_enabled()))
}

/// Returns once the pod has gone. A disruption budget refuses with 429 for as long as it has no room.
async fn evict(cluster: &Cluster, pod: &Pod, deadline: Instant) -> Result<(), String> {
    let (pods, name) = (cluster.beside::<Pod>(pod), pod.name_any());
    let eviction = json!({
        "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name },
        "deleteOptions": { "preconditions": { "uid": pod.uid() } },
    });
    let mut obstacle = "its disruption budget does not allow the eviction yet".to_owned();
    let work = async {
        loop {
            match pods
                .create_subresource::<_, Value>("eviction", &name, &PostParams::default(), &eviction)
                .await
            {
                Err(kube::Error::Api(status)) if status.code == 429 => sleep(EVICTION_PAUSE).await,
                // It has gone, or another pod has its name.
                Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => break,
                answer => break drop(answer?),
            }
        }
        obstacle = "it is still stopping".into();
        while pods.get_metadata_opt(&name).await?.is_some_and(|now| now.uid() == pod.uid()) {
            sleep(POLL).await;
        }
        Ok(())
    };
    match timeout_at(deadline, work).await {
        Ok(result) => result.map_err(|error| explain(error).to_string()),
        Err(_) => Err(obstacle),
    }
}

fn name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}
