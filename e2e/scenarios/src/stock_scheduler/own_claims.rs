//! Claims that users write, and pods that ask for `nvidia.com/gpu`.

use anyhow::ensure;
use serde_json::{Value, json};
use testbed::{Cluster, Pod, PodPlan, until};

use super::{config_condition, waits_because};
use crate::{
    plugin::wait_for_text,
    shared::{Admin, Outcome, cluster},
};

/// A device that the scheduler can allocate, and whose driver runs on no node.
const OTHER_DRIVER: &str = r#"
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu.example.com}
spec: {selectors: [{cel: {expression: device.driver == "gpu.example.com"}}]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: gpu.example.com}
spec:
  driver: gpu.example.com
  allNodes: true
  pool: {name: example, generation: 1, resourceSliceCount: 1}
  devices: [{name: gpu0}]
"#;

fn write_claim<'a>(
    cluster: &'a Cluster,
    name: &str,
    class: &str,
    amounts: &Value,
) -> anyhow::Result<PodPlan<'a>> {
    let request = json!({ "name": "gpu", "exactly": { "deviceClassName": class, "capacity": { "requests": amounts } } });
    let claim = json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": { "name": name },
        "spec": { "devices": { "requests": [request] } },
    });
    cluster.apply(&claim.to_string())?;
    Ok(cluster.pod(name).claim("resourceClaimName", name))
}

#[test(stock_scheduler)]
fn a_claim_caps_its_containers_at_what_it_consumed() -> Outcome {
    let cluster = cluster();
    let amounts = json!({ "memory": "4G", "compute": "25", "seats": "1000" });
    let pod = write_claim(&cluster, "own", "sm-sharing.gpu.aliquot.dev", &amounts)?.start()?;
    assert!(pod.shell("probe info")?.starts_with("total_mib=3815 "));
    pod.granted("AsAsked")?;
    let container = pod.fraction("Enforced")?["status"]["containers"][0].clone();
    assert!(container["mode"] == "sm-sharing" && container["sms"].is_number(), "{container}");
    wait_for_text(&cluster, "why own", "is held to 3815Mi")?;

    let second = cluster.pod("second").claim("resourceClaimName", "own").create()?;
    assert!(second.refusal()?.contains("claim own has 0 left"));
    let whole = write_claim(&cluster, "bare", "gpu.aliquot.dev", &json!({}))?.start()?;
    assert_eq!(whole.total_mebibytes()?, 81440);
    drop((pod, second, whole));

    let seatless =
        write_claim(&cluster, "seatless", "sm-sharing.gpu.aliquot.dev", &json!({ "memory": "1Gi" }))?
            .create()?;
    wait_for_text(&cluster, "why seatless", "add seats: 1000")?;
    drop(seatless);
    cluster.kubectl("delete resourceclaims --all").map(drop)
}

#[test(stock_scheduler)]
fn a_pod_is_tried_again_after_a_failure_that_names_no_driver_only_if_its_claim_is_ours() -> Outcome {
    let cluster = cluster();
    cluster.apply(OTHER_DRIVER)?;
    let stranger = write_claim(&cluster, "stranger", "gpu.example.com", &json!({}))?.create()?;
    stranger.event("FailedPrepareDynamicResources")?;
    let ours = write_claim(&cluster, "ours", "gpu.aliquot.dev", &json!({ "memory": "1Gi" }))?.start()?;
    let retried_at =
        |pod: &Pod<'_>| anyhow::Ok(pod.object()?["metadata"]["annotations"]["aliquot.dev/retried-at"].take());
    let before = retried_at(&ours)?;

    // The stranger failed first, and a second failure waits longer, so the stranger's turn is over when ours comes.
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": { "name": "ours.failed" },
        "involvedObject": { "kind": "Pod", "namespace": "default", "name": ours.name },
        "reason": "FailedPrepareDynamicResources", "count": 2, "lastTimestamp": cluster.on_node("date -u +%FT%TZ")?,
        "message": "fetch ResourceClaim ours: no relationship found between node 'node1' and this object",
    });
    cluster.apply(&event.to_string())?;
    until("our pod is tried again", || {
        ensure!(retried_at(&ours)? != before, "its annotation is still {before}");
        Ok(())
    })?;
    assert_eq!(retried_at(&stranger)?, Value::Null);
    drop((ours, stranger));
    cluster.kubectl("delete deviceclass/gpu.example.com resourceslice/gpu.example.com")?;
    cluster.kubectl("delete resourceclaims --all").map(drop)
}

#[test(stock_scheduler)]
fn with_the_agent_away_a_container_under_its_own_claim_does_not_start_again() -> Outcome {
    let cluster = cluster();
    let plan = write_claim(&cluster, "gated", "gpu.aliquot.dev", &json!({ "memory": "1Gi" }))?;
    let pod = plan.logging_probe_info().start()?;
    pod.fraction("Enforced")?;
    cluster.while_frozen(&cluster.daemon_pod("aliquot-agent")?, || {
        cluster.on_node(&format!("kill {}", cluster.first_process(&pod.object()?)?))?;
        pod.fraction("GateClosed")
    })?;
    pod.fraction("Enforced")?;
    assert!(pod.log_with("total_mib=")?.starts_with("total_mib=1024 "));
    drop(pod);
    cluster.kubectl("delete resourceclaims --all").map(drop)
}

#[test(stock_scheduler)]
fn with_the_setting_a_pod_that_asks_for_a_whole_gpu_draws_on_the_same_books() -> Outcome {
    let cluster = cluster();
    cluster.configure(&["dra.extendedResource=true"])?;
    config_condition(&cluster, "ExtendedResourceReady", "True")?;
    let _small = cluster.pod("small").limit("1Gi").start()?;
    let whole = cluster
        .pod("whole")
        .container("resources", json!({ "limits": { "nvidia.com/gpu": "1" } }))
        .start()?;
    assert_eq!(whole.shell("nvidia-smi --query-gpu=memory.total --format=csv,noheader")?, "81440 MiB");
    whole.fraction("Enforced")?;
    waits_because(&cluster.pod("too-late").limit("79Gi").create()?, "is 80416Mi")?;
    drop(whole);
    cluster.configure(&[])
}
