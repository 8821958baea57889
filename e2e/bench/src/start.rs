//! How long a pod takes from its creation to its program's first line, with a fraction and without.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use k8s_openapi::jiff::Timestamp;
use testbed::{Assets, Cluster, Plan, Table};

use crate::quantile;

const PAIRS: usize = 60;

pub(crate) fn run(table: &mut Table) -> anyhow::Result<()> {
    table.begin("start");
    let cluster = Cluster::start(Assets::in_workspace(), &Plan::named("bench-start"))?;
    cluster.install(&[])?;
    let mut times = [vec![], vec![]];
    for turn in 0..2 * PAIRS {
        // Each kind goes first in every other pair.
        let kind = turn.div_ceil(2) % 2;
        times[kind].push(time_one(&cluster, &format!("pod{turn}"), kind == 1)?);
    }
    let [plain, fractional] = times.map(|times| [25, 50, 75].map(|percent| quantile(times.clone(), percent)));
    for (kind, [low, median, high]) in [("plain", plain), ("fractional", fractional)] {
        table.note(
            format_args!("a {kind} pod: median (quartiles), ms"),
            format_args!("{median:.0} ({low:.0}, {high:.0})"),
        );
    }
    table.under("the difference, %", (fractional[1] / plain[1] - 1.0) * 100.0, 5.0);
    Ok(())
}

/// Both go through KAI's stand-in and NVIDIA's, get a GPU, and have the usual token volume.
fn time_one(cluster: &Cluster, name: &str, is_fractional: bool) -> anyhow::Result<Duration> {
    let plan = cluster.pod(name).running("echo started").spec("restartPolicy", "Never".into());
    let plan = plan.spec("automountServiceAccountToken", true.into());
    let plan = if is_fractional { plan.limit("1Gi") } else { plan };
    plan.submit("--validate=false")?;
    let created = SystemTime::now().duration_since(UNIX_EPOCH)?;
    cluster.kubectl(&format!("wait pod/{name} --for=jsonpath={{.status.phase}}=Succeeded"))?;
    let line = cluster.kubectl(&format!("logs {name} --timestamps"))?;
    cluster.kubectl(&format!("delete pod {name}"))?;
    let logged: Timestamp = line.split(' ').next().unwrap_or_default().parse()?;
    Ok(logged.as_duration().unsigned_abs().saturating_sub(created))
}
