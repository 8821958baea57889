//! What a container's compute amounts to, in the words of its `GpuFraction`.

use aliquot_crds::{
    ComputeMode, GpuUuid, Share,
    gpu_node::{ComputeProblem, ComputeReason},
};
use aliquot_ledger::SMALLEST_TIME_SHARE;

use super::{neighbours, occupant, splits_of};
use crate::{
    agent::{
        grant::Grant,
        node::{Node, Tenant},
    },
    cuda::survey::Split,
};

#[derive(Default)]
pub(in crate::agent) struct InForce {
    pub(in crate::agent) share: Option<Share>,
    pub(in crate::agent) sms: Option<u16>,
    pub(in crate::agent) problem: Option<ComputeProblem>,
}

pub(in crate::agent) fn describe(node: &Node, tenant: &Tenant, grant: &Grant) -> InForce {
    let mut in_force = match grant.mode {
        ComputeMode::TimeSlicing => in_time(tenant, grant),
        ComputeMode::SmSharing => in_sms(node, tenant, grant),
    };
    if tenant.sharing.runs_outside_mps {
        let message = format!(
            "a process of container {} uses the GPU outside MPS, so it takes turns with all its neighbours; \
             restart it, and leave CUDA_MPS_PIPE_DIRECTORY as it is",
            grant.key.container
        );
        in_force.problem = Some(ComputeProblem { reason: ComputeReason::OutsideMps, message });
    }
    in_force
}

fn in_time(tenant: &Tenant, grant: &Grant) -> InForce {
    let Some(share) = grant.compute.share else { return InForce::default() };
    if tenant.guard_sizes_slices {
        let smallest = Share::of(SMALLEST_TIME_SHARE.into(), 10_000);
        return InForce { share: Some(share.max(smallest)), ..InForce::default() };
    }
    let why = "it has no guard that can size a time slice; restart it, on a node where the guard's proof has passed";
    InForce { problem: Some(reduced(grant, share, why)), ..InForce::default() }
}

fn in_sms(node: &Node, tenant: &Tenant, grant: &Grant) -> InForce {
    let seat_on = |gpu| occupant(tenant, grant, gpu).seat;
    let fewest =
        splits_of(node, grant).map(|(gpu, split)| (seat_on(gpu), split)).min_by_key(|(seat, _)| seat.sms);
    let own = fewest.filter(|(seat, _)| seat.own_groups() != 0);
    let problem = grant.compute.share.and_then(|share| {
        if let Some(why) = why_no_groups(node, grant) {
            return Some(reduced(grant, share, &why));
        }
        splits_of(node, grant).find_map(|(gpu, split)| problem_on(node, tenant, grant, (gpu, split), share))
    });
    InForce {
        share: own.map(|(seat, split)| Share::of(seat.sms.into(), split.all_sms())),
        sms: fewest.map(|(seat, _)| seat.sms).filter(|&sms| sms > 0),
        problem,
    }
}

fn why_no_groups(node: &Node, grant: &Grant) -> Option<String> {
    if grant.gpus.is_empty() {
        Some("KAI gave it no GPU on which to reserve SMs; set schedulerName: kai-scheduler".into())
    } else if splits_of(node, grant).count() == grant.gpus.len() {
        None
    } else if let Some(obstacle) = &node.survey_obstacle {
        Some(format!("the agent cannot count the GPU's SMs: {obstacle}"))
    } else {
        Some("this driver cannot dedicate SMs; upgrade it to r550 or later, or use time-slicing".into())
    }
}

fn problem_on(
    node: &Node,
    tenant: &Tenant,
    grant: &Grant,
    (gpu, split): (&GpuUuid, Split),
    share: Share,
) -> Option<ComputeProblem> {
    let (own, least) = (occupant(tenant, grant, gpu), split.groups_for(share).0);
    let (groups, sms, all) = (own.seat.own_groups(), own.seat.sms, split.all_sms());
    let advice = "lower a neighbour's share, or move the pod";
    if groups == 0 {
        let why = format!("no SM group is free, so it shares the {sms} unreserved SMs of {all}; {advice}");
        Some(reduced(grant, share, &why))
    } else if groups.count_ones() < least {
        Some(reduced(grant, share, &format!("only {sms} of {all} SMs were free; {advice}")))
    } else if own.occupied != 0 && (own.occupied & groups).count_ones() < least {
        let why = format!("its running processes started on fewer SMs; restart them to use its {sms}");
        Some(reduced(grant, share, &why))
    } else if neighbours(node, grant, gpu).any(|other| other.occupied & groups != 0) {
        let message = format!(
            "the {sms} SMs of container {} are not exclusive: a neighbour's process that started earlier also \
             runs on them, until it ends",
            grant.key.container
        );
        Some(ComputeProblem { reason: ComputeReason::NotExclusive, message })
    } else {
        None
    }
}

fn reduced(grant: &Grant, share: Share, why: &str) -> ComputeProblem {
    let message =
        format!("container {} does not have its compute share of {share}: {why}", grant.key.container);
    ComputeProblem { reason: ComputeReason::ShareReduced, message }
}
