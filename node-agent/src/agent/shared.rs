//! How the tasks share the [`Node`]. They are all on one thread, and none awaits while holding it.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::sync::watch;

use super::node::Node;

pub(super) struct Shared {
    node: Mutex<Node>,
    updates: watch::Sender<()>,
}

impl Shared {
    pub(super) fn new(node: Node) -> Self {
        Self { node: Mutex::new(node), updates: watch::Sender::new(()) }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Node> {
        self.node.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a change that other tasks may have to act on.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Node) -> T) -> T {
        let result = change(&mut self.lock());
        self.updates.send_replace(());
        result
    }

    /// The same, if `change` returns that it made one.
    pub(super) fn update_if(&self, change: impl FnOnce(&mut Node) -> bool) {
        if change(&mut self.lock()) {
            self.updates.send_replace(());
        }
    }

    pub(super) fn updates(&self) -> Updates {
        Updates(self.updates.subscribe())
    }
}

pub(super) struct Updates(watch::Receiver<()>);

impl Updates {
    pub(super) async fn next(&mut self) {
        // The sender lives as long as the agent.
        _ = self.0.changed().await;
    }

    /// Returns `delay` after the next update, so that one pass over every grant does for a burst of them, and the
    /// runtime's next call does not wait behind it.
    pub(super) async fn gathered_for(&mut self, delay: Duration) {
        self.next().await;
        tokio::time::sleep(delay).await;
        self.0.mark_unchanged();
    }
}
