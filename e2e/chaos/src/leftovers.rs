//! Once the last pod has gone, nothing of it may be left.

use anyhow::ensure;
use testbed::{Cluster, Run};

use crate::{
    NODES, books,
    statuses::{granted_pods, items},
};

const FILES_OF_AN_IDLE_NODE: &str =
    "agent.lock grants hook libaliquot_guard.so libaliquot_partition.so node.json open-gate spare";

pub(crate) fn check(cluster: &Cluster) -> anyhow::Result<()> {
    let objects = cluster.kubectl("get pods,gpufractions,resourceclaims --output=name")?;
    ensure!(objects.is_empty(), "{objects}");
    let quota = cluster.get("gpufractionpolicy/default")?["status"].take();
    ensure!(quota["used"]["request"] == "0" && quota["reservations"].is_null(), "the quota is {quota}");
    let (granted, holdings) = (granted_pods(&items(cluster, "gpunodes")?), books::read(cluster)?.holdings);
    ensure!(granted.is_empty(), "{granted:?} have grants");
    ensure!(holdings.is_empty(), "process {} holds GPU memory", holdings[0].pid);
    for node in NODES {
        // A spare folder that has never been used has an empty grant.json.
        let listing = "cd /var/lib/aliquot; echo $(ls -A | grep -vx claims) $(ls -A grants) \
                       $(find . /run/cdi -name 'gpu.aliquot.dev-*' 2>/dev/null) \
                       $(find . -name '.tmp*' -o -name grant.json -size +0)";
        let files = cluster.node_command(node, "sh").args(["-c", listing]).read()?;
        ensure!(files == FILES_OF_AN_IDLE_NODE, "node{node} has the files {files}");
        let metrics = cluster.ask_agent_on(node, "2112/metrics")?;
        ensure!(!metrics.contains("pod="), "node{node} has series of pods:\n{metrics}");
        for command in ["nvidia-cuda-mps-control", "aliquot-node hook", "probe"] {
            ensure!(
                !cluster.processes()?.iter().any(|process| process.runs(command, node)),
                "node{node} runs {command}"
            );
        }
    }
    Ok(())
}
