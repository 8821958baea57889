//! Which agent is in charge of the node. During a rollout two run, and the newer takes over inside NRI's
//! Synchronize, when the runtime creates no container. So every container meets exactly one of them.

use std::{
    fs::File,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use rustix::{
    fs::{FlockOperation, fcntl_lock},
    process::{Flock, FlockType, Pid, Signal, fcntl_getlk, kill_process},
};

use super::{Agent, node::Node};
use crate::files;

/// Asks the agent in charge to let go.
pub(super) const HAND_OVER: Signal = Signal::USR1;
/// Half of what the runtime allows for an answer.
const PATIENCE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(200);

/// A lock on the node's disk. The kernel ends it with its holder, and tells others who that is.
pub(super) struct Charge {
    lock: File,
    is_ours: AtomicBool,
}

impl Charge {
    pub(super) fn open(state_folder: &Path) -> anyhow::Result<Self> {
        let path = state_folder.join("agent.lock");
        let lock = files::make_folder(state_folder).and_then(|()| File::create(&path));
        let lock = lock.with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { lock, is_ours: false.into() })
    }

    pub(super) fn is_ours(&self) -> bool {
        self.is_ours.load(Ordering::Relaxed)
    }

    pub(super) fn release(&self) {
        self.is_ours.store(false, Ordering::Relaxed);
        _ = fcntl_lock(&self.lock, FlockOperation::Unlock);
    }

    /// After a handover: returns if the successor has gone too.
    pub(super) async fn until_vacant(&self) {
        tokio::time::sleep(PATIENCE).await;
        while self.holder().is_some() {
            tokio::time::sleep(POLL).await;
        }
    }

    fn holder(&self) -> Option<Pid> {
        fcntl_getlk(&self.lock, &Flock::from(FlockType::WriteLock)).ok()??.pid
    }
}

impl Agent {
    /// Returns once this agent is in charge: because no other is, or because it has taken over.
    pub(super) async fn wait_for_charge(&self) -> anyhow::Result<()> {
        let mut updates = self.node.updates();
        while !self.try_for_charge()? {
            _ = tokio::time::timeout(POLL, updates.next()).await;
        }
        Ok(())
    }

    /// Returns once a connection to NRI could do no harm. One that cannot use the driver must not take over.
    pub(super) async fn wait_until_fit(&self) {
        let mut updates = self.node.updates();
        while !self.charge.is_ours() && self.node.lock().usable_driver().is_err() {
            updates.next().await;
        }
    }

    /// Blocks, as the runtime does meanwhile.
    pub(super) fn take_over(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        if let Some(predecessor) = self.charge.holder() {
            tracing::info!("taking over from the agent that is running");
            _ = kill_process(predecessor, HAND_OVER);
        }
        while !self.try_for_charge()? {
            ensure!(Instant::now() < deadline, "the node's other agent does not hand over");
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// The node's files are read, and written, only under the lock.
    pub(super) fn try_for_charge(&self) -> anyhow::Result<bool> {
        let Charge { lock, is_ours } = &self.charge;
        if !self.charge.is_ours() && fcntl_lock(lock, FlockOperation::NonBlockingLockExclusive).is_ok() {
            self.node.update(Node::load).inspect_err(|_| self.charge.release())?;
            is_ours.store(true, Ordering::Relaxed);
        }
        Ok(self.charge.is_ours())
    }
}
