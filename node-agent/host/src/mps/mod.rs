//! The node's Multi-Process Service (MPS), as the agent, the hook and the supervisor reach it.

mod control;
mod folder;

use std::{collections::BTreeSet, time::Duration};

use aliquot_ledger::PARTITION_FILE;
use aliquot_model::{ContainerId, MpsListing, MpsProcess, Pid};
use anyhow::Context;
pub use control::{Control, PROGRAM};
pub use folder::{Folder, Protocol, Status, WORKING, is_listening};
use futures::future::try_join_all;

use crate::{
    block_on, cgroups,
    processes::{Process, has_loaded, started_at},
};

/// Asks MPS which of these processes are its clients.
pub fn list(folder: &Folder, processes: &[(ContainerId, Pid)]) -> anyhow::Result<MpsListing> {
    let control = Control { folder, protocol: folder.status().protocol };
    let status = folder.observe();
    let clients = if status.has_daemon { block_on(control.clients())? } else { BTreeSet::new() };
    let describe = |container_id, pid| {
        Process::open(pid, container_id).filter(|process| !process.wait(Duration::ZERO))?;
        Some(MpsProcess {
            is_client: clients.contains(&pid),
            started_at: started_at(pid)?,
            has_partition_library: has_loaded(pid, PARTITION_FILE) != Some(false),
        })
    };
    let processes =
        processes.iter().map(|(container_id, pid)| (*pid, describe(container_id, *pid))).collect();
    Ok(MpsListing { status, processes })
}

/// Ends the GPU work of each of the container's MPS clients for which `is_chosen` is true.
pub fn detach(
    folder: &Folder,
    container_id: &str,
    is_chosen: impl Fn(Pid) -> bool,
    deadline: Duration,
) -> anyhow::Result<()> {
    if !folder.has_daemon() {
        return Ok(());
    }
    let control = Control { folder, protocol: folder.status().protocol };
    let terminate = async {
        let is_its_own = |pid| cgroups::container_of(pid).is_some_and(|id| id == container_id);
        let clients = control.clients().await?.into_iter().filter(|&pid| is_chosen(pid) && is_its_own(pid));
        try_join_all(clients.map(|pid| control.terminate_client(pid))).await.map(drop)
    };
    let result = block_on(async { tokio::time::timeout(deadline, terminate).await.context("MPS is slow")? });
    result.context("cannot detach a container from MPS")
}
