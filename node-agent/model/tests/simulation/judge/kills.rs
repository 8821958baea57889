//! Judges each kill when it is decided.
//!
//! Memory can change between a sample and the kill that follows from it, and no agent can help that. So a kill is
//! compared with the node's record of the moment at which the sample was taken.

use std::collections::BTreeSet;

use aliquot_crds::{
    ComputeMode, Reason,
    gpu_node::{MPS_SERVER_MEMORY, Response},
};
use aliquot_model::{Action, Kill, Pid};

use crate::{
    node::{GrantJson, Health, Holding, Kind, Node, Pod, index_of},
    outcome::{Invariant, Situation},
};

/// A GPU counts as short unless it has this much beyond each waiting allocation, for the driver's page tables.
const HEADROOM: u64 = 32;
const OFFENCES_TO_STOP: u32 = 3;

/// `killed` has the processes that this agent has already decided to kill. Their memory is as good as free.
pub(crate) fn check(node: &mut Node, actions: &[Action], killed: &mut BTreeSet<Pid>) {
    let kills =
        actions.iter().filter_map(|action| if let Action::Kill(kill) = action { Some(kill) } else { None });
    let kills: Vec<_> = kills.collect();
    // An eviction can allow only for the kills that were decided before it.
    let is_eviction = |kill: &&Kill| kill.reason == Reason::GpuMemoryEvicted;
    let (earlier, later) = kills.split_at(kills.iter().position(is_eviction).unwrap_or(kills.len()));
    let (evictions, later): (Vec<_>, Vec<_>) = later.iter().copied().partition(is_eviction);
    for kill in earlier {
        check_kill(node, kill, killed);
    }
    check_evictions(node, &evictions, killed);
    for kill in later {
        check_kill(node, kill, killed);
    }
}

fn check_evictions(node: &mut Node, evictions: &[&Kill], killed: &mut BTreeSet<Pid>) {
    let Some(gpu) = evictions.first().and_then(|kill| gpu_of(node, kill)) else { return };
    let (free, claims) = (free_after(node, gpu, killed), claims_on(node, gpu, killed));
    let is_short = claims.iter().map(|amount| amount + HEADROOM).sum::<u64>() > free;
    let what = format_args!("GPU {gpu} had {free} free for claims of {claims:?}");
    node.outcome.require(is_short, Invariant::EvictionOnlyWhereShort, what);

    // Unless a neighbour's request or a container with no fraction is in the way, one eviction must serve all.
    let all_can_be_met = claims.iter().sum::<u64>() <= free + above_requests(node, gpu, killed);
    let awaited = awaited_on(node, gpu).filter(|_| all_can_be_met).collect::<Vec<_>>();

    for kill in evictions {
        let is_there = gpu_of(node, kill) == Some(gpu);
        node.outcome.require(is_there, Invariant::EvictionOnlyWhereShort, format_args!("{kill:?}"));
        check_kill(node, kill, killed);
    }
    let free = free_after(node, gpu, killed) + may_leave(node, gpu, killed);
    let what = format_args!("GPU {gpu} will have {free} free for claims of {claims:?}");
    let is_enough = claims.iter().any(|&amount| amount <= free) && awaited.iter().sum::<u64>() <= free;
    node.outcome.require(is_enough, Invariant::EvictionFreesEnough, what);
    node.outcome.reach(Situation::EvictionForManyClaimants, awaited.len() > 1);
    node.outcome.reach(Situation::EvictionForMps, claims == [MPS_SERVER_MEMORY.0]);
    let has_plain = node.containers().any(|(_, container)| {
        container.kind == Kind::Plain && container.processes.iter().any(|process| process.gpu == gpu)
    });
    node.outcome.reach(Situation::EvictionBesidePlainContainer, has_plain);
}

fn check_kill(node: &mut Node, kill: &Kill, killed: &mut BTreeSet<Pid>) {
    let index = index_of(&kill.grant);
    let response = node.link.settings.map_or(Response::Report, |settings| match kill.reason {
        Reason::GpuMemoryOverLimit => settings.watchdog,
        Reason::GpuMemoryEvicted => settings.eviction,
        Reason::NotEnforced => settings.retroactive_enforcement,
        _ => Response::Enforce,
    });
    let is_allowed = response == Response::Enforce || kill.reason == Reason::MpsLost;
    node.outcome.require(is_allowed, Invariant::ReportModeKillsNobody, format_args!("{kill:?}"));

    // The node ignores a kill in a container that has ended.
    let container = node.pods[index].container.as_ref().filter(|container| container.id == kill.container_id);
    if let Some((kind, lost_mps)) = container.map(|container| (container.kind, container.lost_mps)) {
        node.outcome.require(
            kind != Kind::Plain,
            Invariant::PlainContainersAreUntouched,
            format_args!("{kill:?}"),
        );
        let has_cause = match kill.reason {
            Reason::MpsLost => lost_mps,
            Reason::NotEnforced => kind == Kind::Unenforced,
            Reason::GpuMemoryEvicted => kind == Kind::Held && check_victim(node, kill, killed),
            Reason::GpuMemoryOverLimit => kind == Kind::Held && check_offender(node, kill, killed),
            _ => false,
        };
        node.outcome.require(has_cause, Invariant::NoKillWithinRequest, format_args!("{kill:?}"));
        node.outcome.reach(Situation::StoppedForLostMps, kill.reason == Reason::MpsLost);
        node.outcome.reach(Situation::StoppedAsUnenforced, kill.reason == Reason::NotEnforced);
    }
    killed.extend(&kill.pids);
}

/// Returns whether the container was above its request before the loss of each of these processes.
fn check_victim(node: &mut Node, kill: &Kill, killed: &BTreeSet<Pid>) -> bool {
    let index = index_of(&kill.grant);
    let Some(gpu) = gpu_of(node, kill) else { return false };
    super::spills::check_victim(node, index);
    let pod = &node.pods[index];
    let is_booked = pod.gpus.contains(&gpu) || pod.traits.from_device_plugin;
    let guaranteed = pod.held().filter(|_| is_booked).map_or(0, |(_, folder)| folder.sizes.request);
    let all_but_last = &kill.pids[..kill.pids.len() - 1];
    let before_last = held(node, gpu, |holding| {
        holding.pod == index && !killed.contains(&holding.pid) && !all_but_last.contains(&holding.pid)
    });
    node.outcome.reach(Situation::Eviction, true);
    node.outcome.reach(Situation::EvictionFromWrongGpu, !is_booked && !pod.gpus.is_empty());
    before_last > guaranteed
}

/// Returns whether the container was above its limit.
fn check_offender(node: &mut Node, kill: &Kill, killed: &BTreeSet<Pid>) -> bool {
    let index = index_of(&kill.grant);
    let (container, folder) = node.pods[index].held().unwrap();
    let is_over = |&gpu: &usize| held(node, gpu, |holding| holding.pod == index) > folder.sizes.limit;
    let over_on: Vec<_> = (0..node.gpus.len()).filter(is_over).collect();
    let went_round =
        over_on.iter().any(|&gpu| held(node, gpu, |holding| holding.pod == index && !holding.is_guarded) > 0);
    // The agent cannot see a container move to a GPU that it was not given while that GPU has failed. To wait for
    // every GPU would let one failure keep all lowered limits of the node from being adopted.
    let was_unseen =
        over_on.iter().any(|gpu| !node.pods[index].gpus.contains(gpu) && node.gpus[*gpu].has_ever_failed());
    let was_stopped = kill.stops_container && kill.pids.contains(&container.pid);
    let is_ending = container.is_ending || killed.contains(&container.pid);
    let is_rebuilt = container.grant_json == GrantJson::Rebuilt;
    let others_are_exiting = node.containers().any(|(_, other)| {
        other.id != container.id
            && other.processes.iter().any(|process| process.is_guarded && process.ends_at.is_some())
    });

    let (outcome, watch) = (&mut node.outcome, &mut node.pods[index].container.as_mut().unwrap().watch);
    outcome.require(
        went_round || was_unseen || over_on.is_empty(),
        Invariant::LoweringALimitKillsNothing,
        format_args!("{kill:?}"),
    );
    watch.offences += 1;
    // Only the runtime can name a container's first process.
    let must_stop = watch.offences >= OFFENCES_TO_STOP && node.link.has_synchronized;
    outcome.require(
        !must_stop || was_stopped || is_ending,
        Invariant::RepeatOffenderIsStopped,
        format_args!("{kill:?}"),
    );

    outcome.reach(Situation::WatchdogKill, true);
    outcome.reach(Situation::RepeatOffenderStopped, must_stop && was_stopped);
    outcome.reach(Situation::WatchdogKillOfRebuiltGrant, is_rebuilt);
    outcome.reach(Situation::WatchdogKillDuringEviction, others_are_exiting);
    outcome.reach(Situation::WatchdogKillBeforeSynchronize, !node.link.has_synchronized);
    let one_hangs = node.gpus.iter().any(|gpu| gpu.health == Health::Hangs);
    outcome.reach(Situation::WatchdogKillWhileAnotherGpuHangs, one_hangs);
    !over_on.is_empty()
}

fn gpu_of(node: &Node, kill: &Kill) -> Option<usize> {
    (0..node.gpus.len()).find(|&gpu| held(node, gpu, |holding| kill.pids.contains(&holding.pid)) > 0)
}

fn held(node: &Node, gpu: usize, is_counted: impl Fn(&Holding) -> bool) -> u64 {
    let holdings = &node.gpus[gpu].last_sampled.holdings;
    holdings.iter().filter(|holding| is_counted(holding)).map(|holding| holding.used).sum()
}

fn free_after(node: &Node, gpu: usize, killed: &BTreeSet<Pid>) -> u64 {
    node.gpus[gpu].last_sampled.free + held(node, gpu, |holding| killed.contains(&holding.pid))
}

/// What exiting processes hold, and the most that the agent may expect of spills. If those fall short, the requests
/// that wait will show it.
fn may_leave(node: &Node, gpu: usize, killed: &BTreeSet<Pid>) -> u64 {
    held(node, gpu, |holding| (holding.is_leaving || holding.may_spill) && !killed.contains(&holding.pid))
}

/// What the fractional containers held above their requests.
fn above_requests(node: &Node, gpu: usize, killed: &BTreeSet<Pid>) -> u64 {
    let excess = |pod: &Pod| {
        let (container, _) = pod.held().filter(|(container, _)| container.grant_json != GrantJson::Lost)?;
        let is_own = |pid| container.processes.iter().any(|process| process.pid == pid);
        let used = held(node, gpu, |holding| is_own(holding.pid) && !killed.contains(&holding.pid));
        used.checked_sub(pod.largest_request())
    };
    node.pods.iter().filter_map(excess).sum()
}

/// The claims that came with the sample, and for which a guard that is promised the memory still waits.
fn awaited_on(node: &Node, gpu: usize) -> impl Iterator<Item = u64> {
    let snapshot = &node.gpus[gpu].last_sampled;
    let is_awaited = move |&&(index, amount): &&(usize, u64)| {
        let Some((container, folder)) = node.pods[index].held() else { return false };
        let on_gpu = container.processes.iter().filter(|process| process.gpu == gpu);
        let mut waits = on_gpu.filter_map(|process| process.wait.as_ref());
        snapshot.ledgers.contains(&index)
            && held(node, gpu, |holding| holding.pod == index) + amount <= folder.sizes.request
            && waits.any(|wait| wait.amount == amount && !wait.is_excused)
    };
    snapshot.claims.iter().filter(is_awaited).map(|&(_, amount)| amount)
}

/// What is asked of the GPU by right. A forged request within a booking counts, since its tenant could as well have
/// made the allocation.
fn claims_on(node: &Node, gpu: usize, killed: &BTreeSet<Pid>) -> Vec<u64> {
    let is_booked = |&&(index, amount): &&(usize, u64)| {
        let used = held(node, gpu, |holding| holding.pod == index && !killed.contains(&holding.pid));
        node.pods[index].gpus.contains(&gpu) && used + amount <= node.pods[index].largest_request()
    };
    let claims = node.gpus[gpu].last_sampled.claims.iter().filter(is_booked).map(|&(_, amount)| amount);
    let has_sharing_pod = node.pods.iter().any(|pod| {
        let asked =
            [&pod.bound, &pod.annotations, &pod.sandbox].into_iter().flatten().map(|asked| asked.mode);
        asked.chain(pod.folder.as_ref().map(|folder| folder.mode)).any(|mode| mode == ComputeMode::SmSharing)
    });
    // The agent learns that the MPS server has started only at its next poll.
    claims.chain((has_sharing_pod && !node.link.knows_mps_serves).then_some(MPS_SERVER_MEMORY.0)).collect()
}
