//! Limits through restarts of everything around them.

use anyhow::ensure;
use testbed::{figure, until};

use crate::drivers::set_faults;
use crate::shared::{Admin, Outcome, cluster};

#[test]
fn the_agent_registers_once_after_each_restart_of_containerd() -> Outcome {
    const RESTARTS: usize = 20;
    let cluster = cluster();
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
    assert_eq!(pod.total_mebibytes()?, 1024);
    assert_eq!(
        cluster.daemon_pod("aliquot-agent")?["status"]["containerStatuses"][0]["restartCount"],
        agent["status"]["containerStatuses"][0]["restartCount"]
    );
    Ok(())
}

#[test(each_scheduler)]
fn a_new_agent_keeps_the_grants_and_disturbs_no_container() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("survivor").limit("2Gi").running("probe hold 512").start()?;
    pod.log_with("held_mib")?;
    pod.fraction("Enforced")?;
    let grants = cluster.get("gpunode/node1")?["status"]["grants"].take();

    cluster.replace_daemon("aliquot-agent")?;
    assert_eq!(cluster.get("gpunode/node1")?["status"]["grants"], grants);
    assert_eq!(figure::<u64>(&pod.shell("probe info")?, "free_mib")?, 2048 - 512 - 2 * 518);
    assert_eq!(pod.restarts()?, 0);
    Ok(())
}

#[test(each_scheduler)]
fn a_new_agent_meets_a_request_before_the_runtime_has_synchronized_with_it() -> Outcome {
    let cluster = cluster();
    let guaranteed = cluster.pod("guaranteed").limit("20Gi").start()?;
    let burster = cluster.pod("burster").request("1Gi").limit("80Gi").start()?;
    let (mut requester, burst) = (guaranteed.probe(&["create 2"])?, burster.probe(&["create 75000"])?);

    // The runtime holds back Synchronize while any pod is stopping. Hiding its socket has the same effect.
    cluster.on_node("mv /run/nri/nri.sock /run/nri/hidden.sock")?;
    cluster.signal_process(cluster.agent_process()?.pid, "KILL")?;
    cluster.gpu_node_condition("NriUnavailable")?;
    requester.take(&["create 16000"])?;
    burst.wait_until_killed()?;
    cluster.on_node("mv /run/nri/hidden.sock /run/nri/nri.sock")?;
    cluster.node_condition(Some("AgentReady"))?;
    cluster.wait_until_ready()
}

#[test]
fn the_grant_of_a_pod_that_was_deleted_while_the_agent_was_away_ends() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("unseen").limit("1Gi").start()?;
    cluster.while_frozen(&cluster.daemon_pod("aliquot-agent")?, || {
        cluster.restart_containerd(1).map(|()| drop(pod))
    })?;
    until("the grant is gone", || {
        ensure!(cluster.on_node("ls /var/lib/aliquot/grants")?.is_empty(), "it is not");
        cluster.wait_until_ready()
    })
}

#[test]
fn containers_are_capped_while_the_api_server_and_nvml_both_stall() -> Outcome {
    let cluster = cluster();
    // The logs of earlier agents may be removed at any moment, so only those of this one count.
    let agent = cluster.daemon_pod("aliquot-agent")?["metadata"]["name"].take();
    let logs = format!("/var/log/pods/aliquot_{}_*/agent/*.log", agent.as_str().unwrap_or_default());
    let connections = || cluster.on_node(&format!("cat {logs} | grep -c 'connected to NRI'"));
    let pod = cluster.pod("restless").limit("1Gi").logging_probe_info().start()?;
    pod.log_with("total_mib=1024")?;
    let (before, pid) = (connections()?, cluster.first_process(&pod.object()?)?);

    set_faults(&cluster, &["NvmlStalls"])?;
    cluster.signal("api-server", "STOP")?;
    // This sleep sets the length of the fault. It is long enough for every task of the agent to run into the stall.
    std::thread::sleep(std::time::Duration::from_secs(10));
    // The kubelet restarts a container with or without an API server.
    let second_run = cluster.on_node(&format!("kill {pid}")).and_then(|_| {
        until("it has run again", || {
            cluster.on_node("grep total_mib /var/log/pods/default_restless_*/main/1.log")
        })
    });
    cluster.signal("api-server", "CONT")?;
    set_faults(&cluster, &[])?;

    assert_eq!(figure::<u64>(&second_run?, "total_mib")?, 1024);
    assert_eq!(connections()?, before, "containerd drops a plugin that answers late");
    cluster.wait_until_ready()
}
