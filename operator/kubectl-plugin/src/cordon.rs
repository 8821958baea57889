//! `cordon` and `uncordon`, for one GPU.

use std::time::Duration;

use aliquot_crds::{
    GpuNode, GpuUuid,
    condition::first_few,
    cordon::{CORDON_PREFIX, RECOVERED_PREFIX},
    gpu_node::Gpu,
};
use anyhow::{Context, ensure};
use kube::api::{Patch, PatchParams};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    cluster::{self, Cluster},
    screen::{self, Format},
    target,
};

const AGENT_TIMEOUT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[group(id = "one-gpu")]
pub(crate) struct Options {
    /// The node's name.
    pub(crate) node: String,
    /// The GPU's index, as nvidia-smi shows it, or its UUID.
    gpu: String,
}

#[derive(Serialize)]
pub(crate) struct Outcome {
    node: String,
    index: u32,
    pub(crate) uuid: GpuUuid,
    cordoned: bool,
    pub(crate) notes: Vec<String>,
}

pub(crate) async fn cordon(
    cluster: &Cluster,
    options: &Options,
    format: Option<Format>,
) -> anyhow::Result<()> {
    let outcome = cordon_gpu(cluster, options).await?;
    screen::show(format, &outcome, |_| outcome.draw())
}

pub(crate) async fn cordon_gpu(cluster: &Cluster, options: &Options) -> anyhow::Result<Outcome> {
    let (_, gpu) = find(cluster, options).await?;
    let node = annotate(cluster, options, json!({ format!("{CORDON_PREFIX}{}", gpu.uuid): "true" }), |gpu| {
        gpu.cordon.is_some()
    })
    .await?;
    let for_kai = (!node.spec.dra.is_enabled()).then(|| {
        "KAI Scheduler cannot avoid a single GPU, so the whole node takes no new fractional pods until you uncordon it.".into()
    });
    Ok(Outcome {
        node: options.node.clone(),
        index: gpu.index,
        uuid: gpu.uuid,
        cordoned: true,
        notes: for_kai.into_iter().collect(),
    })
}

pub(crate) async fn uncordon(
    cluster: &Cluster,
    options: &Options,
    format: Option<Format>,
) -> anyhow::Result<()> {
    let (_, Gpu { index, uuid, sickness, problem, .. }) = find(cluster, options).await?;
    let mut changes = json!({ format!("{CORDON_PREFIX}{uuid}"): null });
    let mut notes = vec![];
    if let Some(sickness) = sickness {
        changes[format!("{RECOVERED_PREFIX}{uuid}")] = sickness.id.into();
        notes.push(format!("It now counts as well. The driver had said: {}", sickness.message));
    }
    notes.extend(problem.map(|problem| format!("It still takes no pods, because {problem}")));
    annotate(cluster, options, changes, |gpu| gpu.cordon.is_none() && gpu.sickness.is_none()).await?;
    let outcome = Outcome { node: options.node.clone(), index, uuid, cordoned: false, notes };
    screen::show(format, &outcome, |_| outcome.draw())
}

pub(crate) async fn find(
    cluster: &Cluster,
    Options { node, gpu }: &Options,
) -> anyhow::Result<(GpuNode, Gpu)> {
    target::check_name(node)?;
    let gpu_node: GpuNode = cluster::get(&cluster.everywhere(), node).await?;
    let (gpus, wanted) = (gpu_node.status.as_ref().map_or(&[][..], |status| &status.gpus), gpu.trim());
    let is_meant =
        |gpu: &&Gpu| wanted.parse() == Ok(gpu.index) || gpu.uuid.to_string().eq_ignore_ascii_case(wanted);
    // A GPU that has dropped off the driver's list keeps its old index, which another may have now.
    let mut meant = gpus.iter().filter(is_meant).cloned();
    let found = meant.next().with_context(|| {
        format!(
            "node {node} reports no GPU {wanted}; name one of: {}",
            first_few(gpus.iter().map(|gpu| gpu.index))
        )
    })?;
    ensure!(
        meant.next().is_none(),
        "two GPUs have had the index {wanted}; give the UUID from `kubectl aliquot status -o wide`"
    );
    Ok((gpu_node, found))
}

/// Changes the annotations, and waits until the node's agent has applied them.
async fn annotate(
    cluster: &Cluster,
    options: &Options,
    changes: Value,
    is_done: fn(&Gpu) -> bool,
) -> anyhow::Result<GpuNode> {
    let patch = Patch::Merge(json!({ "metadata": { "annotations": changes } }));
    cluster
        .everywhere::<GpuNode>()
        .patch(&options.node, &PatchParams::default(), &patch)
        .await
        .map_err(cluster::explain)?;
    let deadline = Instant::now() + AGENT_TIMEOUT;
    loop {
        let (node, gpu) = find(cluster, options).await?;
        if is_done(&gpu) {
            return Ok(node);
        }
        ensure!(
            Instant::now() < deadline,
            "the change is stored, but the node's agent has not applied it yet; see `kubectl aliquot status {}`",
            options.node
        );
        sleep(POLL).await;
    }
}

impl Outcome {
    pub(crate) fn draw(&self) -> String {
        let state = if self.cordoned { "cordoned" } else { "uncordoned" };
        screen::with_notes(
            screen::paragraph("", &format!("GPU {} of {} is {state}.", self.index, self.node)),
            &self.notes,
        )
    }
}
