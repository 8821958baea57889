//! What a container's compute amounts to, in the words of its `GpuFraction`.

use aliquot_crds::{
    ComputeMode, GpuUuid, Share,
    gpu_node::{ComputeProblem, ComputeReason},
};
use aliquot_ledger::SMALLEST_TIME_SHARE;

use super::{
    allotment::{neighbours, occupant, splits_of},
    floors,
};
use crate::{
    prelude::*,
    state::{Container, State},
    values::{Split, Terms},
};

#[derive(Default)]
pub(crate) struct InForce {
    pub(crate) share: Option<Share>,
    pub(crate) sms: Option<u16>,
    pub(crate) problem: Option<ComputeProblem>,
}

pub(crate) fn describe(state: &State, terms: &Terms, container: &Container) -> InForce {
    let mut in_force = match terms.mode {
        ComputeMode::TimeSlicing => in_time(state, terms, container),
        ComputeMode::SmSharing => in_sms(state, terms, container),
    };
    if let Some(why) = why_limit_is_not_held(state, terms, container) {
        let message = format!("container {} is not held to its compute limit: {why}", terms.id.container);
        in_force.problem = Some(ComputeProblem { reason: ComputeReason::ComputeLimitNotHeld, message });
    }
    if container.runs_outside_mps {
        let message = format!(
            "a process of container {} uses the GPU outside MPS, so it takes turns with all its neighbours; \
             restart it and leave CUDA_MPS_PIPE_DIRECTORY as it is, or use time-slicing if it is a Vulkan program",
            terms.id.container
        );
        in_force.problem = Some(ComputeProblem { reason: ComputeReason::OutsideMps, message });
    }
    in_force
}

fn why_limit_is_not_held(state: &State, terms: &Terms, container: &Container) -> Option<&'static str> {
    terms.options.compute_limit?;
    if terms.mode == ComputeMode::SmSharing {
        let can_confine = splits_of(state, terms).count() >= terms.gpus.len().max(1);
        return (!can_confine)
            .then_some("this driver cannot confine it to some of the GPU's SMs; use time-slicing");
    }
    let is_above =
        container.tenancies.values().any(|tenancy| matches!(tenancy.above_compute_limit, Some((_, true))));
    is_above.then_some(
        "NVML shows it well above that; look for a process that is stopped, or that does not load the guard",
    )
}

/// The container's floor on the GPU where it is lowest, whether or not its neighbours are busy.
fn floor(state: &State, terms: &Terms) -> Option<u64> {
    let on = |gpu| {
        let others = state
            .held()
            .map(|(other, _)| &other.terms)
            .filter(|other| other.id != terms.id && other.gpus.contains(gpu));
        floors::fit(&[terms].into_iter().chain(others).map(floors::floor_of).collect::<Vec<_>>())[0]
    };
    terms.gpus.iter().map(on).min().or(floors::floor_of(terms))
}

fn in_time(state: &State, terms: &Terms, container: &Container) -> InForce {
    let Some(share) = terms.compute.share else { return InForce::default() };
    if container.guard_sizes_slices
        && state.has_guarantees()
        && let Some(floor) = floor(state, terms)
    {
        let given = Share::of(floor, floors::WHOLE);
        let why =
            format!("the floors on its GPU do not all fit, so it has {given}; lower a share, or move a pod");
        let problem = (Some(floor) < floors::floor_of(terms)).then(|| reduced(terms, share, &why));
        return InForce { share: Some(given), sms: None, problem };
    }
    if container.guard_sizes_slices {
        let smallest = Share::of(SMALLEST_TIME_SHARE.into(), 10_000);
        return InForce { share: Some(share.max(smallest)), ..InForce::default() };
    }
    let why = "it has no guard that can size a time slice; restart it, on a node where the guard's proof has passed";
    InForce { problem: Some(reduced(terms, share, why)), ..InForce::default() }
}

fn in_sms(state: &State, terms: &Terms, container: &Container) -> InForce {
    let assignment_on = |gpu| occupant(terms, container, gpu).assignment;
    let fewest = splits_of(state, terms)
        .map(|(gpu, split)| (assignment_on(gpu), split))
        .min_by_key(|(assignment, _)| assignment.sms);
    let own = fewest.filter(|(assignment, _)| assignment.own_groups() != 0);
    let problem = terms.compute.share.and_then(|share| {
        if let Some(why) = why_no_groups(state, terms) {
            return Some(reduced(terms, share, &why));
        }
        splits_of(state, terms)
            .find_map(|(gpu, split)| problem_on(state, terms, container, (gpu, split), share))
    });
    InForce {
        share: own.map(|(assignment, split)| Share::of(assignment.sms.into(), split.all_sms())),
        sms: fewest.map(|(assignment, _)| assignment.sms).filter(|&sms| sms > 0),
        problem,
    }
}

fn why_no_groups(state: &State, terms: &Terms) -> Option<String> {
    if terms.gpus.is_empty() {
        Some("no scheduler gave it a GPU on which to reserve SMs; create the pod again, under KAI with schedulerName: kai-scheduler".into())
    } else if splits_of(state, terms).count() == terms.gpus.len() {
        None
    } else if let Some(obstacle) = &state.sm_count.obstacle {
        Some(format!("the agent cannot count the GPU's SMs: {obstacle}"))
    } else {
        Some("this driver cannot dedicate SMs of this GPU; use time-slicing, or a GPU with green contexts and driver r555 or later".into())
    }
}

fn problem_on(
    state: &State,
    terms: &Terms,
    container: &Container,
    (gpu, split): (&GpuUuid, Split),
    share: Share,
) -> Option<ComputeProblem> {
    let (own, least) = (occupant(terms, container, gpu), split.groups_for(share).0);
    let (groups, sms, all) = (own.assignment.own_groups(), own.assignment.sms, split.all_sms());
    let advice = "lower a neighbour's share, or move the pod";
    if groups == 0 {
        let why = format!("no SM group is free, so it shares the {sms} unreserved SMs of {all}; {advice}");
        Some(reduced(terms, share, &why))
    } else if groups.count_ones() < least {
        Some(reduced(terms, share, &format!("only {sms} of {all} SMs were free; {advice}")))
    } else if own.occupied != 0 && (own.occupied & groups).count_ones() < least {
        let why = format!("its running processes started on fewer SMs; restart them to use its {sms}");
        Some(reduced(terms, share, &why))
    } else if neighbours(state, terms, gpu).any(|other| other.occupied & groups != 0) {
        let message = format!(
            "the {sms} SMs of container {} are not exclusive: a neighbour's process that started earlier also \
             runs on them, until it ends",
            terms.id.container
        );
        Some(ComputeProblem { reason: ComputeReason::NotExclusive, message })
    } else {
        None
    }
}

fn reduced(terms: &Terms, share: Share, why: &str) -> ComputeProblem {
    let message =
        format!("container {} does not have its compute share of {share}: {why}", terms.id.container);
    ComputeProblem { reason: ComputeReason::ShareReduced, message }
}
