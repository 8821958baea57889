//! GPUs that the driver finds at fault, and cordoning and draining one GPU.

use anyhow::ensure;
use serde_json::{Value, json};
use testbed::{Cluster, Scheduler, until, workload};

use crate::{
    plugin::{screen, wait_for_text},
    shared::{Admin, Outcome, cluster, scheduler},
};

const RECOVERY_ACTION: u32 = 230;

fn tell_driver(cluster: &Cluster, change: &Value) -> Outcome {
    cluster.ask_driver(&json!({ "Change": change })).map(drop)
}

#[test]
fn a_programs_fault_is_told_to_its_pod_and_a_sick_gpu_stays_cordoned_until_it_is_declared_well() -> Outcome {
    let cluster = cluster();
    let pod = cluster.pod("patient").limit("2Gi").running("probe hold 100").start()?;
    wait_for_text(&cluster, "top", "patient 618Mi")?;
    tell_driver(&cluster, &json!({ "xids": [[0, 31]] }))?;
    assert!(pod.event("GpuProgramFault")?.contains("Xid 31: it accessed memory that it has not allocated"));
    cluster.gpu_node_condition("AllGpusHealthy")?;

    tell_driver(&cluster, &json!({ "xids": [[0, 31], [0, 48]] }))?;
    assert!(cluster.gpu_node_condition("GpuSick")?.contains("(Xid 48); drain the GPU"));
    assert!(pod.event("GpuSick")?.contains("Xid 48"));
    let page = cluster.ask_agent("2112/metrics")?;
    assert_eq!(
        page.lines().filter(|line| line.starts_with("aliquot_gpu_sick{") && line.ends_with(" 1.0")).count(),
        1
    );
    cluster.node_condition(Some("AgentReady"))?;

    cluster.kubectl("label node node1 aliquot.dev/health=cordon")?;
    cluster.node_condition(Some("GpuCordoned"))?;
    cluster.kubectl("delete pods --namespace=aliquot --selector=app.kubernetes.io/name=aliquot-agent")?;
    cluster.daemon_pod("aliquot-agent")?;
    cluster.on_node(&format!("kill -9 {}", cluster.first_process(&pod.object()?)?))?;
    pod.wait_for_restarts(1)?;
    let newcomer = cluster.pod("newcomer").limit("1Gi").bound_to(&pod.gpus()?).create_as_binder()?;
    assert!(newcomer.refusal()?.contains("is cordoned"));
    drop(newcomer);
    wait_for_text(&cluster, "uncordon node1 0", "It now counts as well")?;
    cluster.node_condition(Some("AgentReady"))?;

    tell_driver(&cluster, &json!({ "xids": [], "health_fields": [[1, RECOVERY_ACTION, 1]] }))?;
    wait_for_text(&cluster, "status", "GPU 1 is cordoned")?;
    tell_driver(&cluster, &json!({ "health_fields": [] }))?;
    cluster.gpu_node_condition("AllGpusHealthy")?;
    cluster.kubectl("label node node1 aliquot.dev/health-")?;
    cluster.wait_until_ready()
}

#[test(each_scheduler)]
fn drain_moves_one_gpus_pods_within_their_disruption_budget() -> Outcome {
    let cluster = cluster();
    let gpus_in_use = || -> anyhow::Result<Vec<Value>> {
        let status = cluster.get("gpunode/node1")?["status"].take();
        let index = |grant: &Value| {
            status["gpus"].as_array().unwrap().iter().position(|gpu| gpu["uuid"] == grant["gpus"][0])
        };
        Ok(status["grants"].as_array().unwrap().iter().map(|grant| json!(index(grant))).collect())
    };
    let wait_for_use_of = |expected: Value| {
        until(&format!("the GPUs in use are {expected}"), || {
            let used = json!(gpus_in_use()?);
            ensure!(used == expected, "they are {used}");
            Ok(())
        })
    };
    cluster.apply(&workload("Deployment", &cluster.pod("moved").limit("2Gi")).to_string())?;
    wait_for_use_of(json!([0]))?;
    let bare = cluster.pod("bare").limit("1Gi").start()?;
    cluster.kubectl("create poddisruptionbudget moved --selector=app=moved --min-available=1")?;
    cluster.kubectl("rollout status deployment/moved --timeout=120s")?;
    wait_for_use_of(json!([0, 0]))?;

    wait_for_text(&cluster, "cordon node1 7", "name one of: 0, 1")?;
    let said = screen(&cluster, &format!("cordon node1 {}", bare.gpu_uuid()?.to_uppercase()))?;
    assert_eq!(said.contains("the whole node"), scheduler() == Scheduler::Kai, "{said}");
    wait_for_text(&cluster, "drain node1 0", "default/bare; give --force")?;
    drop(bare);
    wait_for_text(
        &cluster,
        "drain node1 0 --timeout 3s",
        "its disruption budget does not allow the eviction yet exit 1",
    )?;
    cluster.kubectl("delete poddisruptionbudget moved")?;
    assert!(screen(&cluster, "drain node1 0")?.contains("Evicted: default/moved-"));
    if scheduler() == Scheduler::Kai {
        wait_for_text(&cluster, "why deploy/moved", "KAI cannot avoid a single GPU")?;
    } else {
        wait_for_use_of(json!([1]))?;
    }
    assert!(screen(&cluster, "uncordon node1 0")?.ends_with("exit 0"));
    cluster.kubectl("rollout status deployment/moved --timeout=120s")?;
    cluster.kubectl("delete deployment/moved --cascade=foreground")?;
    cluster.wait_until_ready()
}
