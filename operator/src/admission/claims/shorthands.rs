//! KAI Scheduler's pod-level annotations, in a pod that KAI will never see.

use std::collections::BTreeMap;

use aliquot_crds::{
    Annotations, Mebibytes, QuantityError,
    annotations::{GPU_COUNT, LIMIT, PORTION, REQUEST, portion_limit_key},
    dra::Shape,
};
use kube::ResourceExt;
use serde_json::json;

use crate::{
    admission::patch::{Mutation, metadata_path},
    pod::{Container, PodOutline},
};

/// KAI's pod-level keys, each with the per-container suffix that it is converted to.
const SIZES: [(&str, &str); 2] = [("gpu-memory", REQUEST), ("gpu-memory.limit", LIMIT)];

/// Writes each size of these containers in its per-container form, and returns the pod's annotations after that.
pub(super) fn expand(
    mutation: &mut Mutation,
    pod: &PodOutline,
    prefix: &str,
    containers: &[&Container],
) -> Result<BTreeMap<String, String>, String> {
    let (annotations, mut all) = (Annotations::new(prefix, pod.annotations()), pod.annotations().clone());
    let named = pod.spec.containers.first().and_then(|first| annotations.kai_container(&first.name));
    for Container { name, .. } in containers {
        let [request, limit] = [REQUEST, LIMIT].map(|suffix| annotations.key(name, suffix));
        let portions = [PORTION.into(), format!("{PORTION}.limit"), portion_limit_key(name)];
        if let Some(key) =
            portions.iter().find(|key| all.contains_key(*key) && (named == Some(name) || key.contains('/')))
        {
            return Err(format!(
                "annotation {key}: a part of a GPU has no size until the GPU is chosen, and the stock scheduler needs \
                 the size first; write it as {limit}, such as 8Gi, or set schedulerName: kai-scheduler"
            ));
        }
        for (key, suffix) in SIZES.into_iter().filter(|_| named == Some(name)) {
            let Some(value) = pod.annotations().get(key) else { continue };
            let size = parse_size(value, suffix).map_err(|advice| format!("annotation {key}: {advice}"))?;
            let own_key = annotations.key(name, suffix);
            if annotations.size(name, suffix).is_some_and(|own| own != size) {
                return Err(format!(
                    "annotation {key}: {size} differs from {own_key}; remove one of the two"
                ));
            }
            all.entry(own_key).or_insert_with(|| size.to_string());
        }
        // Write the request explicitly. A missing request would rise with the limit, and since a claim cannot grow,
        // the limit could then never be raised.
        if let (Some(size), Some(_)) =
            (all.get(&limit).cloned(), Annotations::new(prefix, &all).size(name, LIMIT))
        {
            all.entry(request).or_insert(size);
        }
    }
    for (key, value) in all.iter().filter(|(key, _)| !pod.annotations().contains_key(*key)) {
        mutation.add(&metadata_path("annotations", key), &json!(value));
    }
    Ok(all)
}

/// KAI reads its request as a number of MiB, and its limit as a Kubernetes quantity.
fn parse_size(value: &str, suffix: &str) -> Result<Mebibytes, String> {
    if suffix == LIMIT {
        return value.parse().map_err(|error: QuantityError| error.to_string());
    }
    let size = value.trim().parse::<u64>().ok().and_then(|number| format!("{number}Mi").parse().ok());
    size.ok_or_else(|| "it must be a whole number of MiB; write one such as 8192".into())
}

pub(super) fn gpu_count(pod: &PodOutline, containers: &[&Container]) -> Result<u32, String> {
    let Some(value) = pod.annotations().get(GPU_COUNT).filter(|_| !containers.is_empty()) else {
        return Ok(1);
    };
    let count = value.trim().parse().ok().filter(|count| (1..=Shape::MOST_GPUS).contains(count));
    count.ok_or_else(|| {
        format!("annotation {GPU_COUNT}: this is no number of GPUs; write one from 1 to {}", Shape::MOST_GPUS)
    })
}
