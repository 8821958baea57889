//! What the agent knows of its node. All tasks share it, and none waits while holding it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use aliquot_crds::{Reason, condition::Verdict};
use tokio::sync::Notify;

use super::{
    gpus::Inventory,
    grant::{Grant, GrantKey},
    store::Store,
};

pub(super) struct Node {
    pub(super) store: Store,
    pub(super) grants: BTreeMap<GrantKey, Grant>,
    pub(super) driver: Result<Inventory, Verdict>,
    pub(super) nri: Result<(), Verdict>,
}

impl Node {
    /// The GPUs, if containers can be held to their limits on them.
    pub(super) fn usable_driver(&self) -> Result<&Inventory, &Verdict> {
        let inventory = self.driver.as_ref()?;
        inventory.fault.as_ref().map_or(Ok(inventory), Err)
    }

    pub(super) fn readiness(&self) -> Verdict {
        match self.usable_driver().and(self.nri.as_ref()) {
            Ok(()) => Reason::AgentReady.because("fractional containers are held to their limits"),
            Err(fault) => fault.clone(),
        }
    }

    /// Drops the grants for which `ended` is true, with their files.
    pub(super) fn revoke(&mut self, ended: impl Fn(&Grant) -> bool) {
        for (key, grant) in self.grants.extract_if(.., |_, grant| ended(grant)) {
            tracing::info!(
                namespace = grant.namespace,
                pod = grant.pod,
                container = grant.container,
                "grant ended"
            );
            if let Err(error) = self.store.remove(&key) {
                tracing::warn!("{error:#}");
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct Shared(Arc<(Mutex<Node>, Notify)>);

impl Shared {
    pub(super) fn new(store: Store) -> anyhow::Result<Self> {
        let node = Node {
            grants: store.load()?,
            store,
            driver: Err(Reason::AgentNotReady.because("the agent is still loading NVML")),
            nri: Err(Reason::AgentNotReady.because("the agent is still connecting to NRI")),
        };
        Ok(Self(Arc::new((Mutex::new(node), Notify::new()))))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Node> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a change that the `GpuNode` may have to show.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Node) -> T) -> T {
        self.0.1.notify_one();
        change(&mut self.lock())
    }

    pub(super) async fn updated(&self) {
        self.0.1.notified().await;
    }
}
