//! Beside KAI's binder, other webhooks, policies, quotas, deployment scripts and backup tools.

use anyhow::ensure;
use serde_json::json;
use testbed::{PROBE_IMAGE, Run, annotation_key, until};

use crate::{
    plugin::wait_for_text,
    shared::{Admin, Outcome, cluster, own_cluster},
};

/// A quota that demands every request and limit, and a policy that demands a size for every emptyDir.
const USUAL_RULES: &str = r#"
apiVersion: v1
kind: ResourceQuota
metadata: {name: usual, namespace: aliquot}
spec: {hard: {requests.cpu: "4", requests.memory: 4Gi, limits.cpu: "32", limits.memory: 32Gi}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: bounded-scratch}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  validations:
    - expression: object.spec.?volumes.orValue([]).all(v, !has(v.emptyDir) || has(v.emptyDir.sizeLimit))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: bounded-scratch}
spec: {policyName: bounded-scratch, validationActions: [Deny]}
"#;

#[test]
fn aliquots_own_pods_and_its_gate_pass_the_usual_policies_and_quotas() -> Outcome {
    let cluster = own_cluster("policies", None)?;
    cluster.kubectl("create namespace aliquot")?;
    cluster.apply(USUAL_RULES)?;
    until("the policy is in force", || {
        let answer = cluster.pod("scratch").empty_dir("own", "/own").submit("--dry-run=server");
        ensure!(answer.is_err_and(|error| error.to_string().contains("bounded-scratch")), "it is not");
        Ok(())
    })?;
    cluster.install(&[])?;
    assert_eq!(cluster.pod("bounded").limit("1Gi").start()?.total_mebibytes()?, 1024);
    Ok(())
}

#[test]
fn kai_can_bind_a_pod_with_only_a_limit_because_admission_gives_it_a_request() -> Outcome {
    let cluster = cluster();
    cluster.set_admission("enabled", false)?;
    let _stuck = cluster.pod("no-request").limit("8Gi").create()?;
    until("KAI has refused its own binder", || {
        cluster.on_node("grep 'cannot bind no-request.*greater than its limit' logs/kai.log")
    })?;
    wait_for_text(&cluster, "doctor", "with admission off, KAI cannot bind one that has only a limit")?;
    cluster.set_admission("enabled", true)?;
    let pod = cluster.pod("given-request").limit("8Gi").start()?;
    assert_eq!(pod.fraction("Enforced")?["status"]["containers"][0]["request"], "8Gi");
    Ok(())
}

#[test]
fn a_pod_gets_its_gpu_although_a_later_webhook_has_hidden_all() -> Outcome {
    let cluster = cluster();
    // Without our webhook the variable reaches the node, as it does when another webhook adds it after ours has run.
    cluster.set_admission("enabled", false)?;
    let env = json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "void" }]);
    let pod = cluster.pod("hidden").request("1Gi").container("env", env).start()?;
    cluster.set_admission("enabled", true)?;
    assert_eq!(pod.shell("nvidia-smi --query-gpu=memory.total --format=csv,noheader")?, "1024 MiB");
    Ok(())
}

#[test]
fn the_same_manifest_can_be_sent_again() -> Outcome {
    let cluster = cluster();
    let env = json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }]);
    let plan = |name| cluster.pod(name).limit("1Gi").empty_dir("own", "/data").container("env", env.clone());
    for flags in ["--server-side=false", "--server-side"] {
        plan("again").submit(flags)?;
        cluster.kubectl("wait pod/again --for=condition=Ready")?;
        plan("again").submit(flags)?;
        cluster.kubectl("delete pod/again")?;
    }

    // Kubernetes lets a manifest replace a scheduled pod only if the manifest names the same node.
    let manifest = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "name": "replaced", "annotations": { annotation_key("gpu-memory.limit"): "1Gi" } },
        "spec": {
            "nodeName": "node1", "automountServiceAccountToken": false, "terminationGracePeriodSeconds": 0,
            "tolerations": [{ "operator": "Exists" }], "priority": 0, "preemptionPolicy": "PreemptLowerPriority",
            "serviceAccountName": "default",
            "containers": [{ "name": "main", "image": PROBE_IMAGE, "command": ["sleep", "infinity"] }],
        },
    });
    let send = |verb| cluster.command("kubectl").args([verb, "--filename=-"]).feed(&manifest.to_string());
    send("create")?;
    // The kubelet's updates can conflict with it.
    until("the pod is replaced", || send("replace"))?;
    send("delete").map(drop)
}

#[test]
fn a_pod_that_is_restored_from_a_backup_is_placed_afresh() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("restored").annotate("gpu-fraction", "0.25").start()?;
    let (mut saved, gone) = (pod.object()?, "GPU-00000000-1111-2222-3333-444444444444");
    let metadata = saved["metadata"].take();
    saved["metadata"] =
        json!({ "name": pod.name, "labels": metadata["labels"], "annotations": metadata["annotations"] });
    saved["metadata"]["annotations"][annotation_key("gpus.devices")] = gone.into();
    saved["spec"]["nodeName"].take();
    cluster.kubectl("delete pod restored")?;

    cluster.command("kubectl").args(["create", "--filename=-"]).feed(&saved.to_string())?;
    pod.wait_until_running()?;
    assert_ne!(pod.gpu_uuid()?, gone);
    assert_eq!(pod.total_mebibytes()?, 20480);
    Ok(())
}

#[test]
fn under_fail_open_a_pod_with_a_bad_size_starts_and_is_told_so() -> Outcome {
    let cluster = cluster();
    cluster.configure(&["fractioningAgent.failOpen=true"])?;
    let plan = cluster.pod("fail-open").request("1Gi").limit("2GB");
    assert!(until("it is admitted", || plan.submit("--dry-run=server"))?.contains("ignored under failOpen"));
    let pod = plan.start()?;
    assert_eq!(pod.total_mebibytes()?, 81440);
    let status = pod.fraction("InvalidAnnotation")?["status"].to_string();
    assert!(status.contains("failOpen"), "{status}");
    cluster.helm("test aliquot")?;
    drop(pod);
    cluster.configure(&[])
}

#[test]
fn doctor_names_another_limiter_and_what_refuses_a_fractional_pod() -> Outcome {
    let cluster = cluster();
    let webhook = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
        "metadata": { "name": "left-over" },
        "webhooks": [{
            "name": "vgpu.hami.io", "sideEffects": "None", "admissionReviewVersions": ["v1"],
            "clientConfig": { "service": { "namespace": "default", "name": "gone" } },
            "rules": [{ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"] }],
            "objectSelector": { "matchExpressions": [{ "key": "kai.scheduler/queue", "operator": "Exists" }] },
        }],
    });
    cluster.apply(&webhook.to_string())?;
    let text =
        wait_for_text(&cluster, "doctor", "FAIL A fractional pod: Internal error occurred: failed calling")?;
    assert!(text.contains("these add it: webhook vgpu.hami.io"), "{text}");
    cluster.kubectl("delete mutatingwebhookconfiguration/left-over")?;
    wait_for_text(&cluster, "doctor", "exit 0").map(drop)
}
