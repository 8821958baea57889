//! `resize`: edits the sizes of pods, and waits for their nodes' answers.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use aliquot_crds::{
    Annotations, GpuFraction, Mebibytes,
    annotations::{KAI_CONTAINER_KEY, KAI_KEYS, KAI_LIMIT_KEYS, LIMIT, REQUEST, portion_limit_key},
    condition::{self, GRANTED},
    config::GoDuration,
};
use anyhow::{Context, bail, ensure};
use k8s_openapi::api::{authorization::v1::SelfSubjectAccessReview, core::v1::Pod};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    cluster::{self, Cluster},
    screen::{self, Format},
    target::{Found, Target},
};

const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(override_usage = "kubectl aliquot resize TARGET [--request SIZE] [--limit SIZE]")]
#[command(group = clap::ArgGroup::new("sizes").required(true).multiple(true))]
pub(crate) struct Options {
    #[command(flatten)]
    target: Target,
    /// The memory to guarantee, such as 8Gi.
    #[arg(long, value_name = "SIZE", group = "sizes")]
    request: Option<Mebibytes>,
    /// The memory at which allocations fail.
    #[arg(long, value_name = "SIZE", group = "sizes")]
    limit: Option<Mebibytes>,
    /// The container, if the pod has several with a fraction.
    #[arg(short, long)]
    container: Option<String>,
    /// How long to wait for the node.
    #[arg(long, default_value = "15s", value_parser = GoDuration::parse)]
    timeout: Duration,
}

#[derive(Serialize)]
struct Outcome {
    container: String,
    /// Whether what is in force is what was asked for.
    granted: bool,
    request: Mebibytes,
    limit: Mebibytes,
    message: String,
    /// A pod that is not running yet has nothing to wait for.
    #[serde(skip)]
    is_running: bool,
}

/// The answer for several pods.
#[derive(Serialize)]
struct Summary {
    pods: Vec<PodOutcome>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct PodOutcome {
    pod: String,
    #[serde(flatten)]
    outcome: Option<Outcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

/// The new sizes of one container.
struct Edit<'a> {
    pod: &'a Pod,
    annotations: Annotations<'a>,
    container: &'a str,
    request: Mebibytes,
    limit: Mebibytes,
}

pub(crate) async fn run(
    cluster: &Cluster,
    options: &Options,
    format: Option<Format>,
) -> anyhow::Result<bool> {
    let (found, prefix) = (options.target.find(cluster).await?, cluster.annotation_prefix().await);
    let is_live = |pod: &&Pod| {
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        pod.metadata.deletion_timestamp.is_none() && !matches!(phase, Some("Succeeded" | "Failed"))
    };
    let is_fractional = |pod: &&Pod| Annotations::new(&prefix, pod.annotations()).asks_for_fraction();
    let pods: Vec<_> = match &found {
        Found::Pod(pod) => vec![&**pod],
        _ => found.pods().iter().filter(is_live).filter(is_fractional).collect(),
    };
    ensure!(
        !pods.is_empty(),
        "none of those pods has a GPU fraction now; for new pods, set the sizes in the pod template"
    );
    // A fault in the command stops it before any pod is changed.
    let edits =
        pods.into_iter().map(|pod| Edit::new(pod, &prefix, options)).collect::<anyhow::Result<Vec<_>>>()?;
    confirm_if_irreversible(cluster, &edits).await?;

    let mut written = vec![];
    for edit in &edits {
        written.push(edit.write(cluster).await);
    }
    let (deadline, mut outcomes) = (Instant::now() + options.timeout, vec![]);
    for (edit, written) in edits.iter().zip(written) {
        outcomes.push(
            async {
                written?;
                edit.wait(cluster, deadline).await
            }
            .await,
        );
    }
    let holds = outcomes
        .iter()
        .all(|outcome| outcome.as_ref().is_ok_and(|outcome| outcome.granted || !outcome.is_running));
    if let Found::Pod(_) = found {
        let outcome = outcomes.remove(0)?;
        return screen::show(format, &outcome, |_| outcome.draw()).map(|()| holds);
    }
    let describe = |(edit, outcome): (&Edit<'_>, anyhow::Result<_>)| PodOutcome {
        pod: edit.pod.name_any(),
        error: outcome.as_ref().err().map(|error| format!("{error:#}")),
        outcome: outcome.ok(),
    };
    let mut summary = Summary { pods: edits.iter().zip(outcomes).map(describe).collect(), notes: vec![] };
    if let Found::Workload(workload) = &found {
        summary.notes.push(format!(
            "The pod template of {} is unchanged, so new pods get the old sizes. To keep these, set {} and {} there.",
            workload.name,
            edits[0].annotations.key(edits[0].container, REQUEST),
            edits[0].annotations.key(edits[0].container, LIMIT),
        ));
    }
    screen::show(format, &summary, |_| summary.draw()).map(|()| holds)
}

/// Warns before lowering a request that this user may not raise again. At a terminal it also asks for confirmation.
async fn confirm_if_irreversible(cluster: &Cluster, edits: &[Edit<'_>]) -> anyhow::Result<()> {
    let Some(edit) = edits.iter().find(|edit| edit.frees_a_booking()) else { return Ok(()) };
    let question = serde_json::from_value(json!({ "spec": { "resourceAttributes": {
        "verb": "update", "group": "aliquot.dev", "resource": "gpufractions", "subresource": "request",
        "namespace": edit.pod.namespace(), "name": edit.pod.name_any(),
    } } }))?;
    let reviews = cluster.everywhere::<SelfSubjectAccessReview>();
    let answer = reviews.create(&PostParams::default(), &question).await.map_err(cluster::explain)?;
    if answer.status.is_some_and(|status| status.allowed) {
        return Ok(());
    }
    let warning = format!(
        "this lowers the request to {}, and you cannot undo that: to raise it again you need the ClusterRole aliquot-resize",
        edit.request
    );
    eprintln!("{}", screen::paragraph("warning: ", &warning));
    if io::stdin().is_terminal() {
        eprint!("Go on? [y/N] ");
        let reply = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(["y", "yes"].contains(&&*reply.trim().to_lowercase()), "nothing was changed");
    }
    Ok(())
}

impl<'a> Edit<'a> {
    fn new(pod: &'a Pod, prefix: &'a str, options: &'a Options) -> anyhow::Result<Self> {
        let annotations = Annotations::new(prefix, pod.annotations());
        let container = choose_container(annotations, options.container.as_deref())?;
        let current = annotations.salvage_fraction(container).0;
        let limit = options
            .limit
            .or(current.as_ref().map(|now| now.limit))
            .or(options.request)
            .context("give --limit")?;
        let request = options.request.or(current.map(|now| now.request.min(limit))).unwrap_or(limit);
        ensure!(request <= limit, "a request of {request} is above the limit of {limit}; give --limit too");
        Ok(Self { pod, annotations, container, request, limit })
    }

    /// Whether the edit lowers what KAI has booked. Under the stock scheduler a claim keeps its booking, so the edit
    /// can always be undone.
    fn frees_a_booking(&self) -> bool {
        let before = self.annotations.salvage_fraction(self.container).0;
        let is_placed = self
            .pod
            .spec
            .as_ref()
            .is_some_and(|spec| spec.node_name.is_some() && spec.resource_claims.is_none());
        is_placed && before.is_some_and(|before| self.request < before.request)
    }

    async fn write(&self, cluster: &Cluster) -> anyhow::Result<()> {
        // KAI refuses a per-container size that disagrees with its own keys, so those keys are removed.
        let of_kai = KAI_KEYS.into_iter().chain(KAI_LIMIT_KEYS).chain([KAI_CONTAINER_KEY]);
        let mut changes: Value = of_kai.map(|key| (key, Value::Null)).collect();
        changes[portion_limit_key(self.container)] = Value::Null;
        changes[self.annotations.key(self.container, REQUEST)] = json!(self.request);
        changes[self.annotations.key(self.container, LIMIT)] = json!(self.limit);
        let patch = Patch::Merge(json!({ "metadata": { "uid": self.pod.uid(), "annotations": changes } }));
        let pods = cluster.beside::<Pod>(self.pod);
        pods.patch(&self.pod.name_any(), &PatchParams::default(), &patch)
            .await
            .map(drop)
            .map_err(cluster::explain)
    }

    async fn wait(&self, cluster: &Cluster, deadline: Instant) -> anyhow::Result<Outcome> {
        let &Self { pod, container, request, limit, .. } = self;
        loop {
            let fraction: GpuFraction = cluster::get(&cluster.beside(pod), &pod.name_any()).await?;
            let own = Some(fraction).filter(|fraction| fraction.describes(&pod.metadata));
            match own.and_then(|own| outcome(own, container, (request, limit))) {
                Some(outcome) if outcome.granted || Instant::now() >= deadline => return Ok(outcome),
                Some(_) => tokio::time::sleep(POLL).await,
                None => {
                    let message = format!(
                        "The pod now asks for a request of {request} and a limit of {limit}. It is not running yet."
                    );
                    return Ok(Outcome {
                        container: container.into(),
                        granted: false,
                        request,
                        limit,
                        message,
                        is_running: false,
                    });
                }
            }
        }
    }
}

impl Outcome {
    fn draw(&self) -> String {
        let Self { container, granted, request, limit, message, is_running } = self;
        if !is_running {
            return screen::paragraph("", message);
        }
        let verdict = if *granted { "Granted" } else { "Not granted yet" };
        let sizes =
            format!("{verdict}: container {container} has a request of {request} and a limit of {limit}");
        [screen::paragraph("", &sizes), screen::paragraph("  ", message)].join("\n")
    }
}

impl Summary {
    fn draw(&self) -> String {
        let pods = self.pods.iter().map(|PodOutcome { pod, outcome, error }| {
            let failure = || screen::paragraph("error: ", error.as_deref().unwrap_or_default());
            [screen::paragraph("Pod ", pod), outcome.as_ref().map_or_else(failure, Outcome::draw)].join("\n")
        });
        screen::with_notes(pods.collect::<Vec<_>>().join("\n\n"), &self.notes)
    }
}

fn choose_container<'a>(annotations: Annotations<'a>, named: Option<&'a str>) -> anyhow::Result<&'a str> {
    let fractional: Vec<_> = annotations.fractional_containers().into_iter().collect();
    match (named, &fractional[..]) {
        (_, []) if annotations.awaits_kai() => {
            bail!("KAI has not bound the pod yet; edit its gpu-fraction annotation instead")
        }
        (_, []) => bail!("the pod has no GPU fraction to resize"),
        (None, [only]) => Ok(only),
        (Some(named), all) if all.contains(&named) => Ok(named),
        (_, all) => bail!("choose a container with -c: {}", all.join(", ")),
    }
}

/// `None` if the container has no grant.
fn outcome(fraction: GpuFraction, container: &str, asked: (Mebibytes, Mebibytes)) -> Option<Outcome> {
    let status = fraction.status?;
    let granted = status.containers.iter().find(|granted| granted.name == container)?;
    Some(Outcome {
        container: container.into(),
        granted: (granted.request, granted.limit) == asked,
        request: granted.request,
        limit: granted.limit,
        message: condition::find(&status.conditions, GRANTED)?.message.clone(),
        is_running: true,
    })
}
