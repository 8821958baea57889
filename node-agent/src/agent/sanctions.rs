//! Carries out what the watchdog and eviction decide: ends processes, and tells the pods why.

use std::time::Duration;

use aliquot_crds::{ComputeMode, Mebibytes, Reason, gpu_node::Response};
use futures::future::join_all;
use tokio::time::timeout;

use super::{
    Agent,
    eviction::{self, Victim},
    grant::Grant,
    node::{History, Node, log_failure},
    nvml::{self, GpuSample},
    under_mps,
    watchdog::Offence,
};
use crate::processes::Process;

const MPS_DEADLINE: Duration = Duration::from_secs(1);
const EXIT_DEADLINE: Duration = Duration::from_secs(3);

pub(super) async fn punish(agent: &Agent, Offence { container_id, grant, gpu, used, pids }: Offence) {
    let found = format!(
        "container {} held {used} of {gpu}, above its limit of {}",
        grant.key.container,
        grant.watched_limit()
    );
    let enforce =
        agent.node.lock().record.settings.is_some_and(|settings| settings.watchdog == Response::Enforce);
    let (outcome, ended) = if enforce {
        let ended = end_processes(agent, &container_id, &grant, &pids).await;
        count(agent, &container_id, |history| &mut history.watchdog_stops);
        (
            format!(
                "{} of its GPU processes were ended. Its memory is not going through the guard, as with a \
                 static or musl program",
                ended.len()
            ),
            ended,
        )
    } else {
        ("the watchdog only reports on this node".into(), vec![])
    };
    let verdict = Reason::GpuMemoryOverLimit.because(format_args!("{found}; {outcome}"));
    agent.node.lock().events.on_pod(&grant.key, (&container_id, enforce.then_some(&pids)), &verdict);
    wait_for_exits(ended).await;
}

pub(super) async fn answer_claim(agent: &Agent, id: &str) -> anyhow::Result<()> {
    let sample = agent.nvml.call(nvml::sample).await?;
    let Some((claimant, claim, victims)) = judge_claim(&mut agent.node.lock(), id, &sample)? else {
        return Ok(());
    };
    let mut ended = vec![];
    for victim in &victims {
        ended.extend(end_processes(agent, &victim.container_id, &victim.grant, &victim.pids).await);
        count(agent, &victim.container_id, |history| &mut history.evictions);
    }
    announce_eviction(&mut agent.node.lock(), &claimant, claim, &victims, Response::Enforce);
    // A sample taken while the victims are still exiting would ask for more of them.
    wait_for_exits(ended).await;
    Ok(())
}

/// The eviction to carry out. Otherwise the claimant is told to stop waiting.
fn judge_claim(
    node: &mut Node,
    id: &str,
    sample: &[GpuSample],
) -> anyhow::Result<Option<(Grant, Mebibytes, Vec<Victim>)>> {
    let containers: Vec<_> = node.held().collect();
    let Some(&claimant) = containers.iter().find(|container| container.0 == id) else { return Ok(None) };
    // Read again, after the sample: the claim may have been met meanwhile.
    let Some(notices) = node.store.notices(&claimant.1.key).filter(|notices| notices.claimed_bytes > 0)
    else {
        return Ok(None);
    };
    let claim = Mebibytes::from_bytes_rounding_up(notices.claimed_bytes);
    let victims = sample
        .iter()
        .map(|gpu| eviction::plan(claimant, claim, &containers, gpu))
        .find(|victims| !victims.is_empty());

    let (claimant, response) =
        (claimant.1.clone(), node.record.settings.map_or(Response::Report, |settings| settings.eviction));
    match victims {
        Some(victims) if response == Response::Enforce => return Ok(Some((claimant, claim, victims))),
        Some(victims) => announce_eviction(node, &claimant, claim, &victims, response),
        None => tracing::debug!(pod = claimant.key.pod, %claim, "a claim is declined"),
    }
    node.store.limits(&claimant.key)?.decline(notices.claims);
    Ok(None)
}

/// Neither pod is told the other's name: they may belong to different tenants.
fn announce_eviction(
    node: &mut Node,
    claimant: &Grant,
    claim: Mebibytes,
    victims: &[Victim],
    response: Response,
) {
    let (for_victim, for_claimant) = match response {
        Response::Enforce => ("its largest GPU processes were ended", "the room was taken back from them"),
        Response::Report => ("eviction only reports on this node", "eviction only reports on this node"),
    };
    for Victim { grant, used, pids, .. } in victims {
        let message = format!(
            "container {} held {used}, above its request of {}, when a neighbour needed its own request; \
             {for_victim}. Raise gpu-memory.request to be sure of that memory",
            grant.key.container, grant.request
        );
        node.events.on_pod(&grant.key, (pids, for_victim), &Reason::GpuMemoryEvicted.because(message));
    }
    let message = format!(
        "container {} asked for {claim} within its request of {}, which bursting neighbours held; {for_claimant}",
        claimant.key.container, claimant.request
    );
    let occasion: Vec<_> = victims.iter().map(|victim| &victim.pids).collect();
    node.events.on_pod(&claimant.key, (occasion, for_claimant), &Reason::GpuMemoryReclaimed.because(message));
}

/// Ends processes rather than their container, so that a notebook server outlives its kernel.
async fn end_processes(agent: &Agent, container_id: &str, grant: &Grant, pids: &[u32]) -> Vec<Process> {
    let mut processes: Vec<_> = pids.iter().filter_map(|&pid| Process::open(pid, container_id)).collect();
    if grant.mode == ComputeMode::SmSharing {
        let detached =
            timeout(MPS_DEADLINE, under_mps::detach(agent, container_id, |pid| pids.contains(&pid))).await;
        log_failure(detached.unwrap_or_else(|_| Err(anyhow::anyhow!("MPS is slow to detach a process"))));
    }
    processes.retain(|process| {
        process
            .kill()
            .inspect_err(|error| tracing::warn!(pid = process.pid, %error, "cannot end a process"))
            .is_ok()
    });
    processes
}

fn count(agent: &Agent, container_id: &str, counter: fn(&mut History) -> &mut u64) {
    if let Some(tenant) = agent.node.lock().tenants.get_mut(container_id) {
        *counter(&mut tenant.history) += 1;
    }
}

async fn wait_for_exits(processes: Vec<Process>) {
    _ = timeout(EXIT_DEADLINE, join_all(processes.iter().map(Process::ended))).await;
}
