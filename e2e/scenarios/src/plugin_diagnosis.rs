//! `kubectl aliquot`: `why` and `doctor`.

use anyhow::ensure;
use serde_json::json;
use testbed::{Cluster, Pod, Run, until};

use crate::{
    drivers::{restore, with_driver},
    plugin::wait_for_text,
    shared::{Admin, Outcome, cluster},
};

fn is_stuck(cluster: &Cluster, pod: &Pod<'_>, at: &str, next: &str) -> Outcome {
    until(&format!("{} is stuck at {at}", pod.name), || {
        let text = wait_for_text(cluster, &format!("why {}", pod.name), &format!("Stuck at: {at} Because:"))?;
        ensure!(text.split_once("Next:").is_some_and(|(_, step)| step.contains(next)), "{text}");
        Ok(())
    })
}

#[test]
fn why_names_the_step_before_a_node_at_which_a_pod_is_stuck() -> Outcome {
    let cluster = cluster();
    cluster.set_admission("enabled", false)?;
    let typo = cluster.pod("typo").limit("8GB").create()?;
    cluster.set_admission("enabled", true)?;
    is_stuck(&cluster, &typo, "annotation", "write 8G or 8Gi")?;
    let stray = cluster.pod("stray").limit("1Gi").spec("schedulerName", "other".into()).create()?;
    is_stuck(&cluster, &stray, "scheduler name", "schedulerName: kai-scheduler")?;

    let tenants = [cluster.pod("first").limit("50Gi").start()?, cluster.pod("second").limit("50Gi").start()?];
    wait_for_text(&cluster, "why first", "Stuck at: nothing Because: container main is held to 50Gi exit 0")?;
    let large = cluster.pod("large").annotate("gpu-fraction", "0.5").create()?;
    wait_for_text(
        &cluster,
        "why large",
        "no room Because: it requests 40Gi, and the largest fraction that fits is 30Gi",
    )?;
    let other_mode = cluster.pod("other-mode").limit("1Gi").mode("sm-sharing").create()?;
    is_stuck(&cluster, &other_mode, "mode conflict", "gpu-compute.mode: time-slicing")?;

    with_driver(&cluster, "525.1.0", &[], None)?;
    is_stuck(&cluster, &large, "node condition", "upgrade it to r535")?;
    wait_for_text(
        &cluster,
        "doctor",
        "FAIL node1: DriverTooOld: the driver is 525.1.0 Fix: upgrade it to r535 or later exit 1",
    )?;
    wait_for_text(&cluster, "status", "node1: NOT READY")?;
    drop((large, other_mode, tenants));
    restore(&cluster)
}

#[test]
fn why_names_the_step_on_its_node_at_which_a_pod_is_stuck() -> Outcome {
    let cluster = cluster();
    let refused = cluster.pod("refused").limit("1Gi").mount("/tmp", "/run/aliquot/own").create()?;
    is_stuck(&cluster, &refused, "creation", "mount it outside /run/aliquot")?;
    let crashing = cluster.pod("crashing").limit("1Gi").running("probe hold 2000").create()?;
    is_stuck(&cluster, &crashing, "cap", "kubectl aliquot resize --limit")?;
    drop((refused, crashing));

    let burster = cluster.pod("burster").request("1Gi").limit("100Gi").start()?;
    let claimant = cluster.pod("claimant").limit("8Gi").start()?;
    let burst = burster.probe(&["create 80000"])?;
    claimant.probe(&["create 4000"])?;
    burst.wait_until_killed()?;
    is_stuck(&cluster, &burster, "eviction", "kubectl aliquot resize --request")?;
    assert_eq!(burster.metric("aliquot_container_evictions_total")?, Some(1.0));

    cluster.while_frozen(&cluster.daemon_pod("aliquot-agent")?, || {
        let gated = cluster.pod("gated").limit("1Gi").never_restarted().create()?;
        is_stuck(&cluster, &gated, "gate", "create the pod again")
    })?;
    cluster.wait_until_ready()
}

#[test]
fn what_an_agent_reports_of_unbooked_memory_and_a_lost_gpu_reaches_the_user() -> Outcome {
    let cluster = cluster();
    let victim = cluster.pod("victim").limit("1Gi").start()?;
    victim.fraction("Enforced")?;
    let gpu = cluster.get("gpunode/node1")?["status"]["gpus"][0]["uuid"].clone();
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": { "name": "victim.refused" },
        "involvedObject": {
            "kind": "Pod", "namespace": "default", "name": "victim", "uid": victim.object()?["metadata"]["uid"],
        },
        "source": { "component": "aliquot-agent" }, "type": "Warning",
        "reason": "GpuMemoryRequestRefused", "message": "pod hog holds the memory; stop it",
    });
    cluster.apply(&event.to_string())?;
    wait_for_text(&cluster, "why victim", "request Because: pod hog holds the memory Next: stop it")?;

    let reports = [
        (
            "/status/unbookedContainers",
            json!([{ "namespace": "team", "pod": "hog", "container": "main", "gpu": gpu }]),
        ),
        ("/status/grants/0/gpuProblem", json!("the GPU is lost; reboot the node")),
    ];
    let patch = |operation: &str| {
        let steps =
            reports.each_ref().map(|(path, value)| json!({ "op": operation, "path": path, "value": value }));
        let arguments = ["patch", "gpunode/node1", "--subresource=status", "--type=json", "--patch"];
        cluster.command("kubectl").args(arguments).arg(json!(steps).to_string()).read()
    };
    // The agent would correct the status, so it is stopped while the test writes in its place.
    cluster.while_frozen(&cluster.daemon_pod("aliquot-agent")?, || {
        patch("add")?;
        victim.fraction("GpuUnavailable")?;
        wait_for_text(&cluster, "why victim", "Next: reboot the node Also: pod hog holds the memory")?;
        wait_for_text(&cluster, "status", "GPU 0 is used without a booking by team/hog (main)")?;
        patch("remove")
    })?;
    victim.fraction("Enforced")?;
    cluster.wait_until_ready()
}

#[test]
fn doctor_passes_a_sound_cluster_and_gives_the_fix_for_each_fault_also_before_installation() -> Outcome {
    let cluster = cluster();
    wait_for_text(
        &cluster,
        "doctor",
        "node1: NRI is on, and the Guard back end holds on driver 580.0.0 exit 0",
    )?;
    cluster.uninstall()?;
    wait_for_text(
        &cluster,
        "doctor",
        "not installed yet ok node1: fit, and would get the Guard back end on r580 exit 0",
    )?;

    cluster.kubectl(r#"patch configs.kai.scheduler/kai-config --type=merge --patch={"spec":{"global":{"gpuSharingMode":"NonMemoryEnforced"}}}"#)?;
    cluster.kubectl("delete runtimeclass/nvidia")?;
    cluster.kubectl("label node node1 nvidia.com/gpu.memory-")?;
    let text = wait_for_text(&cluster, "doctor", "exit 1")?;
    for failure in [
        "KAI Scheduler: in NonMemoryEnforced mode Fix:",
        "Runtime class: nvidia does not exist Fix:",
        "node1: KAI needs the label",
    ] {
        assert!(text.contains(&format!("FAIL {failure}")), "{text}");
    }
    Ok(())
}
