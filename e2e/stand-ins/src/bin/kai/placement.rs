//! KAI's rules of placement. A node must have the Ready condition. Only requests are booked, each GPU has one compute
//! mode, and the fullest GPU that fits is chosen.

use std::collections::BTreeMap;

use aliquot_crds::Mebibytes;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

const NODE_CONDITION: &str = "gpu-fractioning.nvidia.com/Ready";
/// The real KAI learns a GPU's UUID from a reservation pod. The test bed lists them on the node.
const NODE_GPUS: &str = "e2e.aliquot.dev/gpus";

#[derive(Default)]
pub(crate) struct Placement {
    pub(crate) node: String,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) labels: BTreeMap<String, String>,
}

/// A pod's one fractional container.
struct Claim<'a> {
    pod: &'a Pod,
    container: &'a str,
}

impl<'a> Claim<'a> {
    fn of(pod: &'a Pod) -> Option<Self> {
        let annotations = pod.annotations();
        let keyed = annotations
            .keys()
            .find_map(|key| Some(key.strip_prefix("nvidia.com/container.")?.split_once(".gpu-memory.")?.0));
        let named = annotations.get("gpu-fraction-container-name").or(pod
            .spec
            .as_ref()?
            .containers
            .first()
            .map(|first| &first.name));
        keyed
            .or(named.filter(|_| annotations.contains_key("gpu-fraction")).map(String::as_str))
            .map(|container| Self { pod, container })
    }

    fn key(&self, suffix: &str) -> String {
        format!("nvidia.com/container.{}.{suffix}", self.container)
    }

    fn get(&self, suffix: &str) -> Option<&'a str> {
        self.pod.annotations().get(&self.key(suffix)).map(|value| value.trim())
    }

    fn mode(&self) -> &'a str {
        self.get("gpu-compute.mode").unwrap_or("time-slicing")
    }

    fn mebibytes(&self, gpu_size: u64) -> Result<u64, String> {
        if let Some(size) = self.get("gpu-memory.request").or(self.get("gpu-memory.limit")) {
            return size.parse().map(|size: Mebibytes| size.0).map_err(|error| error.to_string());
        }
        let portion =
            self.pod.annotations().get("gpu-fraction").and_then(|portion| portion.parse::<f64>().ok());
        let percent = (1..100_u32).find(|&percent| {
            portion.is_some_and(|portion| portion > 0.0 && f64::from(percent) / 100.0 >= portion)
        });
        percent
            .map(|percent| gpu_size * u64::from(percent) / 100)
            .ok_or_else(|| "gpu-fraction must be between 0 and 1".into())
    }
}

/// Where the pod goes, or why it cannot go anywhere.
pub(crate) fn place(pod: &Pod, nodes: &[Node], bound: &[Pod]) -> Result<Placement, String> {
    let spec = pod.spec.clone().unwrap_or_default();
    let selected = |node: &&Node| {
        spec.node_selector.iter().flatten().all(|(key, value)| node.labels().get(key) == Some(value))
    };
    let mut reasons = vec![];
    for node in nodes.iter().filter(selected) {
        match Claim::of(pod).map_or(Ok(Placement::default()), |claim| fit(&claim, node, bound)) {
            Ok(placement) => return Ok(Placement { node: node.name_any(), ..placement }),
            Err(reason) => reasons.push(format!("{}: {reason}", node.name_any())),
        }
    }
    Err(format!("no node fits. {}", reasons.join(". ")))
}

fn fit(claim: &Claim<'_>, node: &Node, bound: &[Pod]) -> Result<Placement, String> {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let ready = conditions
        .find(|condition| condition.type_ == NODE_CONDITION)
        .ok_or("GPU fractioning is not installed")?;
    if ready.status != "True" {
        return Err([&ready.reason, &ready.message]
            .map(|text| text.as_deref().unwrap_or_default())
            .join(": "));
    }
    let size = node
        .labels()
        .get("nvidia.com/gpu.memory")
        .and_then(|size| size.parse().ok())
        .ok_or("no nvidia.com/gpu.memory label")?;
    let wanted = claim.mebibytes(size)?;
    let count = claim
        .pod
        .annotations()
        .get("gpu-fraction-num-devices")
        .and_then(|count| count.parse().ok())
        .unwrap_or(1);

    let room_left = |gpu: &str| {
        let mut tenants = bound
            .iter()
            .filter_map(Claim::of)
            .filter(|other| other.get("gpus.devices").is_some_and(|gpus| gpus.contains(gpu)));
        tenants.try_fold(size.checked_sub(wanted)?, |room, other| {
            room.checked_sub(other.mebibytes(size).unwrap_or(0)).filter(|_| other.mode() == claim.mode())
        })
    };
    let gpus = node.annotations().get(NODE_GPUS).into_iter().flat_map(|gpus| gpus.split(','));
    let mut candidates: Vec<_> = gpus.filter_map(|gpu| Some((room_left(gpu)?, gpu))).collect();
    candidates.sort_unstable();
    let chosen = candidates
        .get(..count)
        .ok_or_else(|| format!("no GPU has {wanted} MiB unbooked in {} mode", claim.mode()))?;

    let devices: Vec<_> =
        chosen.iter().map(|(_, gpu)| format!("k8s.device-plugin.nvidia.com/gpu={gpu}")).collect();
    let mut annotations = BTreeMap::from([
        (claim.key("gpus.devices"), devices.join(",")),
        ("received-resource-type".into(), "Fraction".into()),
    ]);
    if claim.get("gpu-memory.request").is_none() {
        // The scheduler turns a size into hundredths of the GPU, and the binder turns those back into a size.
        let has_limit = claim.get("gpu-memory.limit").is_some();
        let request =
            if has_limit { size * (wanted * 100).div_ceil(size - size % 100) / 100 } else { wanted };
        annotations.insert(claim.key("gpu-memory.request"), format!("{request}Mi"));
    }
    let labels =
        chosen.first().map(|(_, gpu)| ("runai-gpu-group".into(), gpu.to_lowercase())).into_iter().collect();
    Ok(Placement { node: String::new(), annotations, labels })
}
