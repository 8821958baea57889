//! Restarts, rollouts, driver upgrades and uninstallation, while pods hold claims.

use anyhow::ensure;
use serde_json::json;
use testbed::{Run, until};

use super::{wait_for_devices, waits_because};
use crate::{
    plugin::wait_for_text,
    privileges::agents_token,
    shared::{Admin, Outcome, cluster, own_cluster, restart},
};

const BOTH_FREE: [&str; 2] = ["time-slicing"; 2];

#[test(stock_scheduler)]
fn the_slice_the_classes_and_a_claims_files_come_back_and_a_rollout_fails_no_pod() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("resident").limit("2Gi").mode("sm-sharing").start()?;
    cluster.kubectl("rollout restart daemonset/aliquot-agent --namespace=aliquot")?;
    let newcomers =
        (0..8).map(|number| cluster.pod(&format!("new{number}")).limit("1Gi").never_restarted().create());
    let newcomers = newcomers.collect::<anyhow::Result<Vec<_>>>()?;
    cluster.kubectl("rollout status daemonset/aliquot-agent --namespace=aliquot")?;
    for newcomer in &newcomers {
        newcomer.wait_until_running()?;
        assert_eq!(newcomer.total_mebibytes()?, 1024);
    }
    cluster.daemon_pod("aliquot-agent")?;

    // This must follow the rollout. A kubelet that has just started reports the agent as not ready, and a rollout would
    // then delete that agent without waiting for its successor.
    cluster.kubectl("delete resourceslices,deviceclasses --all")?;
    cluster.restart_kubelet(1)?;
    wait_for_devices(&cluster, &["sm-sharing", "time-slicing"])?;
    assert_eq!(cluster.pod("latecomer").limit("1Gi").start()?.total_mebibytes()?, 1024);

    cluster.on_node("rm /run/cdi/gpu.aliquot.dev-*")?;
    restart(&cluster, &pod)?;
    cluster.kill_sandbox(1, &pod.name)?;
    pod.wait_for_restarts(2)?;
    assert_eq!(pod.total_mebibytes()?, 2048);
    cluster.kubectl("delete pods --all").map(drop)
}

#[test(stock_scheduler)]
fn a_node_that_also_has_the_device_plugin_publishes_nothing_and_says_why() -> Outcome {
    let cluster = cluster();
    let set_whole_gpus = |amount: Option<&str>| {
        let gpus = json!({ "nvidia.com/gpu": amount });
        let patch = json!({ "status": { "capacity": gpus, "allocatable": gpus } });
        cluster.kubectl(&format!("patch node/node1 --subresource=status --type=merge --patch={patch}"))
    };
    set_whole_gpus(Some("2"))?;
    assert!(cluster.gpu_node_condition("GpusWithheld")?.contains("booked twice"));
    wait_for_devices(&cluster, &[])?;
    wait_for_text(&cluster, "doctor", "Fix: turn NVIDIA's device plugin off")?;
    let pod = cluster.pod("patient").limit("1Gi").create()?;
    waits_because(&pod, "no node offers its GPUs")?;
    set_whole_gpus(None)?;
    pod.wait_until_running()
}

#[test(stock_scheduler)]
fn in_a_driver_upgrade_the_agent_lets_go_of_the_driver_and_pods_still_end() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("drained").limit("1Gi").start()?;
    cluster.kubectl("label node node1 nvidia.com/gpu-driver-upgrade-state=drain-required")?;
    let standby = cluster.first_process(&cluster.daemon_pod("aliquot-standby")?)?;
    wait_for_devices(&cluster, &[])?;
    assert_eq!(
        cluster.on_node(&format!(
            "cat /proc/{standby}/maps /proc/{standby}/mountinfo | grep -c 'nvidia\\|gpu_sim' || :"
        ))?,
        "0"
    );
    cluster.kubectl("delete pod drained --timeout=60s")?;
    drop(pod);
    assert_eq!(cluster.on_node("ls /run/cdi /var/lib/aliquot/claims | grep -c json || :")?, "0");

    cluster.kubectl("label node node1 nvidia.com/gpu-driver-upgrade-state-")?;
    wait_for_devices(&cluster, &BOTH_FREE)?;
    cluster.wait_until_ready()?;
    assert_eq!(cluster.pod("after").limit("1Gi").start()?.total_mebibytes()?, 1024);
    Ok(())
}

#[test(stock_scheduler)]
fn aliquot_cannot_be_removed_while_a_pod_holds_a_claim_and_then_leaves_nothing() -> Outcome {
    let cluster = own_cluster("dra-uninstall", None)?;
    cluster.install(&[])?;
    cluster.helm("test aliquot")?;
    let pod = cluster.pod("holder").limit("1Gi").start()?;
    let chart = cluster.assets().path("chart");
    let assert_refused = |result: anyhow::Result<String>| {
        let refusal = result.unwrap_err().to_string();
        assert!(refusal.contains("default/holder"), "{refusal}");
    };
    assert_refused(cluster.kubectl("delete gpufractioningconfig/default"));
    assert_refused(cluster.kubectl("delete serviceaccount/aliquot-agent --namespace=aliquot"));
    for command in
        ["uninstall aliquot", &format!("upgrade aliquot {} --set=dra.enabled=false", chart.display())]
    {
        assert_refused(cluster.helm(command));
        // Helm has recorded the attempt, although it changed nothing.
        cluster.helm("rollback aliquot 1")?;
    }
    cluster.check_ready()?;
    cluster.kubectl("delete pod holder --timeout=60s")?;
    drop(pod);
    until("Aliquot can be removed", || cluster.helm("uninstall aliquot"))?;
    cluster.wait_until_uninstalled()?;
    until("nothing is left", || {
        let objects = cluster.kubectl(
            "get resourceslices,deviceclasses,resourceclaimtemplates --all-namespaces --output=name",
        )?;
        let files = cluster
            .on_node("find /var/lib/aliquot /run/cdi /var/lib/kubelet/plugins_registry -mindepth 1")?;
        ensure!(objects.is_empty() && files.is_empty(), "{objects} {files}");
        Ok(())
    })
}

#[test(stock_scheduler)]
fn an_agent_can_write_only_aliquots_slice_of_its_own_node() -> Outcome {
    let cluster = cluster();
    let token = agents_token(&cluster)?;
    let create = |driver: &str, node: &str| {
        let spec = json!({ "driver": driver, "nodeName": node, "pool": { "name": node, "generation": 1, "resourceSliceCount": 1 } });
        let slice = json!({ "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": { "name": "trial" }, "spec": spec });
        let mut kubectl = cluster.command("kubectl");
        kubectl
            .args([
                &format!("--token={token}"),
                "create",
                "--dry-run=server",
                "--validate=false",
                "--filename=-",
            ])
            .feed(&slice.to_string())
    };
    create("gpu.aliquot.dev", "node1")?;
    for refused in [create("gpu.aliquot.dev", "node2"), create("gpu.nvidia.com", "node1")] {
        assert!(refused.unwrap_err().to_string().contains("of its own node"));
    }
    Ok(())
}
