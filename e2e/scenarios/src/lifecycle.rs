//! The chart from installation to removal: by Helm, by `helm template`, and from the plain manifests.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::ensure;
use serde_json::json;
use testbed::{Cluster, PROBE_IMAGE, Run, annotation_key, until, workspace};

use crate::{
    drivers::{restore, with_driver},
    shared::{Admin, Outcome, cluster, under_mps},
};

/// Runs one Job after another on four threads while `work` runs, and returns how many ran. Each must succeed.
fn under_a_stream_of_jobs(cluster: &Cluster, work: impl FnOnce() -> Outcome) -> anyhow::Result<usize> {
    let is_over = AtomicBool::new(false);
    let stream = |lane: usize| {
        let command = ["sh", "-c", "probe info | grep total_mib=1024"];
        let containers = json!([{ "name": "main", "image": PROBE_IMAGE, "command": command }]);
        let template = json!({
            "metadata": { "annotations": { annotation_key("gpu-memory.limit"): "1Gi" } },
            "spec": { "schedulerName": "kai-scheduler", "restartPolicy": "Never", "containers": containers },
        });
        let mut count = 0;
        while !is_over.load(Ordering::Relaxed) {
            let (name, spec) =
                (format!("job-{lane}-{count}"), json!({ "backoffLimit": 0, "template": template }));
            let job = json!({ "apiVersion": "batch/v1", "kind": "Job", "metadata": { "name": name }, "spec": spec });
            cluster.apply(&job.to_string())?;
            let status = until("the Job has ended", || {
                let status = cluster.get(&format!("job/{name}"))?["status"].take();
                ensure!(status["succeeded"] == 1 || status["failed"] == 1, "it is {status}");
                Ok(status)
            })?;
            ensure!(
                status["succeeded"] == 1,
                "{}",
                cluster.kubectl(&format!("describe pods --selector=job-name={name}"))?
            );
            count += 1;
        }
        Ok(count)
    };
    let count = thread::scope(|scope| {
        let lanes = [0, 1, 2, 3].map(|lane| scope.spawn(move || stream(lane)));
        let result = work();
        is_over.store(true, Ordering::Relaxed);
        result.and(lanes.into_iter().map(|lane| lane.join().unwrap()).sum())
    });
    cluster.kubectl("delete jobs --all --cascade=foreground").and(count)
}

#[test]
fn an_upgrade_and_a_rollback_replace_the_agent_with_no_gap_and_disturb_no_workload() -> Outcome {
    let cluster = cluster();
    // Under the Driver back end a container needs the agent once more, as it starts.
    with_driver(&cluster, "615.0.0", &[], Some("Driver"))?;
    let tenant = under_mps(&cluster, "undisturbed").start()?;
    let mut program = tenant.probe(&["context", "alloc 100"])?;
    let agent =
        || cluster.daemon_pod("aliquot-agent").map(|pod| pod["spec"]["containers"][0]["args"].to_string());
    cluster.kubectl(
        r#"patch crd/gpunodes.aliquot.dev --type=merge --patch={"spec":{"names":{"shortNames":["old"]}}}"#,
    )?;

    let jobs = under_a_stream_of_jobs(&cluster, || {
        cluster.configure(&["fractioningAgent.logLevel=debug"])?;
        ensure!(agent()?.contains("--log-level=debug"), "the agent was not replaced");
        cluster.helm("rollback aliquot")?;
        until("the agent is rolled back", || {
            ensure!(agent()?.contains("--log-level=info"), "it is not");
            cluster.wait_until_ready()
        })
    })?;
    assert!(jobs >= 8, "{jobs}");
    assert!(cluster.kubectl("logs --namespace=aliquot daemonset/aliquot-agent")?.contains("taking over"));
    assert_ne!(cluster.get("crd/gpunodes.aliquot.dev")?["spec"]["names"]["shortNames"][0], "old");
    program.take(&["alloc 100"])?;
    assert_eq!((tenant.restarts()?, tenant.total_mebibytes()?), (0, 4096));
    drop(program);
    drop(tenant);
    restore(&cluster)
}

#[test]
fn the_helm_test_follows_another_annotation_prefix() -> Outcome {
    let cluster = cluster();
    cluster.configure(&["fractioningAgent.annotationPrefix=example.com/container"])?;
    cluster.helm("test aliquot")?;
    cluster.configure(&[])
}

#[test]
fn the_helm_test_passes_and_says_why_when_it_does_not() -> Outcome {
    let cluster = cluster();
    cluster.helm("test aliquot")?;
    cluster.kubectl("label node node1 nvidia.com/gpu.present-")?;
    cluster.kubectl(
        "wait gpufractioningconfig/default --for=jsonpath={.status.conditions[1].reason}=NoTargetNodes",
    )?;
    let failure = cluster.helm("test aliquot").unwrap_err().to_string();
    assert!(failure.contains("check the chart's daemonNodeSelector"), "{failure}");
    cluster.kubectl("label node node1 nvidia.com/gpu.present=true")?;
    cluster.wait_until_ready()?;
    // Helm keeps a failed Job for its log, even through an uninstall, until the next test.
    cluster.helm("test aliquot")?;
    assert_eq!(cluster.kubectl("get jobs --namespace=aliquot --output=name")?, "");
    Ok(())
}

#[test]
fn uninstalling_leaves_running_pods_capped_and_the_last_of_them_takes_the_nodes_files_with_it() -> Outcome {
    let cluster = cluster();
    let files = || cluster.on_node("ls /var/lib/aliquot");
    let pod = cluster.pod("outlives-chart").limit("1Gi").start()?;
    cluster.uninstall()?;
    assert_eq!(pod.total_mebibytes()?, 1024);
    assert_eq!(cluster.kubectl("get aliquot,validatingwebhookconfigurations --output=name")?, "");

    cluster.install(&[])?;
    pod.fraction("Enforced")?;
    drop(cluster.pod("passer-by").limit("1Gi").start()?);
    drop(pod);
    assert!(files()?.contains("libaliquot_guard.so"), "an installation keeps its files");

    let [first, last] = ["first", "last"].map(|name| cluster.pod(name).limit("1Gi").start());
    cluster.uninstall()?;
    drop(first?);
    assert_eq!(last.as_ref().unwrap().total_mebibytes()?, 1024);
    drop(last);
    assert_eq!(files()?, "");
    Ok(())
}

#[test]
fn the_rendered_chart_and_the_plain_manifests_apply_twice_with_no_drift() -> Outcome {
    let cluster = cluster();
    cluster.uninstall()?;
    assert_eq!(cluster.on_node("ls /var/lib/aliquot")?, "", "no container needed the files");
    let render = || cluster.helm(&format!("template aliquot {}", cluster.assets().path("chart").display()));
    let plain = std::fs::read_to_string(workspace().join("deploy/manifests/aliquot.yaml"))?;
    assert_eq!(render()?, render()?);

    for manifests in [render()?, plain] {
        let kubectl = |verb: &str| {
            cluster.command("kubectl").args(verb.split(' ')).arg("--filename=-").feed(&manifests)
        };
        for _ in 0..2 {
            kubectl("apply --server-side")?;
            cluster.wait_until_ready()?;
        }
        until("the hooks have run as plain Jobs", || {
            let jobs =
                cluster.kubectl("get jobs --namespace=aliquot --field-selector=status.successful=0")?;
            ensure!(jobs.is_empty(), "{jobs}");
            Ok(())
        })?;
        kubectl("diff --server-side")?;
        assert_eq!(cluster.pod("templated").limit("1Gi").start()?.total_mebibytes()?, 1024);

        cluster.kubectl("delete gpufractioningconfig/default")?;
        cluster.wait_until_uninstalled()?;
        kubectl("delete --ignore-not-found")?;
    }
    Ok(())
}

#[test]
fn deleting_the_manifests_in_one_go_clears_the_node_condition_first() -> Outcome {
    let cluster = cluster();
    let manifests = cluster.helm("get manifest aliquot")?;
    let delete = |flags: &[&str]| {
        cluster.command("kubectl").args(["delete", "--filename=-"]).args(flags).feed(&manifests)
    };
    delete(&["--dry-run=server"])?;
    cluster.check_ready()?;

    // The operator's ServiceAccount and rights come first in the file, so they go while the operator still runs.
    delete(&["--wait=false"])?;
    let conditions = cluster.get("node/node1")?["status"]["conditions"].to_string();
    assert!(!conditions.contains("gpu-fractioning.nvidia.com/Ready"), "{conditions}");
    until("the daemons and the webhooks are gone", || {
        let left =
            cluster.kubectl("get pods,validatingwebhookconfigurations --namespace=aliquot --output=name")?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })?;
    cluster.node_condition(None).map(drop)
}
