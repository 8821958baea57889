//! What the chart makes of each platform's values, and of values that were written for NVIDIA's chart.

use std::process::Command;

use serde_json::{Value, json};
use testbed::{Assets, Run, workspace};

use crate::shared::{Outcome, cluster};

fn render(values: &str) -> anyhow::Result<String> {
    let assets = Assets::in_workspace();
    let mut helm = Command::new(assets.path("bin/helm"));
    helm.args(["template", "aliquot", "--namespace=aliquot", "--kube-version=1.30.0", "--values=-"]);
    helm.arg(assets.path("chart")).feed(values)
}

fn rendered(values: &Value, kind: &str) -> anyhow::Result<Value> {
    let all = render(&values.to_string())?;
    let text = all.split("\n---").find(|object| object.contains(&format!("\nkind: {kind}\n")));
    Ok(serde_yaml::from_str(text.unwrap_or_default().trim_start_matches("---"))?)
}

#[test]
fn each_platforms_values_give_objects_that_the_api_server_accepts() -> Outcome {
    let cluster = cluster();
    let files: Vec<_> = std::fs::read_dir(workspace().join("deploy/platforms"))?.collect::<Result<_, _>>()?;
    assert_eq!(files.len(), 5);
    for file in files {
        let objects = render(&std::fs::read_to_string(file.path())?)?;
        let apply = ["apply", "--server-side", "--force-conflicts", "--dry-run=server", "--filename=-"];
        cluster.command("kubectl").args(apply).feed(&objects)?;
    }
    Ok(())
}

#[test]
fn nvidias_values_are_honoured() -> Outcome {
    let resources = json!({ "limits": { "cpu": "500m" }, "requests": { "cpu": "100m", "memory": "64Mi" } });
    let values = json!({
        "global": { "fipsMode": "off" },
        "images": { "operator": { "repository": "mirror.example/kai-scheduler/operator", "tag": "" } },
        "nameOverride": "",
        "skipGpuStackVersionChecks": true,
        "serviceAccount": { "create": true, "name": "", "annotations": { "role": "operator" } },
        "metrics": { "enabled": true, "port": "0" },
        "resources": { "operator": resources },
    });
    let operator = rendered(&values, "Deployment")?["spec"]["template"]["spec"]["containers"][0].clone();
    assert_eq!(operator["resources"], resources);
    assert!(operator["args"].to_string().contains("--metrics-port=0"));
    assert_eq!(rendered(&values, "ServiceAccount")?["metadata"]["annotations"]["role"], "operator");
    Ok(())
}

#[test]
fn those_that_cannot_be_honoured_are_refused_by_name() {
    for (values, name) in [
        ("global: {fipsMode: on}", "global.fipsMode"),
        ("fullnameOverride: mine", "fullnameOverride"),
        ("daemonServiceAccount: {create: false}", "daemonServiceAccount.create"),
        ("images: {mpsd: {tag: v0.1.8}}", "images.mpsd"),
        ("resources: {mpsd: {}}", "mpsd"),
    ] {
        let refusal = render(values).unwrap_err().to_string();
        assert!(refusal.contains(name), "{refusal}");
    }
}

#[test]
fn a_misspelt_value_is_refused_by_name_at_any_depth() {
    for (values, name) in [
        ("fractioningAgent: {watchdgo: Report}", "watchdgo"),
        ("fractioningAgent: {watchdog: report}", "watchdog"),
        ("admission: {gaet: false}", "gaet"),
        ("metricsAgent: {metricNames: {gpuMemoryUsed: x}}", "gpuMemoryUsed"),
        ("mpsDaemon: {resources: {limits: {memroy: 1Gi}}}", "memroy"),
        ("resources: {limts: {memory: 1Gi}}", "limts"),
        ("daemonTolerations: [{key: a, efect: NoSchedule}]", "efect"),
        ("affinity: {nodeAfinity: {}}", "nodeAfinity"),
        ("networkPolicy: {monitoring: [{namespaceSelector: {matchLabel: {a: b}}}]}", "matchLabel"),
    ] {
        let refusal = render(values).unwrap_err().to_string();
        assert!(refusal.contains(name), "{refusal}");
    }
}

#[test]
fn the_network_policy_opens_the_agent_only_to_those_that_are_named() -> Outcome {
    assert!(rendered(&json!({}), "NetworkPolicy")?.is_null());
    let closed = rendered(&json!({ "networkPolicy": { "enabled": true } }), "NetworkPolicy")?;
    let operator =
        json!({ "podSelector": { "matchLabels": { "app.kubernetes.io/name": "aliquot-operator" } } });
    assert_eq!(closed["spec"]["ingress"], json!([{ "ports": [{ "port": "status" }], "from": [operator] }]));

    let peers = json!([{ "ipBlock": { "cidr": "10.0.0.0/28" } }]);
    let values = json!({ "networkPolicy": { "enabled": true, "apiServer": peers, "monitoring": peers } });
    let apply = ["apply", "--server-side", "--force-conflicts", "--dry-run=server", "--filename=-"];
    let applied = cluster().command("kubectl").args(apply).feed(&render(&values.to_string())?)?;
    assert_eq!(applied.matches("networkpolicy").count(), 2);
    Ok(())
}
