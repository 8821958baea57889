//! Repairs the state folder from memory, after damage or after writes that a full disk refused.

use std::{convert::Infallible, time::Duration};

use anyhow::Context;

use super::{
    Agent,
    node::{Node, log_failure},
};
use crate::processes;

const INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn run(agent: &Agent) -> Infallible {
    loop {
        tokio::time::sleep(INTERVAL).await;
        agent.node.update_if(|node| {
            log_failure(repair(node).context("cannot repair the state folder"));
            note_lost_files(node)
        });
    }
}

fn repair(node: &Node) -> anyhow::Result<()> {
    let restored = node.store.restore(&node.record, node.grants.values());
    // Until the runtime has named its containers, a folder with no grant may be that of a running one.
    if node.nri.is_ok() {
        node.remove_stray_folders()?;
    }
    restored
}

/// A container's own files cannot be replaced under its mounts. Returns whether any were newly found missing.
fn note_lost_files(node: &mut Node) -> bool {
    let mut found = false;
    for tenant in node.tenants.values_mut().filter(|tenant| tenant.adjusted && !tenant.has_lost_its_files) {
        tenant.has_lost_its_files =
            processes::has_deleted_mount(tenant.pid, aliquot_ledger::CONTAINER_FOLDER);
        found |= tenant.has_lost_its_files;
    }
    found
}
