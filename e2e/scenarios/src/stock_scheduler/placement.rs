//! Annotated pods, placed by the real kube-scheduler on two GPUs that can each give 81440Mi.

use anyhow::ensure;
use serde_json::{Value, json};
use testbed::{Cluster, PodPlan, Run, figure, until};

use super::{wait_for_devices, waits_because};
use crate::{
    plugin::wait_for_text,
    shared::{Outcome, cluster},
};

fn wait_until_no_claim_is_left(cluster: &Cluster) -> Outcome {
    until("the pods and their claims are gone", || {
        let left = cluster.kubectl("get pods,resourceclaims --output=name")?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
}

#[test(stock_scheduler)]
fn deployments_jobs_and_stateful_sets_need_only_the_annotation() -> Outcome {
    let cluster = cluster();
    let script = "probe info; [ $ONCE ] || { trap exit TERM; sleep infinity & wait; }";
    let plan = |size| cluster.pod("template").limit(size).container("command", json!(["sh", "-c", script]));
    plan("1111Mi").submit("--dry-run=server")?;
    let once = plan("3333Mi").never_restarted().container("env", json!([{ "name": "ONCE", "value": "1" }]));
    let workloads = [
        ("apps/v1", "Deployment", plan("2222Mi")),
        ("apps/v1", "StatefulSet", plan("2222Mi")),
        ("batch/v1", "Job", once),
    ];
    for (version, kind, plan) in workloads {
        let (labels, mut template) = (json!({ "kind": kind }), plan.manifest().clone());
        template["metadata"]["labels"] = labels.clone();
        let mut spec = json!({ "template": { "metadata": template["metadata"], "spec": template["spec"] } });
        if kind != "Job" {
            spec["selector"] = json!({ "matchLabels": labels });
        }
        cluster.apply(
            &json!({ "apiVersion": version, "kind": kind, "metadata": { "name": "own" }, "spec": spec })
                .to_string(),
        )?;
    }
    for (kind, total) in [("deployment", 2222), ("statefulset", 2222), ("job", 3333)] {
        let seen: u64 =
            until("it has run", || figure(&cluster.kubectl(&format!("logs {kind}/own"))?, "total_mib"))?;
        assert_eq!(seen, total, "{kind}");
    }
    let templates = cluster.kubectl("get resourceclaimtemplates --output=name")?;
    assert!(
        templates.contains("aliquot-2222mi-time-slicing") && !templates.contains("1111mi"),
        "{templates}"
    );
    cluster.kubectl("delete deployment/own statefulset/own job/own")?;
    wait_until_no_claim_is_left(&cluster)
}

#[test(stock_scheduler)]
fn each_container_of_a_pod_has_its_own_limit_and_an_init_container_borrows_a_booking() -> Outcome {
    let cluster = cluster();
    let main = cluster.pod("several").manifest()["spec"]["containers"][0].clone();
    let named = |name: &str| json!({ "name": name, "image": main["image"], "command": main["command"] });
    let init = json!({ "name": "first", "image": main["image"], "command": ["probe", "info"] });
    let mut plan = cluster.pod("several").limit("50Gi").spec("initContainers", json!([init]));
    plan = plan.spec("containers", ["main", "left", "right"].map(named).into());
    for (name, size, mode) in
        [("first", "60Gi", "time-slicing"), ("left", "2Gi", "sm-sharing"), ("right", "3Gi", "sm-sharing")]
    {
        plan = plan.annotate(&format!("nvidia.com/container.{name}.gpu-memory.limit"), size);
        plan = plan.annotate(&format!("nvidia.com/container.{name}.gpu-compute.mode"), mode);
    }
    let pod = plan.create()?;
    pod.fraction("Enforced")?;
    assert!(cluster.kubectl("logs several --container=first")?.starts_with("total_mib=61440 "));
    for (name, total, mps) in [("main", 51200, 0), ("left", 2048, 1), ("right", 3072, 1)] {
        let info = cluster.kubectl(&format!("exec several --container={name} -- probe info"))?;
        assert_eq!((figure::<u64>(&info, "total_mib")?, figure::<u8>(&info, "mps")?), (total, mps), "{name}");
    }
    let gpus = cluster.get("gpunode/node1")?["status"]["gpus"].take();
    let mut booked = [0, 1].map(|index| gpus[index]["offer"]["booked"].to_string());
    booked.sort();
    assert_eq!(booked, [r#""5Gi""#, r#""60Gi""#]);
    pod.granted("AsAsked").map(drop)
}

#[test(stock_scheduler)]
fn fractions_pack_modes_do_not_mix_and_a_pod_that_waits_says_which_figure_does_not_fit() -> Outcome {
    let cluster = cluster();
    let (large, on_second) =
        (cluster.pod("large").limit("70Gi").start()?, cluster.pod("on-second").limit("20Gi").start()?);
    drop(large);
    let packed = cluster.pod("packed").limit("20Gi").start()?;
    assert_eq!(packed.gpus()?, on_second.gpus()?, "the first GPU is empty, and stays so");

    let sharing = |name, share| cluster.pod(name).limit("1Gi").mode("sm-sharing").share(share);
    let (opener, joiner) = (sharing("opener", "50%").start()?, sharing("joiner", "25%").start()?);
    assert!(opener.gpus()? == joiner.gpus()? && opener.gpus()? != packed.gpus()?);
    wait_for_devices(&cluster, &["sm-sharing", "time-slicing"])?;

    let greedy = sharing("greedy", "50%").create()?;
    waits_because(&greedy, "the largest free share beside 1Gi is 25%")?;
    let waiting = cluster.pod("waiting").limit("60Gi").create()?;
    waits_because(
        &waiting,
        "the largest free fraction for time-slicing is 40480Mi, as each GPU with room is in the other mode",
    )?;
    wait_for_text(&cluster, "why waiting", "40480Mi")?;
    drop((greedy, opener, joiner));
    waiting.wait_until_running()
}

#[test(stock_scheduler)]
fn a_pod_that_takes_the_room_of_one_deleted_by_force_starts_only_when_that_has_stopped() -> Outcome {
    let cluster = cluster();
    let _other_gpu = cluster.pod("other-gpu").limit("79Gi").start()?;
    let stubborn = cluster.pod("stubborn").limit("79Gi").running("probe hold 70000").start()?;
    stubborn.log_with("held_mib=70000")?;
    let successor = cluster.pod("successor").limit("79Gi").running("probe hold 70000").create()?;
    waits_because(&successor, "it requests 79Gi, and the largest free fraction for time-slicing is 544Mi")?;
    cluster.kubectl("delete pod stubborn --force")?;
    successor.wait_until_running()?;
    successor.log_with("held_mib=70000")?;
    assert_eq!(successor.restarts()?, 0);
    Ok(())
}

#[test(stock_scheduler)]
fn a_limit_resizes_and_a_request_stays_within_its_booking() -> Outcome {
    let cluster = cluster();
    let plan = || cluster.pod("resized").annotate("gpu-memory", "2048");
    let pod = plan().start()?;
    plan().submit("")?;
    assert_eq!(pod.total_mebibytes()?, 2048);
    cluster.kubectl("aliquot resize resized --limit=8Gi")?;
    assert_eq!(pod.total_mebibytes()?, 8192);
    let refusal = cluster.kubectl("aliquot resize resized --request=3Gi").unwrap_err().to_string();
    assert!(refusal.split_whitespace().collect::<Vec<_>>().join(" ").contains("has booked 2Gi"), "{refusal}");
    cluster.kubectl("aliquot resize resized --request=1Gi")?;
    let status: Value =
        cluster.command("kubectl").args(["aliquot", "status", "--output=json"]).read()?.parse()?;
    assert_eq!(status["nodes"][0]["gpus"][0]["largestFit"], "79392Mi", "a lower request frees nothing");

    let refused = |plan: PodPlan<'_>| plan.submit("").unwrap_err().to_string();
    assert!(
        refused(cluster.pod("half").annotate("gpu-fraction", "0.5"))
            .contains("gpu-memory.limit, such as 8Gi")
    );
    Ok(())
}
