//! Taking the place of NVIDIA's operator, and keeping what was installed as it should be.

use anyhow::ensure;
use serde_json::json;
use testbed::{Run, until};

use crate::{
    gpu_operator::define_crd,
    shared::{Admin, Outcome, cluster},
};

#[test]
fn the_chart_installs_over_what_nvidias_operator_leaves_behind() -> Outcome {
    let cluster = cluster();
    cluster.uninstall()?;
    cluster.kubectl("delete crd/gpufractioningconfigs.gpu-fractioning.kai.scheduler")?;
    define_crd(
        &cluster,
        "gpu-fractioning.kai.scheduler",
        "v1alpha1",
        "GpuFractioningConfig",
        "gpufractioningconfigs",
    )?;
    let every_field = json!({
        "nodeSelector": { "nvidia.com/gpu.present": "true" },
        "tolerations": [{ "operator": "Exists" }],
        "runtimeClassName": "nvidia",
        "fractioningAgent": {
            "annotationPrefix": "nvidia.com/container.", "failOpen": false, "nriSocketPath": "/var/run/nri/nri.sock",
            "retroactiveEnforcement": true, "criSocketPath": "/run/containerd/containerd.sock", "logLevel": "debug",
            "retryInterval": "5s", "stableThreshold": "5m0s", "maxRetries": 0, "readinessPort": 9000,
        },
        "metricsAgent": {
            "enabled": true, "logLevel": "info", "address": ":9400", "path": "/scrape",
            "volumes": [{ "name": "extra", "emptyDir": {} }], "volumeMounts": [{ "name": "extra", "mountPath": "/extra" }],
            "metricNames": { "gpuMemoryUsedBytes": "used", "gpuSmUtilizationPercent": "busy", "gpuSmUtilizationPercentNormalized": "" },
        },
        "mpsDaemon": {
            "logLevel": "warn", "backoff": "1.5s", "stableThreshold": "1h0m0s", "gracefulStopDelay": "1m30s",
            "maxRetries": 3, "resources": { "limits": { "memory": "1Gi" } },
        },
    });
    let config = json!({
        "apiVersion": "gpu-fractioning.kai.scheduler/v1alpha1", "kind": "GpuFractioningConfig", "spec": every_field,
        "metadata": { "name": "default", "finalizers": ["gpu-fractioning.nvidia.com/cleanup-node-conditions"] },
    });
    cluster.apply(&config.to_string())?;
    for name in ["gpu-fractioning-fractiond", "gpu-fractioning-mpsd"] {
        let pod = json!({ "nodeSelector": { "no": "node" }, "containers": [{ "name": "daemon", "image": "none" }] });
        let template = json!({ "metadata": { "labels": { "app": name } }, "spec": pod });
        let spec = json!({ "selector": { "matchLabels": { "app": name } }, "template": template });
        cluster.apply(&json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": { "name": name }, "spec": spec }).to_string())?;
    }

    let elder = cluster.pod("elder").limit("1Gi").bound().running("probe hold 2").start()?;

    cluster.install(&[
        "--take-ownership",
        "--force-conflicts",
        "--set=mpsd.auditLog=true,replicaCount=1,leaderElect=false",
    ])?;
    assert_eq!(cluster.kubectl("get daemonsets --output=name")?, "daemonset.apps/gpu-fractioning-mpsd");
    cluster
        .command("kubectl")
        .args(["apply", "--dry-run=server", "--validate=strict", "--filename=-"])
        .feed(&config.to_string())?;
    let pod = cluster.pod("switched-over").limit("1Gi").running("probe hold 2").start()?;
    let agent = cluster.daemon_pod("aliquot-agent")?;
    assert!(agent["spec"]["containers"][0]["volumeMounts"].to_string().contains("/extra"));
    until("the metrics are where the old object says, under its names", || {
        let page = cluster.ask_agent("9400/scrape")?;
        ensure!(
            page.contains("\nused{") && page.contains("\nbusy{") && page.contains("_normalized{"),
            "{page}"
        );
        Ok(())
    })?;
    elder.fraction("NotEnforced")?;
    assert_eq!(elder.restarts()?, 0);
    drop((pod, elder));

    cluster.kubectl("delete daemonset/gpu-fractioning-mpsd")?;
    cluster.uninstall()?;
    assert_eq!(
        cluster.kubectl("get gpufractioningconfigs,validatingwebhookconfigurations --output=name")?,
        ""
    );
    Ok(())
}

#[test]
fn what_is_changed_in_or_added_to_a_daemon_set_or_a_webhook_is_undone() -> Outcome {
    let cluster = cluster();
    let spec = |object: &str| {
        cluster
            .get(&format!("{object} --namespace=aliquot"))
            .map(|mut object| [object["spec"].take(), object["webhooks"].take()])
    };
    let added = json!([{ "op": "add", "path": "/spec/template/spec/hostNetwork", "value": true }]);
    let opened = json!([{ "op": "replace", "path": "/webhooks/0/failurePolicy", "value": "Ignore" }]);
    let (mps, webhook) = ("daemonset/aliquot-mps", "validatingwebhookconfiguration/aliquot-admission");
    for (object, change) in [
        (mps, format!("set image {mps} mps=other")),
        (mps, format!("patch {mps} --type=json --patch={added}")),
        (webhook, format!("patch {webhook} --type=json --patch={opened}")),
        (webhook, format!("delete {webhook}")),
    ] {
        let before = spec(object)?;
        cluster.kubectl(&format!("--namespace=aliquot {change}"))?;
        until(&format!("`{change}` is undone"), || {
            ensure!(spec(object)? == before, "it is not");
            Ok(())
        })?;
    }
    cluster.configure(&[])
}
