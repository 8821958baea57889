//! Compute shares: keeps each container's time share and SM groups in line with what it asks for.

mod report;
mod seating;
mod slices;
mod survey;

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use aliquot_crds::{ComputeMode, GpuUuid, Share, gpu_node::ComputeReason};
use anyhow::{bail, ensure};
pub(super) use report::describe;
pub(super) use seating::Seat;
use serde::{Deserialize, Serialize};
pub(super) use slices::Slices;
pub(super) use survey::{Survey, keep_survey};

use self::seating::{Occupant, reseat};
use super::{
    Agent,
    grant::Grant,
    node::{Node, Tenant, log_failure},
};
use crate::cuda::survey::Split;

/// Processes end without a word to the agent.
const INTERVAL: Duration = Duration::from_secs(1);
const GATHERING: Duration = Duration::from_millis(20);

/// The compute that a container has been given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Allotment {
    /// What it asks for, or is due by its memory request.
    pub(super) share: Option<Share>,
    /// In sm-sharing mode.
    pub(super) seats: BTreeMap<GpuUuid, Seat>,
}

impl Allotment {
    pub(super) fn confines(&self) -> bool {
        self.seats.values().any(|seat| seat.runs_on != 0)
    }
}

pub(super) async fn run(agent: &Agent) -> Infallible {
    let mut updates = agent.node.updates();
    loop {
        _ = tokio::time::timeout(INTERVAL, updates.gathered_for(GATHERING)).await;
        agent.node.update_if(settle);
    }
}

/// The first allotment of a container that is being created.
pub(super) fn admit(node: &Node, tenant: &Tenant, grant: &mut Grant) -> anyhow::Result<()> {
    grant.compute = allot(node, tenant, grant);
    let needs_survey = grant.mode == ComputeMode::SmSharing && grant.compute.share.is_some();
    ensure!(
        !needs_survey || node.record.survey.is_some() || node.survey_obstacle.is_some(),
        "the agent is still counting this node's SMs; the kubelet will try again"
    );
    match describe(node, tenant, grant).problem {
        Some(problem)
            if problem.reason == ComputeReason::ShareReduced
                && node.record.settings.is_some_and(|settings| settings.compute.strict) =>
        {
            bail!("compute.strict is set, and {}", problem.message)
        }
        _ => Ok(()),
    }
}

/// Returns whether anything changed.
fn settle(node: &mut Node) -> bool {
    // Until the runtime has named every container, groups would look free that are not.
    if node.nri.is_err() {
        return false;
    }
    let mut changed = note_occupancy(node);
    let ids: Vec<_> = node.held().map(|(id, _)| id.to_owned()).collect();
    for id in ids {
        let Some((tenant, grant)) = node.tenant(&id) else { continue };
        let (key, allotment) = (grant.key.clone(), allot(node, tenant, grant));
        if allotment.confines() {
            log_failure(node.store.load_partition_library(&key));
        }
        if allotment != grant.compute {
            tracing::info!(
                namespace = key.namespace,
                pod = key.pod,
                container = key.container,
                ?allotment,
                "compute changed"
            );
            node.amend(&key, |grant| grant.compute = allotment);
            changed = true;
        }
        let Some((tenant, grant)) = node.tenant(&id) else { continue };
        let problem = describe(node, tenant, grant).problem;
        if let Some(problem) = problem.filter(|problem| problem.reason == ComputeReason::ShareReduced) {
            let occasion = (&id, grant.compute.share);
            node.events.on_pod(&key, occasion, &problem.verdict());
        }
    }
    changed
}

fn note_occupancy(node: &mut Node) -> bool {
    let in_use = node.held().any(|(_, grant)| grant.compute.confines());
    let mut changed = false;
    for tenant in node.tenants.values_mut() {
        let Some(grant) = node.grants.get(&tenant.key) else { continue };
        let pieces = |gpu: &GpuUuid| {
            // If the locks cannot be read, nothing is given back.
            let locked = node.store.occupied_pieces(&grant.key, gpu).ok().or(tenant
                .sharing
                .occupied
                .get(gpu)
                .copied());
            (
                gpu.clone(),
                if tenant.sharing.unconfined_on.contains(gpu) { u64::MAX } else { locked.unwrap_or(0) },
            )
        };
        let occupied = grant.compute.seats.keys().filter(|_| in_use).map(pieces).collect();
        changed |= occupied != tenant.sharing.occupied;
        tenant.sharing.occupied = occupied;
    }
    changed
}

fn allot(node: &Node, tenant: &Tenant, grant: &Grant) -> Allotment {
    let share = grant.share.or_else(|| share_from_memory(node, grant));
    // Without KAI's assignment the container might be on any GPU, so it reserves none and keeps off all reservations.
    let reserving = share.filter(|_| !grant.gpus.is_empty());
    let seat = |(gpu, split): (&GpuUuid, Split)| {
        let others: Vec<_> = neighbours(node, grant, gpu).collect();
        (gpu.clone(), reseat(split, reserving, occupant(tenant, grant, gpu), &others))
    };
    Allotment { share, seats: splits_of(node, grant).map(seat).collect() }
}

fn share_from_memory(node: &Node, grant: &Grant) -> Option<Share> {
    node.record.settings.filter(|settings| settings.compute.share_from_memory)?;
    let Ok(inventory) = &node.driver else { return grant.compute.share };
    let gpus = inventory.gpus.iter().filter(|gpu| grant.is_on(&gpu.uuid));
    Some(Share::of(grant.request.0, gpus.map(|gpu| gpu.memory.0).max()?))
}

fn splits_of<'a>(node: &'a Node, grant: &'a Grant) -> impl Iterator<Item = (&'a GpuUuid, Split)> {
    let splits = node.record.survey.iter().flat_map(|survey| &survey.splits);
    splits
        .filter(|(gpu, _)| grant.mode == ComputeMode::SmSharing && grant.is_on(gpu))
        .map(|(gpu, &split)| (gpu, split))
}

fn neighbours<'a>(node: &'a Node, grant: &'a Grant, gpu: &'a GpuUuid) -> impl Iterator<Item = Occupant> {
    let others = node.tenants.values().filter(|other| other.adjusted && other.key != grant.key);
    others.filter_map(|other| Some(occupant(other, node.grants.get(&other.key)?, gpu)))
}

fn occupant(tenant: &Tenant, grant: &Grant, gpu: &GpuUuid) -> Occupant {
    Occupant {
        seat: grant.compute.seats.get(gpu).copied().unwrap_or_default(),
        occupied: tenant.sharing.occupied.get(gpu).copied().unwrap_or(0),
    }
}
