//! The agent on a real node that holds 250 fractional pods.

use std::{fs, thread, time::Duration};

use anyhow::ensure;
use serde_json::{Value, json};
use testbed::{Assets, Cluster, Gpus, PROBE_IMAGE, Plan, Run, Table, kibibytes, until};

use crate::{quantile, relay};

const RESIDENTS: usize = 250;
const LIFETIMES: usize = 2000;
const FRACTIONAL_IN_A_POD: usize = 10;
/// The two kinds are compared at p99, which needs as many samples of each.
const PLAIN_IN_A_POD: usize = 10;
/// After this many container lifetimes the agent's allocator has seen every size, so its heap should stop growing.
const WARM_UP: usize = 200;
const RESTARTS: usize = 5;

pub(crate) fn run(table: &mut Table) -> anyhow::Result<()> {
    table.begin("agent");
    let plan = Plan::named("bench-agent");
    let cluster = Cluster::start(Assets::in_workspace(), &plan)?;
    let log = || fs::read_to_string(plan.folder.join("logs/relay.log")).unwrap_or_default();
    // The test cluster's nodes keep their files in memory, and a real node keeps them on a disk.
    let on_disk = r#"mkdir "$0" /var/lib/aliquot && mount --bind "$0" /var/lib/aliquot"#;
    cluster.node_command(1, "sh").args(["-c", on_disk]).arg(plan.folder.join("state")).read()?;
    cluster.daemon("relay", Some(1), &[&std::env::current_exe()?.to_string_lossy(), "--relay"])?;
    cluster.install(&[&format!(
        "--set=fractioningAgent.nriSocketPath={},admission.binders={{admin}}",
        relay::SOCKET
    )])?;
    for batch in (0..RESIDENTS).step_by(25) {
        eprintln!("{batch} pods");
        let pods: Vec<_> = (batch..batch + 25)
            .map(|number| pod(&format!("resident{number}"), "sleep infinity", 1, 0))
            .collect();
        cluster.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": pods }).to_string())?;
        wait_until_none_is(&cluster, "status.phase!=Running")?;
    }

    let (before, mut footprints) = (log().len(), vec![]);
    for done in (FRACTIONAL_IN_A_POD..=LIFETIMES).step_by(FRACTIONAL_IN_A_POD) {
        cluster.apply(
            &pod(&format!("passing{done}"), "true", FRACTIONAL_IN_A_POD, PLAIN_IN_A_POD).to_string(),
        )?;
        cluster.kubectl(&format!(
            "wait pod/passing{done} --for=jsonpath={{.status.phase}}=Succeeded --timeout=2m"
        ))?;
        cluster.kubectl(&format!("delete pod passing{done}"))?;
        if done % WARM_UP == 0 {
            let agent = cluster.agent_process()?;
            // A probe or a repair holds a descriptor for a moment. One that has leaked is there at every look.
            let looks = (0..20).map(|_| {
                thread::sleep(Duration::from_millis(50));
                agent.descriptors()
            });
            let descriptors = looks.min().unwrap_or_default();
            footprints.push((agent.pid, kibibytes(&agent.read("status"), "RssAnon")?, descriptors));
            eprintln!("{done} lifetimes: {:?}", footprints.last());
        }
    }
    report_answers(table, &log()[before..])?;
    let [(pid, memory, descriptors), .., (last_pid, last_memory, last_descriptors)] = footprints[..] else {
        anyhow::bail!("too few readings")
    };
    ensure!(pid == last_pid, "the agent was restarted");
    let what = format!("after {WARM_UP} and {LIFETIMES} container lifetimes");
    table.row(
        format_args!("its heap {what}, KiB"),
        format_args!("{memory}; {last_memory}"),
        "within 5%",
        last_memory * 100 <= memory * 105,
    );
    table.row(
        format_args!("its descriptors {what}"),
        format_args!("{descriptors}; {last_descriptors}"),
        "no more",
        last_descriptors <= descriptors,
    );

    let resident = kibibytes(&cluster.agent_process()?.read("status"), "VmRSS")?;
    table.at_most("its resident memory at the end, MiB", resident.div_ceil(1024), 40);

    let times = (0..RESTARTS).map(|_| time_registration(&cluster, &|| log().matches("synchronized").count()));
    let slowest = quantile(times.collect::<anyhow::Result<_>>()?, 100);
    table.under(
        format_args!("from its start to its registration, slowest of {RESTARTS}, ms"),
        slowest,
        1000.0,
    );
    Ok(())
}

fn report_answers(table: &mut Table, log: &str) -> anyhow::Result<()> {
    let times = |kind: &str| -> Vec<_> {
        log.lines()
            .filter_map(|line| line.strip_prefix(kind)?.trim().parse().ok())
            .map(Duration::from_micros)
            .collect()
    };
    ensure!(times("fractional").len() == LIFETIMES, "{} creations were timed", times("fractional").len());
    let median_and_p99 = |kind| [50, 99].map(|percent| quantile(times(kind), percent));
    let [echo, plain, fractional] = ["echo", "plain", "fractional"].map(median_and_p99);
    for ([median, p99], what) in [
        (echo, "an echo at the same moments"),
        (plain, "CreateContainer of a plain container"),
        (fractional, "CreateContainer of a fractional one"),
    ] {
        table.note(format_args!("{what}: median; p99, ms"), format_args!("{median:.2}; {p99:.2}"));
    }
    table.up_to("a fractional container's median, ms", fractional[0], 0.7);
    table.up_to("its p99 above a plain container's, ms", fractional[1] - plain[1], 0.5);
    Ok(())
}

fn time_registration(cluster: &Cluster, registrations: &dyn Fn() -> usize) -> anyhow::Result<Duration> {
    cluster.wait_until_ready()?;
    let before = registrations();
    cluster.signal_process(cluster.agent_process()?.pid, "TERM")?;
    let mut polls = 0..;
    while registrations() == before {
        ensure!(polls.next() < Some(12_000), "the agent does not come back");
        thread::sleep(Duration::from_millis(5));
    }
    let registered = std::time::Instant::now();
    Ok(cluster.agent_process()?.age().saturating_sub(registered.elapsed()))
}

fn wait_until_none_is(cluster: &Cluster, selector: &str) -> anyhow::Result<()> {
    until("the pods run", || {
        let mut kubectl = cluster.command("kubectl");
        let waiting = kubectl.args(["get", "pods", "--output=name", "--field-selector", selector]).read()?;
        ensure!(waiting.is_empty(), "{waiting}");
        Ok(())
    })
}

/// Bound as KAI would bind it. It is on the node's network, since the node has fewer addresses than pods.
fn pod(name: &str, command: &str, fractional: usize, plain: usize) -> Value {
    let command: Vec<_> = command.split(' ').collect();
    let container =
        |number| json!({ "name": format!("c{number}"), "image": PROBE_IMAGE, "command": command });
    // The two kinds take turns, so that both meet the same load on the node.
    let mut numbers: Vec<_> = (0..fractional + plain).collect();
    numbers.sort_by_key(|number| number % fractional);
    let gpu = &Gpus::SIMULATED.uuids(1)[0];
    let keys = (0..fractional).flat_map(|number| {
        [("gpu-memory.limit", "256Mi"), ("gpus.devices", gpu)]
            .map(|(suffix, value)| (format!("nvidia.com/container.c{number}.{suffix}"), json!(value)))
    });
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name, "annotations": keys.collect::<Value>() },
        "spec": {
            "nodeName": "node1", "hostNetwork": true, "restartPolicy": "Never", "automountServiceAccountToken": false,
            "runtimeClassName": "nvidia", "containers": numbers.into_iter().map(container).collect::<Vec<_>>(),
        },
    })
}
