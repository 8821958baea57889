//! Keeps this node's `GpuNode` status equal to what the agent knows. A quiet node writes nothing.

use std::{pin::pin, time::Duration};

use aliquot_crds::{
    GpuNode,
    condition::READY,
    gpu_node::{Backend, Gpu, GpuNodeStatus},
};
use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client, Resource,
    api::{Patch, PatchParams},
    runtime::{WatchStreamExt, watcher::watch_object},
};
use serde_json::json;

use super::{
    grant::Grant,
    node::{Node, Shared},
};

const WRITE_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub(super) async fn run(client: Client, name: &str, node: Shared) -> anyhow::Result<()> {
    let api = Api::<GpuNode>::all(client);
    let mut watch = pin!(watch_object(api.clone(), name).default_backoff());
    // The operator creates the object, and the watch tells when.
    let (mut stored, mut failed): (Option<GpuNode>, _) = (None, false);
    loop {
        tokio::select! {
            seen = watch.next() => match seen.context("the GpuNode watch ended")? {
                Ok(seen) => stored = seen,
                Err(error) => tracing::warn!(%error, "cannot watch the GpuNode"),
            },
            () = node.updated() => {}
            () = tokio::time::sleep(RETRY), if failed => {}
        }
        failed = false;
        let Some(GpuNode { status: current, .. }) = &stored else { continue };
        let status = describe(&node.lock(), current.as_ref(), Timestamp::now());
        if current.as_ref() != Some(&status) {
            match write(&api, name, &status).await {
                Ok(written) => stored = Some(written),
                Err(error) => {
                    tracing::warn!("cannot write the GpuNode: {error:#}");
                    failed = true;
                }
            }
        }
    }
}

async fn write(api: &Api<GpuNode>, name: &str, status: &GpuNodeStatus) -> anyhow::Result<GpuNode> {
    let patch = Patch::Apply(json!({
        "apiVersion": GpuNode::api_version(&()),
        "kind": GpuNode::kind(&()),
        "metadata": { "name": name },
        "status": status,
    }));
    let parameters = PatchParams::apply("aliquot-agent").force();
    Ok(tokio::time::timeout(WRITE_DEADLINE, api.patch_status(name, &parameters, &patch)).await??)
}

fn describe(node: &Node, previous: Option<&GpuNodeStatus>, now: Timestamp) -> GpuNodeStatus {
    let inventory = node.driver.as_ref().ok();
    let with_bookings = |gpu: &Gpu| {
        let booked = node
            .grants
            .values()
            .filter(|grant| grant.gpus.contains(&gpu.uuid))
            .map(|grant| grant.request)
            .sum();
        Gpu { booked, ..gpu.clone() }
    };
    let gpus: Vec<_> = inventory.iter().flat_map(|inventory| &inventory.gpus).map(with_bookings).collect();
    GpuNodeStatus {
        driver_version: inventory.map(|inventory| inventory.driver_version.clone()),
        backend: node.usable_driver().ok().map(|_| Backend::Guard),
        memory: gpus.iter().map(|gpu| gpu.memory).sum(),
        booked: gpus.iter().map(|gpu| gpu.booked).sum(),
        gpus,
        grants: node.grants.values().map(Grant::report).collect(),
        conditions: vec![node.readiness().into_condition(
            READY,
            previous.map_or(&[], |status| &status.conditions),
            now,
        )],
    }
}
