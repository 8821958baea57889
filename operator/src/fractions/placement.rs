//! Whether any GPU has room for a pod that waits for KAI. Its tenant cannot list the nodes to find out.

use std::sync::Arc;

use aliquot_crds::{
    GpuNode, Reason,
    annotations::MODE,
    condition::{Verdict, is_cordoned, node_fault},
    gpu_node::{Gpu, GpuNodeStatus},
};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::{
    pod::PodOutline,
    policy::demand::{Asked, Demand},
};

const DOCTOR: &str = "an administrator can see why with `kubectl aliquot doctor`";

/// `None` if the pod has no valid size.
pub(super) fn judge(
    pod: &PodOutline,
    prefix: &str,
    mut nodes: Vec<(Arc<Node>, Arc<GpuNode>)>,
) -> Option<Verdict> {
    let asked = Demand::of_pod(pod, prefix).fractions.into_iter().find(Asked::has_size)?;
    nodes.retain(|(node, _)| {
        pod.spec.node_selector.iter().all(|(key, value)| node.labels().get(key) == Some(value))
    });
    // The message must not change with the order of the cache.
    nodes.sort_by(|(one, _), (other, _)| one.metadata.name.cmp(&other.metadata.name));
    let open =
        nodes.iter().filter(|(node, _)| fault(node).is_none()).filter_map(|(_, node)| node.status.as_ref());
    let open: Vec<_> = open.collect();
    if open.is_empty() {
        return Some(Reason::NoNodeReady.because(match nodes.first() {
            Some((node, _)) => {
                format!("no node is Ready for it. {}: {}", node.name_any(), fault(node).unwrap_or_default())
            }
            None => "no node that it may run on shares its GPUs; check its nodeSelector".into(),
        }));
    }
    if open.iter().flat_map(|node| &node.gpus).all(Gpu::is_closed) {
        return Some(
            Reason::GpuUnavailable
                .because(format_args!("every GPU that it may run on is unavailable; {DOCTOR}")),
        );
    }

    // Picks each node's best GPUs, as many as the pod asks for, and describes the worst of them: whether the pod
    // fits, the room, and what it needs. Returns that for the best node.
    let best = |is_usable: &dyn Fn(&GpuNodeStatus, &Gpu) -> bool| {
        let on_node = |node: &&GpuNodeStatus| {
            let rooms = node.gpus.iter().filter(|gpu| is_usable(node, gpu)).map(|gpu| {
                let (room, needed) = (node.largest_fit(gpu), asked.request.on(gpu.memory));
                (needed <= room, room, needed)
            });
            let mut rooms: Vec<_> = rooms.collect();
            rooms.sort_unstable();
            rooms.into_iter().nth_back(asked.gpus as usize - 1)
        };
        open.iter().filter_map(on_node).max()
    };
    let in_its_mode =
        best(&|node, gpu| gpu.booked.0 == 0 || node.mode_of(gpu).is_none_or(|mode| mode == asked.mode));
    if let Some((true, ..)) = in_its_mode {
        return Some(Reason::RoomAvailable.because("a GPU has room for it"));
    }
    let on_each = if asked.gpus > 1 { format!(" on each of {} GPUs", asked.gpus) } else { String::new() };
    Some(match best(&|_, _| true) {
        None => Reason::NoRoom.because(format_args!(
            "it asks for {} GPUs, and no node has that many; lower gpu-fraction-num-devices",
            asked.gpus
        )),
        Some((true, ..)) => Reason::ModeConflict.because(format_args!(
            "it asks for {}, and every GPU with room for it is in {other} mode; create it with {MODE}: {other}, or wait \
             until a GPU is empty",
            asked.mode,
            other = asked.mode.other(),
        )),
        Some(in_any_mode) => {
            let (_, room, needed) = in_its_mode.unwrap_or(in_any_mode);
            Reason::NoRoom.because(format_args!(
                "it requests {needed}{on_each}, and the largest fraction that fits is {room}; lower gpu-memory.request, \
                 or wait for a pod to end"
            ))
        }
    })
}

fn fault(node: &Node) -> Option<String> {
    node_fault(node)
        .or_else(|| is_cordoned(node).then(|| "it is cordoned; wait until it is uncordoned".into()))
}

#[cfg(test)]
mod tests {
    use aliquot_crds::{annotations::DEFAULT_PREFIX, condition::NODE_READY};
    use serde_json::{Value, from_value, json};

    use super::*;

    /// The pod asks for half a GPU. Of the node's two GPUs of 80Gi, the first has 50Gi booked.
    fn after(change: fn(&mut Value)) -> String {
        let gpu = |index: u32, booked| json!({ "uuid": format!("GPU-{index}"), "index": index, "model": "", "memory": "80Gi", "allocatable": "79Gi", "booked": booked });
        let grant = json!({
            "namespace": "other", "pod": "secret", "podUid": "", "container": "main",
            "gpus": ["GPU-0"], "request": "50Gi", "limit": "50Gi", "mode": "sm-sharing",
        });
        let mut all = json!({
            "pod": { "metadata": { "annotations": { "gpu-fraction": "0.5" } }, "spec": { "containers": [{ "name": "main" }] } },
            "node": { "metadata": { "name": "node1" }, "status": { "conditions": [{ "type": NODE_READY, "status": "True" }] } },
            "status": { "memory": "160Gi", "booked": "50Gi", "gpus": [gpu(0, "50Gi"), gpu(1, "0")], "grants": [grant] },
        });
        change(&mut all);
        let gpu_node = from_value(json!({ "metadata": {}, "spec": {}, "status": all["status"] })).unwrap();
        let nodes = vec![(Arc::new(from_value(all["node"].take()).unwrap()), Arc::new(gpu_node))];
        let verdict = judge(&from_value(all["pod"].take()).unwrap(), DEFAULT_PREFIX, nodes).unwrap();
        format!("{}: {}", verdict.reason, verdict.message)
    }

    #[test]
    fn the_obstacle_is_named_and_no_other_pod_is() {
        let cases: [(fn(&mut Value), _); 9] = [
            (|_| {}, "RoomAvailable"),
            (|all| all["status"]["gpus"][1]["booked"] = "40Gi".into(), "RoomAvailable"),
            (
                |all| all["status"]["gpus"][1]["booked"] = "41Gi".into(),
                "requests 40Gi, and the largest fraction that fits is 39Gi",
            ),
            (|all| all["status"]["wholeGpus"] = 1.into(), "NoRoom"),
            (
                |all| all["pod"]["metadata"]["annotations"]["gpu-fraction-num-devices"] = "2".into(),
                "on each of 2 GPUs",
            ),
            (
                |all| all["pod"]["metadata"]["annotations"]["gpu-fraction-num-devices"] = "3".into(),
                "no node has that many",
            ),
            (|all| all["node"]["spec"]["unschedulable"] = true.into(), "node1: it is cordoned"),
            (|all| all["pod"]["spec"]["nodeSelector"]["zone"] = "a".into(), "check its nodeSelector"),
            (
                |all| {
                    all["status"]["gpus"][1]["problem"] = "it hangs".into();
                    all["pod"]["metadata"]["annotations"]["gpu-fraction"] = "0.1".into();
                },
                "ModeConflict: it asks for time-slicing, and every GPU with room for it is in sm-sharing mode",
            ),
        ];
        for (change, expected) in cases {
            let said = after(change);
            assert!(said.contains(expected) && !said.contains("secret"), "{said}");
        }
        let lost =
            after(|all| (0..2).for_each(|index| all["status"]["gpus"][index]["problem"] = "lost".into()));
        assert!(lost.starts_with("GpuUnavailable"), "{lost}");
    }
}
