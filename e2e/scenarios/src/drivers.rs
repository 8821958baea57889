//! Changes of the simulated driver.

use anyhow::ensure;
use serde_json::json;
use testbed::{Cluster, until};

use crate::shared::{Admin, Outcome};

pub(crate) fn set_faults(cluster: &Cluster, faults: &[&str]) -> Outcome {
    cluster.ask_driver(&json!({ "Change": { "faults": faults } })).map(drop)
}

/// Replaces the node's driver, as an upgrade would, and waits for the agent's verdict on the new one.
pub(crate) fn with_driver(
    cluster: &Cluster,
    version: &str,
    faults: &[&str],
    backend: Option<&str>,
) -> anyhow::Result<String> {
    cluster.ask_driver(&json!({ "Change": { "driver_version": version, "faults": faults } }))?;
    until(&format!("driver {version} has the back end {backend:?}"), || {
        let status = cluster.get("gpunode/node1")?["status"].take();
        let ready = &status["conditions"][0];
        ensure!(
            status["driverVersion"] == version
                && status["backend"].as_str() == backend
                && ready["reason"] != "AgentNotReady",
            "{status}"
        );
        let record = cluster.on_node("cat /var/lib/aliquot/node.json")?.parse::<serde_json::Value>()?;
        ensure!(backend.is_none() || record["survey"]["driverVersion"] == version, "its SMs are not counted");
        Ok(ready["message"].as_str().unwrap().into())
    })
}

pub(crate) fn restore(cluster: &Cluster) -> Outcome {
    with_driver(cluster, "580.0.0", &[], Some("Guard"))?;
    cluster.wait_until_ready()
}
