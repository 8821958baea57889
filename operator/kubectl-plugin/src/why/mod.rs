//! `why`: the first step on a pod's way at which it is stuck.

mod placement;

use std::fmt::Display;

use aliquot_crds::{
    Annotations, GpuFraction, Reason,
    annotations::LIMIT,
    condition::{self, GRANTED, READY},
};
use k8s_openapi::{
    api::core::v1::{Event, Pod},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;

use crate::{
    cluster::{self, Cluster},
    screen::{self, Format},
};

const KAI: &str = "kai-scheduler";
const DOCTOR: &str = "run `kubectl aliquot doctor`";
const RAISE_LIMIT: &str = "raise the limit with `kubectl aliquot resize --limit`";

/// The reasons for which a `GpuFraction` is not Ready, and the step at which each leaves the pod.
const STAGES: [(Reason, &str); 4] = [
    (Reason::GateClosed, "gate"),
    (Reason::CreationRefused, "creation"),
    (Reason::WaitingForContainer, "creation"),
    (Reason::NotEnforced, "cap"),
];

/// The Events that explain a failing program, each with its step and what to do.
const TROUBLES: [(Reason, &str, &str); 5] = [
    (Reason::GpuMemoryEvicted, "eviction", "raise the request with `kubectl aliquot resize --request`"),
    (Reason::GpuMemoryLimitReached, "cap", RAISE_LIMIT),
    (Reason::GpuMemoryLimitTooSmall, "cap", RAISE_LIMIT),
    (Reason::GpuMemoryOverLimit, "cap", "use a program that is linked to glibc, or raise the limit"),
    (Reason::MpsLost, "MPS", "see `kubectl aliquot status` for the state of MPS on its node"),
];

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Finding {
    /// `None` if all is well.
    stuck_at: Option<&'static str>,
    what: String,
    next: Option<String>,
}

fn stuck(at: &'static str, what: impl Display, next: impl Display) -> Finding {
    Finding { stuck_at: Some(at), what: what.to_string(), next: Some(next.to_string()) }
}

/// Aliquot's messages say what happened, and after the last semicolon what to do.
fn stuck_with(at: &'static str, message: &str, otherwise: &str) -> Finding {
    let (what, next) = message.rsplit_once("; ").unwrap_or((message, otherwise));
    stuck(at, what, next)
}

pub(crate) async fn run(cluster: &Cluster, name: &str, format: Option<Format>) -> anyhow::Result<()> {
    let pod: Pod = cluster::get(&cluster.here(), name.trim_start_matches("pod/")).await?;
    let finding = examine(cluster, &pod).await?;
    screen::show(format, &finding, |_| {
        let mut lines = vec![screen::paragraph("Stuck at: ", finding.stuck_at.unwrap_or("nothing"))];
        lines.push(screen::paragraph("Because:  ", &finding.what));
        lines.extend(finding.next.iter().map(|next| screen::paragraph("Next:     ", next)));
        lines.join("\n")
    })
}

async fn examine(cluster: &Cluster, pod: &Pod) -> anyhow::Result<Finding> {
    let (prefix, spec) = (cluster.annotation_prefix().await, pod.spec.clone().unwrap_or_default());
    let annotations = Annotations::new(&prefix, pod.annotations());
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let names: Vec<_> = containers.map(|container| container.name.as_str()).collect();
    if let Some(error) = annotations.errors(&names).first() {
        return Ok(stuck_with(
            "annotation",
            &error.to_string(),
            "correct it with `kubectl annotate --overwrite`",
        ));
    }
    if !annotations.asks_for_fraction() {
        let key = annotations.key(names.first().unwrap_or(&"main"), LIMIT);
        return Ok(stuck(
            "annotation",
            "the pod asks for no GPU fraction",
            format_args!("create it with the annotation {key}: 8Gi"),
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
            format_args!("create the pod again with schedulerName: {KAI}"),
        ));
    }
    if spec.node_name.is_none() {
        return Ok(placement::examine(cluster, pod, annotations).await);
    }

    let fraction = cluster.here::<GpuFraction>().get_opt(&pod.name_any()).await.map_err(cluster::explain)?;
    let Some(status) = fraction.and_then(|fraction| fraction.status) else {
        return Ok(stuck("operator", "the pod has no GpuFraction", DOCTOR));
    };
    let its_own = format!("involvedObject.uid={},source=aliquot-agent", pod.uid().unwrap_or_default());
    let events = cluster::list::<Event>(&cluster.here(), ListParams::default().fields(&its_own)).await?;
    Ok(on_its_node(&status.conditions, events))
}

fn on_its_node(conditions: &[Condition], events: Vec<Event>) -> Finding {
    let Some(ready) = condition::find(conditions, READY) else {
        return stuck("operator", "the pod's GpuFraction has no condition", DOCTOR);
    };
    let stage = STAGES.into_iter().find(|(reason, _)| ready.reason == reason.to_string());
    let not_granted = condition::find(conditions, GRANTED).filter(|granted| granted.status == "False");
    match (stage, latest_trouble(events), not_granted) {
        // A container that keeps exiting is waiting too, and what it was told says more.
        (None | Some((Reason::WaitingForContainer, _)), Some(trouble), _) => trouble,
        (Some((_, at)), ..) => stuck_with(at, &ready.message, "see `kubectl describe pod`"),
        (None, None, Some(granted)) => {
            stuck_with("grant", &granted.message, "wait, or see `kubectl aliquot status`")
        }
        (None, None, None) => Finding { stuck_at: None, what: ready.message.clone(), next: None },
    }
}

/// A resize is the answer to all that came before it.
fn latest_trouble(mut events: Vec<Event>) -> Option<Finding> {
    events.sort_by_key(|event| event.resource_version().and_then(|version| version.parse::<u64>().ok()));
    let is = |event: &Event, reason: Reason| event.reason == Some(reason.to_string());
    events.iter().rev().take_while(|event| !is(event, Reason::GpuMemoryResized)).find_map(|event| {
        let (_, at, next) = TROUBLES.into_iter().find(|(reason, ..)| is(event, *reason))?;
        let message = event.message.as_deref().unwrap_or_default();
        Some(stuck(at, message.split_once("; ").map_or(message, |(what, _)| what), next))
    })
}
