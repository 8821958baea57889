//! The node's pods as the API server has them. NRI knows neither a pod's priority nor edits to its annotations.

use std::{collections::BTreeMap, mem, pin::pin};

use aliquot_crds::{Annotations, Fraction};
use futures::StreamExt;
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{
    Api, Client, ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};

use super::{
    Agent,
    node::{Departure, Node},
};
use crate::backoff;

/// Small pages keep the agent's peak memory low.
const PAGE: u32 = 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct PodView {
    pub(super) priority: i32,
    pub(super) ended: bool,
    /// When the grace period ends, if the pod is being deleted.
    pub(super) killed_at: Option<Timestamp>,
    /// What each container's annotations ask for now, if they are valid.
    pub(super) fractions: BTreeMap<String, Fraction>,
}

pub(super) async fn run(agent: &Agent, client: Client) -> anyhow::Result<()> {
    let on_this_node = watcher::Config::default()
        .fields(&format!("spec.nodeName={}", agent.options.node_name))
        .page_size(PAGE);
    let mut events =
        pin!(watcher::watcher(Api::<Pod>::all(client), on_this_node).backoff(backoff::for_watches()));
    let entry = |pod: &Pod| (pod.uid().unwrap_or_default(), view(pod, &agent.options.annotation_prefix));
    let mut listed = BTreeMap::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(pod)) => listed.extend([entry(&pod)]),
            Ok(Event::InitDone) => agent.node.update(|node| {
                forget(node, |uid| !listed.contains_key(uid));
                (node.pods, node.pods_are_listed) = (mem::take(&mut listed), true);
            }),
            Ok(Event::Apply(pod)) => agent.node.update_if(|node| {
                let (uid, view) = entry(&pod);
                node.pods.insert(uid, view.clone()) != Some(view)
            }),
            Ok(Event::Delete(pod)) => {
                agent.node.update(|node| forget(node, |uid| pod.uid().as_ref() == Some(uid)));
            }
            Err(error) => tracing::warn!(%error, "cannot watch the node's pods"),
        }
    }
    anyhow::bail!("the pod watch ended")
}

fn forget(node: &mut Node, is_gone: impl Fn(&String) -> bool) {
    for (uid, _) in node.pods.extract_if(.., |uid, _| is_gone(uid)) {
        let tenants = node.tenants.values_mut().filter(|tenant| tenant.key.pod_uid == uid);
        for tenant in tenants.filter(|tenant| tenant.sharing.departure == Departure::Staying) {
            tenant.sharing.departure = Departure::Forced;
        }
    }
}

fn view(pod: &Pod, prefix: &str) -> PodView {
    let annotations = Annotations::new(prefix, pod.annotations());
    let valid = |container: &str| Some((container.into(), annotations.fraction(container).ok()??));
    PodView {
        priority: pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0),
        ended: matches!(
            pod.status.as_ref().and_then(|status| status.phase.as_deref()),
            Some("Succeeded" | "Failed")
        ),
        killed_at: pod.metadata.deletion_timestamp.as_ref().map(|time| time.0),
        fractions: annotations.fractional_containers().into_iter().filter_map(valid).collect(),
    }
}
