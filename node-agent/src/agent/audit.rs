//! Fractional containers that started without our adjustment, because NRI fails open.

use std::{convert::Infallible, time::Duration};

use aliquot_crds::{Reason, gpu_node::Response};

use super::{Agent, node::Node};
use crate::processes::Process;

/// Each Synchronize and each start of a container brings an audit too.
const INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn run(agent: &Agent) -> Infallible {
    let mut updates = agent.node.updates();
    loop {
        _ = tokio::time::timeout(INTERVAL, updates.next()).await;
        audit(&mut agent.node.lock());
    }
}

fn audit(node: &mut Node) {
    // Until both are known, a container that looks new may be one that ran before Aliquot came.
    if node.nri.is_err() || !node.record_is_current {
        return;
    }
    let unadjusted = node.tenants.iter().filter(|(_, tenant)| !tenant.adjusted);
    let unadjusted: Vec<_> =
        unadjusted.map(|(id, tenant)| (id.clone(), tenant.key.clone(), tenant.pid)).collect();
    if node.record.older_containers.is_none() {
        node.amend_record(|record| {
            record.older_containers = Some(unadjusted.iter().map(|(id, ..)| id.clone()).collect());
        });
    }
    for (id, key, pid) in unadjusted {
        let Some(first_process) = Process::open(pid, &id) else { continue };
        let mut message = explain(node, &id, &key.container);
        if reprieve(node, &id).is_none()
            && let Err(error) = first_process.kill()
        {
            message = format!("{message}, but that failed: {error}");
        }
        node.events.on_pod(&key, &id, &Reason::NotEnforced.because(message));
    }
}

/// What becomes of an unadjusted container, and why.
pub(super) fn explain(node: &Node, id: &str, name: &str) -> String {
    match reprieve(node, id) {
        Some(why) => format!(
            "container {name} runs without a GPU memory limit from Aliquot, and is left running because {why}; restart \
             it to apply the limit"
        ),
        None => format!(
            "container {name} started without its GPU memory limit while the agent was away, so it is \
             stopped to start again with one"
        ),
    }
}

fn reprieve(node: &Node, id: &str) -> Option<String> {
    if let Some(rival) = node.tenants.get(id).and_then(|tenant| tenant.rival) {
        Some(format!("{rival} is acting on it"))
    } else if node.record.older_containers.as_ref().is_none_or(|older| older.contains(id)) {
        Some("it is older than this installation of Aliquot".into())
    } else if node.record.settings.is_none_or(|settings| settings.retroactive_enforcement == Response::Report)
    {
        Some("retroactiveEnforcement is off".into())
    } else {
        None
    }
}
