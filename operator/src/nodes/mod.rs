//! Keeps a `GpuNode` for each selected node, and the node condition that KAI waits for.

mod condition;
mod daemon_pods;
mod mps_rollout;
mod plan;
mod settings;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use aliquot_crds::{GpuFractioningConfig, GpuNode, condition::NODE_READY, config, dra::EXTENDED_RESOURCE};
use futures::{Stream, StreamExt};
use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        core::v1::{Node, NodeCondition, NodeSpec, NodeStatus},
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

use self::{
    daemon_pods::DaemonPods,
    plan::{Observed, Plan},
};
use crate::{
    cluster::{self, filled},
    daemons::Daemon,
    metrics::{METRICS, measured},
    pod::PodOutline,
    removal,
};

const COUNT_INTERVAL: Duration = Duration::from_secs(5);
const CONCURRENT_WRITES: u16 = 16;

struct Context {
    client: Client,
    namespace: String,
    configs: Store<GpuFractioningConfig>,
    gpu_nodes: Store<GpuNode>,
    daemon_sets: Store<DaemonSet>,
    agents: DaemonPods,
    mps_pods: DaemonPods,
    /// When the grace period began, for each node that is still Ready without its agent.
    absent_since: Mutex<HashMap<String, Instant>>,
}

/// The cache of nodes, and the stream that [`run`] takes to fill it.
pub(crate) fn watch(client: Client) -> (Store<Node>, impl Stream<Item = watcher::Result<Node>> + Send) {
    cluster::cache(cluster::events(Api::all(client), watcher::Config::default()).modify(trim))
}

pub(crate) async fn run(
    client: Client,
    namespace: &str,
    nodes: Store<Node>,
    node_changes: impl Stream<Item = watcher::Result<Node>> + Send + 'static,
) {
    let everything = watcher::Config::default;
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
    let spec = config.as_ref().map(|config| &config.spec);
    let pods = if plan::needs_pods(&node, spec) {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={name}")).match_any();
        cluster::list(&Api::all(context.client.clone()), &on_node).await?
    } else {
        vec![]
    };
    let gpu_node = filled(&context.gpu_nodes).await.get(&ObjectRef::new(&name));
    let mps_daemon_set = filled(&context.daemon_sets).await.state().pop();
    let (mps_pods, agents) = (context.mps_pods.on(&name).await, context.agents.on(&name).await);

    let absent_since = context.absent_since().remove(&name).unwrap_or_else(Instant::now);
    let now = Timestamp::now();
    let observed = Observed {
        node: &node,
        config: spec,
        uses_dra: config.as_ref().is_some_and(|config| config.uses_dra() == Some(true)),
        gpu_node: gpu_node.as_deref(),
        mps_daemon_set: mps_daemon_set.as_deref(),
        mps_pods: &mps_pods,
        agents: &agents,
        agent_is_ready: agents.iter().any(|agent| agent.is_ready()),
        agent_absent_for: absent_since.elapsed(),
        pods: &pods,
        removal_left: config.as_deref().and_then(|config| removal::time_left(config, now)),
    };
    let plan = plan::decide(&observed, now);
    // Remember when the grace period began until the cache shows the new condition. Otherwise a failed write would
    // start a second grace period.
    if plan.in_grace_period || plan.set_condition.as_ref().is_some_and(|new| new.status != "True") {
        context.absent_since().insert(name, absent_since);
    }
    context.apply(&node, &plan).await?;
    Ok(plan.requeue_after.map_or_else(Action::await_change, Action::requeue))
}

impl Context {
    async fn apply(&self, node: &Node, plan: &Plan) -> kube::Result<()> {
        let (name, gpu_nodes) = (node.name_any(), Api::<GpuNode>::all(self.client.clone()));
        if plan.remove_condition {
            remove_condition(self.client.clone(), &name).await?;
        }
        if plan.delete_gpu_node {
            cluster::delete(&gpu_nodes, &name).await?;
        }
        if let Some(pod) = &plan.delete_mps_pod {
            tracing::info!(node = name, "replacing the MPS pod, which has no clients");
            cluster::delete(&Api::<PodOutline>::namespaced(self.client.clone(), &self.namespace), pod)
                .await?;
        }
        if let Some(spec) = plan.apply_spec {
            let fields = json!({ "metadata": { "ownerReferences": [node.owner_ref(&())] }, "spec": spec });
            cluster::apply(&gpu_nodes, &name, fields).await?;
        }
        if let Some(condition) = &plan.set_condition {
            tracing::info!(
                node = name,
                status = condition.status,
                reason = condition.reason,
                "node condition changed"
            );
            patch_condition(self.client.clone(), &name, json!(condition)).await?;
        }
        Ok(())
    }

    fn absent_since(&self) -> MutexGuard<'_, HashMap<String, Instant>> {
        self.absent_since.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn count_nodes(nodes: &Store<Node>) {
    loop {
        let selected = filled(nodes).await.state_filter(|node| condition::current(node).is_some());
        let ready: i64 = selected.iter().map(|node| i64::from(condition::is_true(node))).sum();
        METRICS.ready_nodes.get_or_create(&[]).set(ready);
        METRICS.degraded_nodes.get_or_create(&[]).set(selected.iter().map(|_| 1).sum::<i64>() - ready);
        tokio::time::sleep(COUNT_INTERVAL).await;
    }
}

/// Counts the selected nodes on which KAI would still place a fractional pod.
pub(crate) async fn count_ready(client: Client, config: &config::ConfigSpec) -> kube::Result<usize> {
    let labels: Vec<_> = config.node_selector.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let nodes = cluster::list(&Api::all(client), &ListParams::default().labels(&labels.join(","))).await?;
    Ok(nodes.iter().filter(|node| condition::is_true(node)).count())
}

pub(crate) async fn remove_condition(client: Client, node: &str) -> kube::Result<()> {
    tracing::info!(node, "removing the node condition");
    patch_condition(client, node, json!({ "type": NODE_READY, "$patch": "delete" })).await
}

/// A strategic merge touches one entry of the list, whoever wrote it last.
async fn patch_condition(client: Client, node: &str, entry: serde_json::Value) -> kube::Result<()> {
    let patch = Patch::Strategic(json!({ "status": { "conditions": [entry] } }));
    match Api::<Node>::all(client).patch_status(node, &PatchParams::default(), &patch).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        result => result.map(drop),
    }
}

/// Drops what the controller does not read. Most of a node is its list of images.
fn trim(node: &mut Node) {
    let NodeStatus { conditions, allocatable, .. } = node.status.take().unwrap_or_default();
    let allocatable =
        allocatable.and_then(|mut all| all.remove_entry(EXTENDED_RESOURCE)).map(|gpus| [gpus].into());
    let ours = |condition: &NodeCondition| condition.type_ == NODE_READY;
    let conditions = conditions.map(|conditions| conditions.into_iter().filter(ours).collect());
    node.status = Some(NodeStatus { conditions, allocatable, ..NodeStatus::default() });
    let unschedulable = node.spec.take().and_then(|spec| spec.unschedulable);
    (node.metadata.annotations, node.spec) = (None, Some(NodeSpec { unschedulable, ..NodeSpec::default() }));
}
