//! The MPS supervisor.

use anyhow::ensure;
use testbed::{Cluster, figure, until};

use crate::shared::{Admin, Outcome, cluster};

fn log(cluster: &Cluster) -> anyhow::Result<String> {
    cluster.kubectl("logs --namespace=aliquot daemonset/aliquot-mps")
}

#[test]
fn a_control_daemon_that_dies_is_restarted_and_running_containers_reach_the_new_one() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("mps-client").limit("2Gi").mode("sm-sharing").start()?;
    for _ in 0..2 {
        let old: u32 = figure(&log(&cluster)?, "pid")?;
        cluster.on_node(&format!("kill -9 {old}"))?;
        until("a new daemon takes clients", || {
            ensure!(figure::<u32>(&log(&cluster)?, "pid")? != old, "none has started");
            ensure!(figure::<u8>(&pod.shell("probe info")?, "mps")? == 1, "the client runs outside MPS");
            Ok(())
        })?;
    }
    let log = log(&cluster)?;
    assert!(log.contains("wait=50ms") && log.contains("wait=100ms"), "{log}");
    cluster.wait_until_ready()
}

#[test]
fn mps_waits_for_its_clients_before_it_stops_and_sm_sharing_is_refused_while_it_is_down() -> Outcome {
    let cluster = cluster();
    let client =
        cluster.pod("last-client").limit("2Gi").mode("sm-sharing").running("probe hold 64").start()?;
    client.log_with("held_mib")?;
    // With its service account gone, the DaemonSet cannot replace the pod.
    let name = cluster.daemon_pod("aliquot-mps")?["metadata"]["name"].as_str().unwrap().to_owned();
    cluster.kubectl("delete --namespace=aliquot serviceaccount/aliquot-mps")?;

    let log = std::thread::scope(|scope| {
        let follower = scope.spawn(|| cluster.kubectl(&format!("logs --namespace=aliquot --follow {name}")));
        cluster.kubectl(&format!("delete --namespace=aliquot --wait=false pod/{name}"))?;
        let stopping = until("MPS is told to stop", || {
            let log = cluster.kubectl(&format!("logs --namespace=aliquot {name}"))?;
            log.contains("stopping MPS").then_some(log).ok_or_else(|| anyhow::anyhow!("it has not been"))
        })?;
        assert!(!stopping.contains("MPS stopped"), "{stopping}");
        drop(client);
        follower.join().unwrap()
    })?;
    assert!(log.contains("MPS stopped status=exit status: 0"), "{log}");

    let refused = cluster.pod("needs-mps").limit("2Gi").mode("sm-sharing").create()?;
    assert!(refused.refusal()?.contains("sm-sharing needs MPS"));
    let sliced = cluster.pod("needs-no-mps").limit("2Gi").start()?;
    assert_eq!(sliced.total_mebibytes()?, 2048);

    cluster.install(&[])?;
    refused.wait_until_running()?;
    assert_eq!(figure::<u8>(&refused.shell("probe info")?, "mps")?, 1);
    Ok(())
}
