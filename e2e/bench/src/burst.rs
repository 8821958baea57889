//! 300 pods of mixed sizes and modes, created at once on 8 GPUs under the stock scheduler.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use testbed::{Assets, Cluster, Plan, Run, Scheduler, Table};

const PODS: usize = 300;
const NODES: u32 = 4;
const GPUS: usize = 8;
/// Together they ask for about twice what the GPUs have, so some pods have to wait.
const GIBIBYTES: [u64; 5] = [1, 2, 4, 6, 8];
const ALLOCATABLE: u64 = 81440;
const DEADLINE: Duration = Duration::from_mins(10);
const POLL: Duration = Duration::from_secs(5);
/// After a claim could not be prepared, the kubelet by itself waits at least this long.
const KUBELETS_RETRY: i64 = 60;

pub(crate) fn run(table: &mut Table) -> anyhow::Result<()> {
    table.begin("dra-burst");
    let (placed, seconds) = burst(table)?;
    let baseline = plain_burst(placed)?;
    table.note(
        format_args!("until {placed} pods with no claim run, on a cluster without Aliquot, s"),
        baseline,
    );
    table.at_most(format_args!("until the {placed} pods that fit run, s"), seconds, 60);
    Ok(())
}

fn start_cluster() -> anyhow::Result<Cluster> {
    Cluster::start(
        Assets::in_workspace(),
        &Plan { nodes: NODES, scheduler: Scheduler::Kube, ..Plan::named("bench-burst") },
    )
}

/// Returns how many pods were placed, and the seconds until the last of them ran.
fn burst(table: &mut Table) -> anyhow::Result<(usize, u64)> {
    let cluster = start_cluster()?;
    cluster.install(&[])?;
    let plan = |number: usize| {
        let plan =
            cluster.pod(&format!("pod{number}")).limit(&format!("{}Gi", GIBIBYTES[number % GIBIBYTES.len()]));
        plan.mode(if number.is_multiple_of(3) { "sm-sharing" } else { "time-slicing" }).manifest().clone()
    };
    let (pods, seconds) =
        create_and_wait(&cluster, (0..PODS).map(plan).collect(), &|| is_all_placed_that_fits(&cluster))?;

    let gpus = bookings(&items(&cluster, "resourceclaims")?)?;
    let is_sound = |claims: &&Vec<(u64, String)>| {
        claims.iter().map(|claim| claim.0).sum::<u64>() <= ALLOCATABLE
            && claims.iter().all(|claim| claim.1 == claims[0].1)
    };
    table.equal(
        "GPUs that are neither overbooked nor in two modes",
        &gpus.values().filter(is_sound).count(),
        &GPUS,
    );
    let failures = items(&cluster, "events --field-selector=reason=FailedPrepareDynamicResources")?;
    let waits = failures.iter().filter_map(|event| {
        let pod = pods.iter().find(|pod| pod["metadata"]["name"] == event["involvedObject"]["name"])?;
        Some(started_at(pod)?.duration_since(time(&event["lastTimestamp"])?).as_secs())
    });
    table.note("failures to prepare a claim", failures.len());
    table.equal(
        "pods that started a minute or more after one",
        &waits.filter(|&wait| wait >= KUBELETS_RETRY).count(),
        &0,
    );
    Ok((pods.len(), seconds))
}

/// The baseline: the seconds that this machine needs to start as many pods without Aliquot.
fn plain_burst(count: usize) -> anyhow::Result<u64> {
    let cluster = start_cluster()?;
    let plan = |number| cluster.pod(&format!("pod{number}")).with_nvidia_runtime().manifest().clone();
    Ok(create_and_wait(&cluster, (0..count).map(plan).collect(), &|| {
        Ok(cluster.kubectl("get pods --field-selector=spec.nodeName= --output=name")?.is_empty())
    })?
    .1)
}

/// Returns the pods that were placed, once all of them run and the scheduler has no more to place.
fn create_and_wait(
    cluster: &Cluster,
    pods: Value,
    is_all_placed: &dyn Fn() -> anyhow::Result<bool>,
) -> anyhow::Result<(Vec<Value>, u64)> {
    let (created_at, started) = (Timestamp::now(), Instant::now());
    let mut list = json!({ "apiVersion": "v1", "kind": "List" });
    list["items"] = pods;
    cluster
        .command("kubectl")
        .args(["create", "--validate=false", "--filename=-"])
        .feed(&list.to_string())?;
    loop {
        thread::sleep(POLL);
        let starting = || {
            cluster.kubectl("get pods --field-selector=spec.nodeName!=,status.phase!=Running --output=name")
        };
        // `starting` is cheap, so it goes first. It runs again in case more pods were placed meanwhile.
        if starting()?.is_empty() && is_all_placed()? && starting()?.is_empty() {
            let pods = items(cluster, "pods --field-selector=spec.nodeName!=")?;
            let latest_start = pods.iter().filter_map(started_at).max().context("no pod runs")?;
            return Ok((pods, latest_start.duration_since(created_at).as_secs().unsigned_abs() + 1));
        }
        ensure!(started.elapsed() < DEADLINE, "the pods do not start:\n{}", cluster.diagnosis());
    }
}

fn is_all_placed_that_fits(cluster: &Cluster) -> anyhow::Result<bool> {
    let claims = items(cluster, "resourceclaims")?;
    let gpus = bookings(&claims)?;
    for waiting in claims.iter().filter(|claim| claim["status"]["allocation"].is_null()) {
        let (size, seats) =
            booking(&waiting["spec"]["devices"]["requests"][0]["exactly"]["capacity"]["requests"])?;
        let has_room = |claims: &Vec<(u64, String)>| {
            claims[0].1 == seats && claims.iter().map(|claim| claim.0).sum::<u64>() + size <= ALLOCATABLE
        };
        if gpus.len() < GPUS || gpus.values().any(has_room) {
            return Ok(false);
        }
    }
    Ok(claims.len() == PODS)
}

/// The bookings of the claims that are allocated, by GPU.
fn bookings(claims: &[Value]) -> anyhow::Result<BTreeMap<String, Vec<(u64, String)>>> {
    let mut gpus = BTreeMap::<_, Vec<_>>::new();
    let results = claims.iter().map(|claim| &claim["status"]["allocation"]["devices"]["results"][0]);
    for result in results.filter(|result| result.is_object()) {
        gpus.entry(result["device"].to_string()).or_default().push(booking(&result["consumedCapacity"])?);
    }
    Ok(gpus)
}

/// A claim's memory in MiB, and its seats. The number of seats shows the mode.
fn booking(amounts: &Value) -> anyhow::Result<(u64, String)> {
    let gibibytes: u64 = amounts["memory"].as_str().unwrap_or_default().trim_end_matches("Gi").parse()?;
    Ok((gibibytes * 1024, amounts["seats"].as_str().unwrap_or("1").into()))
}

fn items(cluster: &Cluster, what: &str) -> anyhow::Result<Vec<Value>> {
    Ok(serde_json::from_value(cluster.get(what)?["items"].take())?)
}

fn started_at(pod: &Value) -> Option<Timestamp> {
    time(&pod["status"]["containerStatuses"][0]["state"]["running"]["startedAt"])
}

fn time(text: &Value) -> Option<Timestamp> {
    text.as_str()?.parse().ok()
}
