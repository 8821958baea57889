//! What must be true of a node that has been left alone, with everything working again.

use aliquot_crds::gpu_node::Response;
use aliquot_model::Report;

use super::status::sizes_in;
use crate::node::{Kind, MEMORY, Node, Pod, Sizes};

/// Describes the first thing that the agent has yet to do.
pub(crate) fn unfinished(node: &Node, report: Option<&Report>) -> Option<String> {
    let Some(report) = report.filter(|report| report.conditions[0].1.reason.is_good()) else {
        return Some("the agent is not ready".into());
    };
    let healthy = report.status.gpus.iter().filter(|gpu| gpu.problem.is_none());
    if healthy.count() != node.gpus.len() {
        return Some("a GPU that works is not shown as healthy".into());
    }
    node.pods
        .iter()
        .find_map(|pod| Some(format!("pod {} {}", pod.id.pod_uid, unfinished_in(node, pod, report)?)))
}

fn unfinished_in(node: &Node, pod: &Pod, report: &Report) -> Option<&'static str> {
    let shown = report.status.grants.iter().find(|grant| grant.pod_uid == pod.id.pod_uid);
    if !pod.is_in_api {
        return (shown.is_some() || pod.grant().is_some()).then_some("has gone, and still has a grant");
    }
    let is_unenforced = pod.container.as_ref().is_some_and(|container| {
        let is_older =
            node.record.older_containers.as_ref().is_some_and(|older| older.contains(&container.id));
        container.kind == Kind::Unenforced && pod.sandbox.is_some() && !is_older
    });
    if is_unenforced && node.settings.retroactive_enforcement == Response::Enforce {
        return Some("runs without its limit");
    }
    let (container, folder) = pod.held()?;
    let is_wanted = |asked| {
        folder.sizes == asked || (asked.request > folder.sizes.request && !has_room(node, pod, asked))
    };
    let could_return = |gpu| {
        let on_gpu = || container.processes.iter().filter(|process| process.gpu == gpu);
        let (used, spilled) =
            on_gpu().fold((0, 0), |(used, spilled), one| (used + one.used, spilled + one.spilled));
        spilled > 0 && used + spilled <= folder.sizes.limit && node.free(gpu) > 200
    };
    [
        ((0..node.gpus.len()).any(could_return), "stays spilled although the GPU has room"),
        (shown.map(sizes_in) != Some(folder.sizes), "is not shown as its files have it"),
        (folder.grant_json.as_ref().map(Sizes::from) != Some(folder.sizes), "has a stale grant.json"),
        (!pod.annotations.as_ref().map(Sizes::from).is_none_or(is_wanted), "has not been resized"),
        (container.driver_limit.is_some_and(|limit| limit != folder.sizes.limit), "has a stale driver limit"),
        (
            pod.is_under_mps()
                && container.processes.iter().any(|process| !process.is_mps_client && process.used > 0),
            "runs on after losing MPS",
        ),
        (pod.is_under_mps() && !node.mps.is_wanted, "needs MPS, which has not been asked for"),
    ]
    .into_iter()
    .find_map(|(is_so, what)| is_so.then_some(what))
}

/// Whether a raise fits even if each neighbour has the most that it ever asked for.
fn has_room(node: &Node, pod: &Pod, asked: Sizes) -> bool {
    let most = |other: &Pod| {
        let asked = [&other.bound, &other.annotations, &other.sandbox].into_iter().flatten();
        asked.map(|fraction| fraction.request.0).fold(other.largest_request(), u64::max)
    };
    pod.gpus.iter().all(|gpu| {
        let others = node
            .pods
            .iter()
            .filter(|other| other.id != pod.id && other.is_in_api && other.gpus.contains(gpu));
        others.map(most).sum::<u64>() + asked.request <= MEMORY
    })
}
