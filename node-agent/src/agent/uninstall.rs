//! Tells an uninstallation from a restart, which look the same to a pod.

use std::pin::pin;

use aliquot_crds::{GpuFractioningConfig, config};
use futures::StreamExt;
use kube::{
    Api, Client,
    core::PartialObjectMeta,
    runtime::{WatchStreamExt, watcher::watch_object},
};
use tokio::signal::unix::Signal;

use super::Agent;
use crate::{backoff, leftovers};

/// Waits for the signal to stop. If the config has gone by then, removes what no running container needs.
pub(super) async fn until_stopped(agent: &Agent, client: Client, mut stop: Signal) -> anyhow::Result<()> {
    // A watch outlasts the permissions that go with the chart.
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
    if !is_uninstalled || !agent.charge.is_ours() {
        return Ok(());
    }
    tracing::info!("uninstalled; removing the files that no container needs");
    let (node, root) = (agent.node.lock(), &agent.options.state_folder);
    leftovers::mark(root)?;
    // Without NRI it is not known which containers run.
    if node.nri.is_ok() {
        node.store.remove_all_but(node.held().map(|(_, grant)| &grant.key))?;
    }
    Ok(leftovers::sweep(root)?)
}
