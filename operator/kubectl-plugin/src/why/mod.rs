//! `why`: the first step on each pod's way at which it is stuck.

mod claims;
mod events;
mod placement;
mod workload;

use std::fmt::Display;

use aliquot_crds::{
    Annotations, GpuFraction, Reason,
    annotations::LIMIT,
    condition::{self, GRANTED, READY, first_few},
};
use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::{
    api::core::v1::{Event, Pod},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;

use crate::{
    cluster::{self, Cluster},
    screen::{self, Format},
    target::{Found, Target},
};

const KAI: &str = "kai-scheduler";
const PODS_AT_ONCE: usize = 16;
const DOCTOR: &str = "run `kubectl aliquot doctor`";

/// The reasons for which a `GpuFraction` is not Ready, and the step at which each leaves the pod.
const STAGES: [(Reason, &str); 5] = [
    (Reason::GpuUnavailable, "GPU"),
    (Reason::GateClosed, "gate"),
    (Reason::CreationRefused, "creation"),
    (Reason::WaitingForContainer, "creation"),
    (Reason::NotEnforced, "cap"),
];

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Finding {
    /// `None` if all is well.
    stuck_at: Option<&'static str>,
    what: String,
    next: Option<String>,
    /// What else is worth knowing: a share that was rounded down, a sick GPU, or memory that someone holds without a booking.
    also: Vec<String>,
}

fn stuck(at: &'static str, what: impl Display, next: impl Display) -> Finding {
    Finding { stuck_at: Some(at), what: what.to_string(), next: Some(next.to_string()), also: vec![] }
}

/// Takes the next step from the message, or `otherwise` if it gives none.
fn stuck_with(at: &'static str, message: &str, otherwise: &str) -> Finding {
    let (what, advice) = condition::split_advice(message);
    stuck(at, what, advice.unwrap_or(otherwise))
}

/// The answer for several pods. The first finding is repeated at the top level, so that the output has the same
/// fields as for one pod.
#[derive(Serialize)]
struct Summary<'a> {
    #[serde(flatten)]
    first: &'a Finding,
    findings: &'a [Group],
}

/// The pods that have the same finding. The list is empty if the finding is that a workload lacks pods.
#[derive(Serialize)]
struct Group {
    pods: Vec<String>,
    #[serde(flatten)]
    finding: Finding,
}

pub(crate) async fn run(cluster: &Cluster, target: &Target, format: Option<Format>) -> anyhow::Result<()> {
    let (found, prefix) = (target.find(cluster).await?, cluster.annotation_prefix().await);
    let findings = stream::iter(found.pods()).map(|pod| about_pod(cluster, &prefix, pod));
    let findings: Vec<_> = findings.buffered(PODS_AT_ONCE).try_collect().await?;
    let mut groups = vec![];
    match &found {
        Found::Pod(_) => return screen::show(format, &findings[0], |_| draw(&findings[0])),
        Found::Selected(_) => {}
        Found::Workload(workload) => {
            groups.extend(
                workload::examine(cluster, workload).await.map(|finding| Group { pods: vec![], finding }),
            );
        }
    }
    for (pod, finding) in found.pods().iter().zip(findings) {
        let namespace = pod.namespace().filter(|_| cluster.all_namespaces).map(|namespace| namespace + "/");
        let name = namespace.unwrap_or_default() + &pod.name_any();
        match groups.iter_mut().find(|group| group.finding == finding) {
            Some(group) => group.pods.push(name),
            None => groups.push(Group { pods: vec![name], finding }),
        }
    }
    groups.sort_by_key(|group| group.finding.stuck_at.is_none());
    let first =
        &groups.first().context("no pod has those labels; check the selector and the namespace")?.finding;
    screen::show(format, &Summary { first, findings: &groups }, |wide| {
        let draw_group = |Group { pods, finding }: &Group| {
            let names = if wide { pods.join(", ") } else { first_few(pods.iter()) };
            let heading = (!pods.is_empty()).then(|| screen::paragraph("Pods:     ", &names) + "\n");
            heading.unwrap_or_default() + &draw(finding)
        };
        groups.iter().map(draw_group).collect::<Vec<_>>().join("\n\n")
    })
}

fn draw(finding: &Finding) -> String {
    let mut lines = vec![screen::paragraph("Stuck at: ", finding.stuck_at.unwrap_or("nothing"))];
    lines.push(screen::paragraph("Because:  ", &finding.what));
    lines.extend(finding.next.iter().map(|next| screen::paragraph("Next:     ", next)));
    lines.extend(finding.also.iter().map(|message| screen::paragraph("Also:     ", message)));
    lines.join("\n")
}

async fn about_pod(cluster: &Cluster, prefix: &str, pod: &Pod) -> anyhow::Result<Finding> {
    let its_own = format!("involvedObject.uid={},source=aliquot-agent", pod.uid().unwrap_or_default());
    let events = cluster::list::<Event>(&cluster.beside(pod), ListParams::default().fields(&its_own)).await;
    // A user who may not list Events still gets the answers that do not need them.
    let notices = events.as_deref().map(events::notices).unwrap_or_default();
    let mut finding = examine(cluster, prefix, pod, events).await?;
    finding.also.extend(notices.into_iter().filter(|message| !message.starts_with(&finding.what)));
    Ok(finding)
}

async fn examine(
    cluster: &Cluster,
    prefix: &str,
    pod: &Pod,
    events: anyhow::Result<Vec<Event>>,
) -> anyhow::Result<Finding> {
    let spec = pod.spec.clone().unwrap_or_default();
    let annotations = Annotations::new(prefix, pod.annotations());
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let names: Vec<_> = containers.map(|container| container.name.as_str()).collect();
    if let Some(error) = annotations.errors(&names).first() {
        return Ok(stuck_with(
            "annotation",
            &error.to_string(),
            "correct it with `kubectl annotate --overwrite`",
        ));
    }
    if let Some(finding) = claims::examine(cluster, pod).await? {
        return Ok(finding);
    }
    let fraction =
        cluster.beside::<GpuFraction>(pod).get_opt(&pod.name_any()).await.map_err(cluster::explain);
    // A pod with a claim of its own has a fraction without asking by annotation.
    if !annotations.asks_for_fraction() && !matches!(fraction, Ok(Some(_))) {
        let how = if pod.owner_references().is_empty() { "create it with" } else { "give its pod template" };
        let key = annotations.key(names.first().unwrap_or(&"main"), LIMIT);
        return Ok(stuck(
            "annotation",
            "the pod asks for no GPU fraction",
            format_args!("{how} the annotation {key}: 8Gi"),
        ));
    }
    let scheduler = spec.scheduler_name.as_deref().unwrap_or_default();
    let has_whole_gpu = spec
        .containers
        .iter()
        .filter_map(|c| c.resources.as_ref()?.limits.as_ref())
        .any(|limits| limits.contains_key("nvidia.com/gpu"));
    if scheduler != KAI
        && annotations.devices().is_empty()
        && !has_whole_gpu
        && spec.resource_claims.is_none()
    {
        let what =
            format_args!("its scheduler is {scheduler}, which neither chooses a GPU for it nor books one");
        return Ok(stuck(
            "scheduler name",
            what,
            format_args!("create the pod again with schedulerName: {KAI}, or once dra.enabled works"),
        ));
    }
    let status =
        fraction?.filter(|fraction| fraction.describes(&pod.metadata)).and_then(|fraction| fraction.status);
    if spec.node_name.is_none() {
        return Ok(placement::examine(pod, &status.unwrap_or_default().conditions));
    }
    let Some(status) = status else { return Ok(stuck("operator", "the pod has no GpuFraction", DOCTOR)) };
    Ok(on_its_node(&status.conditions, &events?))
}

fn on_its_node(conditions: &[Condition], events: &[Event]) -> Finding {
    let Some(ready) = condition::find(conditions, READY) else {
        return stuck("operator", "the pod's GpuFraction has no condition", DOCTOR);
    };
    let stage = STAGES.into_iter().find(|(reason, _)| ready.reason == reason.to_string());
    let not_granted = condition::find(conditions, GRANTED).filter(|granted| granted.status == "False");
    match (stage, events::latest_trouble(events), not_granted) {
        // A container that keeps exiting counts as waiting, and its Events say why it exits.
        (None | Some((Reason::WaitingForContainer, _)), Some(trouble), _) => trouble,
        (Some((_, at)), ..) => stuck_with(at, &ready.message, "see `kubectl describe pod`"),
        (None, None, Some(granted)) => {
            stuck_with("grant", &granted.message, "wait, or see `kubectl aliquot status`")
        }
        (None, None, None) => {
            let rounded = condition::find(conditions, GRANTED)
                .filter(|granted| granted.reason == Reason::ShareRounded.to_string());
            let also = rounded.map(|rounded| rounded.message.clone()).into_iter().collect();
            Finding { stuck_at: None, what: ready.message.clone(), next: None, also }
        }
    }
}
