//! What is particular to the stock scheduler. The tests marked `each_scheduler` show that the rest works as under KAI.

mod clusters;
mod operations;
mod own_claims;
mod placement;
mod quota;

use anyhow::ensure;
use serde_json::Value;
use testbed::{Cluster, Pod, until};

use crate::shared::Outcome;

/// Waits until a pod that has no node has this text in its `GpuFraction`.
fn waits_because(pod: &Pod<'_>, text: &str) -> Outcome {
    until(&format!("{} waits because {text:?}", pod.name), || {
        let ready = pod.fraction("Unscheduled")?["status"]["conditions"][0].clone();
        ensure!(ready["message"].as_str().is_some_and(|message| message.contains(text)), "it says {ready}");
        Ok(())
    })
}

/// Waits until the GPUs in the slices of all nodes have these modes, in the slices' order.
fn wait_for_devices(cluster: &Cluster, modes: &[&str]) -> Outcome {
    until(&format!("the published GPUs are {modes:?}"), || {
        let path = "{.items[*].spec.devices[*].attributes.mode.string}";
        let published = cluster.kubectl(&format!("get resourceslices --output=jsonpath={path}"))?;
        ensure!(
            published.split_whitespace().filter(|&mode| mode != "none").eq(modes.iter().copied()),
            "they are {published}"
        );
        Ok(())
    })
}

/// Waits until the config's condition of this type has this status, and returns its message.
pub(crate) fn config_condition(cluster: &Cluster, type_: &str, status: &str) -> anyhow::Result<String> {
    until(&format!("{type_} is {status}"), || {
        let conditions: Vec<Value> = serde_json::from_value(
            cluster.get("gpufractioningconfig/default")?["status"]["conditions"].take(),
        )?;
        let found =
            conditions.iter().find(|condition| condition["type"] == type_ && condition["status"] == status);
        ensure!(found.is_some(), "the conditions are {conditions:?}");
        Ok(found.map(|condition| condition["message"].to_string()).unwrap_or_default())
    })
}
