//! The operator and the plugin against a real API server that holds a large cluster.

use std::{
    fs::{self, File},
    process::{Child, Command},
    time::{Duration, Instant},
};

use anyhow::ensure;
use kube::Client;
use serde::{Deserialize, Serialize};
use serde_json::json;
use testbed::{Assets, Cluster, Plan, Run, Scheduler, Table, kibibytes, until, workspace};
use tokio::time::sleep;

use crate::{
    api::Api,
    population::{self, FRACTIONAL_ON_EACH},
    quantile, tenants,
};

const SIZES: [usize; 2] = [100, 1000];
/// How long to watch an idle operator for writes. This is longer than its usual polling intervals.
const QUIET: Duration = Duration::from_secs(25);
const DEADLINE: Duration = Duration::from_mins(20);
const CHANGES: usize = 300;

#[derive(Serialize, Deserialize)]
struct Figures {
    /// How long the API server took to store the cluster's objects, before the operator ran.
    baseline_seconds: f64,
    settling_seconds: f64,
    cpu_seconds: f64,
    writes_for_each_pod: f64,
    peak_mebibytes: u32,
    quiet_writes: f64,
    change_p99_ms: f64,
    admission_p99_ms: f64,
    quota_p99_ms: f64,
    status_seconds: f64,
    top_seconds: f64,
}

pub(crate) fn run(table: &mut Table) -> anyhow::Result<()> {
    table.begin("scale");
    let (mut all, mut baselines) = (vec![], vec![]);
    for nodes in SIZES {
        let figures = on_a_new_cluster(nodes, Scheduler::Kai)?;
        all.push(report(table, nodes, &figures));
        baselines.push(figures.baseline_seconds);
    }
    table.note(
        "without the operator, the time to store each cluster's objects, s; its growth",
        format_args!("{:.1}, {:.1}; {:.1}", baselines[0], baselines[1], baselines[1] / baselines[0]),
    );
    for (index, what) in ["time", "CPU", "memory"].into_iter().enumerate() {
        let growth = all[1][index] / all[0][index];
        table.row(
            format_args!("growth of {what} for ten times the cluster"),
            format_args!("{growth:.1}"),
            "at most 10",
            growth <= 10.0,
        );
    }
    Ok(())
}

pub(crate) fn run_under_dra(table: &mut Table) -> anyhow::Result<()> {
    table.begin("dra-scale");
    report(table, SIZES[1], &on_a_new_cluster(SIZES[1], Scheduler::Kube)?);
    Ok(())
}

/// Returns the figures that should grow no faster than the cluster: time, CPU and memory.
fn report(table: &mut Table, nodes: usize, figures: &Figures) -> [f64; 3] {
    let &Figures { settling_seconds, cpu_seconds, peak_mebibytes, .. } = figures;
    table.note(
        format_args!("{nodes} nodes: to describe every pod, s; the operator's CPU in that, s"),
        format_args!("{settling_seconds:.1}; {cpu_seconds:.1}"),
    );
    table.note(
        format_args!("{nodes} nodes: writes for each GpuFraction"),
        format_args!("{:.2}", figures.writes_for_each_pod),
    );
    table.at_most(format_args!("{nodes} nodes: the operator's peak memory, MiB"), peak_mebibytes.into(), 150);
    table.equal(
        format_args!("{nodes} nodes: writes but leases in {QUIET:?} of quiet"),
        &figures.quiet_writes.abs(),
        &0.0,
    );
    for (what, value, goal) in [
        ("from a pod's change to its GpuFraction, p99, ms", figures.change_p99_ms, 1000.0),
        ("an admission review, p99, ms", figures.admission_p99_ms, 5.0),
        ("the same with a quota, p99, ms", figures.quota_p99_ms, 50.0),
        ("kubectl aliquot top for one namespace, s", figures.top_seconds, 1.0),
        ("kubectl aliquot status, s", figures.status_seconds, 2.0),
    ] {
        table.under(format_args!("{nodes} nodes: {what}"), value, goal);
    }
    [settling_seconds, cpu_seconds, peak_mebibytes.into()]
}

fn on_a_new_cluster(nodes: usize, scheduler: Scheduler) -> anyhow::Result<Figures> {
    eprintln!("Making a cluster of {nodes} nodes");
    let cluster =
        Cluster::start(Assets::in_workspace(), &Plan { nodes: 0, scheduler, ..Plan::named("scale") })?;
    cluster.kubectl("create namespace aliquot")?;
    until("the namespace has its account", || {
        cluster.kubectl("get serviceaccount/default --namespace=aliquot")
    })?;
    let uses_dra = scheduler == Scheduler::Kube;
    if !uses_dra {
        cluster.kubectl("delete mutatingadmissionpolicybinding/kai validatingadmissionpolicybinding/kai")?;
        cluster.signal("kai", "TERM")?;
    }
    // They would find the nodes dead, and evict their pods.
    for daemon in ["controller-manager", "scheduler"] {
        cluster.signal(daemon, "TERM")?;
    }
    cluster.command(workspace().join("target/release/aliquot-operator")).arg("prepare").read()?;
    let config = json!({
        "apiVersion": "gpu-fractioning.kai.scheduler/v1alpha1", "kind": "GpuFractioningConfig",
        "metadata": { "name": "default" }, "spec": { "nodeSelector": { "nvidia.com/gpu.present": "true" }, "dra": { "enabled": uses_dra } },
    });
    cluster.apply(&config.to_string())?;
    cluster.kubectl(
        "create service externalname aliquot-admission --namespace=aliquot --external-name=localhost",
    )?;
    let figures = cluster.command(std::env::current_exe()?).arg(format!("--scale-inside={nodes}")).read()?;
    Ok(serde_json::from_str(&figures)?)
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn measure(nodes: usize) -> anyhow::Result<()> {
    let api = Api(Client::try_default().await?);
    let config =
        api.get("/apis/gpu-fractioning.kai.scheduler/v1alpha1/gpufractioningconfigs", "default").await?;
    let uses_dra = config["spec"]["dra"]["enabled"] == true;
    let storing = Instant::now();
    let uids = population::create(&api, nodes, uses_dra).await?;
    let baseline_seconds = storing.elapsed().as_secs_f64();

    let (started, mut operator) =
        (Instant::now(), Command::new(workspace().join("target/release/aliquot-operator")));
    let operator = operator
        .args(["run", "--namespace=aliquot", "--image=none", "--admission-port=443"])
        .stdout(File::create("logs/operator.log")?);
    // It ends with the cluster.
    let operator = operator.stderr(File::create("logs/operator-errors.log")?).spawn()?;
    let statuses_written = || {
        api.counter("apiserver_request_total", |series| {
            series.contains(r#"resource="gpufractions""#)
                && series.contains(r#"subresource="status""#)
                && series.contains(r#"code="200""#)
        })
    };
    let all_fractions = f64::from(u32::try_from(nodes * FRACTIONAL_ON_EACH)?);
    while statuses_written().await? < all_fractions {
        ensure!(started.elapsed() < DEADLINE, "the operator does not finish");
        sleep(Duration::from_millis(if nodes > SIZES[0] { 2000 } else { 200 })).await;
    }
    let (settling_seconds, cpu_seconds) = (started.elapsed().as_secs_f64(), cpu_seconds(&operator)?);

    let quiet_writes = quiet_writes(&api).await?;
    let is_apply =
        |series: &str| series.contains(r#"resource="gpufractions""#) && series.contains(r#"verb="APPLY""#);
    let figures = Figures {
        baseline_seconds,
        settling_seconds,
        cpu_seconds,
        writes_for_each_pod: api.counter("apiserver_request_total", is_apply).await? / all_fractions,
        quiet_writes,
        change_p99_ms: quantile(time_changes(&api, nodes).await?, 99),
        admission_p99_ms: quantile(tenants::time_reviews(uses_dra, std::iter::repeat_n(0, 1000)).await?, 99),
        quota_p99_ms: quantile(
            tenants::time_reviews(uses_dra, (1..population::teams(nodes)).cycle().take(300)).await?,
            99,
        ),
        status_seconds: time_status(nodes)?,
        top_seconds: tenants::time_top(uids)?,
        peak_mebibytes: kibibytes(&fs::read_to_string(format!("/proc/{}/status", operator.id()))?, "VmHWM")?
            .div_ceil(1024)
            .try_into()?,
    };
    println!("{}", json!(figures));
    Ok(())
}

fn cpu_seconds(process: &Child) -> anyhow::Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id()))?;
    Ok(stat.split(' ').skip(13).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
}

/// Waits for two seconds without a write, and then counts the write requests during [`QUIET`]. A request that changes
/// nothing counts too.
async fn quiet_writes(api: &Api) -> anyhow::Result<f64> {
    let writes = || {
        api.counter("apiserver_request_total", |series| {
            let is_write = ["POST", "PUT", "PATCH", "APPLY", "DELETE"]
                .iter()
                .any(|verb| series.contains(&format!(r#"verb="{verb}""#)));
            is_write && !series.contains(r#"resource="leases""#)
        })
    };
    let mut before = writes().await?;
    for _ in 0..30 {
        sleep(Duration::from_secs(2)).await;
        if std::mem::replace(&mut before, writes().await?) >= before {
            break;
        }
    }
    sleep(QUIET).await;
    Ok(writes().await? - before)
}

async fn time_changes(api: &Api, nodes: usize) -> anyhow::Result<Vec<Duration>> {
    let mut times = vec![];
    for tenant in (0..).step_by(nodes * FRACTIONAL_ON_EACH / CHANGES).take(CHANGES) {
        let namespace = format!("namespaces/team{}", population::team_of(tenant, nodes));
        let fractions = &format!("/apis/aliquot.dev/v1alpha1/{namespace}/gpufractions");
        let (name, started) = (format!("tenant{tenant}"), Instant::now());
        ensure!(
            api.get(fractions, &name).await?["status"]["conditions"][0]["reason"] == "Enforced",
            "{name} was not described"
        );
        api.set_status(&format!("/api/v1/{namespace}/pods"), &name, &json!({ "phase": "Succeeded" })).await?;
        while api.get(fractions, &name).await?["status"]["conditions"][0]["reason"] != "Finished" {
            ensure!(started.elapsed() < DEADLINE, "{name} is not described again");
            sleep(Duration::from_millis(2)).await;
        }
        times.push(started.elapsed());
    }
    Ok(times)
}

/// The median of three runs. No agent answers here.
fn time_status(nodes: usize) -> anyhow::Result<f64> {
    let mut times = vec![];
    for _ in 0..3 {
        let started = Instant::now();
        let screen = Command::new("kubectl").args(["aliquot", "status"]).read()?;
        times.push(started.elapsed());
        ensure!(screen.matches(": Ready, driver").count() == nodes, "not every node is shown Ready");
    }
    Ok(quantile(times, 50) / 1e3)
}
