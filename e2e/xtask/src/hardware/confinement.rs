//! Unmodified programs on a partition, and what a container can do to the real MPS.

use anyhow::{Context, ensure};
use serde_json::json;
use testbed::{Run, Table, figure, until};

use super::Rig;

const WORKLOADS: [&str; 11] = [
    "torch",
    "torch-threads",
    "torch-graph",
    "jax",
    "runtime",
    "cooperative",
    "built-graph",
    "reset",
    "primary",
    "own-context",
    "own-green",
];

pub(super) fn partition(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let confined = rig.python_pod("confined").limit("8Gi").mode("sm-sharing").share("25%").start()?;
    let rest = rig.python_pod("the-rest").limit("8Gi").mode("sm-sharing").start()?;
    for (pod, workloads) in [(&confined, &WORKLOADS[..]), (&rest, &WORKLOADS[..1])] {
        let sms = pod.fraction("Enforced")?["status"]["containers"][0]["sms"].clone();
        for workload in workloads {
            let outcome = pod.exec().args(["python3", "/checks/confined.py", workload]).read();
            let outcome = outcome.unwrap_or_else(|error| format!("{error:#}"));
            table.equal(
                format_args!("{}: {workload}", pod.name),
                &outcome,
                &format!("count={sms} used={sms} right=True"),
            );
        }
    }
    Ok(())
}

/// No client has work in flight here.
pub(super) fn mps(rig: &Rig, table: &mut Table) -> anyhow::Result<()> {
    let create = |user: u32| {
        let plan = rig
            .cluster
            .pod(&format!("user-{user}"))
            .limit("2Gi")
            .mode("sm-sharing")
            .running("sleep infinity");
        plan.container("securityContext", json!({ "runAsUser": user }))
            .spec("terminationGracePeriodSeconds", 3.into())
            .start()
    };
    let pods = [create(0)?, create(1000)?, create(1001)?];
    let mut clients = pods.iter().map(|pod| pod.probe(&["context"])).collect::<anyhow::Result<Vec<_>>>()?;
    for (pod, client) in pods.iter().zip(&mut clients) {
        table.equal(format_args!("{} is attached", pod.name), &figure(&client.ask("info")?, "mps")?, &1);
    }

    let as_root = |command: &str| {
        let answer = pods[0].shell(&format!("echo {command} | nvidia-cuda-mps-control 2>&1; true"));
        answer.inspect(|answer| println!("root in a container: {command}\n{answer}"))
    };
    let (server, listing) = (as_root("get_server_list")?, as_root("ps")?);
    let refused = as_root("set_default_active_thread_percentage 100")?.contains("Insufficient privileges");
    table.equal("root in a container is refused a setting", &refused, &true);

    rig.cluster.kubectl("delete pod user-1001 --wait=false")?;
    let error = until("the deleted pod's client is detached", || {
        let answer = clients[2].ask("alloc 2").unwrap_or_else(|_| "killed first".into());
        ensure!(answer != "ok", "it still works");
        Ok(answer)
    })?;
    table.row("a deleted pod's client, before its kill", &error, "error 810", error.ends_with("810"));
    table.equal("its neighbour then allocates", clients[1].ask("alloc 2")?.as_str(), "ok");

    let mut listed = listing.lines().filter_map(|line| line.split_whitespace().next()?.parse::<u32>().ok());
    let neighbour = listed.nth(1).context("MPS lists fewer than two clients")?;
    let command = format!("echo terminate_client {server} {neighbour} | nvidia-cuda-mps-control 2>&1; true");
    println!("{}", pods[1].shell(&command)?);
    table.equal(
        "after a user other than root asks MPS to terminate it, a client gets",
        clients[1].ask("alloc 2")?.as_str(),
        "ok",
    );
    as_root(&format!("terminate_client {server} {neighbour}"))?;
    table.note("after root asks MPS to terminate it, the neighbour gets", clients[1].ask("alloc 2")?);
    as_root("quit")?;
    table.note(
        "after root tells MPS to quit, a new process gets",
        pods[1].shell("timeout 5 probe info 2>&1; true")?,
    );
    drop(clients);
    drop(pods);
    table.equal("GPU memory in use with no container left, MiB", &memory_once_idle(rig)?, &0);
    Ok(())
}

fn memory_once_idle(rig: &Rig) -> anyhow::Result<u64> {
    let witness = rig.cluster.pod("witness").limit("1Gi").start()?;
    until("MPS has stopped", || {
        let conditions = rig.cluster.get("gpunode/node1")?["status"]["conditions"].to_string();
        ensure!(conditions.contains("MpsIdle"), "{conditions}");
        Ok(())
    })?;
    Ok(rig.nvml.usage(&witness)?.card)
}
