//! Takes this node's settings from its `GpuNode`, and keeps the status equal to what the agent knows.
//! A quiet node writes nothing.

use std::{pin::pin, time::Duration};

use aliquot_crds::{
    ComputeMode, GpuNode, Reason,
    condition::{MEMORY_ACCOUNTED, MPS_READY, READY, REQUESTS_FIT, Verdict},
    gpu_node::{self, Gpu, GpuNodeStatus},
};
use anyhow::Context;
use futures::StreamExt;
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{WatchStreamExt, watcher::watch_object},
};
use serde_json::json;

use super::{
    Agent, audit, compute,
    grant::{Grant, GrantKey},
    node::Node,
    proof::Enforcement,
    under_mps,
};
use crate::backoff;

const WRITE_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub(super) async fn run(agent: &Agent, client: Client) -> anyhow::Result<()> {
    let (name, mut updates) = (&agent.options.node_name, agent.node.updates());
    let api = Api::<GpuNode>::all(client);
    let mut watch = pin!(watch_object(api.clone(), name).backoff(backoff::for_watches()));
    // The operator creates the object, and the watch tells when.
    let (mut stored, mut failed): (Option<GpuNode>, _) = (None, false);
    // Of the settings in force. The answer to a write may already show later ones.
    let mut generation = None;
    loop {
        tokio::select! {
            seen = watch.next() => match seen.context("the GpuNode watch ended")? {
                Ok(seen) => {
                    if let Some(seen) = &seen {
                        agent.node.update(|node| take_settings(node, seen));
                        generation = seen.metadata.generation;
                    }
                    stored = seen;
                }
                Err(error) => tracing::warn!(%error, "cannot watch the GpuNode"),
            },
            () = updates.next() => {}
            () = tokio::time::sleep(RETRY), if failed => {}
        }
        failed = false;
        let Some(GpuNode { status: current, .. }) = &stored else { continue };
        let mut status = describe(&mut agent.node.lock(), current.as_ref(), Timestamp::now());
        for condition in &mut status.conditions {
            condition.observed_generation = generation;
        }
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

fn take_settings(node: &mut Node, gpu_node: &GpuNode) {
    let installation = gpu_node.uid().unwrap_or_default();
    node.amend_record(|record| {
        if record.installation != installation {
            (record.installation, record.older_containers) = (installation, None);
        }
        record.settings = Some(gpu_node.spec);
    });
    node.record_is_current = true;
}

/// A warning that the status gains is sent as an Event too.
fn describe(node: &mut Node, previous: Option<&GpuNodeStatus>, now: Timestamp) -> GpuNodeStatus {
    let inventory = node.driver.as_ref().ok();
    let with_bookings = |gpu: &Gpu| Gpu { booked: node.booked_on(&gpu.uuid), ..gpu.clone() };
    let gpus: Vec<_> = inventory.iter().flat_map(|inventory| &inventory.gpus).map(with_bookings).collect();
    let driver_version = inventory.map(|inventory| inventory.driver_version.clone());

    let accounted = || Reason::AllAccounted.because("no large amount of GPU memory is without a process");
    let warnings = [
        (REQUESTS_FIT, requests_fit(node, &gpus)),
        (MEMORY_ACCOUNTED, node.unaccounted_memory.clone().unwrap_or_else(accounted)),
    ];
    for (_, warning) in warnings.iter().filter(|(_, verdict)| !verdict.reason.is_good()) {
        node.events.on_gpu_node(&node.record.installation, warning);
    }
    let previous = previous.map_or(&[][..], |status| &status.conditions);
    let conditions = [(READY, node.readiness())]
        .into_iter()
        .chain(warnings)
        .chain([(MPS_READY, under_mps::readiness(node))]);
    GpuNodeStatus {
        driver_version,
        backend: node.enforcement().ok().map(Enforcement::backend),
        memory: gpus.iter().map(|gpu| gpu.memory).sum(),
        booked: gpus.iter().map(|gpu| gpu.booked).sum(),
        gpus,
        grants: node.grants.values().map(|grant| report(node, grant)).collect(),
        conditions: conditions.map(|(type_, verdict)| verdict.into_condition(type_, previous, now)).collect(),
    }
}

/// KAI books against a card's whole size, and holds nothing back for the driver or for MPS.
fn requests_fit(node: &Node, gpus: &[Gpu]) -> Verdict {
    let overbooked = gpus.iter().find_map(|gpu| {
        let under_mps = node.grants.values().any(|grant| grant.mode == ComputeMode::SmSharing);
        let room = gpu.room(under_mps);
        (gpu.booked > room).then(|| {
            Reason::Overbooked.because(format_args!(
                "requests on {} add up to {}, but it can give only {room}, so not all can be met at once; \
                 lower one by {}",
                gpu.uuid,
                gpu.booked,
                gpu.booked.saturating_sub(room)
            ))
        })
    });
    overbooked.unwrap_or_else(|| Reason::WithinCapacity.because("each GPU can meet all its requests at once"))
}

fn report(node: &Node, grant: &Grant) -> gpu_node::Grant {
    let Grant {
        key: GrantKey { namespace, pod, pod_uid, container },
        gpus,
        request,
        limit,
        mode,
        shortfall,
        ..
    } = grant.clone();
    let unadjusted = node.tenants.iter().find(|(_, tenant)| !tenant.adjusted && tenant.key == grant.key);
    let running = node.tenants.values().find(|tenant| tenant.adjusted && tenant.key == grant.key);
    let lost = running.filter(|tenant| tenant.has_lost_its_files).map(|_| {
        format!("the node's files of container {container} were deleted, so only the watchdog holds its new processes; restart it")
    });
    let unenforced = unadjusted.map(|(id, _)| audit::explain(node, id, &container)).or(lost);
    let lowered =
        "new allocations are held to the limit; what the container holds above it stays until it frees it";
    let remark =
        shortfall.or_else(|| grant.tolerated.filter(|_| unenforced.is_none()).map(|_| lowered.into()));
    let compute = running.map(|tenant| compute::describe(node, tenant, grant)).unwrap_or_default();
    gpu_node::Grant {
        namespace,
        pod,
        pod_uid,
        container,
        gpus,
        request,
        limit,
        mode,
        unenforced,
        note: remark,
        share: compute.share,
        sms: compute.sms,
        asked_share: grant.compute.share,
        compute_problem: compute.problem,
    }
}
