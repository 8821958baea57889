//! The condition that KAI waits for, through faults and driver upgrades.

use anyhow::ensure;
use serde_json::{Value, json};
use testbed::{Cluster, Run, until};

use crate::{
    drivers::{restore, with_driver},
    shared::{Admin, Outcome, cluster, under_mps},
};

fn daemon_pods(cluster: &Cluster) -> anyhow::Result<String> {
    cluster.kubectl("get pods --namespace=aliquot --output=name --selector=pod-template-generation")
}

fn wait_until_daemons_have_left(cluster: &Cluster) -> Outcome {
    until("the daemons have left", || {
        let left = daemon_pods(cluster)?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
}

fn upgrade_condition(cluster: &Cluster, status: &str) -> anyhow::Result<Value> {
    until(&format!("DriverUpgradeInProgress is {status}"), || {
        let condition = cluster.get("gpufractioningconfig/default")?["status"]["conditions"][3].clone();
        ensure!(condition["status"] == status, "{condition}");
        Ok(condition)
    })
}

#[test]
fn it_turns_false_when_the_agent_hangs() -> Outcome {
    let cluster = cluster();
    cluster.while_frozen(&cluster.daemon_pod("aliquot-agent")?, || {
        cluster.node_condition(Some("AgentNotReady"))
    })?;
    cluster.wait_until_ready()
}

#[test]
fn it_turns_false_when_both_daemon_pods_vanish() -> Outcome {
    let cluster = cluster();
    cluster.kubectl("taint node node1 closed:NoSchedule")?;
    cluster.kubectl("delete pods --namespace=aliquot --selector=pod-template-generation --force")?;
    let condition = cluster.node_condition(Some("AgentNotReady"));
    cluster.kubectl("taint node node1 closed-")?;
    assert_eq!(condition?["status"], "False");
    cluster.wait_until_ready()
}

#[test]
fn it_does_not_move_for_a_quick_restart_or_an_outage_of_the_api_server() -> Outcome {
    let cluster = cluster();
    let before = cluster.node_condition(Some("AgentReady"))?;
    cluster.replace_daemon("aliquot-agent")?;
    assert_eq!(cluster.node_condition(Some("AgentReady"))?, before);

    let logged = |text: &str| {
        cluster
            .on_node(&format!("cat /var/log/pods/aliquot_aliquot-operator*/*/*.log | grep '{text}' | wc -l"))
    };
    let resignations = logged("no longer leading")?;
    cluster.signal("api-server", "STOP")?;
    let resigned = until("the leader has stopped writing", || {
        ensure!(logged("no longer leading")? != resignations, "it still leads");
        Ok(())
    });
    cluster.signal("api-server", "CONT").and(resigned)?;
    // Once a leader has written a new pod's status, it has reconciled the node too.
    until("a pod is admitted", || cluster.pod("after-outage").limit("1Gi").create())?.fraction("Enforced")?;
    assert_eq!(cluster.node_condition(Some("AgentReady"))?, before);
    Ok(())
}

#[test]
fn it_gives_the_cause_of_a_reported_fault() -> Outcome {
    let cluster = cluster();
    for (version, faults, reason, fix) in [
        ("525.1.0", &[][..], "DriverTooOld", "upgrade it to r535"),
        ("580.0.0", &["MigMode"], "UnsupportedGpu", "turn MIG off"),
    ] {
        with_driver(&cluster, version, faults, None)?;
        assert!(cluster.node_condition(Some(reason))?["message"].to_string().contains(fix));
    }
    restore(&cluster)
}

#[test]
fn it_turns_true_by_itself_when_the_driver_arrives_after_the_agent() -> Outcome {
    let cluster = cluster();
    let whole = cluster.on_node("cat /etc/cdi/nvidia.json")?;
    let write_spec = |spec: &str| cluster.node_command(1, "tee").arg("/etc/cdi/nvidia.json").feed(spec);
    let mut without_driver: Value = whole.parse()?;
    without_driver["containerEdits"]["mounts"] = json!([]);
    write_spec(&without_driver.to_string())?;
    cluster.kubectl("delete pods --namespace=aliquot --selector=app.kubernetes.io/name=aliquot-agent")?;
    cluster.gpu_node_condition("NvmlUnavailable")?;

    // The runtime adds the driver's files only to a new container, so the agent has to exit to get them.
    write_spec(&whole)?;
    cluster.node_condition(Some("AgentReady"))?;
    cluster.wait_until_ready()
}

#[test]
fn tenants_stay_enforced_while_an_upgrade_is_queued_and_then_the_daemons_leave_and_come_back() -> Outcome {
    let cluster = cluster();
    let set_state = |state: &str| {
        cluster.kubectl(&format!("label node node1 --overwrite nvidia.com/gpu-driver-upgrade-state{state}"))
    };
    let tenant = under_mps(&cluster, "blocks-upgrade").start()?;
    let daemons = daemon_pods(&cluster)?;

    set_state("=wait-for-jobs-required")?;
    assert!(upgrade_condition(&cluster, "True")?["message"].to_string().contains("node1"));
    tenant.unguarded_probe(&["create 6000"])?.wait_until_killed()?;
    assert_eq!(daemon_pods(&cluster)?, daemons);
    cluster.node_condition(Some("AgentReady"))?;

    set_state("=pod-deletion-required")?;
    assert!(
        cluster.node_condition(Some("DriverUpgrading"))?["message"]
            .to_string()
            .contains("default/blocks-upgrade")
    );
    wait_until_daemons_have_left(&cluster)?;
    drop(tenant);
    until("no pod is named any more", || {
        let message = cluster.node_condition(Some("DriverUpgrading"))?["message"].to_string();
        ensure!(message.contains("the daemons come back"), "{message}");
        Ok(())
    })?;
    assert_eq!(cluster.ask_driver(&json!({ "Processes": { "gpu": 0 } }))?, "[]");

    cluster.ask_driver(&json!({ "Change": { "driver_version": "590.0.0" } }))?;
    set_state("=upgrade-done")?;
    assert_eq!(upgrade_condition(&cluster, "False")?["reason"], "NoDriverUpgrade");
    cluster.wait_until_ready()?;
    assert_eq!(cluster.get("gpunode/node1")?["status"]["driverVersion"], "590.0.0");

    for label in ["nvidia.com/gpu.deploy.client", "nvidia.com/gpu.deploy.device-plugin"] {
        cluster.kubectl(&format!("label node node1 {label}=paused-for-driver-upgrade"))?;
        wait_until_daemons_have_left(&cluster)?;
        cluster.node_condition(Some("DriverUpgrading"))?;
        cluster.kubectl(&format!("label node node1 {label}-"))?;
        cluster.wait_until_ready()?;
    }
    set_state("-")?;
    restore(&cluster)
}
