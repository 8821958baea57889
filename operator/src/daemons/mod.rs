//! Keeps the DaemonSets as `GpuFractioningConfig/default` describes them, and reports on that object.

mod conditions;
mod gpu_operator;
mod manifests;
mod roles;

use std::sync::Arc;

use aliquot_crds::{GpuFractioningConfig, driver_upgrade};
use futures::{StreamExt, stream};
use k8s_openapi::{
    api::{apps::v1::DaemonSet, core::v1::Node},
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::PostParams,
    core::PartialObjectMeta,
    runtime::{Controller, WatchStreamExt, controller::Action, reflector::Store, watcher},
};
pub(crate) use manifests::{Daemon, Installation};
use serde_json::Value;
use tokio::sync::watch;

use self::{conditions::Observed, gpu_operator::GpuOperator};
use crate::{
    cluster::{self, filled},
    dra,
    metrics::{METRICS, measured},
};

/// `kubectl rollout restart` sets this in the pod template, under this field manager. It is not drift.
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";
const ROLLOUT_MANAGER: &str = "kubectl-rollout";

struct Context {
    configs: Api<GpuFractioningConfig>,
    daemon_sets: Api<DaemonSet>,
    installation: Installation,
    gpu_operator: watch::Receiver<GpuOperator>,
    dra: watch::Receiver<dra::Conditions>,
    upgrading_nodes: Store<PartialObjectMeta<Node>>,
}

pub(crate) async fn run(client: Client, installation: Installation, dra: watch::Receiver<dra::Conditions>) {
    // Wait for the GPU Operator's state, because a wrong guess would restart every daemon pod.
    let mut states = Box::pin(gpu_operator::states(client.clone()));
    let (latest, gpu_operator) = watch::channel(states.next().await.unwrap_or_default());
    let (label, done) = (driver_upgrade::STATE_LABEL, driver_upgrade::DONE);
    let upgrading = watcher::Config::default().labels(&format!("{label},{label} notin ({done},)"));
    let (upgrading_nodes, upgrade_changes) =
        cluster::cache(cluster::events(Api::all(client.clone()), upgrading));

    let daemon_sets = Api::namespaced(client.clone(), &installation.namespace);
    let (store, configs) = cluster::cache(cluster::config_events(client.clone()));
    let dra_changes =
        stream::unfold(dra.clone(), async |mut dra| dra.changed().await.ok().map(|()| ((), dra)));
    let controller = Controller::for_stream(configs, store)
        .owns_stream(cluster::events(daemon_sets.clone(), watcher::Config::default()).touched_objects())
        .reconcile_all_on(states.map(move |state| _ = latest.send_replace(state)))
        .reconcile_all_on(dra_changes)
        .reconcile_all_on(upgrade_changes.map(drop));
    let context =
        Context { configs: Api::all(client), daemon_sets, installation, gpu_operator, dra, upgrading_nodes };
    let reconcile = |config, context| measured("daemons", reconcile(config, context));
    cluster::drive(controller.run(reconcile, cluster::retry, Arc::new(context))).await;
}

async fn reconcile(config: Arc<GpuFractioningConfig>, context: Arc<Context>) -> kube::Result<Action> {
    if config.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let gpu_operator = *context.gpu_operator.borrow();
    let apply = |daemon: Daemon| {
        apply(&context.daemon_sets, daemon, daemon.manifest(&config, &context.installation, gpu_operator))
    };
    let agent = apply(Daemon::Agent).await;
    let apply_if = async |is_wanted, daemon: Daemon| {
        if is_wanted {
            apply(daemon).await.map(Some)
        } else {
            cluster::delete(&context.daemon_sets, daemon.name()).await.map(|()| None)
        }
    };
    let mps = apply_if(config.spec.mps_daemon.enabled, Daemon::Mps).await;
    let standby = apply_if(config.spec.dra.enabled, Daemon::Standby).await;

    let upgrading =
        filled(&context.upgrading_nodes).await.state_filter(|node| config.spec.selects(node.labels()));
    let observed = Observed {
        agent: agent.as_ref(),
        mps: mps.as_ref().map(Option::as_ref).transpose(),
        gpu_operator,
        dra: context.dra.borrow().clone(),
        upgrading_nodes: upgrading.iter().map(|node| node.name_any()).collect(),
    };
    count_pods("fractiond", observed.agent.ok());
    count_pods("mpsd", observed.mps.and_then(Result::ok));
    let status = conditions::status(&config, &observed, Timestamp::now());
    if config.status.as_ref() != Some(&status) {
        cluster::apply_status(&context.configs, &config.name_any(), status).await?;
    }
    agent.and(mps).and(standby).map(|_| Action::await_change())
}

/// Applies the manifest and undoes other people's changes. Server-side apply resets only the fields that we set, so
/// the whole spec is replaced if someone has added others.
async fn apply(api: &Api<DaemonSet>, daemon: Daemon, mut manifest: Value) -> kube::Result<DaemonSet> {
    let applied = cluster::apply(api, daemon.name(), manifest.clone()).await?;
    let mut applied = applied.0.map_err(|unreadable| kube::Error::Service(unreadable.to_string().into()))?;
    let others = applied
        .managed_fields()
        .iter()
        .filter(|entry| ![Some(cluster::MANAGER), Some(ROLLOUT_MANAGER)].contains(&entry.manager.as_deref()));
    if others.filter_map(|entry| entry.fields_v1.as_ref()).all(|fields| fields.0["f:spec"].is_null()) {
        return Ok(applied);
    }
    tracing::info!(name = daemon.name(), "undoing a change to a DaemonSet");
    if let Some(time) =
        applied.spec.and_then(|spec| spec.template.metadata?.annotations?.remove(RESTARTED_AT))
    {
        manifest["spec"]["template"]["metadata"]["annotations"][RESTARTED_AT] = time.into();
    }
    applied.spec = serde_json::from_value(manifest["spec"].take()).map_err(kube::Error::SerdeError)?;
    let parameters = PostParams { field_manager: Some(cluster::MANAGER.into()), ..PostParams::default() };
    api.replace(daemon.name(), &parameters, &applied).await
}

fn count_pods(daemon: &'static str, daemon_set: Option<&DaemonSet>) {
    let status = daemon_set.and_then(|daemon_set| daemon_set.status.clone()).unwrap_or_default();
    METRICS.ready_daemons.get_or_create(&[("daemon", daemon)]).set(status.number_ready.into());
    METRICS.desired_daemons.get_or_create(&[("daemon", daemon)]).set(status.desired_number_scheduled.into());
}
