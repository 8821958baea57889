//! Takes processes off MPS before they are killed. One that dies with work in flight can hang its neighbours.

use std::{convert::Infallible, time::Duration};

use anyhow::Context;
use futures::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::tenants;
use crate::{
    agent::{
        Agent,
        node::{Departure, Node, log_failure},
    },
    mps::Control,
    processes::containers_of,
};

/// A pod's deletion time is in whole seconds, rounded down, so this comes one to two seconds before the kill.
const LEAD: SignedDuration = SignedDuration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Detaches each deleted pod's processes just before its grace period ends.
pub(in crate::agent) async fn detach_departing(agent: &Agent) -> Infallible {
    let (mut updates, mut under_way) = (agent.node.updates(), FuturesUnordered::new());
    loop {
        let (due, wait) = take_due(&mut agent.node.lock(), Timestamp::now());
        under_way.extend(due.into_iter().map(|id| async move { detach(agent, &id, |_| true).await }));
        tokio::select! {
            () = updates.next() => {}
            () = tokio::time::sleep(wait) => {}
            Some(result) = under_way.next() => log_failure(result),
        }
    }
}

/// The containers whose time has come, and how long it is until the next one's.
fn take_due(node: &mut Node, now: Timestamp) -> (Vec<String>, Duration) {
    let (mut due, mut wait) = (vec![], LONGEST_WAIT);
    for (id, tenant, _) in
        tenants(node).filter(|(_, tenant, _)| tenant.sharing.departure != Departure::Detached)
    {
        let killed_at = node.pods.get(&tenant.key.pod_uid).and_then(|pod| pod.killed_at);
        let Some(killed_at) = (tenant.sharing.departure == Departure::Forced).then_some(now).or(killed_at)
        else {
            continue;
        };
        match Duration::try_from(killed_at.duration_since(now) - LEAD) {
            Ok(left) => wait = wait.min(left),
            Err(_) => due.push(id.to_owned()),
        }
    }
    for (_, tenant) in node.tenants.iter_mut().filter(|(id, _)| due.contains(id)) {
        let key = &tenant.key;
        tracing::info!(
            namespace = key.namespace,
            pod = key.pod,
            container = key.container,
            "detaching from MPS before its kill"
        );
        tenant.sharing.departure = Departure::Detached;
    }
    (due, wait)
}

/// Ends the GPU work of those of a container's MPS clients that are `chosen`.
pub(in crate::agent) async fn detach(
    agent: &Agent,
    container_id: &str,
    chosen: impl Fn(u32) -> bool,
) -> anyhow::Result<()> {
    let folder = &agent.options.mps_folder;
    if !folder.has_daemon() {
        return Ok(());
    }
    let control = Control { folder, protocol: folder.status().protocol };
    let terminate = async {
        let is_its_own = |pid| containers_of(pid).iter().any(|id| id == container_id);
        let clients = control.clients().await?.into_iter().filter(|&pid| chosen(pid) && is_its_own(pid));
        try_join_all(clients.map(|pid| control.terminate_client(pid))).await.map(drop)
    };
    terminate.await.context("cannot detach a container from MPS")
}
