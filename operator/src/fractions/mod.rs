//! Keeps a `GpuFraction` beside each pod that asks for one.

mod filter;
mod plan;

use std::{pin::pin, sync::Arc, time::Duration};

use aliquot_crds::{GpuFraction, GpuNode};
use futures::{FutureExt, StreamExt, TryStreamExt, future};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{
        Controller, WatchStreamExt,
        controller::{self, Action},
        reflector::{ObjectRef, Store},
        watcher,
    },
};
use serde_json::json;

use self::filter::FractionalPods;
use crate::{
    cluster::{self, filled},
    metrics::measured,
    pod::PodOutline,
};

const CONCURRENT_WRITES: u16 = 16;
/// A new pod is created, annotated and bound in quick succession, and one description does for all three.
const SETTLING: Duration = Duration::from_millis(100);

struct Context {
    client: Client,
    prefix: String,
    fractions: Store<GpuFraction>,
    gpu_nodes: Store<GpuNode>,
}

/// The annotation prefix decides which pods are cached, so a new one starts the controller afresh.
pub(crate) async fn run(client: Client) {
    let mut configs = pin!(cluster::config_events(client.clone()).applied_objects());
    let (mut prefix, mut controller) = (String::new(), future::pending().boxed());
    loop {
        let config = tokio::select! {
            Some(config) = configs.next() => config,
            () = &mut controller => return,
        };
        if let Ok(config) = config
            && config.spec.fractioning_agent.prefix() != prefix
        {
            prefix = config.spec.fractioning_agent.prefix().into();
            controller = run_with_prefix(client.clone(), prefix.clone()).boxed();
        }
    }
}

async fn run_with_prefix(client: Client, prefix: String) {
    let everything = watcher::Config::default;
    let mut filter = FractionalPods::new(&prefix);
    let pod_events = cluster::events(Api::all(client.clone()), everything())
        .try_filter(move |event| future::ready(filter.passes(event)))
        .modify({
            let prefix = prefix.clone();
            move |pod| pod.trim(&prefix)
        });
    let (pods, pod_changes) = cluster::cache(pod_events);
    let (fractions, fraction_changes) =
        cluster::cache(cluster::events(Api::<GpuFraction>::all(client.clone()), everything()));
    let (gpu_nodes, gpu_node_changes) =
        cluster::cache(cluster::events(Api::<GpuNode>::all(client.clone()), everything()));

    let controller = Controller::for_stream(pod_changes, pods)
        .with_config(controller::Config::default().concurrency(CONCURRENT_WRITES).debounce(SETTLING))
        .watches_stream(fraction_changes, |fraction| {
            fraction.namespace().map(|namespace| ObjectRef::new(&fraction.name_any()).within(&namespace))
        })
        .watches_stream(gpu_node_changes, |gpu_node| {
            let grants = gpu_node.status.into_iter().flat_map(|status| status.grants);
            grants.map(|grant| ObjectRef::new(&grant.pod).within(&grant.namespace))
        });
    let context = Context { client, prefix, fractions, gpu_nodes };
    let reconcile = |pod, context| measured("fractions", reconcile(pod, context));
    cluster::drive(controller.run(reconcile, cluster::retry, Arc::new(context))).await;
}

async fn reconcile(pod: Arc<PodOutline>, context: Arc<Context>) -> kube::Result<Action> {
    let (name, namespace) = (pod.name_any(), pod.namespace().unwrap_or_default());
    let owners: Vec<_> = pod.owner_ref(&()).into_iter().collect();
    // One that belongs to an earlier pod of the same name says nothing about this one.
    let current = filled(&context.fractions).await.get(&ObjectRef::new(&name).within(&namespace));
    let current = current.filter(|current| current.owner_references() == owners);
    if current.is_none() && pod.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let gpu_nodes = filled(&context.gpu_nodes).await;
    let gpu_node = pod.spec.node_name.as_ref().and_then(|node| gpu_nodes.get(&ObjectRef::new(node)));
    let current_status = current.as_ref().and_then(|current| current.status.as_ref());

    let (spec, status) =
        plan::describe(&pod, &context.prefix, gpu_node.as_deref(), current_status, Timestamp::now());

    let api = Api::<GpuFraction>::namespaced(context.client.clone(), &namespace);
    if current.as_ref().is_none_or(|current| current.spec != spec) {
        cluster::apply(&api, &name, json!({ "metadata": { "ownerReferences": owners }, "spec": spec }))
            .await?;
    }
    if current_status != Some(&status) {
        tracing::debug!(
            namespace,
            pod = name,
            reason = status.conditions.first().map(|ready| &ready.reason),
            "fraction changed"
        );
        cluster::apply_status(&api, &name, status).await?;
    }
    Ok(Action::await_change())
}
