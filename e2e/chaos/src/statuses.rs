//! Once the faults have stopped, every status must be true, and every container that can run must run.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, bail, ensure};
use serde_json::Value;
use testbed::{Cluster, annotation_key};

use crate::{
    QUOTA, Trial,
    books::{self, Books},
    judge,
    kind::Kind,
};

/// A client starts the server that it attaches to.
const ATTACHING: Duration = Duration::from_secs(10);

/// A fractional pod that has a node, and what each side says of it.
struct Subject<'a> {
    name: &'a str,
    pod: &'a Value,
    expected: judge::Pod,
    /// The status of its `GpuFraction`.
    fraction: &'a Value,
    /// The status of its node's `GpuNode`.
    node: &'a Value,
}

/// Some pods restart for ever, so one of them may be changing at every attempt. Each of those must pass once, and
/// `passed_once` keeps their names between attempts. All other pods must pass in the same attempt.
pub(crate) fn check(trial: &Trial<'_>, passed_once: &mut BTreeSet<String>) -> anyhow::Result<()> {
    let cluster = trial.cluster;
    cluster.check_ready()?;
    let (fractions, nodes) = (items(cluster, "gpufractions")?, items(cluster, "gpunodes")?);
    nodes.iter().try_for_each(|node| check_gpus(&node["status"]))?;
    let (books, mut unexplained_grants, mut requested) = (books::read(cluster)?, granted_pods(&nodes), 0);
    for pod in &items(cluster, "pods")? {
        let name = text(&pod["metadata"]["name"]);
        let expected =
            trial.judge().pods.get(name).with_context(|| format!("{name} should not exist"))?.clone();
        let fraction = status_of(&fractions, name);
        ensure!(
            fraction.is_some() != (expected.kind == Kind::Plain),
            "{name} has the GpuFraction {fraction:?}"
        );
        let Some(fraction) = fraction else { continue };
        let reason = text(&fraction["conditions"][0]["reason"]);
        let Some(node) = status_of(&nodes, text(&pod["spec"]["nodeName"])) else {
            ensure!(reason == "Unscheduled", "{name} has no node, and says {fraction}");
            continue;
        };
        let subject = Subject { name, pod, expected, fraction, node };
        // KAI gives the booking of a pod that has ended to another, so such a pod may have no grant.
        if !subject.has_ended() {
            unexplained_grants.remove(name);
            requested += mebibytes(subject.annotation("gpu-memory.request")).unwrap_or(0);
        }
        if !passed_once.contains(name) {
            subject.check(cluster, &books).with_context(|| format!("{name} says {fraction}"))?;
            passed_once.extend(subject.keeps_restarting().then(|| name.to_owned()));
        }
    }
    ensure!(requested <= QUOTA, "the pods request {requested} MiB, above their quota");
    ensure!(unexplained_grants.is_empty(), "{unexplained_grants:?} have ended, and still have grants");
    Ok(())
}

fn check_gpus(node: &Value) -> anyhow::Result<()> {
    for gpu in list(&node["gpus"]) {
        ensure!(gpu["problem"].is_null(), "a GPU that works again is shown as {gpu}");
        let grants: Vec<_> = grants_on(node, text(&gpu["uuid"])).collect();
        let booked = grants.iter().map(|grant| mebibytes(&grant["request"])).sum::<anyhow::Result<u64>>()?;
        ensure!(booked == mebibytes(&gpu["booked"])?, "the requests add up to {booked} MiB on {gpu}");
        ensure!(booked <= mebibytes(&gpu["memory"])?, "the requests exceed the size of {gpu}");
        if gpu["offer"].is_object() {
            let claimed = mebibytes(&gpu["offer"]["booked"])?;
            ensure!(
                (booked..=mebibytes(&gpu["allocatable"])?).contains(&claimed),
                "the claims are wrong on {gpu}"
            );
        }
        ensure!(grants.iter().all(|grant| grant["mode"] == grants[0]["mode"]), "modes mix: {grants:?}");
    }
    Ok(())
}

impl Subject<'_> {
    fn has_ended(&self) -> bool {
        matches!(text(&self.pod["status"]["phase"]), "Succeeded" | "Failed")
    }

    fn keeps_restarting(&self) -> bool {
        self.expected.kind == Kind::Rogue || self.expected.oddities.keeps_crashing()
    }

    fn annotation(&self, suffix: &str) -> &Value {
        &self.pod["metadata"]["annotations"][annotation_key(suffix)]
    }

    fn check(&self, cluster: &Cluster, books: &Books) -> anyhow::Result<()> {
        let lists = ["initContainerStatuses", "containerStatuses"];
        let mut containers = lists.iter().flat_map(|field| list(&self.pod["status"][field]));
        let state = &containers
            .find(|container| container["name"] == "main")
            .context("it has no container")?["state"];
        let is_rogue = self.expected.kind == Kind::Rogue;
        match text(&self.fraction["conditions"][0]["reason"]) {
            "Enforced" if state["running"].is_object() => self.check_running(cluster, books),
            // A pod that is never restarted has one attempt, which any fault may have spoilt.
            "Finished" | "GateClosed" | "CreationRefused" if self.has_ended() => Ok(()),
            // Once its grant has ended, the edit is all that is left to report.
            "InvalidAnnotation" if self.has_ended() && self.expected.has_lost_its_sizes => Ok(()),
            // An init container has done its work, and the rest of its pod runs on.
            "Enforced" | "Finished" if state["terminated"]["exitCode"] == 0 && !self.has_ended() => Ok(()),
            // The agent stops a container that keeps going round the guard, and the kubelet then backs off.
            "Enforced" if is_rogue && state["terminated"]["exitCode"] == 137 => Ok(()),
            "WaitingForContainer" if is_rogue && state["waiting"]["reason"] == "CrashLoopBackOff" => Ok(()),
            "CreationRefused" | "InvalidAnnotation" if !state["running"].is_object() => self.check_refusal(),
            _ => bail!("its container is {state}"),
        }
    }

    fn check_running(&self, cluster: &Cluster, books: &Books) -> anyhow::Result<()> {
        let (name, limit) = (self.name, mebibytes(&self.fraction["containers"][0]["limit"])?);
        let asked = mebibytes(self.annotation("gpu-memory.limit")).ok();
        let owns_up = self.fraction["conditions"][1]["status"] == "False";
        ensure!(asked == Some(limit) || owns_up, "it asks for {asked:?} MiB");
        let query = "nvidia-smi --query-gpu=memory.total --format=csv,nounits";
        let shown = cluster.kubectl(&format!("exec {name} --container=main -- {query}"))?;
        ensure!(shown == limit.to_string(), "it is held to {shown} MiB");

        if self.expected.kind.keeps_to_its_share() {
            let holding =
                books.holdings.iter().find(|holding| holding.pod == name).context("it has no process")?;
            // A request is there to be had, whoever has burst into it.
            ensure!(holding.mebibytes + 300 > limit, "it has got only {} MiB", holding.mebibytes);
            if self.expected.kind == Kind::Sharing {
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

    /// Fails unless the container is refused for a cause that still holds, and that the message names.
    fn check_refusal(&self) -> anyhow::Result<()> {
        let (message, expected) = (text(&self.fraction["conditions"][0]["message"]), &self.expected);
        let names_its_volume = expected.oddities.covering_volume().is_some_and(|path| message.contains(path));
        if names_its_volume || expected.grant_was_damaged && expected.has_lost_its_sizes {
            return Ok(());
        }
        // Without its grant, a container whose mode was edited contradicts its claim.
        if expected.grant_was_damaged && message.contains("gpu-compute.mode to match") {
            return Ok(());
        }
        // KAI books by the annotations, so after some edits it places pods where the grants leave no room.
        let uuid = text(self.annotation("gpus.devices")).rsplit('=').next().unwrap_or_default();
        let gpu = list(&self.node["gpus"]).iter().find(|gpu| gpu["uuid"] == uuid).context("it has no GPU")?;
        let wanted = mebibytes(&gpu["booked"])? + mebibytes(self.annotation("gpu-memory.request"))?;
        let mode = self.annotation("gpu-compute.mode").as_str().unwrap_or("time-slicing");
        let lacks_room = wanted > mebibytes(&gpu["memory"])? && message.contains("unbooked");
        let modes_differ =
            grants_on(self.node, uuid).any(|grant| grant["mode"] != mode) && message.contains("mode");
        ensure!(lacks_room || modes_differ, "it should be running");
        Ok(())
    }
}

pub(crate) fn items(cluster: &Cluster, what: &str) -> anyhow::Result<Vec<Value>> {
    Ok(serde_json::from_value(cluster.get(what)?["items"].take())?)
}

pub(crate) fn granted_pods(gpu_nodes: &[Value]) -> BTreeSet<String> {
    let grants = gpu_nodes.iter().flat_map(|node| list(&node["status"]["grants"]));
    grants.map(|grant| text(&grant["pod"]).to_owned()).collect()
}

fn grants_on<'a>(node: &'a Value, uuid: &'a str) -> impl Iterator<Item = &'a Value> {
    list(&node["grants"]).iter().filter(move |grant| list(&grant["gpus"]).iter().any(|gpu| gpu == uuid))
}

fn status_of<'a>(objects: &'a [Value], name: &str) -> Option<&'a Value> {
    objects.iter().find(|object| object["metadata"]["name"] == name).map(|object| &object["status"])
}

pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn mebibytes(size: &Value) -> anyhow::Result<u64> {
    let number: u64 =
        text(size).trim_end_matches(['M', 'G', 'i']).parse().with_context(|| format!("{size} is no size"))?;
    Ok(if text(size).ends_with("Gi") { number * 1024 } else { number })
}
