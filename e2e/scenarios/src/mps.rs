//! MPS when all goes well: its life, who can reach it, and how clients leave it.

use anyhow::{Context, ensure};
use serde_json::json;
use testbed::{figure, until};

use crate::drivers::{restore, with_driver};
use crate::shared::{Admin, Outcome, cluster, under_mps};

#[test(each_scheduler)]
fn mps_runs_only_while_a_container_needs_it() -> Outcome {
    let cluster = cluster();
    for _ in 0..2 {
        cluster.gpu_node_condition("MpsIdle")?;
        assert_eq!(cluster.gpu_processes(1, 1)?, []);
        let pod = under_mps(&cluster, "first-client").running("probe info").never_restarted().create()?;
        assert_eq!(figure::<u8>(&pod.log_with("mps=")?, "mps")?, 1, "it waited for MPS");
        let _staying = under_mps(&cluster, "staying").start()?;
        cluster.gpu_node_condition("MpsServing")?;
        assert_eq!(cluster.gpu_processes(1, 1)?.iter().map(|process| process.1).collect::<Vec<_>>(), [66]);
    }
    Ok(())
}

#[test(each_scheduler)]
fn clients_of_any_user_attach_at_once_and_see_only_the_control_socket() -> Outcome {
    let cluster = cluster();
    let create = |user: u32| {
        under_mps(&cluster, &format!("user-{user}"))
            .container("securityContext", json!({ "runAsUser": user }))
            .create()
    };
    let (pods, mut clients) = ([create(0)?, create(1000)?, create(1001)?], vec![]);
    for pod in &pods {
        pod.wait_until_running()?;
        assert_eq!(pod.shell("ls /tmp/nvidia-mps")?, "control");
        assert!(pod.shell("rm -f /tmp/nvidia-mps/control").is_err());
        clients.push(pod.probe(&["context"])?);
    }
    for client in &mut clients {
        assert_eq!(figure::<u8>(&client.ask("info")?, "mps")?, 1);
    }
    Ok(())
}

#[test(each_scheduler)]
fn a_busy_pod_is_detached_before_its_kill_whether_it_is_deleted_with_grace_or_by_force() -> Outcome {
    let cluster = cluster();
    let neighbour = under_mps(&cluster, "neighbour").start()?;
    let mut bystander = neighbour.probe(&["context"])?;
    for flags in ["--wait=false", "--force"] {
        // As a container's first process, `sleep` ignores the signal to stop.
        let plan = under_mps(&cluster, &format!("busy{}", &flags[1..6])).running("sleep infinity");
        let pod = plan.spec("terminationGracePeriodSeconds", 6.into()).start()?;
        let mut busy = pod.probe(&["context", "launch spin"])?;
        let log_before = cluster.mps_log()?.len();
        cluster.kubectl(&format!("delete pod {} {flags}", pod.name))?;
        if flags != "--force" {
            assert_eq!(busy.ask("alloc 2")?, "ok", "it keeps the GPU through its grace period");
        }
        busy.wait_until_killed()?;
        let log = cluster.mps_log()?.split_off(log_before);
        assert!(log.contains("Terminated client") && !log.contains("work in flight"), "{log}");
        bystander.take(&["alloc 2"])?;
    }
    Ok(())
}

#[test(each_scheduler)]
fn a_process_outside_mps_is_reported_and_left_running() -> Outcome {
    let cluster = cluster();
    let pod = under_mps(&cluster, "outsider").start()?;
    let mut outsider = pod.session("env CUDA_MPS_PIPE_DIRECTORY=/elsewhere probe shell")?;
    outsider.take(&["context"])?;
    assert_eq!(pod.granted("OutsideMps")?, pod.event("OutsideMps")?);
    outsider.take(&["alloc 2"])?;
    drop(outsider);
    pod.granted("AsAsked").map(drop)
}

#[test]
fn creation_is_refused_while_mps_is_full_or_turned_off() -> Outcome {
    let cluster = cluster();
    let crowd = under_mps(&cluster, "crowd").limit("30Gi").start()?;
    crowd.shell("for _ in $(seq 48); do probe hold 2 >>/tmp/held 2>&1 & done")?;
    until("a newcomer is refused", || {
        ensure!(crowd.shell("grep -c held_mib /tmp/held")? == "48", "some have no context yet");
        let newcomer = under_mps(&cluster, "one-too-many").create()?;
        let status = newcomer.wait_for_container("is created or not", |status| {
            status["state"]["running"].is_object() || status["state"]["waiting"]["message"].is_string()
        })?;
        ensure!(status.to_string().contains("MPS is full: it takes 48 processes"), "{status}");
        Ok(())
    })?;
    drop(crowd);

    cluster.configure(&["supportSmSharing=false"])?;
    assert!(cluster.get("daemonset/aliquot-mps --namespace=aliquot").is_err());
    assert!(
        under_mps(&cluster, "turned-away").create()?.refusal()?.contains("set the chart's supportSmSharing")
    );
    assert_eq!(cluster.pod("sliced").limit("2Gi").start()?.total_mebibytes()?, 2048);
    cluster.configure(&[])
}

#[test]
fn an_upgrade_replaces_the_mps_pod_only_when_it_has_no_clients() -> Outcome {
    let cluster = cluster();
    let mps_pod = || cluster.daemon_pod("aliquot-mps").map(|pod| pod["metadata"]["uid"].clone());
    let (old, pod) = (mps_pod()?, under_mps(&cluster, "holds-upgrade").start()?);
    let mut client = pod.probe(&["context"])?;
    cluster.install(&["--set", "mpsDaemon.logLevel=debug"])?;
    cluster.wait_for_setting("mps", "Outdated")?;
    assert_eq!(figure::<u8>(&under_mps(&cluster, "meanwhile").start()?.shell("probe info")?, "mps")?, 1);
    client.take(&["alloc 2"])?;
    assert_eq!(mps_pod()?, old);

    drop(client);
    drop(pod);
    cluster.wait_for_setting("mps", "Enabled")?;
    assert_ne!(mps_pod()?, old);
    cluster.configure(&[])
}

#[test]
fn on_r615_mps_speaks_protocol_3_and_falls_back_to_2_if_that_fails() -> Outcome {
    let cluster = cluster();
    for (faults, protocol) in [(&[][..], "Three"), (&["MpsLacksProtocol3"], "Two")] {
        with_driver(&cluster, "615.0.0", faults, Some("Driver"))?;
        cluster.replace_daemon("aliquot-mps")?;
        cluster.gpu_node_condition("MpsIdle")?;
        let pod = under_mps(&cluster, "on-r615").running("sleep infinity").start()?;
        assert_eq!(figure::<u8>(&pod.shell("probe info")?, "mps")?, 1);
        let busy = pod.probe(&["context", "launch spin"])?;
        cluster.kubectl("delete pod on-r615 --grace-period=3")?;
        drop(busy);
        let log = cluster.mps_log()?;
        assert_eq!(figure::<String>(&log, "protocol")?, protocol);
        assert!(log.contains("Terminated client"), "{log}");
    }
    restore(&cluster)?;
    cluster.replace_daemon("aliquot-mps")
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
            Ok(log.split_once("stopping MPS grace=60s").context("it has not been")?.1.to_owned())
        })?;
        assert!(!stopping.contains("MPS stopped"), "{stopping}");
        drop(client);
        follower.join().unwrap()
    })?;
    assert!(log.ends_with("MPS stopped status=exit status: 0"), "{log}");

    let refused = cluster.pod("needs-mps").limit("2Gi").mode("sm-sharing").create()?;
    assert!(refused.refusal()?.contains("sm-sharing needs MPS"));
    let sliced = cluster.pod("needs-no-mps").limit("2Gi").start()?;
    assert_eq!(sliced.total_mebibytes()?, 2048);

    cluster.install(&[])?;
    refused.wait_until_running()?;
    assert_eq!(figure::<u8>(&refused.shell("probe info")?, "mps")?, 1);
    Ok(())
}
