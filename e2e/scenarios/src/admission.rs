//! What `kubectl` is told about a fractional pod.

use serde_json::json;
use testbed::{Cluster, Run, annotation_key, until, workload};

use crate::{
    shared::{Admin, Outcome, cluster},
    workloads::try_out,
};

const DRY_RUN: &str = "--dry-run=server";
const GPU: &str = "GPU-51a00000-0000-0000-0001-000000000001";

fn refusal(result: anyhow::Result<impl std::fmt::Debug>) -> String {
    result.unwrap_err().to_string()
}

/// Gives a user a cluster role in the default namespace.
pub(crate) fn give_role(cluster: &Cluster, user: &str, role: &str) -> Outcome {
    cluster.kubectl(&format!("create rolebinding {user}-{role} --user={user} --clusterrole={role}")).map(drop)
}

#[test]
fn a_bad_pod_is_refused_with_the_fix_and_a_doubtful_one_warned_of() -> Outcome {
    let cluster = cluster();
    let (pod, long_name) = (|| cluster.pod("checked"), "a".repeat(35));
    for (plan, fix) in [
        (pod().limit("8GB"), "write 8G or 8Gi"),
        (pod().limit("1Gi").mode("SM-Sharing"), "write sm-sharing"),
        (pod().annotate("gpu-fraction", "0.5").mode("mps"), "write time-slicing or sm-sharing"),
        (pod().limit("1Gi").share("25"), "write 25%"),
        (pod().share("25%"), "add nvidia.com/container.main.gpu-memory.limit"),
        (pod().annotate(&annotation_key("gpu-memory.limits"), "1Gi"), "write gpu-memory.limit"),
        (pod().annotate("nvidia.com/container.mian.gpu-memory.limit", "1Gi"), "name one of: main"),
        (
            pod().annotate("gpu-fraction", "0.5").annotate("gpu-fraction-container-name", "mian"),
            "name one of: main",
        ),
        (pod().request("1Gi").limit(&i64::MAX.to_string()), "the size is too large"),
        (pod().request("2Gi").limit("1Gi"), "lower it, or raise gpu-memory.limit"),
        (
            pod().annotate("gpu-fraction", "0.5").container("name", long_name.clone().into()),
            "shorten it to 34 characters",
        ),
        (
            pod().annotate("gpu-memory", "1000").container("name", long_name.into()),
            "shorten it to 34 characters",
        ),
    ] {
        let message = refusal(plan.submit(DRY_RUN));
        assert!(message.contains(fix), "{message}");
    }
    assert!(
        pod().limit("256Mi").submit(DRY_RUN)?.starts_with("Warning: container main: a CUDA context alone")
    );
    assert!(!pod().limit("1Gi").submit(DRY_RUN)?.contains("Warning"));
    Ok(())
}

#[test]
fn kais_assignment_wins_over_the_pods_own_variable() -> Outcome {
    let cluster = cluster();
    let env =
        json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }, { "name": "KEPT", "value": "yes" }]);
    let plan = cluster.pod("own-devices").limit("1Gi").container("env", env);
    assert!(plan.submit(DRY_RUN)?.contains("NVIDIA_VISIBLE_DEVICES was removed"));
    let pod = plan.start()?;
    assert_eq!(pod.shell("echo $KEPT $NVIDIA_VISIBLE_DEVICES")?, format!("yes {}", pod.gpus()?));
    Ok(())
}

#[test]
fn a_gpu_fraction_pod_that_kai_did_not_bind_never_runs_uncapped() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("unconverted").annotate("gpu-fraction", "0.5").bound().create()?;
    assert!(pod.refusal()?.ends_with("set schedulerName: kai-scheduler"));
    Ok(())
}

#[test]
fn only_a_binder_may_write_a_devices_annotation_by_any_route() -> Outcome {
    let cluster = cluster();
    let (key, only_kai) = (annotation_key("gpus.devices"), "only the scheduler may choose a GPU");
    assert!(refusal(cluster.pod("chooser").annotate(&key, GPU).submit(DRY_RUN)).contains(only_kai));

    let placed = cluster.pod("placed").limit("1Gi").start()?;
    let waiting = cluster.pod("waiting").never_scheduled().create()?;
    let patch = json!({ "metadata": { "annotations": { &key: GPU } } });
    for command in [
        format!("annotate pod placed --overwrite {key}={GPU}"),
        format!("annotate pod placed {key}-"),
        format!("annotate pod waiting {key}={GPU}"),
        format!("patch pod placed --subresource=status --type=merge --patch={patch}"),
    ] {
        assert!(refusal(cluster.kubectl(&command)).contains(only_kai), "{command}");
    }
    let metadata = json!({ "name": waiting.name, "annotations": { &key: GPU } });
    let binding =
        json!({ "apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": { "name": "node1" } });
    for path in ["pods/waiting/binding", "bindings"] {
        let create = ["create", "--filename=-", &format!("--raw=/api/v1/namespaces/default/{path}")];
        assert!(
            refusal(cluster.command("kubectl").args(create).feed(&binding.to_string()))
                .contains("admission.binders")
        );
    }
    cluster.kubectl(&format!("annotate pod {} note=unrelated", placed.name)).map(drop)
}

#[test]
fn an_edit_that_would_free_a_booking_is_refused_and_one_with_no_effect_is_warned_of() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("booked").limit("1Gi").start()?;
    let [request, limit, mode] =
        ["gpu-memory.request", "gpu-memory.limit", "gpu-compute.mode"].map(annotation_key);
    for command in
        [format!("annotate pod booked {request}- {limit}-"), "label pod booked runai-gpu-group-".into()]
    {
        let message = refusal(cluster.kubectl(&command));
        assert!(message.contains("give this pod's GPU memory to another pod"), "{message}");
    }
    let edit = format!("kubectl annotate pod {} {mode}=sm-sharing {DRY_RUN} 2>&1", pod.name);
    let answer = cluster.command("sh").args(["-c", &edit]).read()?;
    assert!(
        answer.contains("Warning: container main has already been created, so its compute mode"),
        "{answer}"
    );
    Ok(())
}

#[test]
fn only_a_fractional_container_may_have_the_gate_and_only_the_real_one() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("original").limit("1Gi").start()?;
    let copy =
        refusal(cluster.kubectl("debug original --copy-to=copy --container=main --profile=general -- true"));
    assert!(copy.contains("has Aliquot's gate but no fraction"), "{copy}");

    let _waiting = cluster.pod("waiting").limit("1Gi").never_scheduled().create()?;
    let [request, limit] = ["gpu-memory.request", "gpu-memory.limit"].map(annotation_key);
    let stripped = refusal(cluster.kubectl(&format!("annotate pod waiting {request}- {limit}-")));
    assert!(stripped.contains("may not start without a fraction"), "{stripped}");

    let volumes = json!([{ "name": "aliquot-gate", "configMap": { "name": "filled" } }]);
    let imitation = refusal(cluster.pod("imitation").limit("1Gi").spec("volumes", volumes).submit(DRY_RUN));
    assert!(imitation.contains("reserved for Aliquot's gate"), "{imitation}");

    let mounts = json!([{ "name": "aliquot-gate", "mountPath": "/writable" }]);
    let mut debugged = pod.object()?;
    debugged["spec"]["ephemeralContainers"] =
        json!([{ "name": "debug", "image": "none", "volumeMounts": mounts }]);
    let path = "--raw=/api/v1/namespaces/default/pods/original/ephemeralcontainers";
    // Without a version the update cannot conflict with one of the kubelet's.
    debugged["metadata"]["resourceVersion"].take();
    let message = refusal(
        cluster.command("kubectl").args(["replace", "--filename=-", path]).feed(&debugged.to_string()),
    );
    assert!(message.contains("container debug mounts volume aliquot-gate"), "{message}");
    Ok(())
}

#[test]
fn raising_a_placed_pods_request_needs_a_permission_of_its_own() -> Outcome {
    let cluster = cluster();
    let _pod = cluster.pod("quota").request("1Gi").limit("2Gi").start()?;
    let edit = |suffix, size| {
        cluster.kubectl(&format!("--as=ann annotate pod quota --overwrite {}={size}", annotation_key(suffix)))
    };
    give_role(&cluster, "ann", "edit")?;
    until("ann may raise the limit", || edit("gpu-memory.limit", "4Gi"))?;
    assert!(refusal(edit("gpu-memory.request", "2Gi")).contains("ask for the ClusterRole aliquot-resize"));
    give_role(&cluster, "ann", "aliquot-resize")?;
    until("ann may raise the request", || edit("gpu-memory.request", "2Gi")).map(drop)
}

#[test]
fn a_fractional_pod_passes_the_restricted_pod_security_level() -> Outcome {
    let cluster = cluster();
    let restricted = json!({
        "runAsNonRoot": true,
        "runAsUser": 1000,
        "allowPrivilegeEscalation": false,
        "capabilities": { "drop": ["ALL"] },
        "seccompProfile": { "type": "RuntimeDefault" },
    });
    cluster.kubectl("label namespace default pod-security.kubernetes.io/enforce=restricted")?;
    let started = until("the level is in force", || {
        cluster.pod("lax").submit(DRY_RUN).err().ok_or(anyhow::anyhow!("it is not"))
    })
    .and_then(|_| cluster.pod("restricted").limit("1Gi").container("securityContext", restricted).start());
    cluster.kubectl("label namespace default pod-security.kubernetes.io/enforce-")?;
    let pod = started?;
    assert!(pod.object()?["spec"]["volumes"].to_string().contains("aliquot-gate"));
    assert_eq!(pod.total_mebibytes()?, 1024);
    until("the level is lifted", || cluster.pod("lax").submit(DRY_RUN)).map(drop)
}

#[test]
fn an_outage_of_the_operator_blocks_only_new_fractions_and_edits_of_them() -> Outcome {
    let cluster = cluster();
    let running = cluster.pod("before-outage").limit("1Gi").start()?;
    cluster.kubectl("scale --namespace=aliquot deployment/aliquot-operator --replicas=0")?;
    cluster.kubectl(
        "wait --namespace=aliquot --for=delete pods --selector=app.kubernetes.io/name=aliquot-operator",
    )?;

    assert!(
        refusal(cluster.pod("new").annotate("gpu-fraction", "0.5").submit(DRY_RUN))
            .contains("failed calling webhook")
    );
    assert!(refusal(running.edit(&[("gpu-memory.limit", "2Gi")])).contains("failed calling webhook"));
    try_out(&cluster, &workload("Deployment", &cluster.pod("unchecked").limit("8GB")))?;
    cluster.pod("near-miss").annotate("gpu_memory", "1").submit(DRY_RUN)?;
    cluster.pod("reservation").mode("sm-sharing").start()?;
    cluster.kubectl("label pod before-outage unrelated=edit")?;
    cluster.on_node(&format!("kill -9 {}", cluster.first_process(&running.object()?)?))?;
    running.wait_for_restarts(1)?;
    cluster.kubectl("delete pod before-outage")?;

    cluster.kubectl("scale --namespace=aliquot deployment/aliquot-operator --replicas=2")?;
    cluster.wait_until_ready()
}
