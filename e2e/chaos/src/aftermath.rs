//! What must be so once the faults have stopped.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, ensure};
use serde_json::Value;
use testbed::{Cluster, Run, annotation_key};

use crate::{
    NODES, Trial,
    books::{self, Books},
    workload::Kind,
};

/// A client starts the server that it attaches to.
const ATTACHING: Duration = Duration::from_secs(10);
const FILES_OF_AN_IDLE_NODE: &str =
    "agent.lock grants hook libaliquot_guard.so libaliquot_partition.so node.json open-gate";

fn items(cluster: &Cluster, what: &str) -> anyhow::Result<Vec<Value>> {
    Ok(serde_json::from_value(cluster.get(what)?["items"].take())?)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn check_statuses(trial: &Trial<'_>) -> anyhow::Result<()> {
    let cluster = trial.cluster;
    cluster.check_ready()?;
    let (fractions, books) = (items(cluster, "gpufractions")?, books::read(cluster)?);
    let mut holders = BTreeSet::new();
    for pod in items(cluster, "pods")? {
        let name = text(&pod["metadata"]["name"]);
        let kind = trial.judge().pods.get(name).context("the judge knows no such pod")?.kind;
        let fraction = fractions.iter().find(|fraction| fraction["metadata"]["name"] == name);
        ensure!(fraction.is_some() != (kind == Kind::Plain), "{name} has the GpuFraction {fraction:?}");
        let Some(status) = fraction.map(|fraction| &fraction["status"]) else { continue };
        if pod["spec"]["nodeName"].is_null() {
            ensure!(
                status["conditions"][0]["reason"] == "Unscheduled",
                "{name} has no node, and says {status}"
            );
        } else {
            check_fraction(cluster, &pod, status, kind, &books)
                .with_context(|| format!("{name} says {status}"))?;
            holders.insert(name.to_owned());
        }
    }
    let granted = granted_pods(cluster)?;
    ensure!(granted == holders, "the GpuNodes have grants for {granted:?}, not {holders:?}");
    Ok(())
}

fn check_fraction(
    cluster: &Cluster,
    pod: &Value,
    status: &Value,
    kind: Kind,
    books: &Books,
) -> anyhow::Result<()> {
    let (name, limit) = (text(&pod["metadata"]["name"]), mebibytes(&status["containers"][0]["limit"])?);
    ensure!(status["conditions"][0]["reason"] == "Enforced", "it should be running");
    let asked = mebibytes(&pod["metadata"]["annotations"][annotation_key("gpu-memory.limit")])?;
    ensure!(limit == asked || status["conditions"][1]["status"] == "False", "it asks for {asked} MiB");
    let shown = cluster
        .kubectl(&format!("exec {name} -- nvidia-smi --query-gpu=memory.total --format=csv,nounits"))?;
    ensure!(shown == limit.to_string(), "it is held to {shown} MiB");

    if kind.keeps_to_its_share() {
        let holding =
            books.holdings.iter().find(|holding| holding.pod == name).context("it has no process")?;
        // A request is there to be had, whoever has burst into it.
        ensure!(holding.mebibytes + 300 > limit, "it has got only {} MiB", holding.mebibytes);
        if kind == Kind::Sharing {
            let server = books.mps_servers.get(&holding.node).context("its node has no MPS server")?;
            ensure!(
                cluster.process(*server).age()
                    >= cluster.process(holding.pid).age().saturating_sub(ATTACHING),
                "its process is older than the MPS server"
            );
        }
    }
    Ok(())
}

pub(crate) fn check_leftovers(cluster: &Cluster) -> anyhow::Result<()> {
    let objects = cluster.kubectl("get pods,gpufractions --output=name")?;
    ensure!(objects.is_empty(), "{objects}");
    let (granted, holdings) = (granted_pods(cluster)?, books::read(cluster)?.holdings);
    ensure!(granted.is_empty(), "{granted:?} have grants");
    ensure!(holdings.is_empty(), "process {} holds GPU memory", holdings[0].pid);
    for node in NODES {
        let listing = "cd /var/lib/aliquot; echo $(ls -A) $(ls -A grants) $(find . -name '.tmp*')";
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

fn granted_pods(cluster: &Cluster) -> anyhow::Result<BTreeSet<String>> {
    let nodes = items(cluster, "gpunodes")?;
    let grants = nodes.iter().filter_map(|node| node["status"]["grants"].as_array()).flatten();
    Ok(grants.map(|grant| text(&grant["pod"]).to_owned()).collect())
}

fn mebibytes(size: &Value) -> anyhow::Result<u64> {
    let number: u64 =
        text(size).trim_end_matches(['M', 'G', 'i']).parse().with_context(|| format!("{size} is no size"))?;
    Ok(if text(size).ends_with("Gi") { number * 1024 } else { number })
}
