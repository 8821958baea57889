//! `status`: each node and GPU.

use std::{collections::HashMap, time::Duration};

use aliquot_crds::{
    ComputeMode, GpuNode, GpuUuid, Mebibytes,
    condition::{GPUS_HEALTHY, READY, first_few, is_cordoned, node_fault},
    gpu_node::{Backend, Gpu, GpuNodeStatus, UnbookedContainer},
    usage::NodeUsage,
};
use anyhow::ensure;
use k8s_openapi::api::core::v1::Node;
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;

use crate::{
    agents,
    cluster::{self, Cluster},
    screen::{self, Format, bar, cell, or_dash, size},
};

/// This is short, because the command is mainly about bookings and can do without live figures.
const AGENT_TIMEOUT: Duration = Duration::from_millis(800);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Show only these nodes.
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
}

#[derive(Serialize)]
struct Status {
    nodes: Vec<NodeStatus>,
    notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeStatus {
    name: String,
    ready: bool,
    cordoned: bool,
    /// The number of GPUs that pods hold through `nvidia.com/gpu`.
    whole_gpus: u32,
    driver_version: Option<String>,
    backend: Option<Backend>,
    problems: Vec<String>,
    gpus: Vec<GpuStatus>,
    unbooked_containers: Vec<UnbookedContainer>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct GpuStatus {
    index: u32,
    uuid: GpuUuid,
    model: String,
    memory: Mebibytes,
    booked: Mebibytes,
    used: Option<Mebibytes>,
    /// The shares in force together. Time shares are weights, and may pass 100.
    compute_percent: u64,
    mode: Option<ComputeMode>,
    held_whole: bool,
    largest_fit: Mebibytes,
    /// How far the requests exceed what programs can allocate.
    shortfall: Mebibytes,
    /// Why the GPU takes no new containers.
    problem: Option<String>,
    sickness: Option<String>,
    cordon: Option<String>,
    pods: Vec<String>,
}

pub(crate) async fn run(cluster: &Cluster, options: &Options, format: Option<Format>) -> anyhow::Result<()> {
    let (gpu_node_api, node_api) = (cluster.everywhere::<GpuNode>(), cluster.everywhere::<Node>());
    let cached = || ListParams::default().match_any();
    let (gpu_nodes, nodes, agents) = tokio::join!(
        cluster::list(&gpu_node_api, cached()),
        cluster::list(&node_api, cached()),
        agents::find(cluster)
    );
    let (mut gpu_nodes, nodes) = (gpu_nodes?, nodes?);
    for name in &options.nodes {
        ensure!(
            gpu_nodes.iter().any(|node| &node.name_any() == name),
            "node {name} shares no GPU; see `kubectl get gpunodes`"
        );
    }
    gpu_nodes.retain(|node| options.nodes.is_empty() || options.nodes.contains(&node.name_any()));
    gpu_nodes.sort_by_key(ResourceExt::name_any);
    ensure!(!gpu_nodes.is_empty(), "no node shares its GPUs; run `kubectl aliquot doctor`");

    let answers =
        agents::ask(cluster, agents, gpu_nodes.iter().map(ResourceExt::name_any).collect(), AGENT_TIMEOUT)
            .await;
    let nodes: HashMap<_, _> = nodes.iter().map(|node| (node.name_any(), node)).collect();
    let describe = |gpu_node: &GpuNode| {
        let name = gpu_node.name_any();
        describe(
            gpu_node,
            nodes.get(&name).copied(),
            answers.get(&name).and_then(|answer| answer.as_ref().ok()),
        )
    };
    let status = Status { nodes: gpu_nodes.iter().map(describe).collect(), notes: agents::gaps(&answers) };
    screen::show(format, &status, |wide| {
        let nodes: Vec<_> = status.nodes.iter().map(|node| draw(node, wide)).collect();
        screen::with_notes(nodes.join("\n\n"), &status.notes)
    })
}

/// One message for each thing that is wrong with a GPU.
pub(crate) fn gpu_problems(status: &GpuNodeStatus) -> Vec<String> {
    let of_gpu = |gpu: &Gpu| {
        let sickness = gpu.sickness.as_ref().map(|sickness| &sickness.message);
        let state = if gpu.cordon.is_some() { "is cordoned" } else { "needs attention" };
        let cordon = gpu.cordon.as_ref().filter(|&cordon| Some(cordon) != sickness);
        let unavailable =
            gpu.problem.iter().map(|problem| format!("GPU {} is unavailable: {problem}", gpu.index));
        let others =
            sickness.into_iter().chain(cordon).map(|why| format!("GPU {} {state}: {why}", gpu.index));
        unavailable.chain(others).collect::<Vec<_>>()
    };
    status.gpus.iter().flat_map(of_gpu).collect()
}

fn describe(gpu_node: &GpuNode, node: Option<&Node>, usage: Option<&NodeUsage>) -> NodeStatus {
    let unreported = GpuNodeStatus::default();
    let (status, fault) = (gpu_node.status.as_ref().unwrap_or(&unreported), node.and_then(node_fault));
    let warnings = status.conditions.iter().filter(|c| c.status == "False" && c.type_ != READY);
    let failed_gpus = gpu_problems(status);
    // The condition sums up the failed GPUs, which get a line each.
    let warnings = warnings.filter(|c| c.type_ != GPUS_HEALTHY || failed_gpus.is_empty());
    let warnings = warnings.map(|c| format!("{}: {}", c.reason, c.message));
    let cordoned = node.is_some_and(is_cordoned);
    let under_mps = status.grants.iter().any(|grant| grant.mode == ComputeMode::SmSharing);
    let gpu = |gpu: &Gpu| {
        let shares = status
            .grants_on(gpu)
            .filter_map(|grant| grant.share)
            .map(|share| u64::from(share.ten_thousandths()));
        GpuStatus {
            index: gpu.index,
            uuid: gpu.uuid.clone(),
            model: gpu.model.clone(),
            memory: gpu.memory,
            booked: gpu.offer.map_or(gpu.booked, |offer| offer.booked),
            used: usage.and_then(|usage| usage.gpus.iter().find(|used| used.uuid == gpu.uuid)?.used),
            compute_percent: (shares.sum::<u64>() + 50) / 100,
            mode: status.mode_of(gpu),
            held_whole: status.is_held_whole(gpu),
            largest_fit: if fault.is_none() && !cordoned { status.largest_fit(gpu) } else { Mebibytes(0) },
            shortfall: gpu.shortfall(under_mps),
            problem: gpu.problem.clone(),
            sickness: gpu.sickness.as_ref().map(|sickness| sickness.message.clone()),
            cordon: gpu.cordon.clone(),
            pods: status.grants_on(gpu).map(|grant| format!("{}/{}", grant.namespace, grant.pod)).collect(),
        }
    };
    NodeStatus {
        name: gpu_node.name_any(),
        ready: fault.is_none(),
        cordoned,
        whole_gpus: status.whole_gpus.unwrap_or(0),
        driver_version: status.driver_version.clone(),
        backend: status.backend,
        gpus: status.gpus.iter().map(gpu).collect(),
        problems: fault.into_iter().chain(failed_gpus.iter().cloned()).chain(warnings).collect(),
        unbooked_containers: status.unbooked_containers.clone(),
    }
}

fn draw(node: &NodeStatus, wide: bool) -> String {
    let mut facts = vec![if node.ready { "Ready" } else { "NOT READY" }.to_owned()];
    facts.extend(node.cordoned.then(|| "cordoned".into()));
    facts.extend(
        (node.whole_gpus > 0).then(|| format!("{} of {} GPUs held whole", node.whole_gpus, node.gpus.len())),
    );
    facts.extend(node.driver_version.iter().map(|version| format!("driver {version}")));
    facts.extend(node.backend.map(|backend| format!("{backend:?} back end")));
    let mut lines = vec![screen::paragraph("", &format!("{}: {}", node.name, facts.join(", ")))];
    lines.extend(node.problems.iter().map(|problem| screen::paragraph("  ! ", problem)));
    for gpu in &node.gpus {
        let on_gpu = node.unbooked_containers.iter().filter(|holder| holder.gpu == gpu.uuid);
        let names: Vec<_> = on_gpu
            .map(|holder| format!("{}/{} ({})", holder.namespace, holder.pod, holder.container))
            .collect();
        if !names.is_empty() {
            let names = if wide { names.join(", ") } else { first_few(names.iter()) };
            lines.push(screen::paragraph(
                "  ! ",
                &format!("GPU {} is used without a booking by {names}", gpu.index),
            ));
        }
    }

    let header = ["GPU", "SIZE", "MODE", "BOOKED", "USED", "COMPUTE", "FITS", "MODEL", "UUID", "PODS"];
    let columns = if wide { header.len() } else { 7 };
    let row = |gpu: &GpuStatus| {
        let cells = [
            cell(gpu.index),
            cell(size(gpu.memory)),
            if gpu.held_whole { cell("whole") } else { or_dash(gpu.mode) },
            bar(Some(if gpu.held_whole { gpu.memory } else { gpu.booked }.0), gpu.memory.0),
            bar(gpu.used.map(|used| used.0), gpu.memory.0),
            bar(Some(gpu.compute_percent), 100),
            cell(size(gpu.largest_fit)),
            cell(&gpu.model),
            cell(&gpu.uuid),
            cell(gpu.pods.join(",")),
        ];
        cells[..columns].to_vec()
    };
    lines.extend(
        (!node.gpus.is_empty()).then(|| screen::table(2, &header[..columns], node.gpus.iter().map(row))),
    );
    lines.join("\n")
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// A node for tests, with two GPUs of 80Gi. The first is booked in full, and the second is empty and lost.
    pub(crate) fn node_with_a_lost_gpu() -> (Node, GpuNode) {
        use serde_json::{from_value, json};

        let gpu = |index: u32, booked: &str, problem: Option<&str>| {
            json!({
                "uuid": format!("GPU-{index}"), "index": index, "model": "H100",
                "memory": "80Gi", "allocatable": "81440Mi", "booked": booked, "problem": problem,
            })
        };
        let status = json!({
            "memory": "160Gi",
            "booked": "80Gi",
            "gpus": [gpu(0, "80Gi", None), gpu(1, "0", Some("it has fallen off the bus; reboot the node"))],
            "unbookedContainers": [{ "namespace": "team", "pod": "hog", "container": "main", "gpu": "GPU-0" }],
        });
        let metadata = json!({ "name": "node1", "labels": { "nvidia.com/gpu.memory": "81920" } });
        let conditions = json!([{ "type": aliquot_crds::condition::NODE_READY, "status": "True" }]);
        (
            from_value(json!({ "metadata": metadata, "status": { "conditions": conditions } })).unwrap(),
            from_value(json!({ "metadata": metadata, "spec": {}, "status": status })).unwrap(),
        )
    }

    #[test]
    fn a_whole_gpu_and_a_cordon_leave_no_room() {
        let (mut node, mut gpu_node) = node_with_a_lost_gpu();
        let status = gpu_node.status.as_mut().unwrap();
        (status.gpus[0].booked, status.gpus[1].problem, status.whole_gpus) = (Mebibytes(0), None, Some(1));
        status.unbooked_containers[0].gpu = status.gpus[1].uuid.clone();
        let fits =
            |status: &NodeStatus| status.gpus.iter().map(|gpu| size(gpu.largest_fit)).collect::<Vec<_>>();
        let status = describe(&gpu_node, Some(&node), None);
        assert_eq!(fits(&status), ["80Gi", "0"]);
        assert!(draw(&status, false).starts_with("node1: Ready, 1 of 2 GPUs held whole"));

        node.spec.get_or_insert_default().unschedulable = Some(true);
        let status = describe(&gpu_node, Some(&node), None);
        assert_eq!(fits(&status), ["0", "0"]);
        assert!(draw(&status, false).starts_with("node1: Ready, cordoned"));
    }

    #[test]
    fn a_failed_gpu_and_a_container_without_a_booking_are_named() {
        let (node, gpu_node) = node_with_a_lost_gpu();
        let status = describe(&gpu_node, Some(&node), None);
        let text = draw(&status, false);
        assert!(text.contains("! GPU 1 is unavailable: it has fallen off the bus"), "{text}");
        assert!(text.contains("! GPU 0 is used without a booking by team/hog (main)"), "{text}");
        let data = serde_json::json!(status);
        assert_eq!(data["unbookedContainers"][0]["pod"], "hog");
        assert_eq!([&data["gpus"][0]["shortfall"], &data["gpus"][1]["largestFit"]], ["480Mi", "0"]);
    }
}
