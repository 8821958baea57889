//! Limits through restarts of everything around them.

use anyhow::ensure;
use testbed::{figure, until};

use crate::shared::{Admin, Outcome, whole_cluster};

#[test]
fn the_agent_registers_once_after_each_restart_of_containerd() -> Outcome {
    const RESTARTS: usize = 20;
    let cluster = whole_cluster();
    let agent = cluster.daemon_pod("aliquot-agent")?;
    let log_file =
        format!("/var/log/pods/aliquot_{}_*/agent/*.log", agent["metadata"]["name"].as_str().unwrap());
    // The kubelet cannot show a log while containerd is away.
    let connections =
        || anyhow::Ok(cluster.on_node(&format!("cat {log_file}"))?.matches("connected to NRI").count());
    let before = connections()?;
    for restart in 1..=RESTARTS {
        cluster.restart_containerd(1)?;
        until("the agent has connected again", || {
            let count = connections()? - before;
            ensure!(count == restart, "it has connected {count} times in {restart} restarts");
            Ok(())
        })?;
    }
    cluster.wait_until_ready()?;
    let pod = cluster.pod("after-containerd").limit("1Gi").start()?;
    assert_eq!(figure::<u64>(&pod.shell("probe info")?, "total_mib")?, 1024);
    assert_eq!(
        cluster.daemon_pod("aliquot-agent")?["status"]["containerStatuses"][0]["restartCount"],
        agent["status"]["containerStatuses"][0]["restartCount"]
    );
    Ok(())
}

#[test]
fn a_new_agent_keeps_the_grants_and_disturbs_no_container() -> Outcome {
    let cluster = whole_cluster();
    let pod = cluster.pod("survivor").limit("2Gi").running("probe hold 512").start()?;
    pod.log_with("held_mib")?;
    pod.fraction("Enforced")?;
    let grants = cluster.get("gpunode/node1")?["status"]["grants"].take();

    cluster.replace_daemon("aliquot-agent")?;
    assert_eq!(cluster.get("gpunode/node1")?["status"]["grants"], grants);
    assert_eq!(figure::<u64>(&pod.shell("probe info")?, "free_mib")?, 2048 - 512 - 2 * 518);
    assert_eq!(pod.object()?["status"]["containerStatuses"][0]["restartCount"], 0);
    Ok(())
}
