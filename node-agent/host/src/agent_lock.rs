//! The lock that says which agent is in charge of the node. The kernel releases it when its holder exits, and tells
//! another agent the holder's PID.

use std::{
    ffi::OsString,
    fs::{self, File},
    path::Path,
    time::{Duration, Instant},
};

use aliquot_ledger::GUARD_FILE;
use anyhow::{Context, ensure};
use rustix::{
    fs::{FlockOperation, fcntl_lock},
    process::{Flock, FlockType, Pid, Signal, fcntl_getlk, kill_process},
};

use crate::{files, leftovers::GRANTS};

/// Asks the agent in charge to let go.
pub const HAND_OVER: Signal = Signal::USR1;
/// How long a handover may take. It is half of what the runtime allows for an answer.
pub const HANDOVER_DEADLINE: Duration = Duration::from_secs(1);

const LOCK_FILE: &str = "agent.lock";

pub struct AgentLock(File);

impl AgentLock {
    pub fn open(state_folder: &Path) -> anyhow::Result<Self> {
        let path = state_folder.join(LOCK_FILE);
        check_is_ours(state_folder)?;
        let file = files::make_folder(state_folder).and_then(|()| File::create(&path));
        file.map(Self).with_context(|| format!("cannot open {}", path.display()))
    }

    /// Returns whether this process now holds the lock.
    pub fn try_take(&self) -> bool {
        fcntl_lock(&self.0, FlockOperation::NonBlockingLockExclusive).is_ok()
    }

    /// Takes the lock, and first asks its holder to let go.
    pub fn take_over(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + HANDOVER_DEADLINE;
        if let Some(predecessor) = self.other_holder() {
            tracing::info!("taking over from the agent that is running");
            _ = kill_process(predecessor, HAND_OVER);
        }
        while !self.try_take() {
            ensure!(Instant::now() < deadline, "the node's other agent does not hand over");
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    pub fn release(&self) {
        _ = fcntl_lock(&self.0, FlockOperation::Unlock);
    }

    pub fn other_holder(&self) -> Option<Pid> {
        fcntl_getlk(&self.0, &Flock::from(FlockType::WriteLock)).ok()??.pid
    }
}

/// The agent relabels its folder, and empties it when it is uninstalled, so it must not share one.
fn check_is_ours(state_folder: &Path) -> anyhow::Result<()> {
    let entries = fs::read_dir(state_folder).into_iter().flatten().flatten();
    // The folder may be the root of a file system, which has `lost+found` even when it is empty.
    let names: Vec<_> = entries.map(|entry| entry.file_name()).filter(|name| name != "lost+found").collect();
    let is_ours = |name: &OsString| [LOCK_FILE, GRANTS, GUARD_FILE].map(OsString::from).contains(name);
    ensure!(
        names.is_empty() || names.iter().any(is_ours),
        "{} holds files of other programs, which Aliquot would delete when it is uninstalled; set \
         fractioningAgent.stateFolder to a folder of its own",
        state_folder.display()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_that_other_programs_use_is_refused_and_left_alone() {
        let node = tempfile::tempdir().unwrap();
        fs::create_dir(node.path().join("kubelet")).unwrap();
        assert!(AgentLock::open(node.path()).err().unwrap().to_string().ends_with("a folder of its own"));
        assert_eq!(fs::read_dir(node.path()).unwrap().count(), 1);
        for _restart in 0..2 {
            AgentLock::open(&node.path().join("aliquot")).unwrap();
        }
    }
}
