//! How long a pod takes from its creation to its program's first line, with a fraction and without.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use testbed::{Assets, Cluster, Estimate, Plan, PodPlan, Scheduler, Table};

/// Each is enough for an interval that is narrower than the distance to its goal.
const ROUNDS: usize = 400;
const DRA_ROUNDS: usize = 100;

pub(crate) fn run(table: &mut Table) -> anyhow::Result<()> {
    table.begin("start");
    let cluster = start_cluster(Scheduler::Kai)?;
    // Both go through KAI's stand-in and NVIDIA's, and get a GPU.
    let [plain, fractional] = compare(
        &cluster,
        table,
        ROUNDS,
        [
            ("a plain pod", &|name| cluster.pod(name)),
            ("a fractional pod", &|name| cluster.pod(name).limit("1Gi")),
        ],
    )?;
    report(table, "the difference, %", [&plain, &fractional], percent_more, 5.0)
}

pub(crate) fn run_under_dra(table: &mut Table) -> anyhow::Result<()> {
    table.begin("dra-start");
    let cluster = start_cluster(Scheduler::Kube)?;
    let request = json!({ "name": "gpu", "exactly": { "deviceClassName": "gpu.aliquot.dev" } });
    let template = json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": { "name": "whole" },
        "spec": { "spec": { "devices": { "requests": [request] } } },
    });
    cluster.apply(&template.to_string())?;
    time_one(&cluster, cluster.pod("first").limit("1Gi"))?;
    // With its runtime class given, admission is not called for it.
    let whole =
        |name: &str| cluster.pod(name).claim("resourceClaimTemplateName", "whole").with_nvidia_runtime();
    let new_shape = |name: &str| cluster.pod(name).limit(&format!("2{}Mi", name.trim_start_matches("pod")));
    let [whole, fractional, first] = compare(
        &cluster,
        table,
        DRA_ROUNDS,
        [
            ("a pod with a whole-GPU claim", &whole),
            ("a fractional pod", &|name| cluster.pod(name).limit("1Gi")),
            ("the first pod of a new shape", &new_shape),
        ],
    )?;
    report(
        table,
        "a fractional pod against a whole-GPU claim, %",
        [&whole, &fractional],
        percent_more,
        10.0,
    )?;
    report(table, "what a new shape adds, ms", [&fractional, &first], |base, other| other - base, 1000.0)
}

fn percent_more(base: f64, other: f64) -> f64 {
    (other / base - 1.0) * 100.0
}

/// Compares the two kinds within each round, so that a slow spell of the machine affects both.
fn report(
    table: &mut Table,
    what: &str,
    [bases, others]: [&[f64]; 2],
    difference: fn(f64, f64) -> f64,
    goal: f64,
) -> anyhow::Result<()> {
    let estimate = Estimate::of(bases.iter().zip(others).map(|(&base, &other)| difference(base, other)))?;
    table.row(what, estimate, format_args!("under {goal}"), estimate.median < goal);
    Ok(())
}

fn start_cluster(scheduler: Scheduler) -> anyhow::Result<Cluster> {
    let cluster = Cluster::start(Assets::in_workspace(), &Plan { scheduler, ..Plan::named("bench-start") })?;
    cluster.install(&[]).map(|()| cluster)
}

/// A kind of pod: its description, and how to plan one with a given name.
type Kind<'a, 'b> = (&'a str, &'a dyn Fn(&str) -> PodPlan<'b>);

/// Each round starts one pod of each kind, in a shuffled order. Returns each kind's times, in milliseconds.
fn compare<const COUNT: usize>(
    cluster: &Cluster,
    table: &mut Table,
    rounds: usize,
    kinds: [Kind<'_, '_>; COUNT],
) -> anyhow::Result<[Vec<f64>; COUNT]> {
    let (mut times, mut random) = (kinds.map(|_| vec![]), fastrand::Rng::with_seed(1));
    for round in 0..rounds {
        let mut order: [usize; COUNT] = std::array::from_fn(|kind| kind);
        random.shuffle(&mut order);
        for kind in order {
            let plan = kinds[kind].1(&format!("pod{:03}", round * COUNT + kind));
            times[kind].push(time_one(cluster, plan)?.as_secs_f64() * 1e3);
        }
    }
    for ((kind, _), times) in kinds.iter().zip(&times) {
        let median = Estimate::of(times.iter().copied())?.median;
        table.note(format_args!("{kind}: median, ms"), format_args!("{median:.0}"));
    }
    Ok(times)
}

/// Each pod has the usual token volume.
fn time_one(cluster: &Cluster, plan: PodPlan<'_>) -> anyhow::Result<Duration> {
    let plan = plan.running("echo started").never_restarted();
    let plan = plan.spec("automountServiceAccountToken", true.into());
    let name = plan.manifest()["metadata"]["name"].as_str().unwrap_or_default();
    plan.submit("--validate=false")?;
    let created = SystemTime::now().duration_since(UNIX_EPOCH)?;
    cluster.kubectl(&format!("wait pod/{name} --for=jsonpath={{.status.phase}}=Succeeded"))?;
    let line = cluster.kubectl(&format!("logs {name} --timestamps"))?;
    cluster.kubectl(&format!("delete pod {name}"))?;
    let logged: Timestamp = line.split(' ').next().unwrap_or_default().parse()?;
    Ok(logged.as_duration().unsigned_abs().saturating_sub(created))
}
