//! etcd, the API server, the controller manager, the scheduler, and the stand-in for KAI.

use std::fs;

use anyhow::ensure;
use serde_json::json;

use super::{Cluster, Plan};
use crate::{Run, Variant, until};

const ADDRESS: &str = "10.200.0.1";

pub(super) fn start(cluster: &Cluster, plan: &Plan) -> anyhow::Result<()> {
    cluster
        .command("sh")
        .args(["-c", include_str!("../../cluster/control-plane.sh"), "control-plane.sh", ADDRESS])
        .read()?;
    write_accounts(cluster, plan.nodes)?;
    cluster.daemon(
        "etcd",
        None,
        &[
            "etcd",
            "--data-dir=/run/etcd",
            "--unsafe-no-fsync",
            "--listen-client-urls=http://127.0.0.1:2379",
            "--advertise-client-urls=http://127.0.0.1:2379",
            "--listen-peer-urls=http://127.0.0.1:2380",
            "--initial-advertise-peer-urls=http://127.0.0.1:2380",
            "--initial-cluster=default=http://127.0.0.1:2380",
        ],
    )?;
    start_api_server(cluster, plan)?;
    cluster.apply(include_str!("../../cluster/objects.yaml"))?;
    if plan.scheduler.has_kai() {
        cluster.apply(include_str!("../../cluster/kai.yaml"))?;
    }
    if has_mutating_policies(plan) {
        cluster.apply(include_str!("../../cluster/kai-mutation.yaml"))?;
    }
    cluster.daemon(
        "controller-manager",
        None,
        &[
            "kube-controller-manager",
            "--kubeconfig=controller-manager.kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
            "--use-service-account-credentials",
            "--service-account-private-key-file=cluster.key",
            "--root-ca-file=authority.crt",
            "--flex-volume-plugin-dir=/run/flex",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
            &plan.scheduler.gates_flag(&[]),
        ],
    )?;
    cluster.daemon(
        "scheduler",
        None,
        &[
            "kube-scheduler",
            "--kubeconfig=scheduler.kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
            &plan.scheduler.gates_flag(&[]),
        ],
    )?;
    if plan.scheduler.has_kai() {
        cluster.daemon("kai", None, &["env", "KUBECONFIG=kai.kubeconfig", "kai"])?;
    }
    Ok(())
}

fn start_api_server(cluster: &Cluster, plan: &Plan) -> anyhow::Result<()> {
    let address = format!("--advertise-address={ADDRESS}");
    let gates = plan.scheduler.gates_flag(if has_mutating_policies(plan) {
        &["MutatingAdmissionPolicy"]
    } else {
        &[]
    });
    let mut words = vec![
        "kube-apiserver",
        &gates,
        "--etcd-servers=http://127.0.0.1:2379",
        &address,
        "--service-cluster-ip-range=10.96.0.0/16",
        "--tls-cert-file=cluster.crt",
        "--tls-private-key-file=cluster.key",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=Node,RBAC",
        "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
        "--allow-privileged",
        // Without this, open watches delay its shutdown by a minute.
        "--shutdown-send-retry-after",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=cluster.crt",
        "--service-account-signing-key-file=cluster.key",
        "--kubelet-client-certificate=cluster.crt",
        "--kubelet-client-key=cluster.key",
        "--kubelet-preferred-address-types=InternalIP",
    ];
    if has_mutating_policies(plan) {
        words.push("--runtime-config=admissionregistration.k8s.io/v1beta1=true");
    }
    if plan.variant == Some(Variant::StrictAdmission) {
        cluster.write("admission.yaml", &include_str!("../../cluster/strict-admission.yaml"))?;
        words.push("--admission-control-config-file=admission.yaml");
    }
    cluster.daemon("api-server", None, &words)?;
    cluster.start_api_proxy()
}

/// KAI's stand-in changes pods through a `MutatingAdmissionPolicy`, which Kubernetes 1.30 lacks. There, each pod must
/// name its own runtime class.
fn has_mutating_policies(plan: &Plan) -> bool {
    plan.scheduler.has_kai() && plan.variant != Some(Variant::Kubernetes1_30)
}

/// Labels the nodes as the GPU Operator would, and waits until pods can run.
pub(super) fn finish(cluster: &Cluster, plan: &Plan) -> anyhow::Result<()> {
    for number in 1..=plan.nodes {
        let labels = json!({
            "nvidia.com/gpu.present": "true",
            "nvidia.com/cuda.driver-version.major": plan.gpus.driver_branch(),
            "nvidia.com/gpu.memory": plan.gpus.mebibytes().to_string(),
        });
        let for_kai = (!plan.scheduler.uses_dra_on(number)).then(|| plan.gpus.uuids(number).join(","));
        let annotations = json!({ "e2e.aliquot.dev/gpus": for_kai });
        let patch = json!({ "metadata": { "labels": labels, "annotations": annotations } });
        until("the node is ready for pods", || {
            let node: serde_json::Value = serde_json::from_str(
                &cluster.kubectl(&format!("patch node node{number} --output=json --patch={patch}"))?,
            )?;
            ensure!(node["spec"]["taints"].is_null(), "it has the taints {}", node["spec"]["taints"]);
            Ok(())
        })?;
    }
    if plan.scheduler.has_kai() { configure_kai(cluster, plan) } else { Ok(()) }
}

fn configure_kai(cluster: &Cluster, plan: &Plan) -> anyhow::Result<()> {
    let (metadata, spec) =
        (json!({ "name": "kai-config" }), json!({ "global": { "gpuSharingMode": "NvFractions" } }));
    let config =
        json!({ "apiVersion": "kai.scheduler/v1", "kind": "Config", "metadata": metadata, "spec": spec });
    until("KAI's config is stored", || cluster.apply(&config.to_string()))?;
    until("KAI's admission is in force", || {
        let overrides = json!({ "spec": { "schedulerName": "kai-scheduler" } });
        let trial = format!("run trial --image=none --dry-run=server --output=json --overrides={overrides}");
        let has_class = cluster.kubectl(&trial)?.contains("runtimeClassName");
        ensure!(has_class == has_mutating_policies(plan), "the pod got no runtime class");
        Ok(())
    })
}

/// A token and a kubeconfig for each component, under the name that RBAC knows it by.
fn write_accounts(cluster: &Cluster, nodes: u32) -> anyhow::Result<()> {
    let fixed = [
        ("admin", "admin", "system:masters"),
        ("controller-manager", "system:kube-controller-manager", "components"),
        ("scheduler", "system:kube-scheduler", "components"),
        ("proxy", "system:kube-proxy", "components"),
        ("kai", "system:serviceaccount:kai-scheduler:binder", "system:serviceaccounts"),
    ];
    let nodes = (1..=nodes)
        .map(|number| (format!("node{number}"), format!("system:node:node{number}"), "system:nodes"));
    let mut tokens = vec![];
    for (file, user, group) in
        fixed.into_iter().map(|(file, user, group)| (file.into(), user.into(), group)).chain(nodes)
    {
        let token = fs::read_to_string("/proc/sys/kernel/random/uuid")?.trim().to_owned();
        let server = json!({
            "server": format!("https://{ADDRESS}:6443"),
            "certificate-authority": cluster.folder.join("authority.crt"),
        });
        cluster.write(
            &format!("{file}.kubeconfig"),
            &json!({
                "apiVersion": "v1",
                "kind": "Config",
                "current-context": "testbed",
                "contexts": [{ "name": "testbed", "context": { "cluster": "testbed", "user": file } }],
                "clusters": [{ "name": "testbed", "cluster": server }],
                "users": [{ "name": file, "user": { "token": token } }],
            }),
        )?;
        tokens.push(format!("{token},{user},{user},{group}"));
    }
    cluster.write("tokens.csv", &tokens.join("\n"))
}
