//! Beside a GPU Operator in its NRI mode. Every other test has its runtime class, and no `ClusterPolicy`.

use anyhow::ensure;
use serde_json::json;
use testbed::{Cluster, until};

use crate::{
    plugin::wait_for_text,
    shared::{Admin, Outcome, cluster},
};

/// A CRD that stores anything.
pub(crate) fn define_crd(cluster: &Cluster, group: &str, version: &str, kind: &str, plural: &str) -> Outcome {
    let schema =
        json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{plural}.{group}") },
        "spec": {
            "group": group,
            "scope": "Cluster",
            "names": { "kind": kind, "plural": plural },
            "versions": [{ "name": version, "served": true, "storage": true, "schema": schema }],
        },
    });
    cluster.apply(&definition.to_string())?;
    until("the CRD is served", || cluster.kubectl(&format!("get {plural}.{group}"))).map(drop)
}

fn wait_for_runtime_class(cluster: &Cluster, class: Option<&str>) -> Outcome {
    until(&format!("the daemons have the runtime class {class:?}"), || {
        for name in ["aliquot-agent", "aliquot-mps"] {
            ensure!(
                cluster.daemon_pod(name)?["spec"]["runtimeClassName"].as_str() == class,
                "{name} has not"
            );
        }
        Ok(())
    })?;
    cluster.gpu_node_condition("MpsIdle")?;
    cluster.wait_until_ready()
}

#[test]
fn with_no_runtime_class_daemons_and_tenants_get_their_gpus_through_cdi() -> Outcome {
    let cluster = cluster();
    define_crd(&cluster, "nvidia.com", "v1", "ClusterPolicy", "clusterpolicies")?;
    let policy = json!({
        "apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": { "name": "cluster-policy" },
        "spec": { "cdi": { "nriPluginEnabled": true } }, "status": { "state": "ready" },
    });
    let plain = json!({ "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": { "name": "plain" }, "handler": "runc" });
    cluster.set_toolkit(&json!({ "nri-management-cdi-device-namespaces": ["aliquot"] }))?;
    cluster.kubectl("label node node1 nvidia.com/gpu.deploy.client=true")?;
    cluster.apply(&format!("{policy}{plain}"))?;
    wait_for_runtime_class(&cluster, None)?;
    // The driver manager waits only for pods that select on this label.
    for name in ["aliquot-agent", "aliquot-mps"] {
        assert_eq!(cluster.daemon_pod(name)?["spec"]["nodeSelector"]["nvidia.com/gpu.deploy.client"], "true");
    }
    let text = wait_for_text(&cluster, "doctor", "Fix: add aliquot to NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES")?;
    assert!(text.contains("deploy/platforms/gpu-operator-nri.yaml"), "{text}");

    let pod = cluster
        .pod("through-cdi")
        .limit("1Gi")
        .mode("sm-sharing")
        .spec("runtimeClassName", "plain".into())
        .start()?;
    assert_eq!(pod.shell("nvidia-smi --query-gpu=memory.total --format=csv,noheader")?, "1024 MiB");
    assert!(pod.shell("probe info")?.ends_with("mps=1"));
    drop(pod);

    cluster.kubectl("delete crd/clusterpolicies.nvidia.com")?;
    wait_for_runtime_class(&cluster, Some("nvidia"))?;
    cluster.kubectl("label node node1 nvidia.com/gpu.deploy.client-")?;
    cluster.set_toolkit(&json!({}))
}
