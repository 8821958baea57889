//! Keeps a `GpuNode` for each selected node, and the node condition that KAI waits for.

mod condition;
mod mps_rollout;
mod settings;

use std::sync::Arc;

use aliquot_crds::{GpuFractioningConfig, GpuNode, condition::NODE_READY, config};
use futures::StreamExt;
use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        core::v1::{Node, NodeCondition, NodeStatus, Pod},
    },
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        Controller, PredicateConfig, WatchStreamExt,
        controller::Action,
        predicates,
        reflector::{ObjectRef, Store},
        watcher,
    },
};
use serde_json::json;

use crate::{
    cluster::{self, filled},
    daemons::Daemon,
};

struct Context {
    client: Client,
    configs: Store<GpuFractioningConfig>,
    gpu_nodes: Store<GpuNode>,
    agents: Store<Pod>,
    mps_pods: Store<Pod>,
    daemon_sets: Store<DaemonSet>,
    namespace: String,
}

pub(crate) async fn run(client: Client, namespace: &str) {
    let everything = watcher::Config::default;
    let (nodes, node_changes) =
        cluster::cache(cluster::events(Api::all(client.clone()), everything()).modify(trim));
    let (configs, config_changes) = cluster::cache(cluster::config_events(client.clone()));
    let (gpu_nodes, gpu_node_changes) =
        cluster::cache(cluster::events(Api::<GpuNode>::all(client.clone()), everything()));
    let pods_of = |daemon: Daemon| {
        let pods = Api::<Pod>::namespaced(client.clone(), namespace);
        cluster::cache(cluster::events(pods, everything().labels(&daemon.label_selector())))
    };
    let ((agents, agent_changes), (mps_pods, mps_changes)) = (pods_of(Daemon::Agent), pods_of(Daemon::Mps));
    let mps_daemon_set = everything().labels(&Daemon::Mps.label_selector());
    let (daemon_sets, daemon_set_changes) = cluster::cache(cluster::events(
        Api::<DaemonSet>::namespaced(client.clone(), namespace),
        mps_daemon_set,
    ));
    let new_templates =
        daemon_set_changes.predicate_filter(predicates::generation, PredicateConfig::default());

    let controller = Controller::for_stream(node_changes, nodes)
        .reconcile_all_on(config_changes.map(drop))
        .reconcile_all_on(new_templates.map(drop))
        .watches_stream(mps_changes, |pod| node_of(&pod).map(ObjectRef::new))
        .watches_stream(gpu_node_changes, |gpu_node| [ObjectRef::new(&gpu_node.name_any())])
        .watches_stream(agent_changes, |agent| node_of(&agent).map(ObjectRef::new));
    let context =
        Context { client, configs, gpu_nodes, agents, mps_pods, daemon_sets, namespace: namespace.into() };
    cluster::drive(controller.run(reconcile, cluster::retry, Arc::new(context))).await;
}

async fn reconcile(node: Arc<Node>, context: Arc<Context>) -> kube::Result<Action> {
    let name = node.name_any();
    let config = filled(&context.configs).await.get(&ObjectRef::new(config::NAME));
    let gpu_node = filled(&context.gpu_nodes).await.get(&ObjectRef::new(&name));
    let agents = filled(&context.agents).await.state_filter(|agent| node_of(agent) == Some(&name));
    let gpu_nodes = Api::<GpuNode>::all(context.client.clone());

    let Some(config) = config.filter(|config| config.spec.selects(node.labels())) else {
        // Without our GpuNode, a condition of this name is another operator's.
        if gpu_node.is_some() {
            withdraw(context.client.clone(), &name).await?;
        }
        return Ok(Action::await_change());
    };
    let daemon_set = filled(&context.daemon_sets).await.state().pop();
    let outdated = filled(&context.mps_pods).await.find(|pod| {
        node_of(pod) == Some(&name)
            && daemon_set.as_ref().is_some_and(|current| mps_rollout::is_outdated(pod, current))
    });
    if let Some(pod) = outdated.as_ref().filter(|pod| pod.metadata.deletion_timestamp.is_none())
        && gpu_node.as_deref().is_some_and(mps_rollout::has_let_go)
    {
        tracing::info!(node = name, "replacing the MPS pod, which has no clients");
        cluster::delete(&Api::<Pod>::namespaced(context.client.clone(), &context.namespace), &pod.name_any())
            .await?;
    }
    let (spec, bad_label) = settings::resolve(&config.spec, node.labels(), outdated.is_some());
    if gpu_node.as_ref().is_none_or(|gpu_node| gpu_node.spec != spec) {
        let fields = json!({ "metadata": { "ownerReferences": [node.owner_ref(&())] }, "spec": spec });
        cluster::apply(&gpu_nodes, &name, fields).await?;
    }
    if let Some(condition) =
        condition::change(&node, bad_label, gpu_node.as_deref(), &agents, Timestamp::now())
    {
        tracing::info!(
            node = name,
            status = condition.status,
            reason = condition.reason,
            "node condition changed"
        );
        patch_condition(context.client.clone(), &name, json!(condition)).await?;
    }
    Ok(Action::await_change())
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

fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// Most of a node is its list of images.
fn trim(node: &mut Node) {
    let conditions = node.status.take().and_then(|status| status.conditions);
    let ours = |condition: &NodeCondition| condition.type_ == NODE_READY;
    let conditions = conditions.map(|conditions| conditions.into_iter().filter(ours).collect());
    node.status = Some(NodeStatus { conditions, ..NodeStatus::default() });
    node.metadata.annotations = None;
}
