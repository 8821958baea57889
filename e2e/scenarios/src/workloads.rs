//! Mistakes in workloads, and the plugin on workloads.

use anyhow::Context;
use serde_json::{Value, json};
use testbed::{Cluster, Run, annotation_key, until, workload};

use crate::{
    plugin::{screen, wait_for_text},
    policies::policy,
    shared::{Outcome, cluster},
};

/// All that kubectl prints for a dry run.
pub(crate) fn try_out(cluster: &Cluster, object: &Value) -> anyhow::Result<String> {
    cluster
        .command("sh")
        .args(["-c", "kubectl create --dry-run=server --filename=- 2>&1"])
        .feed(&object.to_string())
}

#[test]
fn a_mistake_in_any_kind_of_workload_is_warned_of_with_the_fix() -> Outcome {
    let cluster = cluster();
    let (pod, key) = (|| cluster.pod("app"), annotation_key("gpu-memory.limit"));
    for kind in ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob"] {
        assert!(
            try_out(&cluster, &workload(kind, &pod().limit("8GB")))?.contains("write 8G or 8Gi"),
            "{kind}"
        );
        assert!(!try_out(&cluster, &workload(kind, &pod().limit("8Gi")))?.contains("Warning"), "{kind}");
        let mut outside = workload(kind, &pod());
        outside["metadata"]["annotations"][&key] = "8Gi".into();
        assert!(try_out(&cluster, &outside)?.contains("template.metadata.annotations"), "{kind}");
    }
    for (key, fix) in
        [("gpu_memory", "write gpu-memory"), ("compute.aliquot.io/main", "write compute.aliquot.dev/main")]
    {
        let plan = pod().annotate(key, "1");
        assert!(try_out(&cluster, plan.manifest())?.contains(fix));
        assert!(try_out(&cluster, &workload("Deployment", &plan))?.contains(fix));
    }
    let _running = pod().start()?;
    let edit = "kubectl annotate pod app gpu-fractoin=0.5 2>&1";
    assert!(cluster.command("sh").args(["-c", edit]).read()?.contains("write gpu-fraction"));
    Ok(())
}

#[test]
fn why_top_and_resize_take_a_workload_or_a_selector() -> Outcome {
    let cluster = cluster();
    let _team = policy(&cluster, "team", &json!({ "quota": { "request": "5Gi" } }))?;
    let name = "llama-inference-server-with-a-long-name";
    let too_large = try_out(&cluster, &workload("Deployment", &cluster.pod(name).limit("6Gi")))?;
    assert!(too_large.contains("its pods will be refused: GpuFractionPolicy team"), "{too_large}");
    let mut deployment = workload("Deployment", &cluster.pod(name).limit("2Gi"));
    deployment["spec"]["replicas"] = 3.into();
    cluster.apply(&deployment.to_string())?;
    let _other = cluster.pod("other").limit("1Gi").start()?;

    let why = format!("why deploy/{name}");
    wait_for_text(&cluster, &why, "Stuck at: admission Because: a pod of deployment/")?;
    cluster.kubectl(&format!("scale deployment {name} --replicas=2"))?;
    cluster.kubectl(&format!("rollout status deployment {name} --timeout=120s"))?;
    cluster.kubectl("wait gpufractions --all --for=condition=Ready --timeout=120s")?;
    wait_for_text(
        &cluster,
        &format!("why -l app={name}"),
        "Stuck at: nothing Because: container main is held to 2Gi exit 0",
    )?;
    for target in [format!("deployment {name}"), format!("-A -l app={name}")] {
        let top = screen(&cluster, &format!("top {target}"))?;
        assert!(top.matches(name).count() == 2 && !top.contains("other"), "{top}");
    }
    let resized = screen(&cluster, &format!("resize deploy/{name} --limit 3Gi"))?;
    assert!(resized.matches("Granted").count() == 2 && resized.contains("The pod template"), "{resized}");
    assert!(cluster.kubectl(&format!("exec deploy/{name} -- probe info"))?.contains("total_mib=3072"));

    cluster.apply(&workload("CronJob", &cluster.pod("nightly").limit("1Gi")).to_string())?;
    wait_for_text(&cluster, "why cronjob/nightly", "wait for its next run")?;
    cluster.kubectl(&format!("delete deploy/{name} cronjob/nightly --cascade=foreground")).map(drop)
}

#[test]
fn status_counts_whole_gpus_and_shows_a_cordon() -> Outcome {
    let cluster = cluster();
    let advertise = |count: Value| {
        let amounts = json!({ "nvidia.com/gpu": count });
        let patch = json!({ "status": { "capacity": amounts, "allocatable": amounts } });
        cluster.kubectl(&format!("patch node node1 --subresource=status --type=merge --patch={patch}"))
    };
    advertise("2".into())?;
    let plan = cluster.pod("whole").spec("schedulerName", Value::Null);
    let whole = plan.container("resources", json!({ "limits": { "nvidia.com/gpu": "1" } })).start()?;
    wait_for_text(&cluster, "status", "1 of 2 GPUs held whole")?;
    drop(whole);
    advertise(Value::Null)?;

    cluster.kubectl("cordon node1")?;
    wait_for_text(&cluster, "status", "node1: Ready, cordoned, driver")?;
    cluster.kubectl("uncordon node1")?;
    until("the taint has gone", || {
        cluster.get("node/node1")?["spec"]["taints"].is_null().then_some(()).context("it is there")
    })
}
