//! Keeps a `GpuNode` for each selected node, and the node condition that KAI waits for.

mod condition;
mod daemon_pods;
mod mps_rollout;
mod settings;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use aliquot_crds::{
    GpuFractioningConfig, GpuNode, Reason,
    condition::{NODE_READY, Verdict, first_few},
    config, driver_upgrade,
};
use futures::StreamExt;
use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        core::v1::{Node, NodeCondition, NodeStatus},
    },
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, Patch, PatchParams},
    runtime::{
        Controller, PredicateConfig, WatchStreamExt,
        controller::{self, Action},
        predicates,
        reflector::{ObjectRef, Store},
        watcher,
    },
};
use serde_json::json;

use self::daemon_pods::DaemonPods;
use crate::{
    cluster::{self, filled},
    daemons::Daemon,
    metrics::{METRICS, measured},
    pod::PodOutline,
};

/// How long a node stays Ready without its agent, so that a restart goes unnoticed. The gate covers this time.
const AGENT_GRACE: Duration = Duration::from_secs(20);
/// How often the pods that block a driver upgrade are listed, and the nodes counted.
const POLL: Duration = Duration::from_secs(5);
const CONCURRENT_WRITES: u16 = 16;

struct Context {
    client: Client,
    namespace: String,
    configs: Store<GpuFractioningConfig>,
    gpu_nodes: Store<GpuNode>,
    daemon_sets: Store<DaemonSet>,
    agents: DaemonPods,
    mps_pods: DaemonPods,
    /// For the nodes that are still Ready without their agents.
    absent_since: Mutex<HashMap<String, Instant>>,
}

pub(crate) async fn run(client: Client, namespace: &str) {
    let everything = watcher::Config::default;
    let (nodes, node_changes) =
        cluster::cache(cluster::events(Api::all(client.clone()), everything()).modify(trim));
    let (configs, config_changes) = cluster::cache(cluster::config_events(client.clone()));
    let without_grants =
        |gpu_node: &mut GpuNode| _ = gpu_node.status.as_mut().map(|status| status.grants = vec![]);
    let (gpu_nodes, gpu_node_changes) =
        cluster::cache(cluster::events(Api::all(client.clone()), everything()).modify(without_grants));
    let daemon_set =
        cluster::events(Api::namespaced(client.clone(), namespace), cluster::named(Daemon::Mps.name()));
    let (daemon_sets, daemon_set_changes) = cluster::cache(daemon_set);
    let (agents, agent_changes) = DaemonPods::watch(client.clone(), namespace, Daemon::Agent);
    let (mps_pods, mps_changes) = DaemonPods::watch(client.clone(), namespace, Daemon::Mps);

    let its_node = |pod: PodOutline| pod.spec.node_name.as_deref().map(ObjectRef::new);
    let controller = Controller::for_stream(node_changes, nodes.clone())
        .with_config(controller::Config::default().concurrency(CONCURRENT_WRITES))
        .reconcile_all_on(config_changes.map(drop))
        .reconcile_all_on(
            daemon_set_changes.predicate_filter(predicates::generation, PredicateConfig::default()).map(drop),
        )
        .watches_stream(gpu_node_changes, |gpu_node| [ObjectRef::new(&gpu_node.name_any())])
        .watches_stream(agent_changes, its_node)
        .watches_stream(mps_changes, its_node);
    let (namespace, absent_since) = (namespace.into(), Mutex::default());
    let context =
        Context { client, namespace, configs, gpu_nodes, daemon_sets, agents, mps_pods, absent_since };
    let reconcile = |node, context| measured("nodes", reconcile(node, context));
    tokio::select! {
        () = cluster::drive(controller.run(reconcile, cluster::retry, Arc::new(context))) => {}
        () = count_nodes(&nodes) => {}
    }
}

async fn reconcile(node: Arc<Node>, context: Arc<Context>) -> kube::Result<Action> {
    let name = node.name_any();
    let config = filled(&context.configs).await.get(&ObjectRef::new(config::NAME));
    let gpu_node = filled(&context.gpu_nodes).await.get(&ObjectRef::new(&name));
    let Some(config) = config.filter(|config| config.spec.selects(node.labels())) else {
        // Without our GpuNode, a condition of this name is another operator's.
        if gpu_node.is_some() {
            withdraw(context.client.clone(), &name).await?;
        }
        return Ok(Action::await_change());
    };

    let mps_is_outdated = context.roll_mps(&name, gpu_node.as_deref()).await?;
    let (spec, bad_label) = settings::resolve(&config.spec, node.labels(), mps_is_outdated);
    if gpu_node.as_ref().is_none_or(|gpu_node| gpu_node.spec != spec) {
        let fields = json!({ "metadata": { "ownerReferences": [node.owner_ref(&())] }, "spec": spec });
        cluster::apply(&Api::<GpuNode>::all(context.client.clone()), &name, fields).await?;
    }

    let is_unloading = driver_upgrade::is_unloading(node.labels());
    let overruling =
        if is_unloading { Some(context.describe_upgrade(&name, &config).await?) } else { bad_label };
    let agent_is_ready = context.agents.on(&name).await.iter().any(|agent| agent.is_ready());
    let (now, report) = (Timestamp::now(), condition::report(gpu_node.as_deref(), agent_is_ready));
    let has_reported = gpu_node.as_ref().is_some_and(|gpu_node| gpu_node.status.is_some());
    let is_excused = overruling.is_none() && report.is_none() && has_reported && condition::is_true(&node);
    if let Some(left) = context.grace_left(&name, is_excused) {
        return Ok(Action::requeue(left));
    }
    let wanted = match (overruling, report) {
        (None, Some(report)) => report.clone(),
        (verdict, _) => verdict.unwrap_or_else(condition::absent_agent).into_condition(NODE_READY, &[], now),
    };
    if let Some(condition) = condition::change(&node, wanted, now) {
        tracing::info!(
            node = name,
            status = condition.status,
            reason = condition.reason,
            "node condition changed"
        );
        patch_condition(context.client.clone(), &name, json!(condition)).await?;
    }
    Ok(if is_unloading { Action::requeue(POLL) } else { Action::await_change() })
}

impl Context {
    /// Returns whether the node has an outdated MPS pod.
    async fn roll_mps(&self, node: &str, gpu_node: Option<&GpuNode>) -> kube::Result<bool> {
        let Some(daemon_set) = filled(&self.daemon_sets).await.state().pop() else { return Ok(false) };
        let mut pods = self.mps_pods.on(node).await.into_iter();
        let Some(outdated) = pods.find(|pod| mps_rollout::is_outdated(pod, &daemon_set)) else {
            return Ok(false);
        };
        if outdated.metadata.deletion_timestamp.is_none() && gpu_node.is_some_and(mps_rollout::has_let_go) {
            tracing::info!(node, "replacing the MPS pod, which has no clients");
            let pods = Api::<PodOutline>::namespaced(self.client.clone(), &self.namespace);
            cluster::delete(&pods, &outdated.name_any()).await?;
        }
        Ok(true)
    }

    /// The upgrade deletes only pods that ask for `nvidia.com/gpu`, which fractional pods do not.
    async fn describe_upgrade(&self, node: &str, config: &GpuFractioningConfig) -> kube::Result<Verdict> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}")).match_any();
        let pods = Api::<PodOutline>::all(self.client.clone()).list(&on_node).await?;
        let prefix = config.spec.fractioning_agent.prefix();
        let fractional =
            pods.iter().filter(|pod| !pod.has_ended() && pod.fractional_containers(prefix).next().is_some());
        let names: Vec<_> = fractional
            .map(|pod| format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any()))
            .collect();
        Ok(Reason::DriverUpgrading.because(if names.is_empty() {
            "the driver is being upgraded; the daemons come back when that is done".into()
        } else {
            format!(
                "the driver cannot be upgraded while these pods hold it: {}; delete them, or enable drain in the \
                 GPU Operator's upgrade policy",
                first_few(names.iter())
            )
        }))
    }

    /// What is left of a node's grace, which starts with the first call that excuses it.
    fn grace_left(&self, node: &str, is_excused: bool) -> Option<Duration> {
        let mut absent_since = self.absent_since.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_excused {
            absent_since.remove(node);
            return None;
        }
        AGENT_GRACE.checked_sub(absent_since.entry(node.into()).or_insert_with(Instant::now).elapsed())
    }
}

async fn count_nodes(nodes: &Store<Node>) {
    loop {
        let selected = filled(nodes).await.state_filter(|node| condition::current(node).is_some());
        let ready: i64 = selected.iter().map(|node| i64::from(condition::is_true(node))).sum();
        METRICS.ready_nodes.get_or_create(&[]).set(ready);
        METRICS.degraded_nodes.get_or_create(&[]).set(selected.iter().map(|_| 1).sum::<i64>() - ready);
        tokio::time::sleep(POLL).await;
    }
}

/// Takes our condition and our `GpuNode` off a node.
pub(crate) async fn withdraw(client: Client, node: &str) -> kube::Result<()> {
    tracing::info!(node, "removing the node condition");
    patch_condition(client.clone(), node, json!({ "type": NODE_READY, "$patch": "delete" })).await?;
    cluster::delete(&Api::<GpuNode>::all(client), node).await
}

/// A strategic merge touches one entry of the list, whoever wrote it last.
async fn patch_condition(client: Client, node: &str, entry: serde_json::Value) -> kube::Result<()> {
    let patch = Patch::Strategic(json!({ "status": { "conditions": [entry] } }));
    match Api::<Node>::all(client).patch_status(node, &PatchParams::default(), &patch).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        result => result.map(drop),
    }
}

/// Most of a node is its list of images.
fn trim(node: &mut Node) {
    let conditions = node.status.take().and_then(|status| status.conditions);
    let ours = |condition: &NodeCondition| condition.type_ == NODE_READY;
    let conditions = conditions.map(|conditions| conditions.into_iter().filter(ours).collect());
    node.status = Some(NodeStatus { conditions, ..NodeStatus::default() });
    (node.metadata.annotations, node.spec) = (None, None);
}
