//! Watches the node's pods. NRI knows neither a pod's priority nor edits to its annotations.

use std::{collections::BTreeMap, mem, pin::pin, time::Duration};

use aliquot_crds::{
    Annotations,
    annotations::GPU_GROUP_LABEL,
    decode::Decoded,
    dra::{EXTENDED_RESOURCE, claim_names, extended_claim},
};
use aliquot_host::processes::time_since_boot;
use aliquot_model::Observation;
use futures::StreamExt;
use k8s_openapi::{
    api::core::v1::{Container, Pod},
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};

use crate::{agent::shared::Agent, backoff};

/// Small pages keep the agent's peak memory low.
const PAGE: u32 = 20;

pub(in crate::agent) async fn run(agent: &Agent, client: Client) -> anyhow::Result<()> {
    let on_this_node = watcher::Config::default()
        .fields(&format!("spec.nodeName={}", agent.options.node_name))
        .page_size(PAGE);
    let mut events = pin!(
        watcher::watcher(Api::<Decoded<Pod>>::all(client), on_this_node).backoff(backoff::for_watches())
    );
    let uid = |pod: &Decoded<Pod>| pod.uid().unwrap_or_default();
    let view = |Decoded(pod): &Decoded<Pod>| match pod {
        Ok(pod) => view(pod, &agent.options.annotation_prefix),
        // The pod still exists, so its grants stay as they are.
        Err(unreadable) => {
            tracing::warn!("the pod {unreadable}");
            aliquot_model::Pod { is_unreadable: true, ..aliquot_model::Pod::default() }
        }
    };
    let mut listed = BTreeMap::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(pod)) => _ = listed.insert(uid(&pod), view(&pod)),
            Ok(Event::InitDone) => agent.observe([Observation::Pods(mem::take(&mut listed))]),
            Ok(Event::Apply(pod)) => agent.observe([Observation::Pod(uid(&pod), Some(view(&pod)))]),
            Ok(Event::Delete(pod)) => agent.observe([Observation::Pod(uid(&pod), None)]),
            Err(error) => tracing::warn!(%error, "cannot watch the node's pods"),
        }
    }
    anyhow::bail!("the pod watch ended")
}

fn view(pod: &Pod, prefix: &str) -> aliquot_model::Pod {
    let annotations = Annotations::new(prefix, pod.annotations());
    let valid = |container: &str| Some((container.into(), annotations.fraction(container).ok()??));
    let init = || pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    let all = init().chain(pod.spec.iter().flat_map(|spec| &spec.containers));
    let is_sidecar = |container: &Container| container.restart_policy.as_deref() == Some("Always");
    let name = |container: &Container| container.name.clone();
    let since_boot = |time: Timestamp| {
        time_since_boot() + Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default()
    };
    let is_admitted_by_kubelet =
        pod.status.as_ref().is_some_and(|status| status.container_statuses.is_some());
    aliquot_model::Pod {
        is_unreadable: false,
        priority: pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0),
        workload: workload(pod),
        has_ended: matches!(
            pod.status.as_ref().and_then(|status| status.phase.as_deref()),
            Some("Succeeded" | "Failed")
        ),
        killed_at: pod.metadata.deletion_timestamp.as_ref().map(|time| since_boot(time.0)),
        fractions: annotations.fractional_containers().into_iter().filter_map(valid).collect(),
        init_containers: init().filter(|container| !is_sidecar(container)).map(name).collect(),
        uses_device_plugin: is_admitted_by_kubelet
            && extended_claim(pod).is_none()
            && all.clone().any(|container| has_limit(container, EXTENDED_RESOURCE)),
        whole_gpus: whole_gpus(pod),
        claims: claim_names(pod).map(|name| (pod.namespace().unwrap_or_default(), name.clone())).collect(),
        device_plugin_containers: all
            .filter(|container| gets_gpu_from_kubelet(container))
            .map(name)
            .collect(),
    }
}

/// Deployments and `CronJob`s own their pods through objects that are named after them, so this needs no API call.
fn workload(pod: &Pod) -> String {
    let Some(owner) = pod.owner_references().iter().find(|owner| owner.controller == Some(true)) else {
        return format!("pod/{}", pod.name_any());
    };
    // A scheduled Job's name ends in the minutes since 1970.
    let is_schedule =
        |suffix: &str| suffix.parse().is_ok_and(|minutes: u32| (25_000_000..60_000_000).contains(&minutes));
    match (&*owner.kind, owner.name.rsplit_once('-')) {
        ("ReplicaSet", Some((name, hash)))
            if pod.labels().get("pod-template-hash").is_some_and(|own| own == hash) =>
        {
            format!("deployment/{name}")
        }
        ("Job", Some((name, suffix))) if is_schedule(suffix) => format!("cronjob/{name}"),
        (kind, _) => format!("{}/{}", kind.to_lowercase(), owner.name),
    }
}

/// KAI's reservation pods hold a GPU too, but only to keep it for fractions.
fn whole_gpus(pod: &Pod) -> u32 {
    let is_reservation = pod.labels().contains_key(GPU_GROUP_LABEL);
    let Some(spec) = pod.spec.as_ref().filter(|_| !is_reservation && extended_claim(pod).is_none()) else {
        return 0;
    };
    let count = |container: &Container| {
        container.resources.as_ref()?.limits.as_ref()?.get(EXTENDED_RESOURCE)?.0.parse::<u32>().ok()
    };
    let main = spec.containers.iter().filter_map(count).fold(0, u32::saturating_add);
    spec.init_containers.iter().flatten().filter_map(count).fold(main, u32::max)
}

fn gets_gpu_from_kubelet(container: &Container) -> bool {
    let claims = container.resources.as_ref().and_then(|resources| resources.claims.as_ref());
    has_limit(container, "nvidia.com/") || claims.is_some_and(|claims| !claims.is_empty())
}

fn has_limit(container: &Container, start_of_name: &str) -> bool {
    let mut limits = container.resources.iter().flat_map(|resources| resources.limits.iter().flatten());
    limits.any(|(name, amount)| name.starts_with(start_of_name) && amount.0 != "0")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_belongs_to_the_workload_that_its_user_wrote() {
        for (kind, name, expected) in [
            ("ReplicaSet", "chat-7c9d8f6b54", "deployment/chat"),
            ("ReplicaSet", "chat-v2", "replicaset/chat-v2"),
            ("Job", "nightly-29975040", "cronjob/nightly"),
            ("Job", "run-20261229", "job/run-20261229"),
            ("RayCluster", "tuning", "raycluster/tuning"),
            ("", "", "pod/alone"),
        ] {
            let owner = json!({ "apiVersion": "v1", "kind": kind, "name": name, "uid": "", "controller": !kind.is_empty() });
            let metadata = json!({ "name": "alone", "labels": { "pod-template-hash": "7c9d8f6b54" }, "ownerReferences": [owner] });
            assert_eq!(workload(&serde_json::from_value(json!({ "metadata": metadata })).unwrap()), expected);
        }
    }
}
