//! Keeps the two DaemonSets as `GpuFractioningConfig/default` describes them, and reports on that object.

mod conditions;
mod manifests;

use std::sync::Arc;

use aliquot_crds::GpuFractioningConfig;
use k8s_openapi::{api::apps::v1::DaemonSet, jiff::Timestamp};
use kube::{
    Api, Client, ResourceExt,
    runtime::{Controller, controller::Action, watcher},
};
pub(crate) use manifests::{Daemon, Installation};

use crate::cluster;

struct Context {
    configs: Api<GpuFractioningConfig>,
    daemon_sets: Api<DaemonSet>,
    installation: Installation,
}

pub(crate) async fn run(client: Client, installation: Installation) {
    let daemon_sets = Api::namespaced(client.clone(), &installation.namespace);
    let (store, configs) = cluster::cache(cluster::config_events(client.clone()));
    let controller =
        Controller::for_stream(configs, store).owns(daemon_sets.clone(), watcher::Config::default());
    let context = Context { configs: Api::all(client), daemon_sets, installation };
    cluster::drive(controller.run(reconcile, cluster::retry, Arc::new(context))).await;
}

async fn reconcile(config: Arc<GpuFractioningConfig>, context: Arc<Context>) -> kube::Result<Action> {
    if config.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let apply = |daemon: Daemon| {
        cluster::apply(&context.daemon_sets, daemon.name(), daemon.manifest(&config, &context.installation))
    };
    let agent = apply(Daemon::Agent).await;
    let mps = if config.spec.mps_daemon.enabled {
        apply(Daemon::Mps).await.map(Some)
    } else {
        cluster::delete(&context.daemon_sets, Daemon::Mps.name()).await.map(|()| None)
    };

    let status = conditions::status(
        &config,
        agent.as_ref(),
        mps.as_ref().map(Option::as_ref).transpose(),
        Timestamp::now(),
    );
    if config.status.as_ref() != Some(&status) {
        cluster::apply_status(&context.configs, &config.name_any(), status).await?;
    }
    agent.and(mps).map(|_| Action::await_change())
}
