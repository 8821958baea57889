//! Tells an uninstallation from a restart, which look the same to a pod.

use std::{pin::pin, sync::Arc};

use aliquot_crds::{GpuFractioningConfig, config};
use futures::StreamExt;
use kube::{
    Api, Client,
    core::PartialObjectMeta,
    runtime::{WatchStreamExt, watcher::watch_object},
};
use tokio::signal::unix::Signal;

use super::shared::Agent;
use crate::backoff;

/// Waits for the signal to stop. If the config has gone by then, removes what no running container needs.
pub(super) async fn until_stopped(
    agent: &Arc<Agent>,
    client: Client,
    mut stop: Signal,
) -> anyhow::Result<()> {
    // An uninstallation removes the agent's RBAC rules, so a request at that time could fail. An open watch goes on
    // working.
    let api = Api::<PartialObjectMeta<GpuFractioningConfig>>::all(client);
    let (mut configs, mut is_uninstalled) =
        (pin!(watch_object(api, config::NAME).backoff(backoff::for_watches())), false);
    loop {
        tokio::select! {
            biased;
            Some(seen) = configs.next() => if let Ok(config) = seen {
                is_uninstalled = config.is_none_or(|config| config.metadata.deletion_timestamp.is_some());
            },
            _ = stop.recv() => break,
        }
    }
    let remove_files = move |agent: &Agent| {
        if !is_uninstalled || !agent.store.is_open() {
            return Ok(());
        }
        tracing::info!("uninstalled; removing the files that no container needs");
        agent.store.uninstall(agent.with_model(|model, _| model.grants_in_use()).as_deref())
    };
    agent.blocking(remove_files).await?
}
