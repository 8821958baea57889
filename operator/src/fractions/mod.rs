//! Keeps a `GpuFraction` beside each pod that asks for one.

mod filter;
mod orphans;
mod placement;
mod plan;
mod triggers;

use std::{
    pin::pin,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use aliquot_crds::{
    Annotations, GpuFraction, GpuNode,
    condition::{FITS, Verdict},
};
use futures::{FutureExt, StreamExt, TryStreamExt, future, stream};
use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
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
use tokio::sync::Notify;

use self::{filter::FractionalPods, triggers::GrantChanges};
use crate::{
    cluster::{self, filled},
    dra,
    metrics::measured,
    pod::PodOutline,
    policy::{self, Accounts, demand::Demand},
};

const CONCURRENT_WRITES: u16 = 16;
/// A new pod is created, annotated and bound in quick succession, and one reconcile does for all three.
const COALESCE_DELAY: Duration = Duration::from_millis(100);
/// How often a pod that waits for room is told how much there is.
const WAITING_POLL: Duration = Duration::from_secs(5);

struct Context {
    client: Client,
    prefix: String,
    fractions: Store<GpuFraction>,
    gpu_nodes: Store<GpuNode>,
    nodes: Store<Node>,
}

/// The annotation prefix decides which pods are cached, so a new one starts the controller afresh.
pub(crate) async fn run(client: Client, nodes: Store<Node>) {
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
            controller = run_with_prefix(client.clone(), prefix.clone(), nodes.clone()).boxed();
        }
    }
}

async fn run_with_prefix(client: Client, prefix: String, nodes: Store<Node>) {
    let everything = watcher::Config::default;
    let mut filter = FractionalPods::new(&prefix);
    let accounts = Arc::new(Mutex::new(Accounts::default()));
    let pod_events = cluster::events(Api::all(client.clone()), everything())
        .try_filter(move |event| future::ready(filter.passes(event)))
        .inspect_ok({
            let (accounts, prefix) = (accounts.clone(), prefix.clone());
            move |event| {
                let mut accounts = accounts.lock().unwrap_or_else(PoisonError::into_inner);
                accounts.pods.apply(event, |pod| (Demand::of_pod(pod, &prefix), None));
            }
        })
        .modify({
            let prefix = prefix.clone();
            move |pod| pod.trim(&prefix)
        });
    let (pods, pod_changes) = cluster::cache(pod_events);
    let (fractions, fraction_changes) =
        cluster::cache(cluster::events(Api::<GpuFraction>::all(client.clone()), everything()));
    let (gpu_nodes, gpu_node_changes) =
        cluster::cache(cluster::events(Api::<GpuNode>::all(client.clone()), everything()));

    let by_pod = pod_changes.map_ok(|pod| vec![pod_named_like(&pod)]);
    let by_fraction = fraction_changes.map_ok(|fraction| vec![pod_named_like(&fraction)]);
    let (mut grant_changes, cached_nodes) = (GrantChanges::default(), gpu_nodes.clone());
    let by_grant = gpu_node_changes.map_ok(move |gpu_node| {
        let current = cached_nodes.get(&ObjectRef::from_obj(&gpu_node));
        grant_changes.update(gpu_node.name_any(), current).into_iter().collect()
    });
    let changed = stream::select_all([by_pod.boxed(), by_fraction.boxed(), by_grant.boxed()])
        .flat_map(|pods| stream::iter(pods.inspect_err(cluster::report_failed_watch).unwrap_or_default()));

    // The controller reconciles only pods that exist, so the sweep sees to the rest.
    let orphan_suspected = Arc::new(Notify::new());
    let due = triggers::coalesce(changed, COALESCE_DELAY).inspect({
        let (pods, suspected) = (pods.clone(), orphan_suspected.clone());
        move |pod| {
            if pods.get(pod).is_none() {
                suspected.notify_one();
            }
        }
    });
    let controller = Controller::for_stream(stream::pending(), pods.clone())
        .with_config(controller::Config::default().concurrency(CONCURRENT_WRITES))
        .reconcile_on(due);
    let context = Arc::new(Context { client, prefix, fractions, gpu_nodes, nodes });
    let reconcile = |pod, context| measured("fractions", reconcile(pod, context));
    tokio::select! {
        () = cluster::drive(controller.run(reconcile, cluster::retry, context.clone())) => {}
        () = orphans::sweep(&context.client, &pods, &context.fractions, &orphan_suspected) => {}
        () = dra::templates::sweep(&context.client, &pods) => {}
        () = policy::run(&context.client, &accounts, &context.gpu_nodes) => {}
    }
}

fn pod_named_like(object: &impl ResourceExt) -> ObjectRef<PodOutline> {
    ObjectRef::new(&object.name_any()).within(&object.namespace().unwrap_or_default())
}

async fn reconcile(pod: Arc<PodOutline>, context: Arc<Context>) -> kube::Result<Action> {
    if pod.awaits_kai() && !pod.has_ended() {
        let (nodes, gpu_nodes) = (filled(&context.nodes).await, filled(&context.gpu_nodes).await.state());
        let with_node = |gpu_node: &'_ Arc<GpuNode>| {
            Some((nodes.get(&ObjectRef::new(&gpu_node.name_any()))?, gpu_node.clone()))
        };
        let fits = placement::judge(&pod, &context.prefix, gpu_nodes.iter().filter_map(with_node).collect());
        return write_fraction(&pod, &context, None, fits).await.map(|()| Action::requeue(WAITING_POLL));
    }
    let is_waiting = pod.spec.node_name.is_none()
        && !pod.has_ended()
        && pod.spec.resource_claims.iter().any(|claim| claim.shape().is_some());
    if !is_waiting {
        return write_fraction(&pod, &context, None, None).await.map(|()| Action::await_change());
    }
    let provided = dra::templates::provide(&context.client, &pod).await;
    let obstacle = match &provided {
        Ok(()) => {
            dra::waiting::explain(&pod, filled(&context.gpu_nodes).await.state().iter().map(|node| &**node))
        }
        Err(error) => {
            Some(format!("its claim's template cannot be created ({error}); run `kubectl aliquot doctor`"))
        }
    };
    write_fraction(&pod, &context, obstacle.as_deref(), None)
        .await
        .and(provided)
        .map(|()| Action::requeue(WAITING_POLL))
}

async fn write_fraction(
    pod: &PodOutline,
    context: &Context,
    obstacle: Option<&str>,
    fits: Option<Verdict>,
) -> kube::Result<()> {
    let (name, namespace) = (pod.name_any(), pod.namespace().unwrap_or_default());
    let api = Api::<GpuFraction>::namespaced(context.client.clone(), &namespace);
    let mut current = filled(&context.fractions).await.get(&ObjectRef::new(&name).within(&namespace));
    // One that was written for an earlier pod is deleted, not reused, so that its status never shows under the new
    // owner. Its deletion starts the next reconcile. If a finalizer holds it, it has to be overwritten.
    let stale = current.take_if(|current| !current.describes(&pod.metadata));
    if let Some(stale) = stale.filter(|stale| stale.metadata.deletion_timestamp.is_none()) {
        return cluster::delete_unless_changed(&api, &*stale).await;
    }
    if current.is_none() && pod.metadata.deletion_timestamp.is_some() {
        return Ok(());
    }
    let gpu_nodes = filled(&context.gpu_nodes).await;
    let gpu_node = pod.spec.node_name.as_ref().and_then(|node| gpu_nodes.get(&ObjectRef::new(node)));
    let current_status = current.as_ref().and_then(|current| current.status.as_ref());

    let now = Timestamp::now();
    let (spec, mut status) =
        plan::describe(pod, &context.prefix, gpu_node.as_deref(), obstacle, current_status, now);
    let earlier = current_status.map_or(&[][..], |status| &status.conditions);
    status.conditions.extend(fits.map(|fits| fits.into_condition(FITS, earlier, now)));
    // A claim that a user wrote may be for some other device, so wait for a grant before creating a GpuFraction.
    let is_annotated = Annotations::new(&context.prefix, pod.annotations()).asks_for_fraction();
    if current.is_none() && pod.has_claims() && !is_annotated && status.containers.is_empty() {
        return Ok(());
    }

    if current.as_ref().is_none_or(|current| current.spec != spec) {
        let owners: Vec<_> = pod.owner_ref(&()).into_iter().collect();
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
    Ok(())
}
