//! Compares the GPU processes of sm-sharing containers with MPS's clients.
//!
//! One that is not a client either lost its context with an earlier server, or never attached.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

use aliquot_crds::Reason;
use aliquot_ledger::PARTITION_FILE;

use super::{detach, tenants};
use crate::{
    agent::{
        Agent, compute,
        node::{Departure, Node, log_failure},
        nvml::GpuSample,
    },
    mps::{Control, State, Status},
    processes::{Process, has_loaded, started_at},
};

#[derive(Default)]
pub(in crate::agent) struct Clients {
    processes: BTreeMap<u32, Known>,
    containers: BTreeSet<String>,
    lost_at: Duration,
}

#[derive(Clone)]
struct Known {
    container: String,
    standing: Standing,
    has_partition_library: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Standing {
    New,
    Client,
    /// Not listed once. It may be starting or ending.
    Unlisted,
    /// It was a client when MPS was lost.
    Orphan,
    Outsider,
    Dead,
}

impl Standing {
    fn next(self, listed: bool, older_than_loss: bool) -> Self {
        match self {
            Self::Client | Self::Outsider | Self::Dead => self,
            _ if listed => Self::Client,
            Self::New => Self::Unlisted,
            Self::Unlisted if !older_than_loss => Self::Outsider,
            Self::Unlisted | Self::Orphan => Self::Dead,
        }
    }
}

impl Clients {
    pub(in crate::agent) async fn examine(
        &mut self,
        agent: &Agent,
        sample: &[GpuSample],
    ) -> anyhow::Result<()> {
        let folder = &agent.options.mps_folder;
        let status = folder.status();
        let running = folder.has_daemon();
        if self.take_stock(&agent.node.lock(), sample, &status, running) {
            // It may have been killed with work in flight.
            folder.ask_for_check().await;
        }
        let in_doubt = |known: &Known| !matches!(known.standing, Standing::Client | Standing::Outsider);
        if self.processes.values().any(in_doubt) {
            let control = Control { folder, protocol: status.protocol };
            let listed = if running { control.clients().await? } else { BTreeSet::new() };
            for (pid, known) in &mut self.processes {
                let older = started_at(*pid).is_some_and(|start| start < status.lost_at);
                known.standing = known.standing.next(listed.contains(pid), older);
            }
        }
        agent.node.update_if(|node| self.record(node, sample));

        let dead = self.processes.extract_if(.., |_, known| known.standing == Standing::Dead);
        let containers: BTreeSet<_> = dead.map(|(_, known)| known.container).collect();
        for container in containers {
            restart(agent, &container, &status).await;
        }
        Ok(())
    }

    /// Returns whether a client has gone that was not detached first, or a container, which may have had one unseen.
    fn take_stock(&mut self, node: &Node, sample: &[GpuSample], status: &Status, running: bool) -> bool {
        let lost = mem::replace(&mut self.lost_at, status.lost_at) != status.lost_at || !running;
        let mut earlier = mem::take(&mut self.processes);
        for known in earlier.values_mut().filter(|known| lost && known.standing == Standing::Client) {
            known.standing = Standing::Orphan;
        }
        for (id, ..) in tenants(node) {
            for pid in sample.iter().flat_map(|gpu| gpu.pids_of(id)) {
                let new = || Known {
                    container: id.into(),
                    standing: Standing::New,
                    has_partition_library: has_loaded(pid, PARTITION_FILE) != Some(false),
                };
                self.processes.entry(pid).or_insert_with(|| earlier.remove(&pid).unwrap_or_else(new));
            }
        }
        // NVML need not list a process whose server has died.
        let is_live_orphan = |&pid: &u32, known: &mut Known| {
            known.standing == Standing::Orphan && Process::open(pid, &known.container).is_some()
        };
        self.processes.extend(earlier.extract_if(.., is_live_orphan));
        let was_detached = |known: &Known| {
            node.tenants
                .get(&known.container)
                .is_some_and(|tenant| tenant.sharing.departure == Departure::Detached)
        };
        let containers =
            mem::replace(&mut self.containers, tenants(node).map(|(id, ..)| id.into()).collect());
        status.state == State::Serving
            && (!containers.is_subset(&self.containers)
                || earlier.values().any(|known| known.standing != Standing::Outsider && !was_detached(known)))
    }

    /// Returns whether anything changed that a status shows.
    fn record(&self, node: &mut Node, sample: &[GpuSample]) -> bool {
        let (ids, mut changed): (Vec<_>, _) = (tenants(node).map(|(id, ..)| id.to_owned()).collect(), false);
        for id in ids {
            let Some(tenant) = node.tenants.get_mut(&id) else { continue };
            let is_unconfined =
                |pid| self.processes.get(&pid).is_some_and(|known| !known.has_partition_library);
            let unconfined = sample.iter().filter(|gpu| gpu.pids_of(&id).any(is_unconfined));
            tenant.sharing.unconfined_on = unconfined.map(|gpu| gpu.uuid.clone()).collect();
            tenant.sharing.processes_on =
                sample.iter().map(|gpu| (gpu.uuid.clone(), gpu.pids_of(&id).count())).collect();

            let is_outsider = |known: &Known| known.container == id && known.standing == Standing::Outsider;
            let outside =
                tenant.sharing.departure != Departure::Detached && self.processes.values().any(is_outsider);
            changed |= mem::replace(&mut tenant.sharing.runs_outside_mps, outside) != outside;
            if outside
                && let Some((tenant, grant)) = node.tenant(&id)
                && let Some(problem) = compute::describe(node, tenant, grant).problem
            {
                let key = grant.key.clone();
                node.events.on_pod(&key, &id, &problem.verdict());
            }
        }
        changed
    }
}

/// A process cannot get over the loss of its server, and few exit on the error.
async fn restart(agent: &Agent, id: &str, status: &Status) {
    let tenant = agent
        .node
        .lock()
        .tenants
        .get(id)
        .filter(|tenant| tenant.sharing.departure != Departure::Detached)
        .map(|tenant| (tenant.key.clone(), tenant.pid));
    let Some((key, first_process)) = tenant.and_then(|(key, pid)| Some((key, Process::open(pid, id)?)))
    else {
        return;
    };
    log_failure(detach(agent, id, |_| true).await);
    let cause = if status.fault.is_empty() { "its pod was stopped" } else { &status.fault };
    let outcome = match first_process.kill() {
        Ok(()) => "is stopped to start again".into(),
        Err(error) => format!("cannot be stopped ({error}); delete the pod"),
    };
    let message =
        format!("container {} lost its CUDA context with MPS ({cause}), and {outcome}", key.container);
    agent.node.lock().events.on_pod(&key, id, &Reason::MpsLost.because(message));
}

#[cfg(test)]
mod tests {
    use super::{
        Standing::{Client, Dead, New, Orphan, Outsider},
        *,
    };

    fn after(start: Standing, listings: &[bool], older_than_loss: bool) -> Standing {
        listings.iter().fold(start, |standing, &listed| standing.next(listed, older_than_loss))
    }

    #[test]
    fn only_a_process_that_may_have_had_the_lost_server_is_given_up() {
        assert_eq!(after(New, &[false, true], true), Client, "it was still starting");
        assert_eq!(after(New, &[false, false], false), Outsider);
        assert_eq!(after(New, &[false, false], true), Dead);
        assert_eq!(after(Orphan, &[false], false), Dead);
        assert_eq!(after(Orphan, &[true], true), Client, "it had attached to the new server");
        assert_eq!(after(Outsider, &[false], true), Outsider, "it had nothing to lose");
    }
}
