//! Installs, uses and removes Aliquot on crun, containerd 1.7, Kubernetes 1.30 and Helm 3.

use serde_json::Value;
use testbed::{Cluster, Run, Variant, figure};

use crate::{
    shared::{Admin, Outcome, own_cluster},
    stock_scheduler::config_condition,
};

fn install_use_and_uninstall(cluster: &Cluster) -> Outcome {
    cluster.install(&[])?;
    cluster.helm("test aliquot")?;
    let plan = |name| cluster.pod(name).limit("1Gi").with_nvidia_runtime();
    let sliced = plan("sliced").start()?;
    assert_eq!(figure::<u64>(&sliced.shell("probe fill")?, "held_mib")?, 448);
    let shared = plan("shared").mode("sm-sharing").start()?;
    assert!(shared.shell("probe info")?.ends_with("mps=1"));
    assert_eq!(shared.total_mebibytes()?, 1024);

    let hidden = plan("hidden").empty_dir("run", "/var/run").never_restarted().create()?;
    let status = hidden.fraction("CreationRefused")?["status"].to_string();
    assert!(status.contains("the volume at /var/run hides"), "{status}");
    drop(hidden);

    let gated = cluster.while_frozen(&cluster.daemon_pod("aliquot-agent")?, || {
        let pod = plan("gated").bound().logging_probe_info().create()?;
        pod.fraction("GateClosed").map(|_| pod)
    })?;
    assert!(gated.log_with("total_mib=")?.starts_with("total_mib=1024 "));

    // `--force` is for pods with no controller. The selector spares the operator, which has no other node to go to.
    cluster.kubectl("drain node1 --ignore-daemonsets --force --pod-selector=!app.kubernetes.io/part-of")?;
    assert_eq!(cluster.kubectl("get pods --output=name")?, "");
    cluster.kubectl("uncordon node1")?;
    cluster.uninstall()
}

fn node_info(cluster: &Cluster, field: &str) -> anyhow::Result<String> {
    let info: Value = cluster.get("node/node1")?["status"]["nodeInfo"].take();
    Ok(info[field].as_str().unwrap_or_default().into())
}

#[test]
fn on_crun() -> Outcome {
    let cluster = own_cluster("crun", Some(Variant::Crun))?;
    assert!(cluster.on_node("oci-runtime --version")?.starts_with("crun"));
    install_use_and_uninstall(&cluster)
}

#[test]
fn on_containerd_1_7() -> Outcome {
    let cluster = own_cluster("containerd-1-7", Some(Variant::Containerd1_7))?;
    assert!(node_info(&cluster, "containerRuntimeVersion")?.starts_with("containerd://1.7."));
    install_use_and_uninstall(&cluster)
}

#[test]
fn on_kubernetes_1_30() -> Outcome {
    let cluster = own_cluster("kubernetes-1-30", Some(Variant::Kubernetes1_30))?;
    assert!(node_info(&cluster, "kubeletVersion")?.starts_with("v1.30."));
    assert!(cluster.kubectl("get --raw=/version")?.contains("v1.30."));
    cluster.install(&["--set=dra.enabled=true"])?;
    assert!(config_condition(&cluster, "DraReady", "False")?.contains("upgrade it to Kubernetes 1.36"));
    cluster.configure(&[])?;
    install_use_and_uninstall(&cluster)
}

#[test]
fn with_helm_3() -> Outcome {
    let cluster = own_cluster("helm-3", Some(Variant::Helm3))?;
    assert!(cluster.command("helm").args(["version", "--short"]).read()?.starts_with("v3."));
    install_use_and_uninstall(&cluster)
}
