//! Who may do what through the API.

use serde_json::json;
use testbed::{Cluster, Run, until};

use crate::{
    admission::give_role,
    shared::{Admin, Outcome, cluster},
};

/// A token that is bound to the agent's pod. Like the agent's own token, it names the pod's node.
pub(crate) fn agents_token(cluster: &Cluster) -> anyhow::Result<String> {
    let agent = cluster.daemon_pod("aliquot-agent")?["metadata"]["name"].take();
    cluster.kubectl(&format!(
        "create token aliquot-agent --namespace=aliquot --bound-object-kind=Pod --bound-object-name={}",
        agent.as_str().unwrap()
    ))
}

#[test]
fn an_agent_can_write_only_its_own_gpu_node() -> Outcome {
    let cluster = cluster();
    let token = agents_token(&cluster)?;
    let other = json!({ "apiVersion": "aliquot.dev/v1alpha1", "kind": "GpuNode", "metadata": { "name": "other" }, "spec": {} });
    cluster.apply(&other.to_string())?;
    // kubectl gets an object before it writes it, which the agent has no need to do.
    cluster.kubectl("create clusterrole get-gpu-nodes --verb=get --resource=gpunodes,gpunodes/status")?;
    cluster.kubectl("create clusterrolebinding get-gpu-nodes --clusterrole=get-gpu-nodes --serviceaccount=aliquot:aliquot-agent")?;
    let write = |node: &str| {
        let mut object = other.clone();
        object["metadata"]["name"] = node.into();
        object["status"] = json!({ "memory": "1Gi", "booked": "0" });
        let arguments = "apply --server-side --subresource=status --force-conflicts --dry-run=server --validate=false --filename=-";
        cluster
            .command("kubectl")
            .arg(format!("--token={token}"))
            .args(arguments.split(' '))
            .feed(&object.to_string())
    };
    until("it may write its own", || write("node1"))?;
    let refusal = write("other").unwrap_err().to_string();
    assert!(refusal.contains("only the GpuNode of its own node"), "{refusal}");
    cluster.kubectl("delete gpunode/other clusterrolebinding/get-gpu-nodes")?;

    for action in [
        "patch pods",
        "delete pods",
        "create pods",
        "patch nodes",
        "patch nodes --subresource=status",
        "patch gpunodes",
        "get secrets",
    ] {
        assert!(
            cluster.kubectl(&format!("--token={token} auth can-i {action} --all-namespaces")).is_err(),
            "{action}"
        );
    }
    cluster.kubectl(&format!("--token={token} auth can-i watch pods --all-namespaces")).map(drop)
}

#[test]
fn a_viewer_of_a_namespace_reads_its_fractions_and_no_others() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("viewed").limit("1Gi").share("25%").start()?;
    pod.granted("AsAsked")?;
    give_role(&cluster, "vic", "view")?;
    let table = until("vic may read them", || cluster.kubectl("--as=vic get gpuf viewed"))?;
    let words: Vec<_> =
        table.lines().map(|line| line.split_whitespace().take(9).collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(
        words,
        [
            "NAME REQUEST LIMIT MODE SHARE NODE READY REASON GRANTED",
            "viewed 1Gi 1Gi time-slicing 25% node1 True Enforced AsAsked"
        ]
    );
    assert!(cluster.kubectl("--as=vic get gpuf --namespace=aliquot").is_err());
    Ok(())
}
