//! Takes this node's settings from its `GpuNode`, and keeps the status equal to the model's report. A quiet node
//! writes nothing.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use aliquot_crds::{GpuNode, cordon::Cordons, decode::Decoded, gpu_node::GpuNodeStatus};
use aliquot_model::{Observation, Report};
use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams, TypeMeta},
    core::PartialObjectMeta,
    runtime::{WatchStreamExt, watcher::watch_object},
};
use serde::Serialize;

use crate::{agent::shared::Agent, backoff};

const WRITE_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
/// Changes within this time share one write. Each write holds every grant, so it is costly for the API server.
const DEBOUNCE: Duration = Duration::from_millis(200);

/// What the API server has.
struct Stored {
    generation: Option<i64>,
    status: Option<GpuNodeStatus>,
}

pub(in crate::agent) async fn run(agent: &Agent, client: Client) -> anyhow::Result<()> {
    let (name, mut news) = (&agent.options.node_name, agent.news.subscribe());
    let mut watch = pin!(watch_object(Api::all(client.clone()), name).backoff(backoff::for_watches()));
    let api = Api::all(client);
    // The operator creates the object, and the watch tells when.
    let (mut stored, mut has_failed) = (None, false);
    loop {
        let debounced_news = async {
            _ = news.changed().await;
            tokio::time::sleep(DEBOUNCE).await;
            news.mark_unchanged();
        };
        tokio::select! {
            seen = watch.next() => match seen.context("the GpuNode watch ended")? {
                Ok(seen) => stored = seen.map(|seen| take_settings(agent, seen)),
                Err(error) => tracing::warn!(%error, "cannot watch the GpuNode"),
            },
            () = debounced_news => {}
            () = tokio::time::sleep(RETRY), if has_failed => {}
        }
        has_failed = false;
        let Some(stored) = &mut stored else { continue };
        let status = with_conditions(agent.with_model(|model, _| model.report()), stored);
        if stored.status.as_ref() != Some(&status) {
            match write(&api, name, &status).await {
                Ok(()) => stored.status = Some(status),
                Err(error) => {
                    tracing::warn!("cannot write the GpuNode: {error:#}");
                    has_failed = true;
                }
            }
        }
    }
}

fn take_settings(agent: &Agent, Decoded(seen): Decoded<GpuNode>) -> Stored {
    match seen {
        Ok(seen) => {
            agent.observe([
                Observation::Settings { installation: seen.uid().unwrap_or_default(), spec: seen.spec },
                Observation::Cordons(Cordons::read(seen.annotations())),
            ]);
            Stored { generation: seen.metadata.generation, status: seen.status }
        }
        // The last settings stay in force. If the fault is in the status, the next write mends it.
        Err(unreadable) => {
            tracing::warn!("the GpuNode {unreadable}");
            Stored { generation: None, status: None }
        }
    }
}

fn with_conditions(Report { mut status, conditions }: Report, stored: &Stored) -> GpuNodeStatus {
    let (previous, now) =
        (stored.status.as_ref().map_or(&[][..], |status| &status.conditions), Timestamp::now());
    for (type_, verdict) in conditions {
        let mut condition = verdict.into_condition(type_, previous, now);
        condition.observed_generation = stored.generation;
        status.conditions.push(condition);
    }
    status
}

async fn write(
    api: &Api<PartialObjectMeta<GpuNode>>,
    name: &str,
    status: &GpuNodeStatus,
) -> anyhow::Result<()> {
    #[derive(Debug, Serialize)]
    struct Fields<'a> {
        #[serde(flatten)]
        kind: TypeMeta,
        metadata: BTreeMap<&'a str, &'a str>,
        status: &'a GpuNodeStatus,
    }
    let patch = Patch::Apply(Fields {
        kind: TypeMeta::resource::<GpuNode>(),
        metadata: [("name", name)].into(),
        status,
    });
    let parameters = PatchParams::apply("aliquot-agent").force();
    tokio::time::timeout(WRITE_DEADLINE, api.patch_status(name, &parameters, &patch)).await??;
    Ok(())
}
