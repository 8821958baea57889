//! The round that compares grants with NVML, and ends the processes that the watchdog or an eviction names.

use std::{convert::Infallible, time::Duration};

use aliquot_crds::{ComputeMode, Mebibytes, Reason, gpu_node::Response};
use futures::future::join_all;
use tokio::time::{Instant, MissedTickBehavior, timeout};

use super::{
    Agent,
    driver_limits::Keeper,
    eviction::{self, Victim},
    grant::Grant,
    node::{Node, log_failure},
    notices,
    nvml::{self, GpuSample},
    processes::Process,
    watchdog::{Offence, Watchdog},
};
use crate::mps;

const NOTICE_INTERVAL: Duration = Duration::from_millis(250);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const MPS_DEADLINE: Duration = Duration::from_secs(1);
const EXIT_DEADLINE: Duration = Duration::from_secs(3);

/// The driver's own overhead is about 6 MiB for each process. A process that is exiting shows as more for a moment.
const UNACCOUNTED_FLOOR: u64 = 256;
const UNACCOUNTED_FOR_EACH_PROCESS: u64 = 16;
const UNACCOUNTED_SAMPLES: u32 = 3;

pub(super) async fn run(agent: &Agent) -> Infallible {
    let mut patrol =
        Patrol { agent, watchdog: Watchdog::default(), limits: Keeper::default(), unaccounted_streak: 0 };
    let (mut ticks, mut next_sample) = (tokio::time::interval(NOTICE_INTERVAL), Instant::now());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let now = ticks.tick().await;
        let claimants = notices::read_all(&mut agent.node.lock());
        for claimant in claimants {
            log_failure(answer_claim(agent, &claimant).await);
        }
        if now >= next_sample {
            next_sample = now + SAMPLE_INTERVAL;
            log_failure(patrol.round().await);
        }
    }
}

struct Patrol<'a> {
    agent: &'a Agent,
    watchdog: Watchdog,
    limits: Keeper,
    unaccounted_streak: u32,
}

impl Patrol<'_> {
    async fn round(&mut self) -> anyhow::Result<()> {
        let agent = self.agent;
        // With no tenant, the GPUs are left to sleep.
        let idle = agent.node.lock().held().next().is_none();
        let sample = if idle { vec![] } else { agent.nvml.call(nvml::sample).await? };
        let findings = self.watchdog.examine(agent.node.lock().held(), &sample);
        for key in &findings.settled {
            agent.node.update(|node| node.amend(key, |grant| grant.tolerated = None));
        }
        self.note_unaccounted(&sample);
        join_all(findings.offences.into_iter().map(|offence| punish(agent, offence))).await;
        self.limits.catch_up(agent).await;
        Ok(())
    }

    fn note_unaccounted(&mut self, sample: &[GpuSample]) {
        let allowance =
            |gpu: &GpuSample| UNACCOUNTED_FLOOR + UNACCOUNTED_FOR_EACH_PROCESS * gpu.processes.len() as u64;
        let leaking = sample.iter().find(|gpu| gpu.unaccounted().0 > allowance(gpu));
        self.unaccounted_streak = leaking.map_or(0, |_| self.unaccounted_streak.saturating_add(1));
        let reported = self.agent.node.lock().unaccounted_memory.is_some();
        if reported != (self.unaccounted_streak >= UNACCOUNTED_SAMPLES) {
            let verdict = leaking.map(|gpu| {
                Reason::UnaccountedMemory.because(format_args!(
                    "{} of {} belongs to no process; look for exported memory whose descriptor is still open, or managed memory",
                    gpu.unaccounted(),
                    gpu.uuid
                ))
            });
            self.agent.node.update(|node| node.unaccounted_memory = verdict);
        }
    }
}

async fn punish(agent: &Agent, Offence { container_id, grant, gpu, used, pids }: Offence) {
    let found = format!(
        "container {} held {used} of {gpu}, above its limit of {}",
        grant.key.container,
        grant.watched_limit()
    );
    let enforce =
        agent.node.lock().record.settings.is_some_and(|settings| settings.watchdog == Response::Enforce);
    let (outcome, ended) = if enforce {
        let ended = end_processes(agent, &container_id, &grant, &pids).await;
        (
            format!(
                "{} of its GPU processes were ended. Its memory is not going through the guard, as with a static or musl program",
                ended.len()
            ),
            ended,
        )
    } else {
        ("the watchdog only reports on this node".into(), vec![])
    };
    let verdict = Reason::GpuMemoryOverLimit.because(format_args!("{found}; {outcome}"));
    agent.node.lock().events.on_pod(&grant.key, (&container_id, enforce.then_some(&pids)), verdict);
    wait_for_exits(ended).await;
}

async fn answer_claim(agent: &Agent, id: &str) -> anyhow::Result<()> {
    let sample = agent.nvml.call(nvml::sample).await?;
    let Some((claimant, claim, victims)) = judge_claim(&mut agent.node.lock(), id, &sample)? else {
        return Ok(());
    };
    let mut ended = vec![];
    for victim in &victims {
        ended.extend(end_processes(agent, &victim.container_id, &victim.grant, &victim.pids).await);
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
            "container {} held {used}, above its request of {}, when a neighbour needed its own request; {for_victim}. \
             Raise gpu-memory.request to be sure of that memory",
            grant.key.container, grant.request
        );
        node.events.on_pod(&grant.key, (pids, for_victim), Reason::GpuMemoryEvicted.because(message));
    }
    let message = format!(
        "container {} asked for {claim} within its request of {}, which bursting neighbours held; {for_claimant}",
        claimant.key.container, claimant.request
    );
    let occasion: Vec<_> = victims.iter().map(|victim| &victim.pids).collect();
    node.events.on_pod(&claimant.key, (occasion, for_claimant), Reason::GpuMemoryReclaimed.because(message));
}

/// Ends processes rather than their container, so that a notebook server outlives its kernel.
async fn end_processes(agent: &Agent, container_id: &str, grant: &Grant, pids: &[u32]) -> Vec<Process> {
    let mut processes: Vec<_> = pids.iter().filter_map(|&pid| Process::open(pid, container_id)).collect();
    if grant.mode == ComputeMode::SmSharing {
        let detach =
            processes.iter().map(|process| mps::terminate_client(&agent.options.mps_folder, process.pid));
        let detached = timeout(MPS_DEADLINE, futures::future::try_join_all(detach))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        log_failure(
            detached.map(drop).map_err(|error| anyhow::anyhow!("cannot detach a process from MPS: {error}")),
        );
    }
    processes.retain(|process| {
        process
            .kill()
            .inspect_err(|error| tracing::warn!(pid = process.pid, %error, "cannot end a process"))
            .is_ok()
    });
    processes
}

async fn wait_for_exits(processes: Vec<Process>) {
    _ = timeout(EXIT_DEADLINE, join_all(processes.into_iter().map(Process::ended))).await;
}
