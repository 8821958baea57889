//! The chart, the config object and the node condition.

use anyhow::ensure;
use serde_json::{Value, json};
use testbed::{Run, until};

use crate::{
    plugin::wait_for_text,
    shared::{Admin, Outcome, cluster},
};

#[test]
fn the_gpu_node_shows_the_driver_and_each_gpu() -> Outcome {
    let status = cluster().get("gpunode/node1")?["status"].take();
    assert_eq!(
        [&status["driverVersion"], &status["backend"], &status["memory"]],
        ["580.0.0", "Guard", "160Gi"]
    );
    assert_eq!([&status["gpus"][1]["memory"], &status["gpus"][1]["allocatable"]], ["80Gi", "81440Mi"]);
    Ok(())
}

#[test]
fn one_category_lists_all_of_aliquots_objects() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("listed").limit("1Gi").create()?;
    pod.fraction("Enforced")?;
    let names = cluster.kubectl("get aliquot --output=name")?;
    assert!(["/default", "/node1", "/listed"].iter().all(|name| names.contains(name)), "{names}");
    Ok(())
}

#[test]
fn the_config_schema_refuses_what_the_daemons_could_not_use() {
    let cluster = cluster();
    for (patch, message) in [
        (json!({ "nodeSelector": { "other": "nodes" } }), "immutable"),
        (json!({ "mpsDaemon": { "backoff": "5" } }), "spec.mpsDaemon.backoff"),
        (json!({ "fractioningAgent": { "logLevel": "loud" } }), "supported values"),
        (json!({ "fractioningAgent": { "unbookedContainers": "Hide" } }), "supported values"),
        (json!({ "mpsDaemon": { "maxRetries": 1_u64 << 32 } }), "spec.mpsDaemon.maxRetries"),
    ] {
        let command = format!(
            "patch gpufractioningconfig/default --dry-run=server --type=merge --patch={}",
            json!({ "spec": patch })
        );
        assert!(cluster.kubectl(&command).unwrap_err().to_string().contains(message), "{patch}");
    }
    let second = json!({
        "apiVersion": "gpu-fractioning.kai.scheduler/v1alpha1",
        "kind": "GpuFractioningConfig",
        "metadata": { "name": "second" },
        "spec": { "nodeSelector": {} },
    });
    assert!(cluster.apply(&second.to_string()).unwrap_err().to_string().contains("must be named 'default'"));
}

#[test]
fn the_daemons_get_the_drivers_files_and_nothing_else_of_the_machine() -> Outcome {
    let cluster = cluster();
    let pid = cluster.first_process(&cluster.daemon_pod("aliquot-mps")?)?;
    let programs = cluster.on_node(&format!("ls /proc/{pid}/root/usr/bin"))?.replace('\n', " ");
    assert_eq!(
        programs,
        "aliquot-node aliquot-operator nvidia-cuda-mps-control nvidia-cuda-mps-server nvidia-smi"
    );
    Ok(())
}

#[test]
fn a_node_that_cannot_hold_limits_says_why_and_kai_waits_for_it() -> Outcome {
    let cluster = cluster();
    let (working, chart) = (cluster.daemon_pod("aliquot-agent")?, cluster.assets().path("chart"));
    let elsewhere = "fractioningAgent.nriSocketPath=/run/elsewhere/nri.sock";
    cluster.helm(&format!("upgrade aliquot {} --set={elsewhere}", chart.display()))?;
    until("the new agent has tried to connect", || {
        let logs =
            cluster.kubectl("logs --namespace=aliquot --selector=app.kubernetes.io/name=aliquot-agent")?;
        ensure!(logs.contains("cannot connect to NRI"), "{logs}");
        Ok(())
    })?;
    let served = cluster.pod("served-by-the-old").limit("1Gi").start()?;
    assert_eq!(served.total_mebibytes()?, 1024, "an agent that cannot work does not replace one that does");
    cluster.kubectl(&format!(
        "delete pod --namespace=aliquot {}",
        working["metadata"]["name"].as_str().unwrap()
    ))?;
    until("the node says how to turn NRI on", || {
        let message = cluster.node_condition(Some("NriUnavailable"))?["message"].to_string();
        ensure!(message.contains("nriSocketPath"), "{message}");
        Ok(())
    })?;
    let pod = cluster.pod("waits-for-node").limit("1Gi").create()?;
    until("KAI repeats the node's reason", || {
        let message = pod.fraction("Unscheduled")?["status"]["conditions"][0]["message"].to_string();
        ensure!(message.contains("NriUnavailable"), "{message}");
        Ok(())
    })?;
    cluster.install(&["--reset-values"])?;
    pod.fraction("Enforced").map(drop)
}

#[test]
fn a_deleted_daemon_set_returns_and_a_new_operator_writes_nothing() -> Outcome {
    let cluster = cluster();
    let old = cluster.daemon_pod("aliquot-agent")?["metadata"]["uid"].take();
    cluster.kubectl("delete --namespace=aliquot daemonset/aliquot-agent")?;
    until("a new agent runs", || {
        ensure!(cluster.daemon_pod("aliquot-agent")?["metadata"]["uid"] != old, "the old one is still there");
        cluster.wait_until_ready()
    })?;

    let versions = || {
        let output = "jsonpath={.items[*].metadata.resourceVersion}";
        cluster.kubectl(&format!(
            "get daemonsets,gpunodes,gpufractioningconfigs --namespace=aliquot --output={output}"
        ))
    };
    let before = versions()?;
    assert_eq!(before.split(' ').count(), 4, "two DaemonSets, the config and the GpuNode");
    cluster.replace_daemon("aliquot-operator")?;
    // Once the new operator has written this pod's status, it has reconciled the older objects too.
    cluster.pod("never-placed").limit("100Gi").create()?.fraction("Unscheduled")?;
    assert_eq!(versions()?, before);
    Ok(())
}

#[test]
fn the_charts_setting_for_unbooked_containers_reaches_the_agents_flags() -> Outcome {
    let cluster = cluster();
    let render = |mode: &str| {
        let values = format!("unbookedContainers={mode},fractioningAgent.unbookedExemptNamespaces={{a,b}}");
        cluster.helm(&format!(
            "template aliquot {} --show-only=templates/config.yaml --set=fractioningAgent.{values}",
            cluster.assets().path("chart").display()
        ))
    };
    assert!(render("Hide").unwrap_err().to_string().contains("unbookedContainers"));
    let to_json = ["label", "--local", "--filename=-", "--output=json", "a=b"];
    let config: Value = cluster.command("kubectl").args(to_json).feed(&render("Deny")?)?.parse()?;
    let has_flags_with = |agent: &Value, expected: bool| {
        let patch = json!({ "spec": { "fractioningAgent": agent } });
        cluster.kubectl(&format!("patch gpufractioningconfig/default --type=merge --patch={patch}"))?;
        until("the DaemonSet follows", || {
            let daemon_set = cluster.get("daemonset/aliquot-agent --namespace=aliquot")?;
            let args = daemon_set["spec"]["template"]["spec"]["containers"][0]["args"].to_string();
            let flags = r#""--unbooked-containers=Deny","--unbooked-exempt-namespaces=a,b""#;
            ensure!(args.contains(flags) == expected, "its arguments are {args}");
            Ok(())
        })
    };
    has_flags_with(&config["spec"]["fractioningAgent"], true)?;
    has_flags_with(&json!({ "unbookedContainers": null, "unbookedExemptNamespaces": null }), false)?;
    cluster.daemon_pod("aliquot-agent")?;
    cluster.wait_until_ready()
}

#[test]
fn an_object_that_cannot_be_read_is_reported_and_stops_nothing() -> Outcome {
    let cluster = cluster();
    // The schema allows this time, and our time library does not.
    let condition = json!({
        "type": "Ready", "status": "True", "reason": "Odd", "message": "", "lastTransitionTime": "9999-12-31T23:59:59Z",
    });
    let mut object = json!({
        "apiVersion": "aliquot.dev/v1alpha1", "kind": "GpuNode", "metadata": { "name": "odd" }, "spec": {},
    });
    cluster.apply(&object.to_string())?;
    object["status"] = json!({ "memory": "0", "booked": "0", "conditions": [condition] });
    let apply = ["apply", "--server-side", "--subresource=status", "--filename=-"];
    cluster.command("kubectl").args(apply).feed(&object.to_string())?;

    cluster.replace_daemon("aliquot-operator")?;
    cluster.pod("unharmed").limit("1Gi").create()?.fraction("Enforced")?;
    let logs = "logs --namespace=aliquot --selector=app.kubernetes.io/name=aliquot-operator --tail=-1";
    assert!(cluster.kubectl(logs)?.contains("GpuNode odd cannot be read"));
    let status = wait_for_text(&cluster, "status", "warning: GpuNode odd cannot be read")?;
    assert!(status.contains("node1: Ready") && status.ends_with("exit 0"), "{status}");
    cluster.kubectl("delete gpunode/odd").map(drop)
}

#[test]
fn a_gpu_fraction_that_has_lost_its_pod_is_deleted() -> Outcome {
    let cluster = cluster();
    let _plain = cluster.pod("plain").never_scheduled().create()?;
    // This is what `kubectl delete pod --cascade=orphan` leaves: an object with no owner.
    let orphan = json!({
        "apiVersion": "aliquot.dev/v1alpha1", "kind": "GpuFraction", "metadata": { "name": "plain" }, "spec": {},
    });
    cluster.apply(&orphan.to_string())?;
    until("it is gone", || {
        ensure!(
            cluster
                .kubectl("get gpufractions --field-selector=metadata.name=plain --output=name")?
                .is_empty(),
            "it is not"
        );
        Ok(())
    })
}
