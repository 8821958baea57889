//! Plans each sample's time slices and turns on one time-sliced GPU.
//!
//! Slices give floors wherever they can, because the GPU lends an idle container's time at once and nobody is paused.
//! Busy containers take turns only where slices cannot do the job: beside the latency class, under a compute limit, and
//! when one of them draws.
//!
//! NVML's figures are rough. The driver looks five times a second, and gives all the work since its last look to the
//! process that it finds running. So one reading misses some busy processes and overstates others, and the plan goes by
//! running means.

use core::iter::repeat_n;

use aliquot_crds::{ComputeClass, ComputeMode, GpuUuid};
use aliquot_ledger::{DEFAULT_SLICE, SHORTEST_SLICE, SWITCH, Window};

use super::floors::{self, WHOLE};
use crate::{
    prelude::*,
    rules::activity,
    state::{Container, Gpu, Grant, Schedule, SlicePlan, State},
    values::{GrantId, ProcessKind, Terms, Time},
};

/// A container in the latency class keeps its neighbours on short turns for this long after it was last seen to work.
/// Beside a busy neighbour, the driver sees one that takes 1% of the time only about every 20 s.
const LATELY: Duration = Duration::from_mins(5);
/// A process whose mean use has fallen below this counts as idle.
const LEAST_USE: u64 = 25;
/// The longest that the GPU may take to go round all busy processes, in microseconds.
const LONGEST_ROUND: u64 = 100_000;
/// How far NVML's figure may be above a part before that counts, and how long it must be so above a compute limit.
const TOLERANCE: u64 = 1000;
const ABOVE_LIMIT_FOR: Duration = Duration::from_secs(10);

/// A container that has processes on the GPU. Parts of the GPU's time are in ten-thousandths.
struct Tenant {
    id: GrantId,
    floor: Option<u64>,
    limit: u64,
    processes: u64,
    /// The processes that have had work lately, by their own PIDs, and the mean use of each.
    busy: Vec<(u32, u64)>,
    /// What it is due while every busy container has work.
    part: u64,
    /// What it is sure to get without turns, if it never rests.
    part_without_turns: u64,
    can_pause: bool,
    draws: bool,
    /// It is in the latency class, has had work lately, and keeps to its part.
    comes_first: bool,
    schedule: Schedule,
}

impl Tenant {
    fn used(&self) -> u64 {
        self.busy.iter().map(|(_, used)| used).sum()
    }

    /// A turn would be wasted on one that has little work, so that one is never paused.
    fn is_saturated(&self) -> bool {
        !self.comes_first && self.used() > 0 && self.used() * 2 >= self.part_without_turns
    }

    fn processes_with_turns(&self) -> Vec<u32> {
        let least = self.used() / (2 * self.busy.len().max(1) as u64);
        self.busy.iter().filter(|&&(_, used)| used >= least).map(|&(pid, _)| pid).collect()
    }
}

pub(crate) fn plan(state: &mut State, uuid: &GpuUuid, now: Time) {
    let Some(gpu) = state.gpus.known.get(uuid).filter(|gpu| gpu.needs_utilization) else { return };
    note_use(&mut state.grants, gpu, now);
    let mut tenants = tenants(state, gpu, now);
    let mut busy: Vec<_> = tenants.iter_mut().filter(|tenant| !tenant.busy.is_empty()).collect();
    divide(&mut busy);
    for tenant in &mut tenants {
        judge(state, tenant, uuid, now);
    }

    let mut start = 0;
    for tenant in tenants.iter_mut().filter(|tenant| tenant.limit < WHOLE) {
        (tenant.schedule.limit_start, start) = (narrow(start), (start + tenant.limit) % WHOLE);
    }
    if state.has_guarantees() {
        set_slices(&mut tenants);
        set_turns(&mut tenants);
    }
    let mut schedules: BTreeMap<_, _> =
        tenants.into_iter().map(|tenant| (tenant.id, tenant.schedule)).collect();
    for (id, grant) in &mut state.grants {
        let Some(tenancy) = grant.container.as_mut().and_then(|container| container.tenancies.get_mut(uuid))
        else {
            continue;
        };
        let schedule = schedules.remove(id).unwrap_or_default();
        state.jobs.contexts_are_due |= schedule.slice != tenancy.schedule.slice;
        tenancy.schedule = schedule;
    }
}

/// Gives the latest reading a third of the weight in each process's mean.
fn note_use(grants: &mut BTreeMap<GrantId, Grant>, gpu: &Gpu, now: Time) {
    let Some((sample, figures)) = gpu.sample().zip(gpu.new_utilization()) else { return };
    let uuid = &sample.gpu;
    for container in grants.values_mut().filter_map(|grant| grant.container.as_mut()) {
        let processes = sample.processes_of(&container.id);
        if processes.is_empty() && !container.tenancies.contains_key(uuid) {
            continue;
        }
        let (tenancy, mut means) = (container.on_mut(uuid), BTreeMap::new());
        for process in processes {
            let latest = figures.get(&process.pid).map_or(0, |&percent| u64::from(percent) * 100);
            let mean = (latest + 2 * tenancy.mean_use.get(&process.own_pid).unwrap_or(&0)) / 3;
            means.extend((mean >= LEAST_USE).then_some((process.own_pid, mean)));
            tenancy.computed_at = (latest > 0).then_some(now).or(tenancy.computed_at);
        }
        tenancy.mean_use = means;
    }
}

fn tenants(state: &State, gpu: &Gpu, now: Time) -> Vec<Tenant> {
    let Some(sample) = gpu.sample() else { return vec![] };
    let tenant = |terms: &Terms, container: &Container| {
        let (processes, means) = (sample.processes_of(&container.id), &container.on(&sample.gpu).mean_use);
        // If the driver gives no figures, every process counts as busy, and none as saturated.
        let used = |pid| if gpu.utilization.is_some() { means.get(&pid).copied() } else { Some(0) };
        let busy = processes.iter().filter_map(|process| Some((process.own_pid, used(process.own_pid)?)));
        let idle_since =
            activity::of(state, &container.id, &sample.gpu).and_then(|activity| activity.idle_since);
        (terms.mode == ComputeMode::TimeSlicing && !processes.is_empty()).then(|| Tenant {
            id: terms.id.clone(),
            floor: floors::floor_of(terms),
            limit: floors::limit_of(terms),
            processes: processes.len() as u64,
            busy: busy.collect(),
            part: WHOLE,
            part_without_turns: WHOLE,
            can_pause: terms.thread.is_some(),
            draws: processes.iter().any(|process| process.kind != ProcessKind::Compute),
            comes_first: terms.options.class() == ComputeClass::Latency
                && idle_since.is_none_or(|since| now < since + LATELY),
            schedule: Schedule::default(),
        })
    };
    state.held().filter_map(|(grant, container)| tenant(grant.in_force(), container)).collect()
}

fn divide(tenants: &mut [&mut Tenant]) {
    let weights = floors::fit(&tenants.iter().map(|tenant| tenant.floor).collect::<Vec<_>>());
    let weighted: Vec<_> = weights.into_iter().zip(tenants.iter().map(|tenant| tenant.limit)).collect();
    // Drawing ignores time slices, so beside it a large floor gets no more than an equal part.
    let most = if tenants.iter().any(|tenant| tenant.draws) { WHOLE / tenants.len() as u64 } else { WHOLE };
    for (tenant, part) in tenants.iter_mut().zip(floors::fill(&weighted)) {
        (tenant.part, tenant.part_without_turns) = (part, part.min(most));
    }
}

/// Compares what the container used with its part and with its compute limit.
fn judge(state: &mut State, tenant: &mut Tenant, uuid: &GpuUuid, now: Time) {
    let Some(container) = state.container_mut(&tenant.id) else { return };
    let (tenancy, used) = (container.on_mut(uuid), tenant.used());
    // Once it has lost its class it gets just its part, so it must use clearly less than that to regain it.
    let most =
        if tenancy.is_demoted { tenant.part * 2 / 3 } else { tenant.part + TOLERANCE.min(tenant.part) / 2 };
    tenancy.is_demoted = tenant.comes_first && used > most;
    tenant.comes_first &= !tenancy.is_demoted;

    let was_reported = tenancy.above_compute_limit.is_some_and(|(_, is_reported)| is_reported);
    let since = tenancy.above_compute_limit.map_or(now, |(since, _)| since);
    tenancy.above_compute_limit =
        (used > tenant.limit + TOLERANCE).then_some((since, now >= since + ABOVE_LIMIT_FOR));
    if tenancy.above_compute_limit.is_some_and(|(_, is_reported)| is_reported) != was_reported {
        state.review_soon(now);
    }
}

/// A round is as long as under plain time-slicing, unless the smallest part then gets too short a slice.
///
/// It takes seconds to see that a process has woken. So an idle one already has a slice with which the floors hold.
fn set_slices(tenants: &mut [Tenant]) {
    if tenants.iter().all(|tenant| tenant.floor.is_none()) {
        return;
    }
    // A floor also covers its part of the time that switching takes.
    let padded = |tenant: &Tenant| tenant.floor.map(|floor| floor * DEFAULT_SLICE / (DEFAULT_SLICE - SWITCH));
    let is_calm = tenants.iter().all(|tenant| tenant.busy.is_empty());
    let weight_of = |own: &Tenant| {
        let all_may_wake = is_calm || own.busy.is_empty() && own.floor.is_none();
        let others =
            tenants.iter().filter(|other| other.id != own.id && (all_may_wake || !other.busy.is_empty()));
        let part = floors::fit(&[own].into_iter().chain(others).map(padded).collect::<Vec<_>>())[0];
        match (own.busy.len() as u64, own.floor) {
            (0, None) => part / own.processes,
            // The busy ones have divided the whole among themselves, and this comes on top.
            (0, Some(_)) if !is_calm => part * WHOLE / (WHOLE - part).max(1),
            (busy, _) => part / busy.max(1),
        }
    };
    let weights: Vec<_> = tenants.iter().map(|tenant| weight_of(tenant).max(1)).collect();
    let in_round = |tenant: &Tenant| if is_calm { 1 } else { tenant.busy.len() };
    let round = tenants.iter().zip(&weights).flat_map(|(tenant, &weight)| repeat_n(weight, in_round(tenant)));
    let (count, total) = (round.clone().count().max(2) as u64, round.clone().sum::<u64>());
    let stretched = (SHORTEST_SLICE - SWITCH) * total / round.min().unwrap_or(total);
    let length = (count * (DEFAULT_SLICE - SWITCH)).max(stretched).min(LONGEST_ROUND);
    for (tenant, weight) in tenants.iter_mut().zip(weights) {
        tenant.schedule.slice = Some(SlicePlan::Work((length * weight / total).min(LONGEST_ROUND)));
    }
}

fn set_turns(tenants: &mut [Tenant]) {
    // One that cannot be paused would run in every other's turn.
    if tenants.iter().any(|tenant| tenant.is_saturated() && !tenant.can_pause) {
        return;
    }
    let (has_floors, has_latency) = (
        tenants.iter().any(|tenant| tenant.floor.is_some()),
        tenants.iter().any(|tenant| tenant.comes_first),
    );
    for tenant in tenants.iter_mut().filter(|_| has_latency) {
        tenant.schedule.slice =
            Some(SlicePlan::Fixed(if tenant.comes_first { DEFAULT_SLICE } else { SHORTEST_SLICE }));
    }
    let mut takers: Vec<_> = tenants.iter_mut().filter(|tenant| tenant.is_saturated()).collect();
    let slices_fall_short =
        has_floors && takers.len() > 1 && takers.iter().any(|taker| taker.limit < WHOLE || taker.draws);
    let processes: usize = takers.iter().map(|taker| taker.processes_with_turns().len()).sum();
    if !(slices_fall_short || has_latency && processes > 1) {
        return;
    }

    let parts =
        floors::fill(&takers.iter().map(|taker| (taker.part.max(1), taker.limit)).collect::<Vec<_>>());
    let mut start = 0;
    for (taker, part) in takers.iter_mut().zip(parts) {
        taker.schedule.limit_start = if taker.limit < WHOLE { narrow(start) } else { 0 };
        let pids = taker.processes_with_turns();
        let length = part / pids.len() as u64;
        for pid in pids {
            taker.schedule.turns.push((pid, Window { start: narrow(start), length: narrow(length.max(1)) }));
            start += length;
        }
    }
}

fn narrow(part: u64) -> u16 {
    part.try_into().unwrap_or(u16::MAX)
}

#[cfg(test)]
mod tests;
